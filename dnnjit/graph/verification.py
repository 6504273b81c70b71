"""Run a graph on seeded data and compare every element with the reference.

    verdict = verify(graph)
    assert verdict.ok, verdict

A Trial holds the data apart from the run, for callers that execute the graph in their own way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from dnnjit import reference
from dnnjit._dtypes import DataType
from dnnjit._nibbles import pack_nibbles, unpack_nibbles
from dnnjit._spec import GraphSpec, Role, TensorSpec
from dnnjit.graph import attention_data, index_data
from dnnjit.graph.builder import Builder
from dnnjit.graph.lifecycle import Lifecycle
from dnnjit.graph.tensor import Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.reference._narrowing import evaluate_narrowly
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.handle import Handle

Array: TypeAlias = NDArray[Any]

_MARGIN = 64  # bytes on each side of a tensor, in which a stray access shows
_LOOSE = 2.0**-5  # of an element's size: a bound that is worth the time of narrowing it
_LEAST_MAGNITUDE = 2.0**-6
_LEAST_SCALE = 2.0**-8  # with the least magnitude, float16's least normal number

# Inputs that make no sense with a sign: by the name of their port, or the first of a pointwise mode.
_RANGES = {
    **dict.fromkeys(("variance", "inv_variance", "prev_running_variance"), (0.5, 1.5)),
    "dropout_scale": (1.0, 2.0),
    "epsilon": (1e-4, 1e-3),
    "momentum": (0.05, 0.2),
    **dict.fromkeys(("LOG", "SQRT", "RSQRT", "POW"), (0.125, 4.0)),
}


def _poison(dtype: DataType) -> int:
    return 0x80 if dtype.name.endswith("FNUZ") else 0xFF if dtype.is_float and not dtype.is_packed else 0xA5


class _Storage:
    """A tensor's elements among poison, which is NaN for floats, and no better aligned than was declared.

    A ragged one has `samples`: where each starts, and its length.
    """

    def __init__(self, spec: TensorSpec, samples: Sequence[tuple[int, int]] = ()) -> None:
        self._spec, self._poison, self._samples = spec, _poison(spec.dtype), samples
        self._bytes = np.full(spec.nbytes + 4 * _MARGIN, self._poison, np.uint8)
        self._start = _MARGIN + -self._bytes.ctypes.data % _MARGIN + (spec.alignment if spec.alignment < 16 else 0)
        self.array = self._view(self._bytes, spec.dtype.numpy)

    def _view(self, raw: Array, dtype: np.dtype[Any]) -> Array:
        return np.ndarray(self._spec.dims, dtype, raw, self._start, [s * dtype.itemsize for s in self._spec.strides])

    def _pieces(self, array: Array) -> Iterator[tuple[Any, Array]]:
        """The elements of an array like this one, each piece with its index in a padded tensor."""
        if not self._samples:
            yield ..., array
            return
        flat = as_strided(array.view(f"u{array.itemsize}"), [self._spec.span], [array.itemsize]).view(array.dtype)
        for sample, (start, length) in enumerate(self._samples):
            _, heads, _, features = array.shape
            piece = np.ndarray((heads, length, features), flat.dtype, flat, start * flat.itemsize, array.strides[1:])
            yield np.s_[sample, :, :length], piece

    def write(self, padded: ArrayLike) -> None:
        for index, piece in self._pieces(self.array):
            piece[...] = np.broadcast_to(padded, self._spec.dims)[index] if self._samples else padded

    def read(self, padding: ArrayLike = 0) -> Array:
        if not self._samples:
            return self.array
        padded = np.full(self._spec.dims, padding, np.float64)
        for index, piece in self._pieces(self.array):
            padded[index] = piece
        return padded

    def poison(self) -> None:
        self._bytes[:] = self._poison

    def strays(self) -> int:
        """How many bytes have been written that belong to no element."""
        changed = (self._bytes != self._poison).view(np.uint8)
        for _, piece in self._pieces(self._view(changed, np.dtype(f"u{self._spec.dtype.itemsize}"))):
            piece[...] = 0
        return int(np.count_nonzero(changed))


class _PackedStorage(_Storage):
    """Its array is the bytes."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec.as_bound)
        self._dtype = spec.dtype
        self._places = sum(at * step for at, step in zip(np.ix_(*map(range, spec.dims)), spec.strides))

    def write(self, padded: ArrayLike) -> None:
        elements = unpack_nibbles(self.array, self._dtype)
        elements[self._places] = padded
        self.array[...] = pack_nibbles(elements)

    def read(self, padding: ArrayLike = 0) -> Array:
        elements: Array = unpack_nibbles(self.array, self._dtype)[self._places]
        return elements


def _storage(spec: TensorSpec, samples: Sequence[tuple[int, int]]) -> _Storage:
    return _PackedStorage(spec) if spec.dtype.is_packed else _Storage(spec, samples)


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
    are exact in any order. `given` sets the values of some inputs, those of a ragged one as if it were padded.
    """

    def __init__(
        self, graph: Builder, *, seed: int = 0, integers: bool = False, given: Mapping[Tensor, ArrayLike] | None = None
    ) -> None:
        resolved = graph._resolved()
        self._spec, self._tensors = resolved.spec, resolved.tensors
        values = {at: given[tensor] for at, tensor in enumerate(self._tensors) if given and tensor in given}
        drawn = attention_data.drawn(self._spec, values, np.random.default_rng(seed))
        drawn = index_data.drawn(self._spec, np.random.default_rng(seed)) | drawn
        is_open, values = set(range(len(self._tensors))) - values.keys(), drawn | values
        samples = attention_data.samples(self._spec, values)
        self._sources: dict[Tensor, _Storage] = {}
        self._storage: dict[Tensor, _Storage] = {}
        ranges, scales = _ranges(self._spec), _scales(self._spec)
        for at, tensor in enumerate(self._tensors):
            spec = resolved[tensor]
            if spec.role is Role.OUTPUT:
                self._storage[tensor] = _storage(spec, samples.get(at, ()))
            elif spec.role in (Role.INPUT, Role.BY_VALUE):
                source = self._sources[tensor] = _storage(spec, samples.get(at, ()))
                rng = np.random.default_rng([seed, at])
                source.write(values[at] if at in values else _draw(rng, spec, integers, ranges.get(at), scales.get(at)))
        self.inputs = {tensor: source.array for tensor, source in self._sources.items()}
        self.outputs = {tensor: storage.array for tensor, storage in self._storage.items()}
        self._run_forward(is_open)

    def _padded_inputs(self) -> dict[int, Array]:
        return {at: self._sources[x].read() for at, x in enumerate(self._tensors) if x in self._sources}

    def _run_forward(self, is_open: Collection[int]) -> None:
        """Give a lone backward pass of attention what its forward pass would have left."""
        for forward in attention_data.forward_passes(self._spec, is_open):
            for at, y in reference.evaluate(forward, self._padded_inputs()).items():
                self._sources[self._tensors[at]].write(y.value)

    @property
    def pack(self) -> dict[Any, Any]:
        """What `execute` takes."""
        return {**self.inputs, **self.outputs}

    @functools.cached_property
    def expected(self) -> dict[Tensor, reference.Estimate]:
        """The reference's results, worked out on first use."""
        return self._estimated(self._spec, self._padded_inputs())

    def _estimated(self, spec: GraphSpec, inputs: Mapping[int, Array]) -> dict[Tensor, reference.Estimate]:
        return {self._tensors[at]: y for at, y in estimates(spec, inputs).items()}

    def reset(self) -> None:
        """Poison the outputs again, so that one run's results cannot pass for the next one's."""
        for storage in self._storage.values():
            storage.poison()

    def result(self, tensor: Tensor) -> Array:
        """What an output now holds. A ragged one is padded as attention would pad it."""
        array = self._storage[tensor].read(attention_data.padding(self._spec, self._tensors.index(tensor)))
        return array.view(np.uint8) if array.dtype == bool else array

    def check(self) -> Verdict:
        """Judge what the outputs now hold."""
        comparisons = {tensor: self._compared(tensor, self.result(tensor)) for tensor in self.outputs}
        return Verdict(comparisons, {t: count for t, storage in self._storage.items() if (count := storage.strays())})

    def _compared(self, tensor: Tensor, actual: Array) -> reference.Comparison:
        return reference.compare(actual, self.expected[tensor])


def uploaded(pack: Mapping[Tensor, Array], handle: Handle, into: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """A pack with the same contents in device memory: new buffers, or those of a pack that this gave before."""
    buffers = {t: into[t] if into else Buffer.like(t, handle) for t in pack if not t.get_is_pass_by_value()}
    for tensor, buffer in buffers.items():
        buffer.host()[...] = pack[tensor]
        buffer.mark_host_modified()
        buffer.device()
    return {**pack, **buffers}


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
    ranges: dict[int | None, tuple[float, float]] = {}
    for node in spec.nodes:
        names = [node.attrs["mode"]] if node.op == "pointwise" else [port.name for port in OPERATIONS[node.op].inputs]
        ranges |= {at: _RANGES[name] for at, name in zip(node.inputs, names) if name in _RANGES}
    return ranges


def _scales(spec: GraphSpec) -> dict[int | None, float]:
    """Weights shrink as sums grow long, so that results stay where activations bend and float16 does not overflow."""
    scales: dict[int | None, float] = {}
    for node in spec.nodes:
        if (
            node.op in ("conv_fprop", "conv_dgrad", "matmul", "moe_grouped_matmul")
            and (weights := node.inputs[1]) is not None
        ):
            dims = spec.tensors[weights].dims
            terms = dims[-2] if "matmul" in node.op else math.prod(dims) // dims[node.op == "conv_dgrad"]
            scales[weights] = max(_LEAST_SCALE, min(1.0, 3 / math.sqrt(terms)))
    return scales


def _draw(
    rng: np.random.Generator, spec: TensorSpec, integers: bool, limits: tuple[float, float] | None, scale: float | None
) -> Array:
    if spec.dtype is DataType.BOOLEAN:
        return rng.integers(0, 2, spec.dims, np.int8)
    if spec.dtype is DataType.FP8_E8M0:
        return np.asarray(2.0 ** rng.integers(0 if integers else -4, 2, spec.dims))
    if spec.dtype.is_packed:
        codes = rng.integers(int(spec.dtype.least), int(spec.dtype.greatest), spec.dims, np.int8, True)
        return np.asarray(codes / rng.integers(1, 3, spec.dims)) if spec.dtype.is_float and not integers else codes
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
