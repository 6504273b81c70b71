"""Verification that stays quick on large problems: the device runs all of it, and the reference a sample.

Along some axes, such as a convolution's batch or a batchnorm's channels, each slice of the outputs depends only on
the same slice of the inputs. A few such slices make a small graph of their own, with the same results.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dnnjit import reference
from dnnjit._spec import GraphSpec, NodeSpec
from dnnjit.cli import attention
from dnnjit.graph import attention_data
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.graph.verification import Trial

BUDGET = 2**23  # elements for the reference to get through
LONG_SUM = 2**15  # terms, from which rounding could hide a few that were left out
_OPERATIONS_AN_ELEMENT = 500  # of a matrix product, that take the reference as long as one element
_FEWEST = 3  # the first, the last and one between
_FEWEST_QUERIES = 16  # which cost little beside their keys
_ELEMENTS_A_SCORE = 4
_CONVOLUTIONS = {"conv_fprop": "xwy", "conv_dgrad": "ywx", "conv_wgrad": "xyw"}  # what the inputs and output are

# How many independent slices there are, and along which axis of each input and output. None stands for all of it.
Split: TypeAlias = tuple[int, list[int | None]]


def _dims(spec: GraphSpec, node: NodeSpec) -> list[tuple[int, ...]]:
    return [() if at is None else spec.tensors[at].dims for at in (*node.inputs, *node.outputs)]


def _is_attention(node: NodeSpec) -> bool:
    return node.op.startswith("sdpa")


def operations(spec: GraphSpec) -> int:
    """The multiplications and additions of the graph's convolutions, matrix products and attention."""
    total = 0
    for node in spec.nodes:
        if roles := _CONVOLUTIONS.get(node.op):
            dims = dict(zip(roles, _dims(spec, node)))
            total += 2 * math.prod(dims["y"]) * math.prod(dims["w"][1:])
        elif node.op == "matmul":
            a, _, c = _dims(spec, node)
            total += 2 * math.prod(c) * a[-1]
        elif _is_attention(node):
            total += attention.operations(spec, node)
    return total


def longest_sum(spec: GraphSpec) -> int:
    """How many terms make one element, in the operations that sum over a whole batch."""
    terms = [1]
    for node in spec.nodes:
        dims = _dims(spec, node)
        if node.op == "conv_wgrad":
            terms.append(math.prod(dims[1]) // dims[1][1])
        elif node.op in ("reduction", "prelu_backward", "batchnorm_backward"):
            terms.append(math.prod(dims[0]) // math.prod(dims[-1]))
    return max(terms)


def _cost(spec: GraphSpec) -> float:
    scores = sum(math.prod(attention.scores(spec, node)) for node in spec.nodes if _is_attention(node))
    elements = sum(math.prod(tensor.dims) for tensor in spec.tensors) + _ELEMENTS_A_SCORE * scores
    return elements + operations(spec) / _OPERATIONS_AN_ELEMENT


def _splits(spec: GraphSpec, node: NodeSpec) -> Iterator[Split]:
    """Ways to slice a node's tensors. The caller drops those along which an output is summed."""
    dims = _dims(spec, node)
    if roles := _CONVOLUTIONS.get(node.op):
        x, w = dims[roles.index("x")], dims[roles.index("w")]
        ways = [(x[0], {"x": 0, "y": 0}), (groups := x[1] // w[1], {"x": 1, "w": 0, "y": 1})]
        if groups == 1:
            ways = [ways[0], (w[0], {"w": 0, "y": 1}), (w[1], {"x": 1, "w": 1})]
        yield from ((count, [axes.get(role) for role in roles]) for count, axes in ways)
    elif _is_attention(node):
        yield from attention.splits(spec, node)
    elif node.op.startswith("resample"):
        for axis in (0, 1):
            yield dims[0][axis], [axis] * len(dims)
    elif node.op.startswith("prelu"):
        is_weight = [at in (len(node.inputs) - 1, len(node.inputs) + 1) for at in range(len(dims))]
        for axis, count in enumerate(dims[0]):
            own = 0 if axis == 1 and dims[len(node.inputs) - 1] == (count,) else None
            yield count, [own if weight else axis for weight in is_weight]
    elif node.op in ("pointwise", "reduction", "matmul") or "norm" in node.op:
        result = dims[len(node.inputs)]
        for axis, count in enumerate(result):
            back = len(result) - axis
            axes = [len(d) - back if len(d) >= back and d[-back] > 1 else None for d in dims]
            if node.op == "matmul" and back <= 2:
                axes[back - 1] = None  # rows need all of B, and columns all of A
            if axis not in node.attrs.get("axes", ()):
                yield count, axes


def _split_graph(spec: GraphSpec, axis: int) -> tuple[int, dict[int, int | None]]:
    """Follow an axis of the outputs back to the inputs. Gives the number of slices, and each tensor's axis."""
    count = 0
    axes: dict[int, int | None] = {}
    for node in reversed(spec.nodes):
        tensors, first = (*node.inputs, *node.outputs), len(node.inputs)
        is_last = not any(at in axes for at in node.outputs)
        whole: Split = (0, [None] * len(tensors))
        for own_count, own in (*_splits(spec, node), whole):
            places = [(at, place) for at, place in zip(tensors, own) if at is not None]
            is_summed = own_count and any(at is not None and p is None for at, p in zip(node.outputs, own[first:]))
            if _is_attention(node) and own[0] == 2 and attention.loss(spec, node) is not None:
                is_summed = False  # the other queries are taken out
            known = dict(places) | axes
            if not is_summed and (own[first] == axis or not is_last) and all(known[at] == p for at, p in places):
                count, axes = math.gcd(count, own_count), known
                break
        else:
            return 1, {}
    return count, axes


@dataclass(frozen=True)
class _Cut:
    name: str
    count: int
    kept: NDArray[np.int64]
    axes: dict[int, int | None]

    def places(self, size: int) -> NDArray[np.int64]:
        run = size // self.count  # a group of a convolution has several channels
        return (self.kept[:, None] * run + np.arange(run)).ravel()

    def take(self, tensor: int, array: NDArray[Any]) -> NDArray[Any]:
        axis = self.axes.get(tensor)
        return array if axis is None else array[(slice(None),) * axis + (self.places(array.shape[axis]),)]

    def shrink(self, spec: GraphSpec) -> GraphSpec:
        def dims(at: int) -> tuple[int, ...]:
            sizes = enumerate(spec.tensors[at].dims)
            return tuple(len(self.places(size)) if axis == self.axes.get(at) else size for axis, size in sizes)

        return replace(spec, tensors=tuple(replace(tensor, dims=dims(at)) for at, tensor in enumerate(spec.tensors)))


class SampledTrial(Trial):
    """Checks every element if that costs no more than `budget`, and otherwise as many slices as it allows."""

    def __init__(self, graph: Graph, budget: float = BUDGET, *, integers: bool = False) -> None:
        spec = graph._resolved().spec
        # These only add products of their inputs. With random signs no partial sum nears 2^24, so none rounds.
        only_adds = [node.op for node in spec.nodes] in (["conv_wgrad"], ["prelu_backward"])
        self._is_exact = integers and only_adds
        self._cuts: list[_Cut] = []
        self._sample, rng = spec, np.random.default_rng(0)
        names = ("filters", "input channels") if spec.nodes[-1].op == "conv_wgrad" else ("images", "channels")
        for axis, name in enumerate(attention.AXES if any(map(_is_attention, spec.nodes)) else names):
            count, axes = _split_graph(self._sample, axis)
            fewest = _FEWEST_QUERIES if name == "queries" else _FEWEST
            if (keep := max(fewest, int(count * min(1.0, budget / _cost(self._sample))))) < count:
                between = 1 + rng.choice(count - 2, keep - 2, replace=False)
                sizes = (self._sample.tensors[at].dims[place] for at, place in axes.items() if place is not None)
                name = "groups" if max(sizes) > count else name
                self._cuts.append(_Cut(name, count, np.sort([0, *between, count - 1]), axes))
                self._sample = self._cuts[-1].shrink(self._sample)
        self._sample = replace(self._sample, nodes=tuple(self._placed(spec, node) for node in spec.nodes))
        super().__init__(graph, integers=integers)
        has_all_queries = not any(cut.name == "queries" for cut in self._cuts)
        losses = (attention.loss(spec, node) for node in spec.nodes if _is_attention(node) and not has_all_queries)
        self._losses = {at: self._sources[self._tensors[at]].read().copy() for at in losses if at is not None}
        self.prepare(is_timed=False)

    def _places(self, spec: GraphSpec, tensor: int) -> list[NDArray[np.int64]]:
        """Those that the sample has, along each axis."""
        places = [np.arange(size) for size in spec.tensors[tensor].dims]
        for cut in self._cuts:
            if (axis := cut.axes.get(tensor)) is not None:
                places[axis] = places[axis][cut.places(len(places[axis]))]
        return places

    def _placed(self, spec: GraphSpec, node: NodeSpec) -> NodeSpec:
        """A node whose results depend on positions is told those of its slices."""
        at = node.inputs[0] if _is_attention(node) else node.outputs[0]
        if at is None or not (_is_attention(node) or node.attrs.get("mode") == "GEN_INDEX"):
            return node
        return replace(node, attrs={**node.attrs, "places": self._places(spec, at), "whole": spec.tensors[at].dims})

    def _run_forward(self, is_open: Collection[int]) -> None:
        for forward in attention_data.forward_passes(self._sample, is_open):
            for at, y in reference.evaluate(forward, self._sampled_inputs()).items():
                padded = (source := self._sources[self._tensors[at]]).read()
                padded[np.ix_(*self._places(self._spec, at))] = y.value
                source.write(padded)

    def prepare(self, *, is_timed: bool) -> None:
        """The gradients of keys sum over all queries, so for a check those outside the sample get a loss of zero."""
        for at, loss in self._losses.items():
            is_sampled = np.isin(np.arange(loss.shape[2]), self._places(self._spec, at)[2])
            self._sources[self._tensors[at]].write(loss * (is_sampled[:, None] | is_timed))

    @property
    def coverage(self) -> str:
        """Empty if every element is compared."""
        return ", ".join(f"{len(cut.kept)} of {cut.count} {cut.name}" for cut in self._cuts)

    def stop_cancelling(self) -> None:
        """Before any check: make the data positive and alike, so that long sums of it and of its products are large."""
        firsts: dict[tuple[int, ...], NDArray[Any]] = {}
        for array in self.inputs.values():
            if array.size >= LONG_SUM and array.dtype.kind not in "biu":
                array[...] = np.abs(firsts.setdefault(array.shape, array))

    def _taken(self, tensor: Tensor, array: NDArray[Any]) -> NDArray[Any]:
        for cut in self._cuts:
            array = cut.take(self._tensors.index(tensor), array)
        return array

    def _sampled_inputs(self) -> dict[int, NDArray[Any]]:
        return {at: self._taken(self._tensors[at], x) for at, x in self._padded_inputs().items()}

    @functools.cached_property
    def _expected_sample(self) -> dict[Tensor, reference.Estimate]:
        return self._estimated(self._sample, self._sampled_inputs())

    def _compared(self, tensor: Tensor, actual: NDArray[Any]) -> reference.Comparison:
        if not (self._cuts or self._is_exact):
            return super()._compared(tensor, actual)
        expected = self._expected_sample[tensor]
        expected = replace(expected, bound=np.zeros_like(expected.bound)) if self._is_exact else expected
        if not (result := reference.compare(self._taken(tensor, actual), expected)).ok:
            return replace(result, first_mismatch="of the sample " * bool(self._cuts) + result.first_mismatch)
        # Outputs start as NaN, so this finds what was never written, in the sample or not.
        if np.isfinite(expected.bound + expected.value).all() and (lost := np.count_nonzero(np.isnan(actual))):
            first = tuple(map(int, np.argwhere(np.isnan(actual))[0]))
            return reference.Comparison(int(lost), math.inf, math.nan, f"at {first}: got nan")
        return result
