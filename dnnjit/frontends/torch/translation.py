"""Building a dnnjit graph from ATen nodes. The modules that import `rule` have the rules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import NotSupportedError
from dnnjit._promotion import promoted
from dnnjit.frontends.shared.composer import Composer, packed_strides
from dnnjit.frontends.torch.promotion import argument_types, arithmetic_type, common_type, converted_number
from dnnjit.frontends.torch.sizes import AS_ON_GPU, ConcreteSizes, Shaped
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts
from dnnjit.operations import OPERATIONS

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_EXACT = (torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)

Translator: TypeAlias = Callable[..., Any]  # takes the translation and then the operator's arguments, by position


class Rule(NamedTuple):
    translate: Translator
    takes_integers: bool
    promotes: bool


RULES: dict[object, Rule] = {}


def rule(*names: str, integers: bool = False, promotes: bool = True) -> Callable[[Translator], Translator]:
    """Translate the operators named "op", "op.overload" or "namespace::op" by the decorated function.

    A rule with one result gets its arguments converted as eager code converts them: without `promotes`, only numbers.
    """

    def register(function: Translator) -> Translator:
        for name in names:
            namespace, _, rest = name.rpartition("::")
            target = operator.attrgetter(f"{namespace or 'aten'}.{rest}{'' if '.' in rest else '.default'}")(torch.ops)
            RULES[target] = Rule(function, integers, promotes)
        return function

    return register


def refuse(reason: str) -> NoReturn:
    raise NotSupportedError(reason)


def check_types(target: Any, results: Sequence[torch.dtype], operands: Sequence[torch.dtype]) -> set[torch.dtype]:
    """Refuse the types that an operator's rule cannot take. Gives those that it computes with."""
    gives_floats = len(results) == 1 and results[0] in FLOATS
    allowed = FLOATS + (_EXACT if gives_floats or RULES[target].takes_integers else ())
    unused = {torch.int64} if "with_indices" in str(target) and results[0] in FLOATS else set()
    if others := (types := {*results, *operands} - unused).difference(allowed):
        refuse(f"it works on {min(map(str, others))}")
    return types


class _Varying(int):
    """A number that follows the input sizes. Kernels take it as an argument, so that it compiles nothing."""


class Translation(Composer):
    """Each node's result gets the type that eager code gives it."""

    node: Node
    result: Any  # what the node being translated gives in torch
    is_gpu: bool  # whether it follows torch's GPU kernel, where that and the CPU's differ

    def __init__(self, graph: Graph, sizes: ConcreteSizes) -> None:
        super().__init__(graph)
        self.sizes = sizes
        self.values: dict[Node, Any] = {}

    def add_input(self, node: Node, strides: Sequence[int]) -> Tensor:
        shaped = self.sizes[node]
        if not isinstance(shaped, Shaped):
            refuse("its operand is not a dense tensor")
        tensor = self.graph.tensor(shaped.dims, strides or None, shaped.dtype, name=node.name)
        tensor.set_is_pass_by_value(self.sizes.is_host_scalar(node))
        self.values[node] = self.image(tensor) if len(strides) > 3 and strides[1] == 1 else tensor
        return tensor

    def add_output(self, node: Node, *, any_layout: bool) -> Tensor:
        tensor: Tensor = self.values[node]
        strides = (shaped := self.sizes[node]).strides
        if any_layout and self.is_image(tensor):
            strides = packed_strides(shaped.dims, channels_last=True)
        elif not layouts.is_packed(shaped.dims, strides):
            strides = layouts.packed(shaped.dims, layouts.order_of(shaped.dims, strides))
        if not tensor.get_is_virtual():
            tensor = self.converted(tensor, dtype := tensor.get_data_type(), arithmetic_type(dtype))
        return tensor.set_output(True).set_name(node.name).set_stride(strides or [1])

    def add_node(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        self.node, self.result, rule = node, self.sizes[node], RULES[node.target]
        if isinstance(node.target, torch._ops.HigherOrderOperator):  # its rule judges the types that it meets
            self.is_gpu = self.result[0].device.type != "cpu" or AS_ON_GPU in node.meta
            self.values[node] = self._typed(rule.translate(self, *map_arg(node.args, self._argument)), self.result)
            return
        results = self.result if isinstance(self.result, tuple) else (self.result,)
        operands = [self.sizes[given] for given in node.all_input_nodes]
        types = check_types(
            node.target, *([x.dtype for x in xs if isinstance(x, Shaped)] for xs in (results, operands))
        )
        on_gpu = any(isinstance(x, Shaped) and x.device.type != "cpu" for x in results)
        self.is_gpu = on_gpu or AS_ON_GPU in node.meta
        given = positional(node)
        arguments = map_arg(given, self._argument)
        if isinstance(self.result, tuple):  # a split, or a layer whose statistics and parameters have their own types
            self.compute = arithmetic_type(promoted(map(to_data_type, types)))
            self.values[node] = self._typed(rule.translate(self, *arguments), results)
        else:
            traced = map_arg(given, self.sizes.__getitem__)
            self.compute = arithmetic_type(common := common_type(node.target, traced, self.result))
            dtypes = argument_types(node.target, traced, common, self.result.device, is_gpu=self.is_gpu)
            arguments, first = list(map(self._promoted, arguments, dtypes)), len(self.graph._nodes)
            tensor = rule.translate(self, *arguments)
            if not all(OPERATIONS[added.op].is_view for added in self.graph._nodes[first:]):
                tensor = self._wrapped(tensor, to_data_type(self.result.dtype))
            self.values[node] = tensor.set_dim(self.result.dims).set_data_type(self.result.dtype)

    def _wrapped(self, x: Tensor, dtype: DataType) -> Tensor:
        """Integers are computed in int64. torch keeps the low bits of a narrower one, where a graph would saturate."""
        if dtype.is_float or dtype in (DataType.INT64, DataType.BOOLEAN) or x.get_data_type() is dtype:
            return x
        g = self.counting()
        return self.laid_out(
            g.add(g.bitwise_and(g.sub(x, dtype.least), 2**dtype.bits - 1), dtype.least), x.get_dim(), x
        )

    def counting(self) -> Composer:
        """Positions are integers, whatever the operator computes in."""
        g = Composer(self.graph)
        g.compute = DataType.INT64
        return g

    def cast(self, x: Tensor, dtype: DataType) -> Tensor:
        """As torch converts: a float to an integer toward zero, and an integer to a narrower one by its low bits."""
        if (source := x.get_data_type()) is dtype:
            return x
        g, y = Composer(self.graph), x
        g.compute = arithmetic_type(source)
        if dtype is DataType.BOOLEAN:
            y = g.cmp_neq(x, 0)
        elif not (dtype.is_float or dtype.holds(source)):
            y = self._wrapped(g.truncated(x).set_data_type(DataType.INT64), dtype)
        return self.laid_out(self.converted(y, dtype, arithmetic_type(dtype)), x.get_dim(), x)

    def _typed(self, made: Any, wanted: Any) -> Any:
        if isinstance(wanted, tuple):
            return list(map(self._typed, made, wanted))
        return made and wanted and self.reshaped(made, wanted.dims).set_data_type(wanted.dtype)

    def _argument(self, node: Node) -> Any:
        return self.values[node] if node in self.values else self.varying(self.sizes[node])

    @staticmethod
    def varying(number: Any) -> Any:
        return _Varying(number) if type(number) is int else number

    def _promoted(self, given: Any, dtype: DataType | None) -> Any:
        if given is None or dtype is None:
            return given
        if isinstance(given, Sequence):
            return [self._promoted(part, dtype) for part in given]
        if not isinstance(given, Tensor | _Varying):
            return converted_number(given, dtype)
        if isinstance(given, Tensor) and not RULES[self.node.target].promotes:
            return given
        if dtype is self.compute and (dtype.is_float or isinstance(given, int) or not given.get_data_type().is_float):
            return given  # each operation converts what it reads to the type in which it computes
        return self.cast(self.operand(given), dtype)

    def varies(self, argument: int, axis: int) -> bool:
        return self.sizes.varies(self.node.args[argument], axis)

    def broadcast(self, given: Tensor | float, dims: Sequence[int]) -> Tensor:
        return super().broadcast(self.operand(given), dims)

    def operand(self, given: Any) -> Any:
        if not isinstance(given, _Varying):
            return given
        tensor = self.graph.tensor([1], data_type=torch.int64, is_pass_by_value=True)
        self.numbers[tensor] = int(given)
        return tensor


def positional(node: Node) -> list[Any]:
    """Every argument in the order of the operator's schema, with defaults filled in."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]
