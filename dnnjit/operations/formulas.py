"""What all pointwise modes share. Each mode is one line of pointwise.py."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, Unpack

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._json import json_number
from dnnjit._spec import NodeSpec
from dnnjit.ir import scalar
from dnnjit.ir.scalar import Expr
from dnnjit.operations.arguments import integers
from dnnjit.operations.entry import Attrs, Backward, Entries, Method, Operation, Options, T
from dnnjit.operations.gradients.curvatures import CURVATURES
from dnnjit.operations.json_form import AXIS, Json, JsonForm, Reading, Tensors, spellings
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

CLIPS = ("lower_clip", "upper_clip", "slope")
# The keyword of Graph.pointwise, the attribute, the key in JSON, and how the modes that it belongs to begin.
_PARAMETERS = (
    ("lower_clip", "lower_clip", "relu_lower_clip", "RELU"),
    ("upper_clip", "upper_clip", "relu_upper_clip", "RELU"),
    ("negative_slope", "slope", "relu_lower_clip_slope", "RELU"),
    ("swish_beta", "beta", "swish_beta", "SWISH"),
    ("elu_alpha", "alpha", "elu_alpha", "ELU"),
    ("softplus_beta", "beta", "softplus_beta", "SOFTPLUS"),
)
_IN_HIPDNN = frozenset(
    """ABS ADD ADD_SQUARE BINARY_SELECT CEIL CMP_EQ CMP_GE CMP_GT CMP_LE CMP_LT CMP_NEQ DIV ELU ERF EXP FLOOR GELU
    GELU_APPROX_TANH GEN_INDEX IDENTITY LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAX MIN MUL NEG RECIPROCAL RELU RSQRT
    SIGMOID SIN SOFTPLUS SQRT SUB SWISH TAN TANH""".split()  # noqa: SIM905
)

# Of the graph, the result's gradient and the inputs. It gives the one input's gradient, or a tuple. An activation
# needs none, since its backward mode is its gradient.
Gradient: TypeAlias = Callable[..., Any] | None


@dataclass(frozen=True)
class Formula:
    compute: Callable[..., Expr]  # of the inputs, and then of the node's parameters, which have defaults
    gradient: Gradient
    on_integers: bool

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(p.name for p in inspect.signature(self.compute).parameters.values() if p.default is not p.empty)

    @functools.cached_property
    def arity(self) -> int:
        return len(inspect.signature(self.compute).parameters) - len(self.parameters)


FORMULAS: dict[str, Formula] = {}


def mode(
    name: str, compute: Callable[..., Expr], gradient: Gradient = None, *, on_integers: bool = False
) -> Callable[[Method], Method]:
    """Enter a mode. The method under this decorator gets the mode's name among its options."""
    FORMULAS[name] = Formula(compute, gradient, on_integers)

    def with_mode(method: Any) -> Any:
        return functools.wraps(method)(lambda *arguments, **options: method(*arguments, mode=name, **options))

    return with_mode


def add_pointwise(graph: Entries[T], inputs: Sequence[object], options: Attrs, **given: Any) -> T:
    """`given` has keywords of `pointwise`. Those of other modes are ignored."""
    options = dict(options)
    attrs = {"mode": (name := options.pop("mode"))}
    if given.get("is_parameter"):
        attrs["is_parameter"] = True
    if any(x is None for x in inputs):  # its ports are optional only because modes differ in their number
        raise GraphError(f"the pointwise mode {name} takes tensors of its graph and numbers, not a NoneType")
    for keyword, key, _, modes in (*_PARAMETERS, ("axis", "axis", AXIS, "GEN_INDEX")):
        if (number := options.pop(keyword, given.get(keyword))) is None or not name.startswith(modes):
            continue
        if not isinstance(number, numbers.Real) or math.isnan(number):
            raise GraphError(f"the {key} of {name} must be a number, not {number!r}")
        if (key, float(number)) != ("upper_clip", math.inf):
            attrs[key] = integers([number], key)[0] if key == "axis" else float(number)
    return graph._add("pointwise", inputs, options, **attrs)


def unary(self: Entries[T], input: T | float, **options: Unpack[Options]) -> T:
    return add_pointwise(self, [input], options)


def binary(self: Entries[T], a: T | float, b: T | float, **options: Unpack[Options]) -> T:
    return add_pointwise(self, [a, b], options)


def numbered(self: Entries[T], input0: T | float, input1: T | float, **options: Unpack[Options]) -> T:
    return add_pointwise(self, [input0, input1], options)


def comparison(self: Entries[T], input: T | float, comparison: T | float, **options: Unpack[Options]) -> T:
    return add_pointwise(self, [input, comparison], options)


def backward(self: Entries[T], loss: T | float, input: T | float, **options: Unpack[Options]) -> T:
    return add_pointwise(self, [loss, input], options)


def _shape(node: Shapes) -> list[Dims]:
    if node.attrs.pop("is_parameter", False):
        node.require_parameter(1, of=0)
    if (dims := node.broadcast(*node.inputs)) is None:
        node.fail(" and ".join(map(node.show, range(len(node.inputs)))) + " do not broadcast")
    if node.given and node.broadcasts_to(dims, node.given):
        dims = node.given
    if node.attrs["mode"] == "GEN_INDEX":
        node.axis(len(dims))
    if node.attrs.get("lower_clip", 0) > node.attrs.get("upper_clip", math.inf):
        node.fail(f"lower_clip {node.attrs.get('lower_clip', 0)} is above upper_clip {node.attrs['upper_clip']}")
    if node.attrs["mode"] == "SOFTPLUS_FWD" and node.attrs.get("beta") == 0:
        node.fail("softplus_beta divides the result, so it cannot be 0")
    return [dims]


def _lower(node: Lowering) -> None:
    parameters = dict(node.attrs)
    formula = FORMULAS[parameters.pop("mode")]
    if "axis" in parameters:
        node.define(node.outputs[0], lambda at: scalar.index_value(at[parameters["axis"]], node.compute))
    else:
        node.define(node.outputs[0], lambda at: formula.compute(*(node.read(x, at) for x in node.inputs), **parameters))


def _is_exact_on_integers(attrs: Attrs) -> bool:
    return FORMULAS[attrs["mode"]].on_integers and all(float(attrs.get(key, 0)).is_integer() for key in CLIPS)


def _gradient(node: Backward) -> Sequence[Any]:
    name, parameters = node.attrs["mode"], {key: x for key, x in node.attrs.items() if key != "mode"}
    given = {keyword: parameters.get(attr) for keyword, attr, _, _ in _PARAMETERS}
    if rule := FORMULAS[name].gradient:
        gradients = rule(node.g, node.loss, *node.inputs)
    elif name.endswith("_FWD"):
        gradients = node.g.pointwise(node.loss, *node.inputs, mode=name.replace("_FWD", "_BWD"), **given)
    elif name in CURVATURES:
        g, (dy, x), curvature = node.g, node.inputs, CURVATURES[name]
        by_input = curvature and g.mul(g.mul(node.loss, dy), curvature(g, x, **parameters))
        gradients = g.pointwise(node.loss, x, mode=name, **given), by_input
    else:
        raise NotSupportedError(f"{node.label}: {name} has no gradient")
    return gradients if isinstance(gradients, tuple) else [gradients]


def _write(node: NodeSpec, tensors: Tensors) -> Json:
    name = node.attrs["mode"]
    given = {
        key: json_number(node.attrs.get(attr)) if name.startswith(of) else None for _, attr, key, of in _PARAMETERS
    }
    operation = name.lower() + ("_op" if name in ("MAX", "MIN") else "")
    return {"inputs": {"operation": operation, AXIS: node.attrs.get("axis"), **given}}


def _read(node: Reading) -> Json:
    fields = node.fields
    name = fields.choice("operation" if "mode" not in fields.present else "mode", spellings(sorted(FORMULAS)))
    axis = fields.get(AXIS, int) if name == "GEN_INDEX" else None
    return {"mode": name, "axis": axis, **{keyword: fields.number(key) for keyword, _, key, _ in _PARAMETERS}}


def _hipdnn_can_say(node: NodeSpec, tensors: Tensors) -> bool:
    is_finite = all(math.isfinite(node.attrs.get(attr, 0)) for _, attr, _, _ in _PARAMETERS)
    return is_finite and node.attrs["mode"].removesuffix("_FWD").removesuffix("_BWD") in _IN_HIPDNN


POINTWISE = Operation(
    "in_0 in_1? in_2? -> out_0",
    _shape,
    _lower,
    _gradient,
    JsonForm("PointwiseAttributes", _write, _read, _hipdnn_can_say),
    layout_from=None,
    is_exact_on_integers=_is_exact_on_integers,
)
