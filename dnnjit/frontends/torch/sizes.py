"""The sizes in a traced graph, which are formulas in its inputs' sizes once those have been seen to change."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# By the names of sympy's classes. Its own substitution would be most of the time that a new shape takes.
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
}
_FEW_INPUTS = 4  # so many may have one shape by chance, as queries, keys, values and a gradient do
AS_ON_GPU = "dnnjit_as_on_gpu"  # in a node's meta: its CPU tensors stand for a GPU's


@dataclass(frozen=True)
class Shaped:
    """A tensor as eager code would lay it out."""

    dims: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class Varying(int):
    """A number that follows the input sizes, with its formula: torch's expression, or a function and its arguments."""

    formula: Any

    @staticmethod
    def of(number: Any, formula: Any) -> Any:
        if type(number) is not int or isinstance(formula, int):
            return number
        made = Varying(number)
        made.formula = formula
        return made

    @staticmethod
    def derived(function: Callable[..., int], *arguments: Any) -> Any:
        """The function must be the same object at every call."""
        number = int(function(*(int(x) if isinstance(x, Varying) else x for x in arguments)))
        if not any(isinstance(x, Varying) for x in arguments):
            return number
        return Varying.of(number, _Call(function, tuple(map(formula_of, arguments))))

    def __add__(self, other: int) -> Any:
        return Varying.derived(operator.add, self, other) if isinstance(other, int) else NotImplemented

    def __sub__(self, other: int) -> Any:
        return Varying.derived(operator.sub, self, other) if isinstance(other, int) else NotImplemented

    def __rsub__(self, other: int) -> Any:
        return Varying.derived(operator.sub, other, self) if isinstance(other, int) else NotImplemented

    def __mul__(self, other: int) -> Any:
        return Varying.derived(operator.mul, self, other) if isinstance(other, int) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class _Call:
    function: Callable[..., int]
    args: tuple[Any, ...]


def formula_of(number: Any) -> Any:
    return number.formula if isinstance(number, Varying) else number


def _described(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor) and traced.layout is torch.strided:
        return Shaped(_described(traced.shape), _described(traced.stride()), traced.dtype, traced.device)
    if isinstance(traced, list | tuple):
        return tuple(map(_described, traced))
    if not isinstance(traced, _SYMBOLIC):
        return traced
    return int(traced.node.expr) if traced.node.expr.is_Integer else traced.node.expr


def _free_symbols(described: Any) -> Iterator[Any]:
    if isinstance(described, Shaped):
        described = described.dims + described.strides
    if isinstance(described, tuple):
        for part in described:
            yield from _free_symbols(part)
    else:
        yield from getattr(described, "free_symbols", ())


def tie_sizes(module: GraphModule) -> None:
    """Where many inputs have one shape, as the layers of a key-value cache do, let them share its symbols.

    torch gives each its own, and every layer would be planned and resized apart. If they ever differ, it traces again.
    """
    alike = defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if isinstance(x := node.meta.get("example_value"), torch.Tensor) and not x.is_nested:
            sizes = [(size.node.hint,) if isinstance(size, torch.SymInt) else size for size in x.shape]
            if (None,) not in sizes:
                alike[x.dtype, *sizes].append(x.shape)
    for first, *others in (shapes for shapes in alike.values() if len(shapes) > _FEW_INPUTS):
        for a, b in (pair for other in others for pair in zip(first, other)):
            bool(a == b)  # this is what makes the guard


class Formulas:
    """What each node of a graph gives, and where in the graph's inputs each symbol's value is found."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._described = {node: _described(node.meta.get("val")) for node in nodes}
        self._numbers = {node for node in nodes if isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))}
        for node in (node for node in nodes if node.op == "get_attr"):
            # The function that an operator is given is a constant, like a number.
            if isinstance(function := operator.attrgetter(node.target)(node.graph.owning_module), GraphModule):
                self._described[node] = function
                self._numbers.add(node)
        devices = [x.device for x in self._described.values() if isinstance(x, Shaped)]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._readers: dict[Any, tuple[Node, Callable[[Any], Any]]] = {}
        hints = {}
        for node in (node for node in nodes if node.op == "placeholder"):
            traced = node.meta.get("val")
            readers: list[Callable[[Any], Any]] = [lambda number: number]
            if isinstance(self._described[node], Shaped):
                readers = [
                    lambda tensor, get=get, axis=axis: get(tensor, axis)  # type: ignore[misc]
                    for get in (torch.Tensor.size, torch.Tensor.stride)
                    for axis in range(traced.dim())
                ]
            for read in readers:
                size = read(traced)
                if isinstance(size, _SYMBOLIC) and size.node.expr.is_Symbol and size.node.hint is not None:
                    self._readers.setdefault(size.node.expr, (node, read))
                    hints[size.node.expr] = size.node.hint
        self.example = self.sizes(tuple(hints.values()))

    def read(self, values: Mapping[Node, Any]) -> tuple[Any, ...]:
        return tuple([read(values[node]) for node, read in self._readers.values()])

    def sizes(self, symbols: tuple[Any, ...]) -> ConcreteSizes:
        return ConcreteSizes(self._described, dict(zip(self._readers, symbols)), self.device)

    def described(self, node: Node) -> Any:
        """It is equal for nodes that give the same at all sizes."""
        return self._described[node]

    def is_known(self, node: Node) -> bool:
        """False if a size depends on a tensor's contents."""
        return all(symbol in self._readers for symbol in _free_symbols(self._described[node]))

    def is_number(self, node: Node) -> bool:
        return node in self._numbers and self.is_known(node)

    def varies(self, node: Node) -> bool:
        return next(_free_symbols(self._described[node]), None) is not None


class ConcreteSizes:
    """What each node gives for one set of input sizes."""

    def __init__(self, described: Mapping[Node, Any], symbols: dict[Any, Any], device: torch.device) -> None:
        self._described, self._symbols, self._device = described, symbols, device
        self._evaluated: dict[Any, Any] = dict(symbols)
        self.key = tuple(symbols.values())

    def __getitem__(self, node: Node) -> Any:
        return self._concrete(self._described[node])

    def of(self, traced: Any) -> Any:
        """For a value of an inner graph."""
        return self._concrete(_described(traced))

    def is_host_scalar(self, node: Node) -> bool:
        """Whether it is a 0-d CPU tensor in a GPU's graph. torch passes those to kernels by value."""
        shaped = self._described[node]
        return isinstance(shaped, Shaped) and not shaped.dims and shaped.device.type == "cpu" != self._device.type

    def varies(self, node: Node, axis: int) -> bool:
        return next(_free_symbols(self._described[node].dims[axis]), None) is not None

    def described(self, node: Node) -> Any:
        return self._described[node]

    def with_formulas(self, node: Node) -> Any:
        """A number, a tensor's dimensions, or a tuple of those, in which each number that varies is `Varying`."""

        def paired(given: Any) -> Any:
            if isinstance(given, Shaped | tuple):
                return tuple(map(paired, given.dims if isinstance(given, Shaped) else given))
            return Varying.of(self._concrete(given), given)

        return paired(self._described[node])

    def is_constant(self, node: Node) -> bool:
        return next(_free_symbols(self._described[node]), None) is None

    def number(self, formula: Any) -> Any:
        if isinstance(formula, int) or formula is None:
            return formula
        if (number := self._evaluated.get(formula)) is None:
            number = self._evaluated[formula] = self._evaluate(formula)
        return number

    def _evaluate(self, formula: Any) -> Any:
        if isinstance(formula, _Call):
            return formula.function(*map(self.number, formula.args))
        if formula.is_Integer:
            return int(formula)
        if (function := _ARITHMETIC.get(type(formula).__name__)) and all(x.is_integer for x in formula.args):
            return function(*map(self.number, formula.args))
        number = formula.subs(self._symbols)
        return (bool if number.is_Boolean else int if number.is_Integer else float)(number)

    def _concrete(self, given: Any) -> Any:
        if type(given) is int:
            return given
        if isinstance(given, Shaped):
            return Shaped(self._concrete(given.dims), self._concrete(given.strides), given.dtype, given.device)
        if isinstance(given, tuple):
            return tuple(map(self._concrete, given))
        if not hasattr(given, "free_symbols"):
            return given
        return self.number(given) if given in self._evaluated or given.free_symbols <= self._symbols.keys() else given
