"""The table of operators. A rule takes a node's inputs by position and its attributes by keyword."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from dnnjit.frontends.onnx.algebra.sizes import Dim, fixed
from dnnjit.frontends.onnx.algebra.values import Value
from dnnjit.frontends.onnx.files.model import Node

NEWEST_OPSET = 29  # whose definitions the rules follow
MICROSOFT = "com.microsoft."  # before the names of ONNX Runtime's own operators

Function = TypeVar("Function", bound=Callable[..., Any])
Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


class Rule(NamedTuple):
    translate: Callable[..., Any] | None  # None to use the function that ONNX defines the operator by
    keywords: frozenset[str] = frozenset()  # its attributes, and "node" if it wants that
    widens: bool = False
    only: Mapping[str, Collection[Any]] = {}

    def objections(self, node: Node) -> Iterator[str]:
        for key, given in node.attrs.items() if self.translate else ():
            if key not in self.keywords or key == "node":
                yield f"{node.op} with the attribute {key}"
            elif key in self.only and given not in self.only[key]:
                yield f"{node.op} with {key}={given}"


RULES: dict[str, Rule] = {}


def rule(
    *names: str, takes: Collection[str] = (), widens: bool = False, **only: Collection[Any]
) -> Callable[[Function], Function]:
    """Its attributes are its keywords, those in `takes`, and those whose values `only` lists. Others are refused.

    With `widens`, 16-bit inputs arrive as float32, and float results take the first input's type.
    """

    def enter(function: Function) -> Function:
        keywords = frozenset([*inspect.getfullargspec(function).kwonlyargs, *takes, *only])
        RULES.update(dict.fromkeys(names, Rule(function, keywords, widens, only)))
        return function

    return enter


def by_definition(*names: str) -> None:
    """These are translated from the functions of simpler operators that the `onnx` package has for them."""
    RULES.update(dict.fromkeys(names, Rule(None)))


class Requests(abc.ABC):
    """What a rule may ask of the translation, which may have to cut the plan to answer."""

    @abc.abstractmethod
    def read(self, value: Value) -> Value:
        """The same as a known value."""

    @abc.abstractmethod
    def repeat(self, step: Step, count: Dim, states: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
        """`step(states, elements)` gives new states and some results. This gives the last states and all results."""

    @abc.abstractmethod
    def seed(self) -> Value:
        """An integer that differs for each run and each request."""


REQUESTS = ContextVar[Requests]("requests")


def inputs(given: Sequence[Any], count: int) -> list[Any]:
    """The first so many, with None for those that a node leaves off its end."""
    return [*given, *[None] * count][:count]


def numbers(given: Value | Sequence[Any]) -> list[Dim]:
    """The elements of an input, or of what older opsets have as an attribute. Sizes among them still vary."""
    return REQUESTS.get().read(given).array.ravel().tolist() if isinstance(given, Value) else list(given)


def constants(given: Value | Sequence[Any]) -> list[Any]:
    return list(map(fixed, numbers(given)))
