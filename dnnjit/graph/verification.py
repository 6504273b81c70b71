"""Run a graph on seeded data and compare every element with the reference.

    verdict = verify(graph)
    assert verdict.ok, verdict

A Trial holds the data apart from the run, for callers that execute the graph in their own way.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dnnjit import reference
from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, Role, TensorSpec
from dnnjit.graph.builder import Builder
from dnnjit.graph.lifecycle import Lifecycle
from dnnjit.graph.tensor import Tensor
from dnnjit.reference._narrowing import evaluate_narrowly

Array: TypeAlias = NDArray[Any]

_MARGIN = 64  # bytes on each side of a tensor, in which a stray access shows
_LOOSE = 2.0**-5  # of an element's size: a bound that is worth the time of narrowing it
_LEAST_MAGNITUDE = 2.0**-6
_LEAST_SCALE = 2.0**-8  # with the least magnitude, float16's least normal number

# Inputs that make no sense with a sign, by operation or pointwise mode and place.
_POSITIVE, _EPSILON, _MOMENTUM = (0.5, 1.5), (1e-4, 1e-3), (0.05, 0.2)
_RANGES: dict[str, dict[int, tuple[float, float]]] = {
    "batchnorm": {4: _POSITIVE, 5: _EPSILON, 6: _MOMENTUM},
    "batchnorm_inference": {2: _POSITIVE},
    "batchnorm_inference_variance_ext": {2: _POSITIVE, 5: _EPSILON},
    "batchnorm_backward": {4: _POSITIVE, 5: _EPSILON},
    **{op: {3: _EPSILON} for op in ("layernorm", "instancenorm", "rmsnorm")},
    **{op: {4: _POSITIVE} for op in ("layernorm_backward", "instancenorm_backward")},
    "rmsnorm_backward": {3: _POSITIVE},
    **{mode: {0: (0.125, 4.0)} for mode in ("LOG", "SQRT", "RSQRT", "POW")},
}


class _Storage:
    """A tensor's elements among poison, which is NaN for floats, and no better aligned than was declared."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec, self._poison = spec, 0xFF if spec.dtype.is_float else 0xA5
        self._bytes = np.full(spec.nbytes + 4 * _MARGIN, self._poison, np.uint8)
        self._start = _MARGIN + -self._bytes.ctypes.data % _MARGIN + (spec.alignment if spec.alignment < 16 else 0)
        self.array = self._view(self._bytes, spec.dtype.numpy)

    def _view(self, raw: Array, dtype: np.dtype[Any]) -> Array:
        return np.ndarray(self._spec.dims, dtype, raw, self._start, [s * dtype.itemsize for s in self._spec.strides])

    def poison(self) -> None:
        self._bytes[:] = self._poison

    def strays(self) -> int:
        """How many bytes have been written that belong to no element."""
        changed = (self._bytes != self._poison).view(np.uint8)
        self._view(changed, np.dtype(f"u{self._spec.dtype.itemsize}"))[...] = 0
        return int(np.count_nonzero(changed))


@dataclass(frozen=True)
class Verdict:
    """Exactly one of `ok`, `is_wrong` and `is_inconclusive` holds."""

    comparisons: Mapping[Tensor, reference.Comparison]  # for each output
    strays: Mapping[Tensor, int]  # bytes written between or around an output's elements, where there are any

    @property
    def ok(self) -> bool:
        return not self.is_wrong and not self.is_inconclusive

    @property
    def is_wrong(self) -> bool:
        return not all(self.comparisons.values()) or bool(self.strays)

    @property
    def is_inconclusive(self) -> bool:
        """No fault was found, but some output's bounds are too wide to have shown one."""
        return not self.is_wrong and any(comparison.weakness for comparison in self.comparisons.values())

    @property
    def worst(self) -> float:
        """The largest error, as a share of what was allowed."""
        return max(comparison.worst for comparison in self.comparisons.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        results = self.comparisons.items()
        lines = [f"{tensor}: {result}" for tensor, result in results if self.ok or not result.ok or result.weakness]
        lines += [f"{tensor}: {count} bytes were written outside its elements" for tensor, count in self.strays.items()]
        return "; ".join(lines)


class Trial:
    """Host arrays for every input and output of a graph, laid out with the declared strides.

    Inputs are signed, unless an operation needs otherwise. With `integers` they are small whole numbers, whose sums
    are exact in any order. `given` sets the values of some inputs.
    """

    def __init__(
        self, graph: Builder, *, seed: int = 0, integers: bool = False, given: Mapping[Tensor, ArrayLike] | None = None
    ) -> None:
        resolved = graph._resolved()
        self._spec, self._tensors = resolved.spec, resolved.tensors
        self._storage: dict[Tensor, _Storage] = {}
        self._expected: dict[Tensor, reference.Estimate] = {}
        self.inputs: dict[Tensor, Array] = {}
        ranges, scales = _ranges(self._spec), _scales(self._spec)
        for at, tensor in enumerate(self._tensors):
            spec = resolved[tensor]
            if spec.role is Role.OUTPUT:
                self._storage[tensor] = _Storage(spec)
            elif spec.role in (Role.INPUT, Role.BY_VALUE):
                array = self.inputs[tensor] = _Storage(spec).array
                if given and tensor in given:
                    array[...] = given[tensor]
                else:
                    array[...] = _draw(
                        np.random.default_rng([seed, at]), spec, integers, ranges.get(at), scales.get(at)
                    )
        self.outputs = {tensor: storage.array for tensor, storage in self._storage.items()}

    @property
    def pack(self) -> dict[Any, Any]:
        """What `execute` takes."""
        return {**self.inputs, **self.outputs}

    @property
    def expected(self) -> dict[Tensor, reference.Estimate]:
        """The reference's results, worked out on first use."""
        if not self._expected:
            inputs = {at: self.inputs[tensor] for at, tensor in enumerate(self._tensors) if tensor in self.inputs}
            self._expected = {self._tensors[at]: y for at, y in estimates(self._spec, inputs).items()}
        return self._expected

    def reset(self) -> None:
        """Poison the outputs again, so that one run's results cannot pass for the next one's."""
        for storage in self._storage.values():
            storage.poison()

    def check(self) -> Verdict:
        """Judge what the outputs now hold."""
        comparisons = {
            tensor: reference.compare(array.view(np.uint8) if array.dtype == bool else array, self.expected[tensor])
            for tensor, array in self.outputs.items()
        }
        return Verdict(comparisons, {t: count for t, storage in self._storage.items() if (count := storage.strays())})


def verify(
    graph: Lifecycle, *, seed: int = 0, integers: bool = False, given: Mapping[Tensor, ArrayLike] | None = None
) -> Verdict:
    """Build the graph if need be, execute it once on a Trial's data, and judge the outputs."""
    trial = Trial(graph, seed=seed, integers=integers, given=given)
    graph.build()
    graph.execute(trial.pack)
    return trial.check()


def estimates(spec: GraphSpec, inputs: Mapping[int, ArrayLike]) -> dict[int, reference.Estimate]:
    """The reference's results, with the worst case's bounds wherever those are tight."""
    found = reference.evaluate(spec, inputs)
    if len(spec.nodes) > 1 and (loose := [at for at, y in found.items() if y.weakness or y.is_wider_than(_LOOSE)]):
        found |= {at: narrow for at, narrow in evaluate_narrowly(spec, inputs).items() if at in loose}
    return found


def _ranges(spec: GraphSpec) -> dict[int | None, tuple[float, float]]:
    return {
        node.inputs[place]: limits
        for node in spec.nodes
        for place, limits in _RANGES.get(node.attrs["mode"] if node.op == "pointwise" else node.op, {}).items()
    }


def _scales(spec: GraphSpec) -> dict[int | None, float]:
    """Weights shrink as sums grow long, so that results stay where activations bend and float16 does not overflow."""
    scales: dict[int | None, float] = {}
    for node in spec.nodes:
        if node.op in ("conv_fprop", "conv_dgrad", "matmul") and (weights := node.inputs[1]) is not None:
            dims = spec.tensors[weights].dims
            terms = dims[-2] if node.op == "matmul" else math.prod(dims) // dims[node.op == "conv_dgrad"]
            scales[weights] = max(_LEAST_SCALE, min(1.0, 3 / math.sqrt(terms)))
    return scales


def _draw(
    rng: np.random.Generator, spec: TensorSpec, integers: bool, limits: tuple[float, float] | None, scale: float | None
) -> Array:
    if spec.dtype is DataType.BOOLEAN:
        return rng.integers(0, 2, spec.dims, np.int8)
    if not spec.dtype.is_float:
        reach = 3 if integers else 127
        least = 1 if limits else 0 if spec.dtype is DataType.UINT8 else -reach
        return rng.integers(least, 2 * reach if spec.dtype is DataType.UINT8 else reach, spec.dims, np.int16, True)
    if limits:
        return rng.uniform(*limits, spec.dims)
    if integers:
        return rng.integers(-3, 4, spec.dims, np.int8)
    x: Array = rng.random(spec.dims, np.float64 if spec.dtype is DataType.DOUBLE else np.float32)
    x -= 0.5
    x *= 2 - 2 * _LEAST_MAGNITUDE
    x += np.copysign(_LEAST_MAGNITUDE, x)
    return x * scale if scale else x
