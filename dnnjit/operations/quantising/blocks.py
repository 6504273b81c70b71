"""Numbers as small codes, with a scale for each block of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import NodeSpec, TensorSpec
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Map, Part, Reduce
from dnnjit.ir.index import ZERO, Var, below, guard
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import PerAxis, integers, per_axis
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T, never
from dnnjit.operations.indexing.lowering import with_item
from dnnjit.operations.json_form import PREFIX, Json, JsonForm, Reading, Tensors
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes, aligned


def _blocks_along(node: Shapes, size: int, block: int) -> int:
    if block == 1:
        return size
    node.sizes.fix(size, count := node.sizes.new(-(-size // block)))
    return count


def _quantize_shape(node: Shapes) -> list[Dims]:
    x, block = node.inputs[0], node.attrs["block_size"]
    if not 1 <= block < 2**31:
        node.fail(f"block_size must be from 1 to 2^31, not {block}")
    axis = node.axis(len(x))
    return [x, with_item(x, axis, _blocks_along(node, x[axis], block))]


def _settle_quantize(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    _, y, scale = (port.dtype for port in ports)
    if y.bits > 8 or y.least >= 0:
        node.fail(f"its result must have a signed type of 8 or 4 bits, not {y.name}")
    if not scale.is_float:
        node.fail(f"its scale must have a float type, not {scale.name}")


def _rounded_up(x: Expr, dtype: DataType) -> Expr:
    """Of a number that is not negative."""
    if dtype.holds(x.dtype):
        return x
    nearest = scalar.cast(scalar.cast(scalar.select(x < dtype.least, dtype.least, x), dtype), x.dtype)
    # Wherever it lies between two powers of two, this is nearer to the next number than to any other.
    above = scalar.maximum(nearest * (1 + 1.25 * 2.0**-dtype.precision), nearest + dtype.tiny)
    return scalar.select(nearest < x, above, nearest)


def _lower_quantize(node: Lowering) -> None:
    (x,), (y, scale), axis = node.inputs, node.outputs, node.attrs["axis"]
    within = Var("within", int(min(node.attrs["block_size"], x.dims[axis].hi)))
    at = with_item(scale.coords, axis, scale.coords[axis] * within.extent + within.index)
    inside = guard([below(at[axis], x.dims[axis])] if within.extent != 1 else [])
    element = scalar.where(inside, node.read(x, at), scalar.zero(node.compute))
    sizes = Reduce(scale.axes, (within,), combiners.greatest(node.compute), (scalar.apply("abs", element),))
    (greatest,) = node.anchor(scale, sizes, scale.coords)
    node.define(scale, lambda own: _rounded_up(node.read(greatest, own) / y.dtype.greatest, scale.dtype))

    # Over the axes of the reduction, so that one kernel can do both.
    divisor = node.read(scale, scale.coords)
    code = scalar.cast(element / scalar.select(scalar.apply("eq", divisor, 0), 1, divisor), y.dtype)
    codes = Value.temporary(y.dtype, y.dims, y.order)
    node.add_stage([codes], Part(Map((*scale.axes, within), (code,)), at, inside), reason="quantising starts a kernel")
    node.define(y, lambda own: scalar.read(codes, own))


def _dequantize_shape(node: Shapes) -> list[Dims]:
    x, scale, *others = node.inputs
    given, counts = node.attrs["block_size"], aligned(scale, len(x))
    if isinstance(given, int):  # the scale tells along which axes
        blocked = [size != count == -(-size // max(given, 1)) for size, count in zip(x, counts)]
        given = tuple(given if is_blocked else 1 for is_blocked in blocked) if any(blocked) else (given,)
    node.attrs["block_size"] = aligned(given, len(x))
    blocks = node.per_axis("block_size", len(x), 1)
    wanted = tuple(_blocks_along(node, size, block) for size, block in zip(x, blocks))
    are_all_there = all(count == size for count, size, block in zip(counts, wanted, blocks) if block > 1)
    if not (node.broadcasts_to(scale, wanted) and are_all_there):
        node.fail(f"{node.show(0)} in blocks of {list(blocks)} needs scales {list(wanted)}, not {node.show(1)}")
    for at, dims in enumerate(others, 2):
        if dims and not node.broadcasts_to(dims, wanted):
            node.fail(f"{node.show(at)} must have one element for each block, {list(wanted)}, or broadcast to that")
    return [x]


def _lower_dequantize(node: Lowering) -> None:
    (x, scale, zero_point, offset), (y,) = node.inputs, node.outputs
    block = [at // size if size < dim.hi else ZERO for at, size, dim in zip(y.coords, node.attrs["block_size"], y.dims)]
    factor = node.read(scale, block)
    if node.attrs["is_shift"]:
        factor = scalar.apply("exp2", -factor)
    zero = node.read(zero_point, block) if zero_point else 0.0
    added = node.read(offset, block) if offset else -0.0
    node.define(y, lambda at: scalar.apply("dequantise", node.read(x, at), zero, factor, added))


def _dequantize_gradient(node: Backward) -> list[Any]:
    g, (x, scale, zero_point, _), dy, blocks = node.g, node.inputs, node.loss, node.attrs["block_size"]
    counts = [-(-size // block) for size, block in zip(x.get_dim(), blocks)]

    def by_block(terms: Any) -> Any:
        for axis, block in enumerate(blocks):
            if (block := min(block, (dims := terms.get_dim())[axis])) > 1:
                short = with_item([0] * len(dims), axis, counts[axis] * block - dims[axis])
                before, after = [*dims[:axis], counts[axis]], dims[axis + 1 :]
                split = g.reshape(g.pad(terms, post_padding=short)).set_dim([*before, block, *after])
                terms = g.reshape(g.reduction(split, "ADD").set_dim([*before, 1, *after])).set_dim([*before, *after])
        return terms

    dx = g.block_scale_dequantize(dy, scale, blocks, is_shift=node.attrs["is_shift"])
    ones = g.identity(1.0).set_dim(counts)
    codes = g.block_scale_dequantize(x, ones, blocks, zero_point=zero_point)
    dscale = g.mul(by_block(g.mul(dx, codes)), -0.6931471805599453) if node.attrs["is_shift"] else None
    return [dx, dscale or by_block(g.mul(dy, codes)), g.neg(by_block(dx)), by_block(dy)]


def _write_dequantize(node: NodeSpec, _: Tensors) -> Json:
    return {"block_size": list(node.attrs["block_size"]), "is_negative_scale": node.attrs["is_shift"]}


def _read_dequantize(node: Reading) -> Json:
    zero_point, offset = node.arguments[2:]
    del node.arguments[2:]
    is_list = isinstance(node.fields.present.get("block_size"), list)
    return {
        "block_size": node.fields.integers("block_size") if is_list else node.fields.get("block_size", int),
        "is_shift": node.fields.get("is_negative_scale", bool, False),
        "zero_point": zero_point,
        "offset": offset,
    }


_QUANTIZE = JsonForm(
    "BlockScaleQuantizeAttributes",
    lambda node, _: dict(node.attrs),
    lambda node: {
        "block_size": node.fields.get("block_size", int),
        "axis": node.fields.get("axis", int, -1),
        "transpose": node.fields.get("transpose", bool, False),
    },
)
_DEQUANTIZE = JsonForm(
    "BlockScaleDequantizeAttributes",
    _write_dequantize,
    _read_dequantize,
    lambda node, _: node.inputs[2:] == (None, None),
    port_names={"zero_point": PREFIX + "zero_point", "offset": PREFIX + "offset"},
)


class Blocks(Entries[T]):
    @Operation(
        "x -> y:float8_e4m3fn scale:float32",
        _quantize_shape,
        _lower_quantize,
        json=_QUANTIZE,
        is_exact_on_integers=never,
        settle=_settle_quantize,
    )
    def block_scale_quantize(
        self,
        input: T,
        block_size: int,
        axis: int | None = None,
        transpose: bool = False,
        *,
        data_type: object = None,
        scale_data_type: object = None,
        **options: Unpack[Options],
    ) -> tuple[T, T]:
        """Gives y and scale: a block's greatest magnitude over the greatest y, rounded up, and `y = input / scale`."""
        block, along = integers([block_size, -1 if axis is None else axis], "block_size and axis")
        attrs: dict[str, Any] = {"block_size": block, "axis": along, "transpose": bool(transpose)}
        y, scale = self._add_node("block_scale_quantize", [input], options, **attrs)
        return self._typed(y, data_type), self._typed(scale, scale_data_type)

    @Operation(
        "x scale zero_point? offset? -> y",
        _dequantize_shape,
        _lower_dequantize,
        _dequantize_gradient,
        _DEQUANTIZE,
        is_exact_on_integers=never,
        reads_codes=True,
    )
    def block_scale_dequantize(
        self,
        input: T,
        descale: T | float,
        block_size: PerAxis,
        is_negative_scale: bool = False,
        *,
        zero_point: T | float | None = None,
        offset: T | float | None = None,
        is_shift: bool = False,
        data_type: object = None,
        **options: Unpack[Options],
    ) -> T:
        """`(input - zero_point) * descale + offset`, with one of each for a block of the last axes.

        Scales may always be negative, so `is_negative_scale` changes nothing. With `is_shift` the factor is 2^-descale.
        """
        if isinstance(block_size, bool):
            raise GraphError("block_size must be an integer or a list of them")
        attrs = per_axis(block_size=block_size) | {"is_shift": bool(is_shift)}
        y = self._add("block_scale_dequantize", [input, descale, zero_point, offset], options, **attrs)
        return self._typed(y, data_type)
