"""What a function under @jit computes with: stand-ins for arrays, which add operations to a graph."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._promotion import compute_type, promoted
from dnnjit.frontends.jit.closures import with_arrays_replaced
from dnnjit.frontends.jit.indexing import indexed
from dnnjit.frontends.shared import positions
from dnnjit.frontends.shared.callers import is_array, mapped
from dnnjit.frontends.shared.composer import Composer
from dnnjit.graph.graph import Graph
from dnnjit.graph.inference import own_types
from dnnjit.graph.tensor import Node, Tensor
from dnnjit.operations import OPERATION_NAMES, OPERATIONS
from dnnjit.runtime.arrays import is_torch

_SUMS = ("reduction", "genstats", "cumsum")
_ATTENTION = ("attention", "sdpa", "sdpa_backward")
# A graph takes a tensor for each of these results. Here True asks for it, and it follows the others.
_EXTRA_RESULTS = {
    "dBias": "dbias",
    "dSink_token": "dsink_token",
    "score_max": "max",
    "score_sum_exp": "sum_exp",
    "rng_dump": "rng_dump",
}
_TABLES = ". A table that positions index must be a variable of its own, or in a graph a tensor"
TRACING: ContextVar[Trace | None] = ContextVar("tracing", default=None)
SCORING: ContextVar[Trace | None] = ContextVar("scoring", default=None)  # the trace whose attention is being added


class Trace(Composer):
    """Values stay in the compute type. A product's operands and the results take the type that eager code gives."""

    def __init__(self, graph: Graph, *, binds_arrays: bool = True) -> None:
        super().__init__(graph)
        self._binds_arrays = binds_arrays
        self.captured: dict[int, tuple[Traced, object]] = {}  # arrays that the function found elsewhere, by id
        self.is_open = True
        self._eager: dict[Tensor, DataType] = {}
        self.bare: set[Tensor] = set()  # arguments without axes, to which a graph gives the dimensions [1]
        self.given_bare: set[Tensor] = set()  # results that are returned without axes

    def argument(self, array: object) -> Traced:
        if isinstance(array, np.floating):  # like a Python number, it widens no float
            self.bare.add(tensor := self.graph.tensor([1], data_type=array.dtype, is_pass_by_value=True))
            return Traced(self, tensor)
        if isinstance(array, np.matrix):
            raise GraphError("under @jit, * and ** work element by element, unlike a matrix's: give np.asarray(matrix)")
        if is_torch(array) and sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(array):
            raise NotSupportedError("@jit does not work under torch.func's transforms: use dnnjit.grad or autograd")
        tensor = self.graph.tensor_like(array)
        self._eager[tensor] = tensor.get_data_type()
        if not getattr(array, "ndim", 1):
            self.bare.add(tensor)
        return Traced(self, tensor)

    def alias(self, x: Tensor) -> Tensor:
        """Another tensor with the same values and type."""
        same = self.graph.reshape(x).set_dim(x.get_dim()).set_data_type(x.get_data_type())
        if x in self._eager:
            self._eager[same] = self._eager[x]
        if x in self.bare:
            self.bare.add(same)
        return same

    def gradient(self, dx: Tensor, x: Tensor) -> Traced:
        """dx, as a value of x's type, shape and layout."""
        self._eager[dx.set_stride(x.get_stride())] = self.dtype(x)
        if x in self.bare:
            self.given_bare.add(dx)
        return Traced(self, dx)

    def dtype(self, tensor: Tensor) -> DataType:
        return self._eager.get(tensor) or tensor.get_data_type()

    def converted(self, x: Tensor, dtype: DataType, compute: DataType | None = None) -> Tensor:
        self._eager[copy := super().converted(x, dtype, compute)] = dtype
        return copy

    def _captured(self, array: object) -> Traced:
        if not self._binds_arrays:
            raise GraphError("a graph's score function cannot read an array: declare a tensor for it with tensor_like")
        if id(array) not in self.captured:
            self.captured[id(array)] = self.argument(array), array
        return self.captured[id(array)][0]

    def _unwrapped(self, given: object) -> object:
        if isinstance(given, Tensor):  # a score function has captured it
            self._eager.setdefault(given, given.get_data_type())
        given = self._captured(given) if is_array(given) else given
        return given._tensor if isinstance(given, Traced) else given

    def _rounded(self, x: object) -> object:
        if isinstance(x, Tensor) and (dtype := self.dtype(x)).is_float and dtype is not x.get_data_type():
            return self.converted(x, dtype)
        return x

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """One of its own methods, from traced values to traced values."""
        if not self.is_open:
            raise GraphError("a value from inside a @jit function was used after the function had returned")
        arguments, keywords = mapped(self._unwrapped, (arguments, keywords))
        return mapped(lambda tensor: tensor and Traced(self, tensor), getattr(self, method)(*arguments, **keywords))

    def apply(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        if operation in _ATTENTION:
            return self._attended(operation, *arguments, **keywords)
        if operation in OPERATIONS and OPERATIONS[operation].is_matrix_product:
            arguments, keywords = mapped(self._rounded, (arguments, keywords))
        if operation == "reinterpret" and arguments and isinstance(x := arguments[0], Tensor):
            is_held = self.dtype(x) is x.get_data_type()
            arguments = (x if is_held else self.converted(x, self.dtype(x)), *arguments[1:])
        results = getattr(self.graph, operation)(*arguments, **keywords)
        self._settle_types(self.graph._nodes[-1])
        return results

    def scored(self, function: Callable[..., Any], score: Tensor, *places: Tensor) -> Any:
        """Call a score function. What is not a tensor is left for the graph to refuse."""
        if self._binds_arrays:
            function = with_arrays_replaced(function, self._captured)
        self._eager |= {x: x.get_data_type() for x in (score, *places)}
        scoring = SCORING.set(self)
        try:
            result = self._unwrapped(function(*(Traced(self, x) for x in (score, *places))))
        finally:
            SCORING.reset(scoring)
        if isinstance(result, Tensor) and self.dtype(result) is DataType.BOOLEAN:
            raise GraphError("score_mod must give a score, not a truth value: mask with ops.where(keep, score, -inf)")
        return result

    def _scored_as_in_cudnn(self, function: Callable[..., Any], _: Graph, score: Tensor) -> Any:
        """In place of a graph, the function gets the operations on traced values."""
        methods = SimpleNamespace(**{name: functools.partial(self.call, name) for name in OPERATION_NAMES})
        return self.scored(functools.partial(with_arrays_replaced(function, self._captured), methods), score)

    def _attended(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        """These add several nodes. Their results have q's type, whatever the bias's."""
        method, first = getattr(self.graph, operation), len(self.graph._nodes)
        given = mapped(self._rounded, inspect.signature(method).bind(*arguments, **keywords).arguments)
        given |= given.pop("options", {})
        dtype = self.dtype(self.graph._tensor(given["q"], "q"))
        given["compute_data_type"] = compute = given.get("compute_data_type") or compute_type(dtype)
        for name in ("score_mod", "score_mod_bprop") if operation != "attention" else ():
            if callable(given.get(name)):
                given[name] = functools.partial(self._scored_as_in_cudnn, given[name])
        extras = [name for name in _EXTRA_RESULTS if given.get(name)]
        if wrong := [name for name in extras if given[name] is not True]:
            raise GraphError(f"under @jit nothing is written into an array: {wrong[0]}=True adds it to the results")
        scoring = SCORING.set(self)
        try:
            results = method(**given)
        finally:
            SCORING.reset(scoring)
        for node in self.graph._nodes[first:]:
            untyped = [y for y in node.outputs if y and y._declared.dtype is DataType.NOT_SET]
            if untyped and node.op == "reshape":
                self._settle_types(node)
            elif node.op in _ATTENTION:
                for y in set(untyped).difference(own_types(node)):
                    self._eager[y.set_data_type(compute_type(to_data_type(compute)))] = dtype
                for y in set(untyped).intersection(own_types(node)):
                    self._eager[y] = y.get_data_type()
        if not extras:
            return results
        made = OPERATIONS[operation].by_name((), self.graph._nodes[-1].outputs)
        return (*results, *(made[_EXTRA_RESULTS[name]] for name in extras))

    def composed(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return function(self, *arguments)

    def _settle_types(self, node: Node) -> None:
        operation, own = OPERATIONS[node.op], own_types(node)
        present = [x for x in node.inputs if x and x not in own]
        types = [self._eager[x] for x in present if x in self._eager]
        weak = [DataType.FLOAT if self.dtype(x).is_float else DataType.INT64 for x in present if x not in self._eager]
        is_exact = operation.is_exact_on_integers(node.attrs) and not node.compute.is_float
        compute = compute_type(common := promoted(types, weak, [] if is_exact else [DataType.FLOAT]))
        if node.compute is DataType.NOT_SET:
            node.compute = compute
        mode, first = node.attrs.get("mode", ""), common
        if mode.startswith(("CMP_", "LOGICAL_")):
            first = DataType.BOOLEAN
        elif "norm" in node.op and types[0].is_float:  # its parameters are often wider than its data
            first = types[0]
        elif not common.is_float and (operation.is_matrix_product or node.op in _SUMS or mode == "GEN_INDEX"):
            first = compute
        held = promoted(x.get_data_type() for x in present) if operation.is_view else promoted([compute, node.compute])
        if operation.keeps_type and (source := node.inputs[0]) in self._eager and source:
            first, held = self._eager[source], source.get_data_type()
        if node.op == "block_scale_dequantize":  # whatever the codes and the zero points are
            first = self._eager.get(node.inputs[1] or present[0], compute)
            first = first if first.is_half else compute
        for at, tensor in enumerate(node.outputs):
            if tensor and (tensor in own or tensor._declared.dtype is not DataType.NOT_SET):
                self._eager[tensor] = tensor.get_data_type()
            elif tensor:
                self._eager[tensor] = compute if at else first
                tensor.set_data_type(held if at or first is not DataType.BOOLEAN else first)


def trace_scores(graph: Graph, function: Callable[..., Any], score: Tensor, *places: Tensor) -> Any:
    """Call `attention`'s score function, within the @jit function that is making the graph, if one is."""
    if (trace := SCORING.get()) and trace.graph is graph:
        return trace.scored(function, score, *places)
    trace = Trace(graph, binds_arrays=False)
    try:
        return trace.scored(function, score, *places)
    finally:
        trace.is_open = False


def _dividing(function: Callable[..., Tensor], is_reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Traced, other: Any) -> Traced:
        other = other.item() if isinstance(other, np.generic) else other
        return self._call("composed", function, *((other, self) if is_reflected else (self, other)))

    return method


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Traced, *others: object) -> Traced:
        return self._call(name, *((*others, self) if is_reflected else (self, *others)))

    return method


def _bitwise(on_truths: str, on_integers: str) -> Callable[..., Traced]:
    def method(self: Traced, other: object) -> Traced:
        if self.dtype.is_float or (isinstance(other, Traced) and other.dtype.is_float) or isinstance(other, float):
            raise GraphError("&, |, ^ and ~ take integers and the results of comparisons, not floats")
        are_truths = self.dtype is DataType.BOOLEAN and not (
            isinstance(other, Traced) and other.dtype is not self.dtype
        )
        return self._call(on_truths if are_truths else on_integers, self, other)

    return method


def _reduction(mode: str) -> Callable[..., Traced]:
    def method(self: Traced, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Traced:
        dims = self.shape
        chosen = range(len(dims)) if axis is None else self._axes([axis] if isinstance(axis, int) else axis)
        reduced = self._call("reduced", self, chosen, mode)
        return reduced if keepdims else reduced.reshape([size for at, size in enumerate(dims) if at not in chosen])

    return method


class Traced:
    """An array inside a @jit function. It has a shape and a type, but no contents yet."""

    __array_ufunc__ = None  # so that `array + traced` comes here

    def __init__(self, trace: Trace, tensor: Tensor) -> None:
        self._trace, self._tensor = trace, tensor
        self._call: Callable[..., Traced] = trace.call

    def __repr__(self) -> str:
        return f"Traced({self.dtype.value}{list(self.shape)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.get_dim())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DataType:
        return self._trace.dtype(self._tensor)

    def set_dim(self, dim: Iterable[int]) -> Self:
        """For the operations whose result's dimensions are the caller's choice, as in a graph."""
        self._tensor.set_dim(dim)
        return self

    def astype(self, data_type: object, *, truncate: bool = False) -> Traced:
        """A float becomes the nearest integer, or with `truncate` the next towards zero, as in NumPy and torch."""
        source, dtype, call = self, to_data_type(data_type), self._call
        if truncate and self.dtype.is_float and not dtype.is_float and dtype is not DataType.BOOLEAN:
            source = call("binary_select", call("ceil", self), call("floor", self), self < 0)
        return call("converted", source, dtype)

    def view(self, data_type: object) -> Traced:
        """The same bits as another type, as in NumPy and torch."""
        return self._call("reinterpret", self, data_type)

    def reshape(self, *dims: Any) -> Traced:
        sizes = list(dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims)
        if sizes.count(-1) == 1 and all(sizes):
            sizes[sizes.index(-1)] = math.prod(self.shape) // -math.prod(sizes)
        return self._call("reshape", self).set_dim(sizes)

    def _axes(self, axes: Iterable[int]) -> list[int]:
        axes, rank = list(axes), self.ndim
        if not all(-rank <= axis < rank for axis in axes):
            raise GraphError(f"{self} does not have the axes {axes}")
        return [axis % rank for axis in axes]

    def permute(self, *axes: Any) -> Traced:
        order = self._axes(axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes)
        return self._call("transpose", self, order)

    @property
    def T(self) -> Traced:
        return self.permute(range(self.ndim)[::-1])

    def __getitem__(self, index: Any) -> Traced:
        """As NumPy's, with integers, slices, None, the ellipsis and integer arrays. In a score function, positions."""
        parts = list(index if isinstance(index, tuple) else [index])
        if SCORING.get() and any(isinstance(part, Traced) for part in parts):
            return self._pick(self, parts)
        if wrong := [part for part in parts if isinstance(part, list | tuple)]:
            raise GraphError(f"under @jit an index takes no {type(wrong[0]).__name__}: make it an array")
        return self._call("composed", indexed, self, parts)

    def _along(self, axis: int | None) -> tuple[Traced, int]:
        """As in NumPy, no axis means that of the flattened array."""
        return (self.reshape(-1), 0) if axis is None else (self, self._axes([axis])[0])

    def take(self, indices: Any, axis: int | None = None) -> Traced:
        x, axis = self._along(axis)
        return x[(*[slice(None)] * axis, indices)]

    def cumsum(self, axis: int | None = None) -> Traced:
        return self._call("cumsum", *self._along(axis))

    def argsort(self, axis: int | None = -1) -> Traced:
        """Stable, with NaN last."""
        return self._call("sort", *self._along(axis))[1]

    def _place_of(self, operation: str, axis: int | None, keepdims: bool) -> Traced:
        x, along = self._along(axis)
        found = self._call(operation, x, along)
        if keepdims:
            return found.reshape([1] * self.ndim) if axis is None else found
        return found.reshape([size for at, size in enumerate(x.shape) if at != along])

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        return self._place_of("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        return self._place_of("argmin", axis, keepdims)

    def clip(self, min: Any = None, max: Any = None) -> Traced:
        return self._call("clamped", self, min, max)

    def _pick(self, table: object, parts: Sequence[Any]) -> Traced:
        if SCORING.get() is None or not all(isinstance(x, Traced | numbers.Integral) for x in parts):
            raise GraphError(
                f"under @jit an index takes integers, slices, None and ..., or in a score function positions and "
                f"integers, not {tuple(parts)!r}"
            )
        return self._call(
            "composed", positions.looked_up, table, [x if isinstance(x, Traced) else int(x) for x in parts]
        )

    def __bool__(self) -> NoReturn:
        raise GraphError("under @jit, Python cannot branch on an array's contents: use ops.binary_select")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise GraphError(
            "under @jit, an array has no contents for NumPy to work on: use dnnjit.ops"
            + (_TABLES if SCORING.get() else ", such as ops.take to index an array that is no argument")
        )

    def _divided(self, a: object, b: object) -> Traced:
        is_float = any(isinstance(x, Traced) and x.dtype.is_float for x in (a, b))
        return self._call("div", a, b, compute_data_type=None if is_float else DataType.FLOAT)

    def __truediv__(self, other: object) -> Traced:
        return self._divided(self, other)

    def __rtruediv__(self, other: object) -> Traced:
        return self._divided(other, self)

    def __invert__(self) -> Traced:
        if self.dtype is DataType.BOOLEAN:
            return self._call("logical_not", self)
        return self ^ (-1 if self.dtype.least else self.dtype.greatest)

    to, prod = astype, _reduction("MUL")
    sum, mean, max, min = _reduction("ADD"), _reduction("AVG"), _reduction("MAX"), _reduction("MIN")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __floordiv__, __rfloordiv__ = _dividing(positions.floor_quotient), _dividing(positions.floor_quotient, True)
    __mod__, __rmod__ = _dividing(positions.remainder), _dividing(positions.remainder, True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    __and__, __or__ = _bitwise("logical_and", "bitwise_and"), _bitwise("logical_or", "bitwise_or")
    __xor__ = _bitwise("cmp_neq", "bitwise_xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lt__, __le__, __gt__, __ge__ = _operator("cmp_lt"), _operator("cmp_le"), _operator("cmp_gt"), _operator("cmp_ge")
    __eq__, __ne__ = _operator("cmp_eq"), _operator("cmp_neq")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
