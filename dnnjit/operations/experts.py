"""A product in which each group of rows has its own matrix, as in a mixture of experts."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit._spec import TensorSpec
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Groups, Map, Part
from dnnjit.ir.index import ZERO, Index, Lookup, Var, below, guard
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import Named, choice, integers
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T
from dnnjit.operations.indexing.lowering import inside, subscript
from dnnjit.operations.json_form import JsonForm, spellings
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.matmul import operand_type
from dnnjit.operations.shapes import Dims, Shapes


class MoeMode(Named):
    NONE = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()


def _shape(node: Shapes) -> list[Dims]:
    token, weight, starts, index, ks = node.inputs
    mode, top_k = node.attrs["mode"], node.attrs["top_k"]
    if len(token) != 3 or len(weight) != 3 or token[0] != 1 or not node.same(token[2:], weight[1:2]):
        node.fail(f"{node.show(0)} and {node.show(1)} must be [1, T, K] and [E, K, N]")
    if math.prod(starts) != starts[0]:
        node.fail(f"{node.show(2)} must be [G, 1, 1], with the first row of each group")
    for at, is_needed in ((3, mode != "NONE"), (4, mode == "SCATTER")):
        dims = node.inputs[at]
        if is_needed and not dims:
            node.fail(f"the mode {mode} needs {'token_index' if at == 3 else 'token_ks'}")
        if is_needed and (len(dims) != 3 or math.prod(dims) != dims[1]):
            node.fail(f"{node.show(at)} must be [1, R, 1]")
    rows = index[1] if mode == "GATHER" else token[1]
    if mode == "SCATTER":
        if not (node.same(index[1:2], (rows,)) and node.same(ks[1:2], (rows,))):
            node.fail(f"{node.show(3)} and {node.show(4)} must have an element for each row of {node.show(0)}")
        if top_k < 1 or rows % top_k:
            node.fail(f"top_k is {top_k}, but it must divide the {rows} rows that are scattered")
    node.sizes.fix(*weight, starts[0])
    node.sizes.free(token[1], rows)
    return [(1, rows, weight[2])]


def _require_integers(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    for at, port in enumerate(ports[2:5], 2):
        if port and (port.dtype not in (DataType.INT32, DataType.INT64) or port.value is not None):
            node.fail(f"{node.show(at)} must be a tensor of INT32 or INT64, not {port.dtype.name}")


def _bounds(starts: Value, group: Index, rows: Index) -> Groups:
    """The last group's end lies one past the last row, as does one that is out of range. A start must not pass it."""

    def start_of(which: Index, most: Index) -> Index:
        at = starts.offset([which, ZERO, ZERO])
        return Lookup("start", starts, at, most + 1, guard([below(which, starts.dims[0])])).index

    end = rows + 1 if (starts.dims[0] - 2 - group).hi < 0 else start_of(group + 1, rows)
    is_last = (group + 1) // starts.dims[0]
    return Groups(start_of(group, end - is_last), end)


def _lower(node: Lowering) -> None:
    (token, weight, starts, index, ks), (y,), mode = node.inputs, node.outputs, node.attrs["mode"]
    rows, col, dtype = y.dims[1], y.axes[2], operand_type(node)
    group, within, depth = Var("group", starts.dims[0]), Var("row", rows), Var("k", token.dims[2])
    groups = _bounds(starts, group.index, rows)
    if mode != "SCATTER":  # The first group takes the rows before it too, and clears them, which saves a launch.
        groups = groups._replace(start=groups.start * group.index.ceil_div(group.extent.const))
    source = target = row = groups.start + within.index
    if mode == "GATHER":
        source = subscript(node, index, [ZERO, row, ZERO], token.dims[1])
    elif mode == "SCATTER":
        top_k = Index.of(node.attrs["top_k"])
        target = subscript(node, index, [ZERO, row, ZERO], rows // top_k) * top_k
        target += subscript(node, ks, [ZERO, row, ZERO], top_k)
    live = below(row, groups.end), below(row, rows)
    a = node.read(token, [ZERO, source, depth.index], dtype)
    operands = (
        scalar.where([*live, *inside([source])], a, scalar.zero(dtype)),
        node.read(weight, [group.index % weight.dims[0], depth.index, col.index], dtype),
    )
    product = Contract((group,), (within,), (col,), (depth,), operands, node.compute, groups=groups)
    part, nothing = (
        Part(product, (ZERO, target, col.index), guard([*live, *inside([target])])),
        scalar.zero(node.compute),
    )
    if mode == "SCATTER":
        node.copy(y, *node.stage(y.dims, y.order, [Part(Map(y.axes, (nothing,)), y.coords), part]))
        return
    (whole,), first = node.stage(y.dims, y.order, [part]), _bounds(starts, ZERO, rows).start
    node.define(y, lambda at: scalar.where([at[1] - first], node.read(whole, at), nothing))


def grouped_along_depth(g: Any, a: Any, b: Any, starts: Any) -> Any:
    """[G, M, N] from [1, R, M] and [1, R, N]. Each group's sum runs over all the rows, with the others' masked."""
    whole, (count, *_), rows = DataType.INT32, starts.get_dim(), a.get_dim()[1]
    starts = g.reshape(starts).set_dim([count, 1, 1])
    row = g.gen_index(g.identity(0).set_dim([1, rows, 1]), 1, compute_data_type=whole).set_data_type(whole)
    ends = g.slice(g.pad(starts, post_padding=[1, 0, 0], value=rows).set_data_type(whole), [slice(1, None)])
    is_own = g.logical_and(
        *(test(row, x, compute_data_type=whole) for test, x in ((g.cmp_ge, starts), (g.cmp_lt, ends)))
    )
    a, b = (g.binary_select(x, 0, is_own).set_data_type(x.get_data_type()) for x in (a, b))
    return g.matmul(g.transpose(a, [0, 2, 1]), b)


def _gradient(node: Backward) -> list[Any]:
    g, (token, weight, starts, index, ks), dy, mode = node.g, node.inputs, node.loss, node.attrs["mode"]

    def flat(x: Any) -> Any:
        return g.reshape(x).set_dim([math.prod(x.get_dim())]).set_data_type(x.get_data_type())

    if mode == "SCATTER":
        exactly = {"compute_data_type": DataType.INT64}
        first = g.mul(index, node.attrs["top_k"], **exactly).set_data_type(DataType.INT64)
        dy = g.take(dy, flat(g.add(first, ks, **exactly).set_data_type(DataType.INT64)), 1)
    dtoken = g.moe_grouped_matmul(dy, g.transpose(weight, [0, 2, 1]), starts)
    if mode == "GATHER":
        dtoken = g.put_add(g.identity(0.0).set_dim(token.get_dim()), flat(index), dtoken, 1)
        token = g.take(token, flat(index), 1)
    (count, *_), experts = starts.get_dim(), weight.get_dim()[0]
    each = g.pad(grouped_along_depth(g, token, dy, starts), post_padding=[-count % experts, 0, 0])
    return [dtoken, g.reshape(each).set_dim([-(-count // experts), *weight.get_dim()])]


_JSON = JsonForm(
    "MoeGroupedMatmulAttributes",
    lambda node, _: {"mode": node.attrs["mode"].lower(), "top_k": node.attrs["top_k"]},
    lambda node: {
        "mode": node.fields.choice("mode", spellings(MoeMode.__members__), "none"),
        "top_k": node.fields.get("top_k", int, 0),
    },
    writes_absent_ports=False,
)


class Experts(Entries[T]):
    @Operation(
        "token weight first_token_offset:int32 token_index?:int32 token_ks?:int32 -> output",
        _shape,
        _lower,
        _gradient,
        _JSON,
        is_matrix_product=True,
        settle=_require_integers,
        packed_results=("output",),
    )
    def moe_grouped_matmul(
        self,
        token: T,
        weight: T,
        first_token_offset: T,
        token_index: T | None = None,
        token_ks: T | None = None,
        mode: MoeMode | str = MoeMode.NONE,
        *,
        top_k: int = 0,
        **options: Unpack[Options],
    ) -> T:
        """Group g has the rows from `first_token_offset[g]` to the next group's, and the matrix `weight[g % E]`.

        Row r reads `token_index[r]` with GATHER, and writes `token_index[r] * top_k + token_ks[r]` with SCATTER.
        """
        attrs = {"mode": choice(MoeMode, mode).name, "top_k": integers([top_k], "top_k")[0]}
        inputs = [token, weight, first_token_offset, token_index, token_ks]
        return self._add("moe_grouped_matmul", inputs, options, **attrs)
