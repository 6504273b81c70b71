"""An operation's entry: a method, which gives its signature, under a decorator that says all the rest."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar

from dnnjit._dtypes import DataType
from dnnjit._errors import NotSupportedError
from dnnjit.operations.json_form import JsonForm
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

T = TypeVar("T")  # what operations take and give: a graph's tensors, or under @jit arrays
Method = TypeVar("Method", bound=Callable[..., Any])
Attrs: TypeAlias = Mapping[str, Any]


class PortName(NamedTuple):
    name: str
    is_optional: bool
    is_list: bool
    dtype: DataType | None = None  # its default, if it holds something other than the operation's data

    @staticmethod
    def parse(word: str) -> PortName:
        name, _, dtype = word.partition(":")
        return PortName(name.rstrip("?*"), "?" in name, "*" in name, DataType(dtype) if dtype else None)


class Backward(NamedTuple):
    """A node as its gradient rule sees it.

    The rule adds operations to `g`, and gives a gradient for each input, or None. They may differ from the inputs by
    broadcasting, and may stop short of the last inputs.
    """

    g: Any
    label: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    losses: Sequence[Any]  # the outputs' gradients, and None for those that have none
    attrs: Attrs
    passed: Callable[[float], Any] = float  # makes an operand of a number that follows the sizes, so compiling nothing

    @property
    def loss(self) -> Any:
        """For a rule that differentiates the first result alone."""
        if any(self.losses[1:]):
            raise NotSupportedError(f"{self.label}: only its first result has a gradient")
        return self.losses[0]


def always(attrs: Attrs) -> bool:
    return True


def never(attrs: Attrs) -> bool:
    return False


@dataclass
class Operation:
    """Ports are written "x scale bias? -> y". `?` marks an optional one, `*` a last list, and `:int32` a type."""

    ports: str
    shape: Callable[[Shapes], Sequence[Dims]]  # the outputs' dimensions
    lower: Callable[[Lowering], None]
    gradient: Callable[[Backward], Sequence[Any]] | None = None
    json: JsonForm = JsonForm()  # noqa: RUF009
    layout_from: int | None = 0  # the data operand; None for the first of full size
    is_exact_on_integers: Callable[[Attrs], bool] = always
    is_matrix_product: bool = False
    is_view: bool = False  # it computes nothing, so a virtual result keeps its inputs' type
    keeps_type: bool = False  # a virtual result has that of the first input, since it holds its elements
    reads_codes: bool = False  # its inputs' types say nothing of the numbers that the graph works in
    only_picks: Callable[[Attrs], bool] = never  # of its inputs' elements, so rounding may come first
    settle: Callable[[Shapes, Sequence[Any]], None] | None = None  # given each port's TensorSpec, or None
    packed_results: Collection[str] = ()  # by name, those that do not follow the data's layout
    ragged_ports: Mapping[str, str] = field(default_factory=dict)  # each with the input that holds its lengths

    def __post_init__(self) -> None:
        self.inputs, self.outputs = (list(map(PortName.parse, side.split())) for side in self.ports.split("->"))

    def by_name(self, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> dict[str, Any]:
        return {port.name: x for port, x in (*zip(self.inputs, inputs), *zip(self.outputs, outputs))}

    def __call__(self, method: Method) -> Method:
        """Enter this in the table, under the method's name."""
        OPERATIONS[method.__name__] = self
        return method


OPERATIONS: dict[str, Operation] = {}


class Options(TypedDict, total=False):
    """The keywords that every operation takes."""

    name: str
    compute_data_type: object


class Entries(Generic[T]):
    """The base of each file's entries."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in vars(cls).items():
            if isinstance(method, FunctionType):  # several may have been made from one function
                method.__name__, method.__qualname__ = name, f"{cls.__name__}.{name}"

    @abc.abstractmethod
    def _add_node(
        self, op: str, inputs: Sequence[object], options: Attrs, gives: Sequence[object] = (), **attrs: Any
    ) -> tuple[Any, ...]:
        """Add a node and give its results. `gives` says which it has, if not all, or has the tensor for one."""

    def _add(self, op: str, inputs: Sequence[object], options: Attrs, **attrs: Any) -> T:
        """For an operation with one result."""
        result: T = self._add_node(op, inputs, options, **attrs)[0]
        return result

    @abc.abstractmethod
    def _type_of(self, operand: object) -> DataType: ...

    @abc.abstractmethod
    def _typed(self, result: T, data_type: object) -> T:
        """The result, with this type unless that is None."""
