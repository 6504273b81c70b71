"""Which of a graph's sizes are left to run time, and which member of its family of kernels serves them."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dnnjit._spec import GraphSpec, Role, TensorSpec
from dnnjit.compiler.symbols import SymbolicSizes
from dnnjit.ir import layouts
from dnnjit.ir.index import Index, Size, product
from dnnjit.ir.value import Value, packed_strides

# A constant, a run-time size's name, or a product: a constant and then names.
Dim: TypeAlias = int | str | tuple[int | str, ...]

_ROW_MULTIPLE = 8  # elements in the widest access to a 16-bit tensor
_LARGE = 2**14  # pixels in a batch, from which large tiles fill a GPU
_TYPICAL_PIXELS = {False: 2**10, True: 2**16}
_SIDES = (64, 128, 4096)  # the least typical length of a named size, and the greatest if small and if large
_SIDE_BY_CHANNELS, _SHORTEST_SIDE = 4096, 8  # of a typical image within a network
_WIDE = 2**29  # elements, from which 32-bit offsets are not sure to be enough


@dataclass(frozen=True)
class Variant:
    """All that a kernel with run-time sizes may assume of them."""

    is_large: bool = False
    has_whole_rows: bool = False  # each run-time size that is contiguous in memory is a multiple of 8
    is_wide: bool = False


def _factors(dim: Dim) -> tuple[int | str, ...]:
    return dim if isinstance(dim, tuple) else (dim,)


def _names(dims: Sequence[Dim]) -> list[str]:
    return [x for dim in dims for x in _factors(dim) if isinstance(x, str)]


def _at(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, tuple):
        return math.prod(_at(factor, sizes) for factor in dim)
    return sizes[dim] if isinstance(dim, str) else dim


class Family:
    """The graphs that share kernels with this one: itself alone, unless shapes are dynamic."""

    def __init__(self, spec: GraphSpec, is_dynamic: bool, has_products: bool = True) -> None:
        """Without `has_products`, the sizes that a reshape merges or splits are constant."""
        self.spec = spec
        self._dims: list[tuple[Dim, ...]] = [tensor.dims for tensor in spec.tensors]
        self._strides: list[tuple[int | str, ...] | None] = [tensor.strides for tensor in spec.tensors]
        self._sizes: dict[str, int] = {}
        self._rows: set[str] = set()
        self.key = spec.key
        if is_dynamic or spec.named:
            self._name_sizes(SymbolicSizes(spec, has_products))

    @property
    def is_dynamic(self) -> bool:
        return bool(self._sizes)

    @property
    def has_products(self) -> bool:
        return any(isinstance(dim, tuple) for dims in self._dims for dim in dims)

    def _name(self, size: int) -> str:
        self._sizes[name := f"size{len(self._sizes)}"] = size
        return name

    def _name_sizes(self, symbolic: SymbolicSizes) -> None:
        names: dict[int, str] = {}  # by the symbol's id

        def named(size: int) -> Dim:
            varying = symbolic.varying(size)
            for symbol in varying:
                names[id(symbol)] = names.get(id(symbol)) or self._name(int(symbol))
            constant, factors = size // math.prod(varying), [names[id(symbol)] for symbol in varying]
            return (
                constant if not factors else factors[0] if (constant, len(factors)) == (1, 1) else (constant, *factors)
            )

        described = []
        for at, tensor in enumerate(self.spec.tensors):
            dims = self._dims[at] = tuple(map(named, symbolic.dims[at]))
            if dims != tensor.dims:
                if not self.spec.named:  # or a model would stall at its first length of each kind
                    self._rows.update(d for d, step in zip(dims, tensor.strides) if isinstance(d, str) and step == 1)
                is_packed = layouts.is_packed(tensor.dims, tensor.strides)
                self._strides[at] = None if is_packed else tuple(self._name(s) if s > 1 else s for s in tensor.strides)
            layout = (self._strides[at], layouts.order_of(tensor.dims, tensor.strides))
            described.append((tensor.role.value, tensor.dtype.value, dims, layout, tensor.alignment, tensor.value))
        if self._sizes:
            facts = (
                described,
                GraphSpec((), self.spec.nodes).key,
                *self.spec.ragged,
                *["named"] * bool(self.spec.named),
            )
            self.key = hashlib.sha256(repr(facts).encode()).hexdigest()

    @functools.cached_property
    def _shapes(self) -> dict[int, list[str]]:
        """For one tensor of each distinct shape and layout, its run-time sizes."""
        distinct = {shape: at for at, shape in reversed(list(enumerate(zip(self._dims, self._strides))))}
        found = {at: _names(self._dims[at]) for at in sorted(distinct.values())}
        # A mask's square says nothing of how many tokens there are.
        return {at: list(dict.fromkeys(names)) for at, names in found.items()} if self.spec.named else found

    @functools.cached_property
    def likes(self) -> list[int]:
        """For each tensor, the first that is the same at all sizes. Work on a new shape is done once for those."""
        first: dict[object, int] = {}
        return [first.setdefault(x, at) for at, x in enumerate(zip(self.spec.tensors, self._dims, self._strides))]

    def varies(self, at: int) -> bool:
        return self._dims[at] != self.spec.tensors[at].dims

    def tensor(self, at: int, sizes: Mapping[str, int]) -> TensorSpec:
        """As it is at other sizes."""
        own, strides = self.spec.tensors[at], self._strides[at]
        if not self.varies(at):
            return own
        dims = tuple([_at(dim, sizes) for dim in self._dims[at]])
        if strides is None:
            strides = layouts.packed(dims, layouts.order_of(own.dims, own.strides))
        steps = tuple([1 if dim == 1 else _at(stride, sizes) for dim, stride in zip(dims, strides)])
        return TensorSpec(own.role, own.dtype, dims, steps, own.alignment, own.value, own.ragged_offset)

    @functools.cached_property
    def _named(self) -> set[tuple[int | None, int, Dim]]:
        """Each size that was declared: its name's number, its value in this graph, and what it has become."""
        return {
            triple for at, names in self.spec.named for triple in zip(names, self.spec.tensors[at].dims, self._dims[at])
        }

    def resized(self, named: Sequence[int], strides: Mapping[int, Sequence[int]]) -> dict[str, int] | None:
        """The sizes of the member that has these named sizes, and some tensors these strides. None if there is none.

        The caller vouches that they suit every operation, and that no attribute or constant depends on them.
        """
        sizes = {dim: named[name] for name, _, dim in self._named if name is not None and isinstance(dim, str)}
        distinct = {(self.likes[at], tuple(given)) for at, given in strides.items()}
        for at, given in distinct:
            sizes |= {name: step for name, step in zip(self._strides[at] or (), given) if isinstance(name, str)}
        if len(sizes) < len(self._sizes) or min([1, *named, *sizes.values()]) < 1:
            return None
        if any(_at(dim, sizes) != (own if name is None else named[name]) for name, own, dim in self._named):
            return None
        for at, given in distinct:
            tensor = self.tensor(at, sizes)
            if any(dim > 1 and step != wanted for dim, step, wanted in zip(tensor.dims, given, tensor.strides)):
                return None
        return sizes

    def variant(self, is_gpu: bool, sizes: Mapping[str, int] | None = None) -> Variant:
        if not self.is_dynamic or (self.spec.named and not is_gpu):
            return Variant()
        sizes = sizes or self._sizes
        pixels = max(math.prod(sizes[name] for name in names) for names in self._shapes.values())
        tensors = (self.tensor(at, sizes) for at in self._shapes)
        elements = max(max(tensor.span, math.prod(tensor.dims)) for tensor in tensors)
        whole = bool(self._rows) and all(sizes[name] % _ROW_MULTIPLE == 0 for name in self._rows)
        is_large = pixels >= _LARGE or not is_gpu or bool(self.spec.named and elements >= _WIDE)
        return Variant(is_large, whole and is_gpu, elements >= _WIDE)

    def variants(self, is_gpu: bool) -> list[Variant]:
        """This graph's own, and those that other sizes can need: without names, only sizes short of 2^29 elements."""
        own = self.variant(is_gpu)
        if self.spec.named and self.is_dynamic and is_gpu:
            return list(dict.fromkeys([own, Variant(), Variant(True), Variant(True, is_wide=True)]))
        if not (self.is_dynamic and is_gpu):
            return list(dict.fromkeys([own, Variant(own.is_large)]))
        others = (Variant(large, whole and bool(self._rows)) for large in (False, True) for whole in (False, True))
        return list(dict.fromkeys([own, *others]))

    def _unit(self, name: str, variant: Variant) -> int:
        return _ROW_MULTIPLE if variant.has_whole_rows and name in self._rows else 1

    def sizes(self, variant: Variant) -> dict[str, int]:
        """The value of each symbol for this graph."""
        return {name: size // self._unit(name, variant) for name, size in self._sizes.items()}

    def _image_sides(self, longest: int) -> dict[int | str, int]:
        """A network widens its images as it shrinks them, so the sides of those with many channels are short."""
        found: dict[int | str, int] = {}
        for dims in (self._dims[node.inputs[0] or 0] for node in self.spec.nodes if node.op == "conv_fprop"):
            if len(dims) > 3 and isinstance(channels := dims[1], int):
                side = min(longest, max(_SHORTEST_SIDE, _SIDE_BY_CHANNELS // channels))
                found |= {name: max(side, found.get(name, 0)) for name in _names(dims[2:])}
        return found

    def values(self, variant: Variant) -> list[Value]:
        """The tensors, with symbols whose hints depend on the variant alone, so that the source does too."""
        batches = {x for dims in self._dims if len(dims) > 2 for x in _factors(dims[0])}
        if self.spec.named:  # where a batch is 1, tokens take its place in some tensors
            batches = {x for dims in self._dims for x in _factors(dims[0])}
            batches -= {x for dims in self._dims if len(dims) > 2 for x in _names(dims[1:])}
        most = max(self._shapes.values(), key=len)
        pixels = _TYPICAL_PIXELS[variant.is_large] // (4 if batches.intersection(most) else 1)
        side = round(pixels ** (1 / max(1, len(set(most) - batches))))
        side = min(max(side, _SIDES[0]), _SIDES[1 + variant.is_large]) if self.spec.named else side

        sides = self._image_sides(side) if self.spec.named and not variant.is_large else {}

        def symbol(size: int | str, hint: int) -> Index:
            if isinstance(size, int):
                return Index.of(size)
            return Size(size, max(1, hint // self._unit(size, variant))).index * self._unit(size, variant)

        def value(at: int, tensor: TensorSpec) -> Value:
            dims = tuple(
                product(symbol(x, 4 if x in batches else sides.get(x, side)) for x in _factors(dim))
                for dim in self._dims[at]
            )
            strides = self._strides[at]
            if strides == tensor.strides:
                laid_out = tuple(map(Index.of, tensor.strides))
            else:
                laid_out = packed_strides(dims, layouts.order_of(tensor.dims, tensor.strides))
                if strides is not None:
                    laid_out = tuple(symbol(stride, 2 * like.hint) for stride, like in zip(strides, laid_out))
            position = None if tensor.role is Role.VIRTUAL else at
            return Value(tensor.dtype, dims, laid_out, tensor.role, tensor.alignment, position)

        return list(itertools.starmap(value, enumerate(self.spec.tensors)))
