"""hipDNN's Graph. Its tensors can change until it is built, so it notes operations and replays them later."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from dnnjit import _errors
from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.hipdnn.attributes import EIGHT_BIT_PORTS, Attributes
from dnnjit.frontends.hipdnn.objects import DeviceBuffer, Error, ErrorCode, Knob, KnobSetting, Tensor
from dnnjit.frontends.shared.callers import leaves, mapped
from dnnjit.graph.enums import BuildPlanPolicy, KnobType
from dnnjit.graph.graph import Graph
from dnnjit.graph.inference import GraphTypes
from dnnjit.graph.json.ranks import fit_parameters
from dnnjit.graph.tensor import Declared
from dnnjit.graph.tensor import Tensor as CoreTensor
from dnnjit.operations import OPERATION_NAMES, OPERATIONS
from dnnjit.operations.attention import json_form as attention
from dnnjit.operations.normalization import NormForwardPhase
from dnnjit.operations.windowed.pooling import ResampleMode
from dnnjit.runtime.arrays import describe
from dnnjit.runtime.handle import Handle

# dnnjit's names for tensors that hipDNN gives in another order, or that its attributes may give too.
_ORDER = {
    "conv_wgrad": ("loss", "image"),
    "layernorm": ("input", "scale", "bias"),
    "rmsnorm": ("input", "scale"),
    "resample_bwd": ("loss", "index"),
    "batchnorm_inference_variance_ext": ("input", "mean", "variance", "scale", "bias", "epsilon"),
    "sdpa": ("q", "k", "v"),
    "sdpa_backward": ("q", "k", "v", "o", "do", "stats"),
}
_REQUIRED = {
    "block_scale_quantize": ("block_size",),
    "block_scale_dequantize": ("block_size",),
    "pointwise": ("mode",),
    "reduction": ("mode",),
    "resample": ("mode", "window"),
    "resample_bwd": ("mode", "window"),
    "layernorm": ("norm_forward_phase",),
    "rmsnorm": ("norm_forward_phase",),
    "layernorm_backward": ("mean", "inv_variance"),
}
_RESULTS = {name: len(operation.outputs) for name, operation in OPERATIONS.items() if len(operation.outputs) > 1}
_RESULTS |= {"sdpa": 2, "sdpa_backward": 3}
# Attention's other results are tensors that the caller makes: under the attributes' names, and then dnnjit's.
_GIVEN_RESULTS = (
    *("max", "sum_exp", "rng_dump", "dbias", "dsink_token"),
    *("score_max", "score_sum_exp", "dBias", "dSink_token"),
)
_AVERAGES = (ResampleMode.AVGPOOL_EXCLUDE_PADDING, ResampleMode.AVGPOOL_INCLUDE_PADDING)
_KNOBS = {"dnnjit.tile": KnobType.TILE, "dnnjit.split_k": KnobType.SPLIT_K}
_BENCHMARKING = Knob("global.benchmarking", "time the plans when building, and keep the fastest", 0, 1)
_WORKSPACE = Knob("global.workspace_size_limit", "the most bytes of workspace", 0, 2**63 - 1, 2**63 - 1)


class _NotSet(GraphError):
    pass


_CODES = {_NotSet: "ATTRIBUTE_NOT_SET", GraphError: "INVALID_VALUE", NotSupportedError: "GRAPH_NOT_SUPPORTED"}


class _Results(tuple[Any, ...]):
    """A tuple that also joins with lists, for programs that take every operation's results for a list."""

    def __add__(self, other: Any) -> Any:
        return (list(self) if isinstance(other, list) else tuple(self)) + other

    def __radd__(self, other: Any) -> Any:
        return other + (list(self) if isinstance(other, list) else tuple(self))


def _reporting(step: Callable[..., object]) -> Callable[..., Error]:
    @functools.wraps(step)
    def reported(*arguments: Any, **keywords: Any) -> Error:
        try:
            step(*arguments, **keywords)
        except _errors.Error as error:
            code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), "HIPDNN_BACKEND_ERROR")
            return Error(ErrorCode[code], str(error))
        return Error()

    return reported


@dataclass
class _Call:
    operation: str
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    has_attributes: bool
    results: Sequence[Tensor | None] = ()

    def result_count(self) -> int:
        """How many of the operation's results, from the first, these settings give."""
        phase = self.keywords.get("norm_forward_phase", self.arguments[0] if self.arguments else None)
        if phase is NormForwardPhase.INFERENCE or (
            self.operation == "resample" and not self.keywords.get("generate_index")
        ):
            return 1
        if self.operation == "sdpa":
            is_inference = self.keywords.get("is_inference", next(iter(self.arguments[3:]), None))
            return 2 if self.keywords.get("generate_stats") or is_inference is False else 1
        if self.operation == "batchnorm" and not (self.keywords.get("in_running_mean") or any(self.arguments[3:4])):
            return 3
        if self.operation == "rmsnorm_backward" and not (self.keywords.get("has_dbias") or any(self.arguments[4:5])):
            return 2
        return _RESULTS.get(self.operation, 1)

    def replay(self, graph: Graph, twin: Callable[[Any], Any]) -> Sequence[Any]:
        keywords = dict(self.keywords)
        for key in _REQUIRED.get(self.operation, ()) if self.has_attributes else ():
            if key not in keywords:
                raise _NotSet(f"the attributes of {keywords['name'] or self.operation} have no {key}")
        if self.has_attributes and self.operation.startswith("sdpa"):
            return self._attend(graph, mapped(twin, keywords))
        keywords.pop("is_deterministic", None)  # dnnjit always is
        if self.operation == "layernorm_backward":
            keywords.pop("epsilon", None)  # it is part of inv_variance
        keywords.pop("normalized_dim_count", None)  # which the scale must agree with
        results = getattr(graph, self.operation)(*mapped(twin, self.arguments), **mapped(twin, keywords))
        return results if isinstance(results, tuple) else [results]

    def _attend(self, graph: Graph, given: dict[str, Any]) -> Sequence[Any]:
        if port := next((port for port in EIGHT_BIT_PORTS if port in given), None):
            raise NotSupportedError(f"dnnjit's sdpa has no {port!r} tensor, since it does not compute in 8 bits")
        if port := next((port for port in _ORDER[self.operation] if port not in given), None):
            raise _NotSet(f"{given['name'] or self.operation} has no {port}")
        attention.require_seed(given)
        made = ("o", "stats")[: self.result_count()] if self.operation == "sdpa" else ("dq", "dk", "dv")
        wanted = {port: given.get(port) for port in _GIVEN_RESULTS} | dict.fromkeys(made, True)
        options = {key: given[key] for key in ("name", "compute_data_type")}
        results = attention.add_node(graph, self.operation, given, wanted, options)
        return [results[port] for port in made]


def _declare(twin: CoreTensor, tensor: Tensor, twin_of: Callable[[Any], Any]) -> None:
    for key, value in tensor._given.items():
        if key == "value":
            twin._declare(value=value)
        elif value is not None:
            getattr(twin, f"set_{key}")(twin_of(value))


class HipdnnGraph:
    """An operation takes its tensors and then an attributes object, or dnnjit's keywords."""

    def __init__(self) -> None:
        self._name, self._types = "", GraphTypes()
        self._calls: list[_Call] = []
        self._handle: Handle | None = None
        self._lowered: Graph | None = None
        self._twins: dict[Tensor, CoreTensor] = {}
        self._is_loaded = self._benchmarks = False

    def __repr__(self) -> str:
        return f"<dnnjit.hipdnn.Graph {self._name!r}>"

    def __getattr__(self, name: str) -> Any:
        if name in OPERATION_NAMES:
            return functools.partial(self._add, name)
        if name in ("explain", "kernels", "key", "find_tensor", "get_workspace_size", "get_execution_plan_count"):
            return getattr(self._core(), name)
        raise AttributeError(f"dnnjit.hipdnn.Graph has no {name!r}")

    def _changed(self) -> None:
        if self._is_loaded:
            raise GraphError("a graph that was loaded from JSON or bytes cannot be changed")
        self._lowered = None

    def _add(self, operation: str, *given: Any, **keywords: Any) -> Any:
        attributes = keywords.pop("attributes", None) or next((x for x in given if isinstance(x, Attributes)), None)
        arguments, target = [x for x in given if x is not attributes] if attributes else list(given), None
        if attributes:
            keywords = attributes._keywords() | {key: value for key, value in keywords.items() if value is not None}
            if operation == "reduction" and len(arguments) == 2:
                target = arguments.pop()
            if operation == "pointwise":
                arguments += filter(None, (attributes._values.get(f"input_{at}") for at in range(len(arguments), 3)))
            if operation in _ORDER:
                if len(arguments) > len(names := _ORDER[operation]):
                    raise TypeError(f"{operation} takes at most {len(names)} tensors beside its attributes")
                arguments, keywords = [], keywords | {k: x for k, x in zip(names, arguments) if x is not None}
            if operation == "resample" and keywords.get("mode") in _AVERAGES:
                keywords.pop("generate_index", None)  # only a maximum has a place
        self._changed()
        call = _Call(operation, arguments, keywords, bool(attributes))
        made = [target or Tensor().set_is_virtual(True) for _ in range(call.result_count())]
        call.results = [*made, *[None] * (_RESULTS.get(operation, 1) - len(made))]
        for tensor in leaves((arguments, keywords, made)):
            if isinstance(tensor, Tensor):
                tensor._graphs.add(self)
        self._calls.append(call)
        if operation not in _RESULTS or (operation == "resample" and len(made) == 1 and not attributes):
            return made[0]
        return (list if operation.startswith("batchnorm") else _Results)(call.results)  # as hipDNN gives them

    def resample_fwd(self, x: Tensor, attributes: Attributes) -> Any:
        return self._add("resample", x, attributes)[0]

    def _core(self) -> Graph:
        if self._lowered is not None:
            return self._lowered
        graph = Graph(self._name, self._types.io, self._types.intermediate, self._types.compute, self._handle)
        twins: dict[Tensor, CoreTensor] = {}

        def twin(given: Any) -> Any:
            if isinstance(given, Tensor) and given not in twins:
                if not given.get_dim():
                    raise _NotSet(f"the tensor {given.get_name()!r} has no dimensions")
                given._graphs.add(self)
                _declare(twins.setdefault(given, graph.tensor([1])), given, twin)
            return twins[given] if isinstance(given, Tensor) else given

        for call in self._calls:
            for tensor in filter(None, map(call.keywords.get, _GIVEN_RESULTS)):  # which need no dimensions
                if tensor not in twins:
                    _declare(twins.setdefault(tensor, graph._new_tensor("", Declared())), tensor, twin)
            for tensor, made in zip(call.results, call.replay(graph, twin)):
                if tensor:
                    _declare(twins.setdefault(tensor, made), tensor, twin)
        fit_parameters(graph._nodes, [call.keywords.get("normalized_dim_count", 0) for call in self._calls])
        graph.validate()
        for tensor, made in twins.items():
            tensor._inferred.update({key: getattr(made, f"get_{key}")() for key in ("dim", "stride", "data_type")})
            made.set_uid(tensor.get_uid())
            graph._takes_any_shape |= made.get_dim() != tensor.get_dim()  # its array will lack the axes that were added
        self._lowered, self._twins = graph, twins
        return graph

    @staticmethod
    def tensor(tensor: Tensor) -> Tensor:
        copy = Tensor()
        copy._given = dict(tensor._given)
        return copy

    @staticmethod
    def tensor_like(template: Any, name: str = "") -> Tensor:
        if isinstance(template, Tensor):
            dtype, dims, strides = template.get_data_type(), template.get_dim(), template.get_stride()
            return Tensor.create(dims, dtype).set_stride(strides).set_name(name)
        array = describe(template)
        return Tensor.create(array.dims, array.dtype).set_stride(array.strides).set_name(name)

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: str) -> Self:
        self._name = name
        if self._lowered is not None:
            self._lowered.set_name(name)
        return self

    def _set_type(self, which: str, data_type: object) -> Self:
        self._changed()
        self._types = replace(self._types, **{which: to_data_type(data_type)})
        return self

    def set_io_data_type(self, data_type: object) -> Self:
        return self._set_type("io", data_type)

    def set_intermediate_data_type(self, data_type: object) -> Self:
        return self._set_type("intermediate", data_type)

    def set_compute_data_type(self, data_type: object) -> Self:
        return self._set_type("compute", data_type)

    def get_io_data_type(self) -> DataType:
        return self._types.io

    def get_intermediate_data_type(self) -> DataType:
        return self._types.intermediate

    def get_compute_data_type(self) -> DataType:
        return self._types.compute

    @_reporting
    def validate(self) -> None:
        self._core()

    @_reporting
    def build_operation_graph(self, handle: Handle) -> None:
        self._core().build_operation_graph(handle)
        self._handle = handle

    @_reporting
    def create_execution_plans(self, modes: object = None) -> None:
        """The modes are ignored: hipDNN's default is FALLBACK, which in dnnjit would choose the slow, plain engine."""
        self._core().create_execution_plans()

    @_reporting
    def check_support(self) -> None:
        self._core().check_support()

    @_reporting
    def build_plans(self, policy: BuildPlanPolicy = BuildPlanPolicy.HEURISTICS_CHOICE) -> None:
        if self._benchmarks:
            self._core().autotune()
        self._core().build_plans(policy)

    def build(self, handle: Handle, modes: object = None) -> Error:
        outcome = self.build_operation_graph(handle)
        return self.build_plans() if outcome.is_good() else outcome

    @_reporting
    def execute(self, handle: Handle, variant_pack: Mapping[Any, Any], workspace: Any = 0) -> None:
        def memory(given: Any) -> Any:
            return given.ptr() if isinstance(given, DeviceBuffer) else given

        graph = self._core()
        pack = {self._twins.get(key, key): memory(given) for key, given in variant_pack.items()}
        graph.execute(pack, memory(workspace), handle)

    def get_ranked_engine_ids(self, modes: object = None) -> list[int]:
        return list(range(self._core().get_engine_count()))

    def get_knobs_for_engine(self, engine_id: int) -> list[Knob]:
        own = {knob.type: knob for knob in self._core().get_knobs_for_engine(engine_id)}
        meanings = ("the tile's rank among the heuristic's choices", "the parts of a split sum; 0 is the heuristic's")
        return [
            _BENCHMARKING,
            _WORKSPACE,
            *(Knob(name, meaning, *own[kind][1:3]) for (name, kind), meaning in zip(_KNOBS.items(), meanings)),
        ]

    @_reporting
    def create_execution_plan_ext(self, engine_id: int, knob_settings: Iterable[KnobSetting] = ()) -> None:
        knobs = {knob.knob_id: knob for knob in self.get_knobs_for_engine(engine_id)}
        values = {name: knob.default_value for name, knob in knobs.items()}
        for setting in knob_settings:
            if (knob := knobs.get(setting.knob_id)) is None:
                warnings.warn(f"the knob {setting.knob_id!r} is unknown, and is ignored", stacklevel=3)
            elif isinstance(setting.value, int) and knob.min_value <= setting.value <= knob.max_value:
                values[knob.knob_id] = setting.value
            else:
                raise GraphError(
                    f"the knob {knob.knob_id} takes an integer from {knob.min_value} to {knob.max_value}, "
                    f"not {setting.value!r}"
                )
        graph, own = self._core(), {kind: values[name] for name, kind in _KNOBS.items()}
        graph._forget_plans()  # so that this plan is the only one
        graph.deselect_workspace_greater_than(values[_WORKSPACE.knob_id])
        if engine_id or any(own.values()):
            graph.create_execution_plan(engine_id, own)
        self._benchmarks = bool(values[_BENCHMARKING.knob_id])

    def to_json(self) -> str:
        return self._core().to_json()

    def to_binary(self) -> bytes:
        return self.to_json().encode()

    @_reporting
    def from_json(self, handle: Any, text: Any = None) -> None:
        """`from_json([handle,] text)`"""
        handle, text = (self._handle, handle) if text is None else (handle, text)
        graph = Graph.from_json(text, handle)
        self._lowered, self._handle, self._name, self._is_loaded = graph, handle, graph.get_name(), True
        self._types, self._calls, self._twins = graph._types, [], {}

    from_binary = from_json
