"""Reading and writing elements at indices that are data.

`gather` and `scatter` have an index for each element, and `take` and `put` one for each slice. In either pair, the
*selection* is the tensor that the first gives and the second takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import GraphSpec, NodeSpec, TensorSpec
from dnnjit.ir.index import Index, Var
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import integers
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T
from dnnjit.operations.indexing import lowering
from dnnjit.operations.json_form import Json, Reading, attributes
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

_MOST_AXES = 8
# For each operation, the place of its first index among its inputs. Any further inputs are indices too.
_FIRST_INDEX = {"gather": 1, "take": 1, "scatter": 2, "scatter_add": 2, "put": 2, "put_add": 2}


def indexed_axes(spec: GraphSpec, node: NodeSpec) -> list[tuple[int, int]]:
    """The position of each of a node's tensors of indices, with the size of the axis that it indexes."""
    if node.op not in _FIRST_INDEX:
        return []
    present = [at for at in node.inputs if at is not None]
    return list(zip(present[_FIRST_INDEX[node.op] :], spec.tensors[present[0]].dims[node.attrs["axis"] :]))


def _elements_shape(node: Shapes) -> Dims:
    x, index = node.inputs[0], node.inputs[-1]
    axis = node.axis(len(x))
    if len(index) != len(x) or any(own > size for at, (own, size) in enumerate(zip(index, x)) if at != axis):
        node.fail(f"{node.show(-1)} must have the rank of {node.show(0)}, and be no larger except along axis {axis}")
    return index


def _slices_shape(node: Shapes, first: int) -> Dims:
    x, indices = node.inputs[0], node.inputs[first:]
    axis, shared = node.axis(len(x)), node.broadcast(*indices)
    if shared is None:
        node.fail(" and ".join(map(node.show, range(first, len(node.inputs)))) + " do not broadcast")
    if axis + len(indices) > len(x):
        node.fail(f"{node.show(0)} has no {len(indices)} axes from axis {axis} on")
    if len(dims := x[:axis] + shared + x[axis + len(indices) :]) > _MOST_AXES:
        node.fail(f"its selection {list(dims)} would have more than {_MOST_AXES} axes")
    node.sizes.free(*shared)
    return dims


def _scatter_shape(node: Shapes) -> list[Dims]:
    index, source = _elements_shape(node), node.inputs[1]
    covers = len(source) == len(index) and all(size == 1 or size >= own for own, size in zip(index, source))
    if not covers and not node.broadcasts_to(source, index):
        node.fail(f"{node.show(1)} must broadcast to {node.show(2)}, or have its rank and be no smaller")
    return [node.inputs[0]]


def _put_shape(node: Shapes) -> list[Dims]:
    if not node.broadcasts_to(node.inputs[1], selection := _slices_shape(node, 2)):
        node.fail(f"{node.show(1)} must broadcast to the slices that it goes to, which are {list(selection)}")
    return [node.inputs[0]]


def _require_integers(first: int, node: Shapes, ports: Sequence[TensorSpec]) -> None:
    for at in range(first, len(node.inputs)):
        if (dtype := ports[at].dtype).is_float or dtype is DataType.BOOLEAN:
            node.fail(f"the index {node.show(at)} is {dtype.value}: give it an integer type with set_data_type")


def _indices(node: Lowering) -> list[Value]:
    return node.inputs[_FIRST_INDEX[node.op] :]


def _is_by_element(node: Lowering) -> bool:
    return node.op.startswith(("gather", "scatter"))


def _selected_axes(node: Lowering) -> slice:
    """Those of the selection that stand where the input has its indexed axes."""
    rank = 1 if _is_by_element(node) else max(len(index.dims) for index in _indices(node))
    return slice(node.attrs["axis"], node.attrs["axis"] + rank)


def _place(node: Lowering, at: Sequence[Index]) -> list[Index]:
    """Where in the input an element of the selection lies."""
    x, own = node.inputs[0], _selected_axes(node)
    found = (
        lowering.subscript(node, index, at if _is_by_element(node) else at[own], count, node.attrs["from_end"])
        for index, count in zip(_indices(node), x.dims[own.start :])
    )
    return [*at[: own.start], *found, *at[own.stop :]]


def _lower_read(node: Lowering) -> None:
    x, (y,) = node.inputs[0], node.outputs
    element = lowering.table_entry(node, x, _indices(node)[0], y.coords)
    node.define(y, lambda _: element or lowering.picked(node, x, _place(node, y.coords), x.dtype))


def _selection_dims(node: Lowering) -> Sequence[Index]:
    x, indices, own = node.inputs[0], _indices(node), _selected_axes(node)
    if _is_by_element(node):
        return indices[0].dims
    shared = [
        max((index.dims[-back] for index in indices if len(index.dims) >= back), key=lambda dim: dim != 1)
        for back in range(own.stop - own.start, 0, -1)
    ]
    return [*x.dims[: own.start], *shared, *x.dims[own.start + len(indices) :]]


def _lower_write(node: Lowering) -> None:
    (x, source, *_), (y,), adds = node.inputs, node.outputs, node.op.endswith("_add")
    points = tuple(Var(f"j{axis}", dim) for axis, dim in enumerate(_selection_dims(node)))
    at, dtype = [axis.index for axis in points], node.compute if adds else y.dtype

    along = () if node.attrs["is_unique"] else points[_selected_axes(node)]
    lowering.scatter(
        node, y, partial(node.read, x), points, along, _place(node, at), node.read(source, at, dtype), adds=adds
    )


def _settings(node: Backward) -> dict[str, Any]:
    return {key: node.attrs[key] for key in ("axis", "from_end")}


def _given(node: Backward, by_element: bool, first: int) -> Any:
    return node.inputs[first] if by_element else list(node.inputs[first:])


def _read_gradient(by_element: bool, node: Backward) -> list[Any]:
    g, add = node.g, node.g.scatter_add if by_element else node.g.put_add
    zeros = g.identity(0.0).set_dim(node.inputs[0].get_dim())
    return [add(zeros, _given(node, by_element, 1), node.loss, **_settings(node))]


def _write_gradient(by_element: bool, adds: bool, node: Backward) -> list[Any]:
    g, (x, source, *_), index = node.g, node.inputs, _given(node, by_element, 2)
    read, write = (partial(f, **_settings(node)) for f in ((g.gather, g.scatter) if by_element else (g.take, g.put)))
    dsource = read(node.loss, index)
    if not (adds or node.attrs["is_unique"]):  # of those that land together, only the last counts
        whole, exactly = DataType.INT64, {"compute_data_type": DataType.INT64}
        dims, axis = dsource.get_dim(), node.attrs["axis"]
        serial = g.identity(0, **exactly).set_dim(dims).set_data_type(whole)
        for at in range(axis, axis + (1 if by_element else max(len(each.get_dim()) for each in index))):
            place = g.gen_index(serial, at, **exactly).set_data_type(whole)
            serial = g.add(g.mul(serial, dims[at], **exactly).set_data_type(whole), place, **exactly)
            serial.set_data_type(whole)
        blank = g.identity(0, **exactly).set_dim(x.get_dim()).set_data_type(whole)
        winners = read(write(blank, index, serial).set_data_type(whole), index).set_data_type(whole)
        dsource = g.binary_select(dsource, 0, g.cmp_eq(winners, serial, **exactly))
    if by_element and len(dims := source.get_dim()) == len(own := dsource.get_dim()):
        unused = [max(size - used, 0) for size, used in zip(dims, own)]
        dsource = g.pad(dsource, post_padding=unused) if any(unused) else dsource
    return [node.loss if adds else write(node.loss, index, 0.0, is_unique=node.attrs["is_unique"]), dsource]


_READING = attributes(axis=int, from_end=bool)
_WRITING = attributes(axis=int, from_end=bool, is_unique=bool)


def _read_writer(node: Reading) -> Json:
    """The method takes the index before the source."""
    node.arguments[1:] = node.arguments[:0:-1]
    return _WRITING.read(node)


def _reader(by_element: bool) -> Operation:
    return Operation(
        f"x index{'' if by_element else '*'}:int64 -> y",
        lambda node: [_elements_shape(node) if by_element else _slices_shape(node, 1)],
        _lower_read,
        partial(_read_gradient, by_element),
        _READING,
        keeps_type=True,
        settle=partial(_require_integers, 1),
    )


def _writer(by_element: bool, adds: bool) -> Operation:
    return Operation(
        f"x source index{'' if by_element else '*'}:int64 -> y",
        _scatter_shape if by_element else _put_shape,
        _lower_write,
        partial(_write_gradient, by_element, adds),
        _WRITING._replace(read=_read_writer),
        keeps_type=not adds,
        settle=partial(_require_integers, 2),
    )


def _several(index: Any) -> list[Any]:
    if not isinstance(index, list | tuple):
        return [index]
    if not index:
        raise GraphError("a list of indices needs at least one")
    return list(index)


def _attrs(axis: int, **flags: bool) -> dict[str, Any]:
    return {"axis": integers([axis], "axis")[0], **{key: bool(flag) for key, flag in flags.items()}}


class Selections(Entries[T]):
    @_reader(by_element=True)
    def gather(self, input: T, index: T, axis: int, *, from_end: bool = True, **options: Unpack[Options]) -> T:
        """Along axis 1, `y[i, j] = input[i, index[i, j]]`. Without `from_end`, a negative index is out of range."""
        return self._add("gather", [input, index], options, **_attrs(axis, from_end=from_end))

    @_reader(by_element=False)
    def take(
        self, input: T, index: T | Sequence[T], axis: int = 0, *, from_end: bool = True, **options: Unpack[Options]
    ) -> T:
        """Along axis 1, NumPy's `input[:, index]`. Several indices broadcast, and take that axis and the next ones."""
        return self._add("take", [input, *_several(index)], options, **_attrs(axis, from_end=from_end))

    @_writer(by_element=True, adds=False)
    def scatter(
        self,
        input: T,
        index: T,
        src: T | float,
        axis: int,
        *,
        from_end: bool = True,
        is_unique: bool = False,
        **options: Unpack[Options],
    ) -> T:
        """The input, with `src` where `gather` would read. `is_unique` promises that no two land together."""
        attrs = _attrs(axis, from_end=from_end, is_unique=is_unique)
        return self._add("scatter", [input, src, index], options, **attrs)

    @_writer(by_element=True, adds=True)
    def scatter_add(
        self,
        input: T,
        index: T,
        src: T | float,
        axis: int,
        *,
        from_end: bool = True,
        is_unique: bool = False,
        **options: Unpack[Options],
    ) -> T:
        """The input, with `src` added in order where `gather` would read."""
        attrs = _attrs(axis, from_end=from_end, is_unique=is_unique)
        return self._add("scatter_add", [input, src, index], options, **attrs)

    @_writer(by_element=False, adds=False)
    def put(
        self,
        input: T,
        index: T | Sequence[T],
        src: T | float,
        axis: int = 0,
        *,
        from_end: bool = True,
        is_unique: bool = False,
        **options: Unpack[Options],
    ) -> T:
        """The input, with `src` where `take` would read."""
        attrs = _attrs(axis, from_end=from_end, is_unique=is_unique)
        return self._add("put", [input, src, *_several(index)], options, **attrs)

    @_writer(by_element=False, adds=True)
    def put_add(
        self,
        input: T,
        index: T | Sequence[T],
        src: T | float,
        axis: int = 0,
        *,
        from_end: bool = True,
        is_unique: bool = False,
        **options: Unpack[Options],
    ) -> T:
        """The input, with `src` added in order where `take` would read."""
        attrs = _attrs(axis, from_end=from_end, is_unique=is_unique)
        return self._add("put_add", [input, src, *_several(index)], options, **attrs)
