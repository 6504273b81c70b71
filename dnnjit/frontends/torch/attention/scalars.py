"""flex_attention's score, mask and gradient functions, which torch traces on scalars, as nodes over all the scores."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._promotion import compute_type
from dnnjit.frontends.shared import positions
from dnnjit.frontends.shared.callers import leaves
from dnnjit.frontends.torch.promotion import common_type
from dnnjit.frontends.torch.sizes import Shaped
from dnnjit.frontends.torch.translation import RULES, Translation, positional, refuse
from dnnjit.graph.tensor import Tensor

aten = torch.ops.aten
_SAME = (aten.alias, aten.detach, aten.view, aten.expand, aten.clone, aten.lift_fresh_copy)
# These work element by element too, though torch does not tag them so.
_UNTAGGED = [aten._to_copy, aten.scalar_tensor, aten.full, aten.ones, aten.zeros, aten.new_full, aten.new_ones]
_UNTAGGED += [aten.new_zeros, aten.full_like, aten.ones_like, aten.zeros_like, aten.masked_fill, aten.rsub]
_UNTAGGED += [aten.floor_divide]


class _Row(NamedTuple):
    """A table, and too few indices to give a number."""

    table: Tensor
    indices: tuple[Any, ...]


class Scalars:
    """Floats stay in the scores' type unless a function converts them, as in torch's own kernels."""

    def __init__(self, t: Translation, score: Tensor) -> None:
        self._t, self._score = t, score
        places = (t.graph.gen_index(score, axis, compute_data_type=DataType.INT32) for axis in range(4))
        self._places = [place.set_data_type(DataType.INT32) for place in places]

    def call(self, module: GraphModule, before: Sequence[Any], after: Sequence[Any]) -> Any:
        """Its arguments are `before`, the four positions and `after`."""
        t, arguments = self._t, iter([*before, *self._places, *after])
        values: dict[Node, Any] = {}
        kept = t.compute, t.result
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = t.operand(next(arguments))
            elif node.op != "output":
                values[node] = self._value(module, node, values)
        t.compute, t.result = kept
        return map_arg(node.args[0], values.__getitem__)

    def summed(self, gradient: Tensor, of: Tensor, through: Tensor) -> Tensor:
        """The gradient of a buffer, from that of the number that each score takes from it."""
        t, dims = self._t, self._score.get_dim()
        return t.graph._gradients({t.broadcast(through, dims): t.broadcast(gradient, dims)}, [of])[0]

    def _value(self, module: GraphModule, node: Node, values: dict[Node, Any]) -> Any:
        t = self._t
        result = t.sizes.of(node.meta.get("val"))
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(module)
            if constant.dim():
                refuse("its function makes a table of its own")
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                return t.operand(constant.item())
        if type(result) in (int, float):
            return t.operand(t.varying(result))
        if not isinstance(result, Shaped) or not hasattr(node.target, "_schema"):
            refuse(f"its function calls {node.target}")
        arguments = map_arg(positional(node), values.__getitem__)
        t.result, t.compute = result, self._held(to_data_type(result.dtype))
        if node.target is aten.index.Tensor or (node.target is aten.select.int and arguments[1] == 0):
            return self._picked(arguments[0], arguments[1] if node.target is aten.index.Tensor else arguments[2:])
        if node.target.name() == "flex_lib::zeros_and_scatter":
            table = t.broadcast(0, result.dims)
            return self.summed(arguments[2], table, positions.looked_up(t, table, arguments[1]))
        return self._computed(node, arguments)

    def _held(self, dtype: DataType) -> DataType:
        return self._score.get_data_type() if dtype.is_float else compute_type(dtype)

    def _picked(self, source: Any, indices: Sequence[Any]) -> Any:
        if any(index is None for index in indices):
            refuse("its function slices a table while it indexes it")
        row = source if isinstance(source, _Row) else _Row(source, ())
        row = row._replace(indices=(*row.indices, *indices))
        return row if self._t.result.dims else positions.looked_up(self._t, *row)

    def _computed(self, node: Node, arguments: Sequence[Any]) -> Any:
        t, target, result = self._t, node.target, self._t.result
        traced = map_arg(positional(node), lambda x: t.sizes.of(x.meta.get("val")))
        shapes = {x.dims for x in leaves([result, traced]) if isinstance(x, Shaped)}
        if target.overloadpacket in _SAME and len(shapes) == 1:
            return arguments[0]
        if any(isinstance(x, _Row) for x in arguments):
            refuse("its function computes with a row of a table")
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        is_pointwise = torch.Tag.pointwise in target.tags or target.overloadpacket in _UNTAGGED
        if not (target in RULES and (is_pointwise or shapes != {()})):
            refuse(f"its function calls {target}")
        if shapes == {()}:
            t.result = Shaped(np.broadcast_shapes(*(x.get_dim() for x in tensors)), (), result.dtype, result.device)
        elif any(
            isinstance(x, Tensor) and not getattr(to, "dims", ()) and max(x.get_dim()) > 1
            for x, to in zip(arguments, traced)
        ):
            refuse("its function combines a position with a whole table")
        dtype, is_copy = to_data_type(result.dtype), target is aten._to_copy.default
        is_integer = not dtype.is_float and dtype is not DataType.BOOLEAN
        if is_integer and (dtype.bits < 32 or (is_copy and traced[0].dtype.is_floating_point)):
            refuse(f"its function makes a {result.dtype} with {target}")
        t.compute = self._held(common_type(target, traced, result))
        made: Tensor = RULES[target].translate(t, *arguments)
        return made if made in tensors else made.set_data_type(t.compute if dtype.is_float and not is_copy else dtype)
