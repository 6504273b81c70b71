"""Building a dnnjit graph from ATen nodes. The modules that import `rule` have the rules."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import NotSupportedError
from dnnjit._promotion import promoted
from dnnjit.frontends.shared.composer import Composer, packed_strides
from dnnjit.frontends.torch.naming import NamingComposer
from dnnjit.frontends.torch.promotion import argument_types, arithmetic_type, common_type, converted_number
from dnnjit.frontends.torch.sizes import AS_ON_GPU, ConcreteSizes, Shaped, Varying
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts
from dnnjit.operations import OPERATIONS

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
CODES = (torch.int8, torch.uint8, *(getattr(torch, x.value) for x in DataType if x.is_float and x.bits == 8))
_EXACT = (torch.int64, torch.int32, torch.bool, *CODES)
_PAIRS = torch.float4_e2m1fn_x2  # held as bytes, which only a view or a scaled product may take

Translator: TypeAlias = Callable[..., Any]  # takes the translation and then the operator's arguments, by position


class Rule(NamedTuple):
    translate: Translator
    takes_integers: bool
    promotes: bool
    holds_at_any_size: bool = False


RULES: dict[object, Rule] = {}


def rule(
    *names: str, integers: bool = False, promotes: bool = True, any_size: bool = False
) -> Callable[[Translator], Translator]:
    """Translate the operators named "op", "op.overload" or "namespace::op" by the decorated function.

    A rule with one result gets its arguments converted as eager code converts them: without `promotes`, only numbers.
    `any_size` promises that sizes decide only the dimensions of what it makes, and numbers that it passes by value.
    A graph is translated again at each new shape unless all of its rules that meet a varying size say so.
    """

    def register(function: Translator) -> Translator:
        for name in names:
            namespace, _, rest = name.rpartition("::")
            target = operator.attrgetter(f"{namespace or 'aten'}.{rest}{'' if '.' in rest else '.default'}")(torch.ops)
            RULES[target] = Rule(function, integers, promotes, any_size)
        return function

    return register


def refuse(reason: str) -> NoReturn:
    raise NotSupportedError(reason)


def check_types(target: Any, results: Sequence[torch.dtype], operands: Sequence[torch.dtype]) -> set[torch.dtype]:
    """Refuse the types that an operator's rule cannot take. Gives those that it computes with."""
    gives_floats = len(results) == 1 and results[0] in FLOATS
    allowed = FLOATS + (_EXACT if gives_floats or RULES[target].takes_integers else ())
    unused = {torch.int64} if "with_indices" in str(target) and results[0] in FLOATS else set()
    unused |= {_PAIRS} if getattr(target, "is_view", False) or "_scaled_mm" in str(target) else set()
    if others := (types := {*results, *operands} - unused).difference(allowed):
        refuse(f"it works on {min(map(str, others))}")
    return types


def _held(given: Any) -> Any:
    return replace(given, dtype=torch.uint8) if isinstance(given, Shaped) and given.dtype is _PAIRS else given


class Translation(NamingComposer):
    """Each node's result gets the type that eager code gives it."""

    node: Node
    result: Any  # what the node being translated gives in torch
    is_gpu: bool  # whether it follows torch's GPU kernel, where that and the CPU's differ

    def __init__(self, graph: Graph, sizes: ConcreteSizes) -> None:
        super().__init__(graph)
        self.sizes = sizes
        self.values: dict[Node, Any] = {}

    def add_input(self, node: Node, strides: Sequence[int]) -> Tensor:
        shaped = _held(self.sizes[node])
        if not isinstance(shaped, Shaped):
            refuse("its operand is not a dense tensor")
        tensor = self.graph.tensor(shaped.dims, strides or None, shaped.dtype, name=node.name)
        tensor.set_is_pass_by_value(self.sizes.is_host_scalar(node))
        self.values[node] = self.image(tensor) if len(strides) > 3 and strides[1] == 1 else tensor
        return self.declare(tensor, self.sizes.with_formulas(node))

    def add_output(self, node: Node, *, any_layout: bool) -> Tensor:
        tensor: Tensor = self.values[node]
        strides = (shaped := self.sizes[node]).strides
        if any_layout and self.is_image(tensor):
            strides = packed_strides(shaped.dims, channels_last=True)
        elif not layouts.is_packed(shaped.dims, strides):
            strides = layouts.packed(shaped.dims, layouts.order_of(shaped.dims, strides))
        if not tensor.get_is_virtual():
            tensor = self.converted(tensor, dtype := tensor.get_data_type(), arithmetic_type(dtype))
        self.declare(tensor, self.sizes.with_formulas(node))
        return tensor.set_output(True).set_name(node.name).set_stride(strides or [1])

    def add_node(self, node: Node) -> None:
        self._translate(node)
        self._declare_all(self.values[node], self.sizes.with_formulas(node))
        if node.target is not operator.getitem and not RULES[node.target].holds_at_any_size:
            self.holds_at_any_size &= all(map(self.sizes.is_constant, [node, *node.all_input_nodes]))

    def _declare_all(self, made: Any, dims: Any) -> None:
        if isinstance(made, Tensor):
            self.declare(made, dims)
        for part in zip(made, dims) if isinstance(made, list) else ():
            self._declare_all(*part)

    def _translate(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        self.node, self.result, rule = node, _held(self.sizes[node]), RULES[node.target]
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
        elif dtype.is_tiny:
            y = self.overflowing(x, dtype)
        elif not (dtype.is_float or dtype.holds(source)):
            y = self._wrapped(g.truncated(x).set_data_type(DataType.INT64), dtype)
        return self.laid_out(self.converted(y, dtype, arithmetic_type(dtype)), x.get_dim(), x)

    def overflowing(self, x: Tensor, dtype: DataType) -> Tensor:
        """What a graph, which saturates, converts to the fp8 that torch gives for x. Only E4M3 saturates there too."""
        g = Composer(self.graph)
        g.compute = DataType.FLOAT
        if dtype is DataType.FP8_E4M3 or dtype.holds(x.get_data_type()):
            return x
        size, halfway = g.abs(x), dtype.greatest + 2.0 ** (math.frexp(dtype.greatest)[1] - dtype.precision - 1)
        kept = g.max(size, dtype.least) if dtype.least > 0 else x
        beyond = g.mul(x, math.inf) if dtype.has_infinity else math.nan
        return self.laid_out(g.where(g.cmp_ge(size, halfway), beyond, kept), x.get_dim(), x)

    def _typed(self, made: Any, wanted: Any) -> Any:
        if isinstance(wanted, tuple):
            return list(map(self._typed, made, wanted))
        return made and wanted and self.reshaped(made, wanted.dims).set_data_type(wanted.dtype)

    def _argument(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        number = self.sizes.with_formulas(node)
        self.holds_at_any_size &= isinstance(number, Varying) or self.sizes.is_constant(node)
        return number

    @staticmethod
    def varying(number: Any) -> Any:
        """For a number whose formula is not known."""
        return Varying.of(number, None)

    def _promoted(self, given: Any, dtype: DataType | None) -> Any:
        if given is None or dtype is None:
            return given
        if isinstance(given, Sequence):
            return [self._promoted(part, dtype) for part in given]
        if not isinstance(given, Tensor | Varying):
            return converted_number(given, dtype)
        if isinstance(given, Tensor) and not RULES[self.node.target].promotes:
            return given
        if dtype is self.compute and (dtype.is_float or isinstance(given, int) or not given.get_data_type().is_float):
            return given  # each operation converts what it reads to the type in which it computes
        made = self.cast(self.operand(given), dtype)
        return self.declare(made, self.dims(given)) if isinstance(given, Tensor) else made

    def varies(self, argument: int, axis: int) -> bool:
        return self.sizes.varies(self.node.args[argument], axis)

    def broadcast(self, given: Tensor | float, dims: Sequence[int]) -> Tensor:
        return super().broadcast(self.operand(given), dims)

    def operand(self, given: Any) -> Any:
        """Kernels take a number that follows the sizes as an argument, so that it compiles nothing."""
        if not isinstance(given, Varying):
            return given
        tensor = self.graph.tensor([1], data_type=torch.int64, is_pass_by_value=True)
        self.numbers[tensor] = given
        self.holds_at_any_size &= given.formula is not None
        return tensor


def positional(node: Node) -> list[Any]:
    """Every argument in the order of the operator's schema, with defaults filled in."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]
