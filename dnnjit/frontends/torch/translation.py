"""Building a dnnjit graph from ATen nodes. The rules are in elementwise, layers and resizing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit._dtypes import to_data_type
from dnnjit._errors import NotSupportedError
from dnnjit.frontends.torch.promotion import argument_types, arithmetic_type, common_type, converted_number
from dnnjit.frontends.torch.sizes import AS_ON_GPU, Shaped, Sizes
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# Narrower integers wrap in torch and saturate in dnnjit.
_EXACT = (torch.int64, torch.bool)

Rule: TypeAlias = Callable[..., Any]  # takes the translation and then the operator's arguments, by position
RULES: dict[object, Rule] = {}
_TAKES_INTEGERS: set[object] = set()
_UNPROMOTED: set[object] = set()


def rule(*names: str, integers: bool = False, promotes: bool = True) -> Callable[[Rule], Rule]:
    """Translate the operators named "op", "op.overload" or "namespace::op" by the decorated function.

    A rule with one result gets its arguments converted as eager code converts them: without `promotes`, only numbers.
    """

    def register(function: Rule) -> Rule:
        for name in names:
            namespace, _, rest = name.rpartition("::")
            target = operator.attrgetter(f"{namespace or 'aten'}.{rest}{'' if '.' in rest else '.default'}")(torch.ops)
            RULES[target] = function
            if integers:
                _TAKES_INTEGERS.add(target)
            if not promotes:
                _UNPROMOTED.add(target)
        return function

    return register


def refuse(reason: str) -> NoReturn:
    raise NotSupportedError(reason)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class _Varying(int):
    """A number that follows the input sizes. Kernels take it as an argument, so that it compiles nothing."""


class _Operations:
    """A graph's operations, computing in one type."""

    def __init__(self, graph: Graph, compute: torch.dtype) -> None:
        self._graph, self.compute = graph, compute

    def __getattr__(self, name: str) -> Any:
        operation = functools.partial(getattr(self._graph, name), compute_data_type=self.compute)
        if self.compute.is_floating_point:
            return operation
        # The graph would give float32 to a result with no type of its own.
        return lambda *arguments: operation(*arguments).set_data_type(self.compute)


class Translation:
    """Each node's result gets the type that eager code gives it. Images are kept channels last."""

    ops: _Operations
    result: Any  # what the node being translated gives in torch
    is_gpu: bool  # whether it follows torch's GPU kernel, where that and the CPU's differ

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self._sizes = graph, sizes
        self.values: dict[Node, Any] = {}
        self.numbers: dict[Tensor, int] = {}  # passed by value
        self._images: set[Tensor] = set()
        self._finished: set[Tensor] = set()

    def add_input(self, node: Node, strides: Sequence[int]) -> Tensor:
        shaped = self._sizes[node]
        if not isinstance(shaped, Shaped):
            refuse("its operand is not a dense tensor")
        tensor = self.values[node] = self.graph.tensor(
            shaped.dims,
            strides or None,
            shaped.dtype,
            is_pass_by_value=self._sizes.is_host_scalar(node),
            name=node.name,
        )
        if len(strides) > 3 and strides[1] == 1:
            self._images.add(tensor)
        self._finished.add(tensor)
        return tensor

    def add_output(self, node: Node, *, any_layout: bool) -> Tensor:
        tensor, shaped = self.values[node], self._sizes[node]
        strides = shaped.strides
        if any_layout and tensor in self._images:
            strides = layouts.packed(shaped.dims, channels_last(len(shaped.dims)))
        elif not layouts.is_packed(shaped.dims, strides):
            strides = layouts.packed(shaped.dims, layouts.order_of(shaped.dims, strides))
        if not tensor.get_is_virtual():
            tensor = self._copy(tensor, shaped.dtype)
        output: Tensor = tensor.set_output(True).set_name(node.name).set_dim(shaped.dims).set_stride(strides or [1])
        return output

    def add_node(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        self._node, self.result = node, self._sizes[node]
        results = self.result if isinstance(self.result, tuple) else (self.result,)
        operands = [self._sizes[given] for given in node.all_input_nodes]
        types = {x.dtype for x in (*results, *operands) if isinstance(x, Shaped)}
        gives_floats = isinstance(self.result, Shaped) and self.result.dtype in FLOATS
        allowed = FLOATS + (_EXACT if gives_floats or node.target in _TAKES_INTEGERS else ())
        unused = {torch.int64} if "with_indices" in str(node.target) and results[0].dtype in FLOATS else set()
        if others := types.difference(allowed, unused):
            refuse(f"it works on {min(map(str, others))}")
        on_gpu = any(isinstance(x, Shaped) and x.device.type != "cpu" for x in results)
        self.is_gpu = on_gpu or AS_ON_GPU in node.meta
        given = _positional(node)
        arguments = map_arg(given, self._argument)
        if isinstance(self.result, tuple):  # a split, or a layer whose statistics and parameters have their own types
            common = functools.reduce(torch.promote_types, types - unused)
            self.ops = _Operations(self.graph, arithmetic_type(common))
            made = RULES[node.target](self, *arguments)
            self.values[node] = [x and shaped and self._finish(x, shaped) for x, shaped in zip(made, results)]
        else:
            traced = map_arg(given, self._sizes.__getitem__)
            self.ops = _Operations(self.graph, arithmetic_type(common_type(node.target, traced, self.result)))
            dtypes = argument_types(node.target, traced, self.result, is_gpu=self.is_gpu)
            made = RULES[node.target](self, *map(self._converted, arguments, dtypes))
            self.values[node] = self._finish(made, self.result)

    def _argument(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        number = self._sizes[node]
        return _Varying(number) if type(number) is int else number

    def _converted(self, given: Any, dtype: torch.dtype | None) -> Any:
        if given is None or dtype is None:
            return given
        if isinstance(given, Sequence):
            return [self._converted(part, dtype) for part in given]
        if not isinstance(given, Tensor | _Varying):
            return converted_number(given, dtype)
        if dtype is self.ops.compute or (isinstance(given, Tensor) and self._node.target in _UNPROMOTED):
            return given  # each operation converts what it reads to the type in which it computes
        tensor: Tensor = self.operand(given)
        if tensor.get_data_type() is to_data_type(dtype):
            return tensor
        copy = self._copy(tensor, dtype).set_dim(dims := tensor.get_dim())
        return self.image(copy, dims) if self.is_image(tensor) else copy

    def _copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self.graph.identity(tensor, compute_data_type=arithmetic_type(dtype)).set_data_type(dtype)

    def _finish(self, tensor: Tensor, shaped: Shaped) -> Tensor:
        if tensor not in self._finished:
            self._finished.add(tensor.set_dim(shaped.dims).set_data_type(shaped.dtype))
            if tensor in self._images:
                self.image(tensor, shaped.dims)
        return tensor

    # For the rules. get_dim is immediate on a tensor whose dimensions are set, as each argument's are.

    def varies(self, argument: int, axis: int) -> bool:
        return self._sizes.varies(self._node.args[argument], axis)

    def operand(self, given: Any) -> Any:
        if not isinstance(given, _Varying):
            return given
        tensor = self.graph.tensor([1], data_type=torch.int64, is_pass_by_value=True)
        self.numbers[tensor] = int(given)
        return tensor

    def image(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        """Say that the second axis holds channels. If the tensor reaches memory, they are innermost there."""
        if len(dims) > 2:
            self._images.add(tensor)
            if tensor.get_is_virtual():
                tensor.set_stride(layouts.packed(dims, channels_last(len(dims))))
        return tensor.set_dim(dims)

    def is_image(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._images

    def like(self, tensor: Tensor, *operands: object) -> Tensor:
        """Make `tensor` an image if one of the operands of its rank is."""
        rank = len(self.result.dims) if isinstance(self.result, Shaped) else None
        if any(isinstance(x, Tensor) and x in self._images and len(x.get_dim()) == rank for x in operands):
            self._images.add(tensor)
        return tensor

    def reshape(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        if tensor.get_dim() == (list(dims) or [1]):
            return tensor
        reshaped: Tensor = self.ops.reshape(tensor).set_dim(dims)
        return reshaped

    def per_channel(self, parameter: Tensor, rank: int) -> Tensor:
        return self.reshape(parameter, [1, parameter.get_dim()[0], *[1] * (rank - 2)])

    def filled(self, value: Any, dims: Sequence[int]) -> Tensor:
        tensor: Tensor = self.ops.identity(self.operand(value)).set_dim(dims)
        return tensor

    def reduce(self, tensor: Tensor, dims: Sequence[int], axes: Sequence[int], mode: str) -> Tensor:
        kept = [1 if axis in axes else size for axis, size in enumerate(dims)]
        reduced: Tensor = self.ops.reduction(tensor, mode).set_dim(kept)
        return reduced


def _positional(node: Node) -> list[Any]:
    """Every argument in the order of the operator's schema, with defaults filled in."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]
