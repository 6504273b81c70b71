"""A model's inputs: checking feeds against them, and the symbols that their open dimensions become."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.sizes import symbol
from dnnjit.frontends.onnx.algebra.types import from_code, held_as, is_float, type_name
from dnnjit.frontends.onnx.algebra.values import placeholder
from dnnjit.frontends.onnx.files.model import Model
from dnnjit.frontends.onnx.stages import Point, Program, State, Symbols
from dnnjit.frontends.shared.callers import is_array
from dnnjit.runtime import arrays

# Stand-ins differ from each other and from usual constants. Images are often halved five times.
_BATCH, _LENGTHS = 7, (37, 41, 43, 47)
_SIDES = (352, 416, 544)


class Port(NamedTuple):
    """An input or an output, as ONNX Runtime's NodeArg describes it."""

    name: str
    type: str
    shape: list[int | str | None]


class Input:
    def __init__(self, proto: onnx.ValueInfoProto, slot: str) -> None:
        self.slot = slot
        self.port, tensor = described(proto), proto.type.tensor_type
        self.name, self.dtype, self.has_rank = proto.name, from_code(tensor.elem_type), tensor.HasField("shape")

    def check_shape(self, dims: Sequence[int]) -> None:
        shape = self.port.shape
        if self.has_rank and len(dims) != len(shape):
            raise GraphError(
                f"the input {self.name!r} has rank {len(shape)}, {shape}, but was given rank {len(dims)}, {list(dims)}"
            )
        for axis, (wanted, given) in enumerate(zip(shape, dims)):
            if isinstance(wanted, int) and wanted != given:
                raise GraphError(f"axis {axis} of the input {self.name!r} has the size {wanted}, but was given {given}")

    def accepted(self, given: Any) -> tuple[Any, tuple[int, ...]]:
        """An array that kernels can read, and its dimensions."""
        if isinstance(given, list | tuple):
            try:
                given = np.array(given, self.dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise GraphError(
                    f"the input {self.name!r} was given a list that is no {self.dtype} array: {error}"
                ) from None
        if isinstance(given, np.ndarray | np.generic):
            kind: type = type(given)
            arrays.check_plain(kind)
            dtype, dims = given.dtype, given.shape
            given = np.asarray(given, held_as(self.dtype).numpy, order="C") if dtype == self.dtype else given
        elif is_array(given) or hasattr(given, "_description"):
            given = given.detach().contiguous() if arrays.is_torch(given) else given
            dtype, dims = (array := arrays.describe(given)).dtype.numpy, array.dims
        else:
            raise GraphError(f"the input {self.name!r} takes an array, not a {type(given).__name__}")
        if dtype != self.dtype:
            raise GraphError(f"the input {self.name!r} has the type {self.dtype}, but was given {dtype}")
        return given, dims


def inputs_of(model: Model) -> list[Input]:
    return [Input(proto, f"input {at}") for at, proto in enumerate(model.proto.graph.input)]


def described(proto: onnx.ValueInfoProto) -> Port:
    tensor = proto.type.tensor_type
    shape = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in tensor.shape.dim
    ]
    return Port(proto.name, f"tensor({type_name(tensor.elem_type)})", shape)


# The inputs that are fed, with a constant or a symbol for each axis.
Layout = tuple[tuple[Input, tuple[int | str, ...]], ...]


def laid_out(shapes: Sequence[tuple[Input, Sequence[Any]]]) -> tuple[Layout, Symbols]:
    """Axes of one name share a symbol as long as their sizes agree, which ONNX Runtime does not insist on."""
    names: dict[object, str] = {}
    layout, symbols = [], {}
    for given, dims in shapes:
        own: list[int | str] = []
        for axis, (wanted, size) in enumerate(itertools.zip_longest(given.port.shape, dims)):
            if not isinstance(wanted, int):
                wanted = names.setdefault((wanted or (given, axis), size), f"n{len(names)}")
                symbols[wanted] = size
            own.append(wanted)
        layout.append((given, tuple(own)))
    return tuple(layout), symbols


class Entry(Point):
    """The point at which a model starts."""

    def __init__(self, program: Program, layout: Layout) -> None:
        self.layout = layout
        axes = [
            (x.dtype, len(dims), axis, dim)
            for x, dims in layout
            for axis, dim in enumerate(dims)
            if isinstance(dim, str)
        ]
        super().__init__(program, State(0, {}, {}), {}, list(dict.fromkeys(name for *_, name in axes)), "start")
        lengths, sides = itertools.cycle(_LENGTHS), itertools.cycle(_SIDES)
        is_side = {name for x, dims in layout if len(dims) > 3 and not isinstance(dims[-1], int) for name in dims[2:]}
        self.batches = {name for _, _, axis, name in axes if not axis}
        self.stand_ins = {
            x: _BATCH if x in self.batches else next(sides if x in is_side else lengths) for x in self.fresh
        }
        # With one token, or one image, there is so little work for each weight that other kernels are faster.
        self.rows = [x for x in self.fresh if any(name == x and rank in (2, 3) for _, rank, _, name in axes)]
        self.tokens = {
            name for dtype, rank, axis, name in axes if name in self.rows and (axis or (rank == 2 and is_float(dtype)))
        }
        if not self.rows:
            self.rows = [x for x in self.fresh if x in self.batches]
            self.tokens = set(self.rows)
        # The lengths of kept keys and values, which start at 0.
        self.caches = [x for x in self.fresh if x not in (*self.rows, *self.batches, *is_side)]

    def state(self, constant: Symbols) -> State:
        values = {
            x.name: placeholder(
                x.slot, [constant.get(d, symbol(d)) if isinstance(d, str) else d for d in dims], x.dtype
            )
            for x, dims in self.layout
        }
        return State(0, values, {})

    def constant_choices(self, symbols: Symbols) -> Iterator[Symbols]:
        zeros, ones = ({name: size for name in self.fresh if symbols[name] == size} for size in (0, 1))
        if self.tokens & ones.keys():
            yield zeros | {name: 1 for name in self.rows if name in ones}
        yield zeros
        if ones:
            yield zeros | ones
