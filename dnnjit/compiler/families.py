"""Which of a graph's sizes are left to run time, and which member of its family of kernels serves them."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator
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
_WIDE = 2**29  # elements, from which 32-bit offsets are not sure to be enough


@dataclass(frozen=True)
class Variant:
    """All that a kernel with run-time sizes may assume of them."""

    is_large: bool = False
    has_whole_rows: bool = False  # each run-time size that is contiguous in memory is a multiple of 8
    is_wide: bool = False


def _factors(dim: Dim) -> tuple[int | str, ...]:
    return dim if isinstance(dim, tuple) else (dim,)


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
        if is_dynamic:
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
                self._rows.update(d for d, stride in zip(dims, tensor.strides) if isinstance(d, str) and stride == 1)
                is_packed = layouts.is_packed(tensor.dims, tensor.strides)
                self._strides[at] = None if is_packed else tuple(self._name(s) if s > 1 else s for s in tensor.strides)
            layout = (self._strides[at], layouts.order_of(tensor.dims, tensor.strides))
            described.append((tensor.role.value, tensor.dtype.value, dims, layout, tensor.alignment, tensor.value))
        if self._sizes:
            facts = (described, GraphSpec((), self.spec.nodes).key, *self.spec.ragged)
            self.key = hashlib.sha256(repr(facts).encode()).hexdigest()

    def _run_time_dims(self) -> Iterator[list[str]]:
        return ([x for dim in dims for x in _factors(dim) if isinstance(x, str)] for dims in self._dims)

    def variant(self, is_gpu: bool) -> Variant:
        if not self.is_dynamic:
            return Variant()
        pixels = max(math.prod(self._sizes[name] for name in names) for names in self._run_time_dims())
        elements = max(
            max(tensor.nbytes // tensor.dtype.itemsize, math.prod(tensor.dims)) for tensor in self.spec.tensors
        )
        whole = bool(self._rows) and all(self._sizes[name] % _ROW_MULTIPLE == 0 for name in self._rows)
        return Variant(pixels >= _LARGE or not is_gpu, whole and is_gpu, elements >= _WIDE)

    def variants(self, is_gpu: bool) -> list[Variant]:
        """Those that sizes short of 2^29 elements can need, and this graph's own."""
        own = self.variant(is_gpu)
        if not (self.is_dynamic and is_gpu):
            return list(dict.fromkeys([own, Variant(own.is_large)]))
        others = (Variant(large, whole and bool(self._rows)) for large in (False, True) for whole in (False, True))
        return list(dict.fromkeys([own, *others]))

    def _unit(self, name: str, variant: Variant) -> int:
        return _ROW_MULTIPLE if variant.has_whole_rows and name in self._rows else 1

    def sizes(self, variant: Variant) -> dict[str, int]:
        """The value of each symbol for this graph."""
        return {name: size // self._unit(name, variant) for name, size in self._sizes.items()}

    def values(self, variant: Variant) -> list[Value]:
        """The tensors, with symbols whose hints depend on the variant alone, so that the source does too."""
        batches = {x for dims in self._dims if len(dims) > 2 for x in _factors(dims[0])}
        most = max(self._run_time_dims(), key=len)
        pixels = _TYPICAL_PIXELS[variant.is_large] // (4 if batches.intersection(most) else 1)
        side = round(pixels ** (1 / max(1, len(set(most) - batches))))

        def symbol(size: int | str, hint: int) -> Index:
            if isinstance(size, int):
                return Index.of(size)
            return Size(size, max(1, hint // self._unit(size, variant))).index * self._unit(size, variant)

        def value(at: int, tensor: TensorSpec) -> Value:
            dims = tuple(
                product(symbol(x, 4 if x in batches else side) for x in _factors(dim)) for dim in self._dims[at]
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
