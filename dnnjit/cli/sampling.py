"""Verification that stays quick on large problems: the device runs all of it, and the reference a sample.

Along some axes, such as a convolution's batch or a batchnorm's channels, each slice of the outputs depends only on
the same slice of the inputs. A few such slices make a small graph of their own, with the same results.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dnnjit import reference
from dnnjit._spec import GraphSpec, NodeSpec
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.graph.verification import Trial

BUDGET = 2**23  # elements for the reference to get through
LONG_SUM = 2**15  # terms, from which rounding could hide a few that were left out
_OPERATIONS_AN_ELEMENT = 500  # of a matrix product, that take the reference as long as one element
_FEWEST = 3  # the first, the last and one between
_CONVOLUTIONS = {"conv_fprop": "xwy", "conv_dgrad": "ywx", "conv_wgrad": "xyw"}  # what the inputs and output are

# How many independent slices there are, and along which axis of each input and output. None stands for all of it.
Split: TypeAlias = tuple[int, list[int | None]]


def _dims(spec: GraphSpec, node: NodeSpec) -> list[tuple[int, ...]]:
    return [() if at is None else spec.tensors[at].dims for at in (*node.inputs, *node.outputs)]


def operations(spec: GraphSpec) -> int:
    """The multiplications and additions of the graph's convolutions and matrix products."""
    total = 0
    for node in spec.nodes:
        if roles := _CONVOLUTIONS.get(node.op):
            dims = dict(zip(roles, _dims(spec, node)))
            total += 2 * math.prod(dims["y"]) * math.prod(dims["w"][1:])
        elif node.op == "matmul":
            a, _, c = _dims(spec, node)
            total += 2 * math.prod(c) * a[-1]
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
    return sum(math.prod(tensor.dims) for tensor in spec.tensors) + operations(spec) / _OPERATIONS_AN_ELEMENT


def _splits(spec: GraphSpec, node: NodeSpec) -> Iterator[Split]:
    """Ways to slice a node's tensors. The caller drops those along which an output is summed."""
    dims = _dims(spec, node)
    if roles := _CONVOLUTIONS.get(node.op):
        x, w = dims[roles.index("x")], dims[roles.index("w")]
        ways = [(x[0], {"x": 0, "y": 0}), (groups := x[1] // w[1], {"x": 1, "w": 0, "y": 1})]
        if groups == 1:
            ways = [ways[0], (w[0], {"w": 0, "y": 1}), (w[1], {"x": 1, "w": 1})]
        yield from ((count, [axes.get(role) for role in roles]) for count, axes in ways)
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
            if axis not in node.attrs.get("axes", ()) and axis != node.attrs.get("axis"):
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

    def take(self, tensor: int, array: NDArray[Any]) -> NDArray[Any]:
        if (axis := self.axes[tensor]) is None:
            return array
        run = array.shape[axis] // self.count  # a group of a convolution has several channels
        return array[(slice(None),) * axis + ((self.kept[:, None] * run + np.arange(run)).ravel(),)]

    def shrink(self, spec: GraphSpec) -> GraphSpec:
        def dims(at: int) -> tuple[int, ...]:
            sizes = enumerate(spec.tensors[at].dims)
            return tuple(size // self.count * len(self.kept) if axis == self.axes[at] else size for axis, size in sizes)

        return replace(spec, tensors=tuple(replace(tensor, dims=dims(at)) for at, tensor in enumerate(spec.tensors)))


class SampledTrial(Trial):
    """Checks every element if that costs no more than `budget`, and otherwise as many slices as it allows."""

    def __init__(self, graph: Graph, budget: float = BUDGET, *, integers: bool = False) -> None:
        super().__init__(graph, integers=integers)
        # These only add products of their inputs. With random signs no partial sum nears 2^24, so none rounds.
        only_adds = [node.op for node in self._spec.nodes] in (["conv_wgrad"], ["prelu_backward"])
        self._is_exact = integers and only_adds
        self._cuts: list[_Cut] = []
        self._sample, rng = self._spec, np.random.default_rng(0)
        is_filter = self._spec.nodes[-1].op == "conv_wgrad"
        for axis, name in enumerate(("filters", "input channels") if is_filter else ("images", "channels")):
            count, axes = _split_graph(self._sample, axis)
            if (keep := max(_FEWEST, int(count * min(1.0, budget / _cost(self._sample))))) < count:
                between = 1 + rng.choice(count - 2, keep - 2, replace=False)
                sizes = (self._sample.tensors[at].dims[place] for at, place in axes.items() if place is not None)
                name = "groups" if max(sizes) > count else name
                self._cuts.append(_Cut(name, count, np.sort([0, *between, count - 1]), axes))
                self._sample = self._cuts[-1].shrink(self._sample)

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

    @functools.cached_property
    def _expected_sample(self) -> dict[Tensor, reference.Estimate]:
        inputs = {at: self._taken(self._tensors[at], x) for at, x in self._padded_inputs().items()}
        return self._estimated(self._sample, inputs)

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
