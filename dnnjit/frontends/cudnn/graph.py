"""cuDNN frontend's `pygraph`: a dnnjit.Graph that follows cuDNN where the two differ."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.cudnn.layouts import CudnnInference
from dnnjit.frontends.cudnn.objects import DeviceProperties, KernelCache, ReshapeMode, ScalarType, TensorReordering
from dnnjit.frontends.cudnn.packs import CudnnExecutor
from dnnjit.frontends.shared.scales import rearranged, untiled
from dnnjit.graph.engines import Candidate
from dnnjit.graph.graph import Graph
from dnnjit.graph.inference import Resolved
from dnnjit.graph.tensor import Declared, Tensor
from dnnjit.operations import OPERATION_NAMES
from dnnjit.operations.arguments import choice
from dnnjit.operations.windowed.convolution import ConvolutionMode
from dnnjit.runtime.arrays import HOST, describe
from dnnjit.runtime.executor import Executor, Names, Pack
from dnnjit.runtime.handle import Handle, create_handle, open_device
from dnnjit.runtime.plan import Plan

Keywords = dict[str, Any]

# What follows the compute type in cuDNN's positional order, where that is more than the name.
_AFTER_THE_TYPE = {"matmul": ("padding", "name"), "swish_backward": ("swish_beta", "name")}
_AFTER_THE_TYPE["moe_grouped_matmul"] = ("top_k", "name")
# Matmul's fills what lies past an override of its sizes, and concatenate's only saves a copy.
_WITHOUT_EFFECT = {"matmul": "padding", "concatenate": "in_place_index"}
_RESULT_NAMES = {
    "rmsnorm_backward": {"::DSCALE": "::Dscale", "::DBIAS": "::Dbias"},
    "genstats": {"::SUM": "_sum_output", "::SQ_SUM": "_sq_sum_output"},
    "sdpa": {"::STATS": "::Stats"},
    "sdpa_backward": {"::DQ": "::dQ", "::DK": "::dK", "::DV": "::dV"},
}


def _named(operation: str, names: Sequence[str], values: Sequence[Any], keywords: Keywords) -> Keywords:
    if len(values) > len(names):
        raise TypeError(f"{operation} got too many positional arguments: the last that it takes is {names[-1]}")
    if twice := keywords.keys() & names[: len(values)]:
        raise TypeError(f"{operation} got multiple values for the argument {min(twice)!r}")
    return keywords | dict(zip(names, values))


def _geometry(operation: str, values: Sequence[Any], keywords: Keywords) -> Keywords:
    """A convolution has two forms, of which the second gives each side's padding."""
    lists = [value for value in values if not isinstance(value, ConvolutionMode | str)]
    names: tuple[str, ...] = ("padding", "stride", "dilation")
    lacks_pre_padding = "post_padding" in keywords and "pre_padding" not in keywords
    if len(lists) > 3 or lacks_pre_padding or keywords.keys() & names[1 : len(lists)]:
        names = ("pre_padding", "post_padding", "stride", "dilation")
    return _named(operation, (*names, "convolution_mode"), values, keywords)


def _attention(graph: PyGraph, operation: str, values: Sequence[Any], keywords: Keywords) -> Keywords:
    """Its parameters are cuDNN's already."""
    keywords = _named(operation, list(inspect.signature(getattr(Graph, operation)).parameters)[1:], values, keywords)
    if operation == "sdpa" and (keywords.get("generate_stats") is None) == (keywords.get("is_inference") is None):
        raise GraphError("sdpa takes exactly one of generate_stats and its opposite, is_inference")
    if all(keywords.get(key) for key in ("score_mod", "seq_len_q", "seq_len_kv")):
        keywords["use_padding_mask"] = True  # cuDNN takes the lengths alone then, and leaves what is past them open
    dropout = keywords.get("dropout")
    if not (isinstance(dropout, Sequence) and dropout and isinstance(dropout[0], numbers.Real)):
        keywords.pop("rng_dump", None)  # there are no random numbers, and scripts then bind no array to it
    is_causal = keywords.get("use_causal_mask") or keywords.get("use_causal_mask_bottom_right")
    if keywords.get("use_alibi_mask") and not is_causal and keywords.get("diagonal_band_right_bound") != 0:
        del keywords["use_alibi_mask"]
        graph._refusal = "use_alibi_mask needs a causal mask, or a diagonal_band_right_bound of 0"
    return keywords


def _in_cudnns_order(operation: str) -> Callable[..., Any]:
    """The arguments' types tell cuDNN's positional order from dnnjit's, so both are taken."""
    method = getattr(Graph, operation)

    @functools.wraps(method)
    def add(self: PyGraph, *arguments: Any, **keywords: Any) -> Any:
        if operation in ("sdpa", "sdpa_backward"):
            arguments, keywords = (), _attention(self, operation, arguments, keywords)
        elif at := next((at for at, given in enumerate(arguments) if isinstance(given, DataType)), 0):
            names = ("compute_data_type", *_AFTER_THE_TYPE.get(operation, ["name"]))
            arguments, keywords = arguments[:at], _named(operation, names, arguments[at:], keywords)
        if operation == "block_scale_dequantize":
            names = ("input", "descale", "block_size", "is_negative_scale")
            arguments, keywords = (), _named(operation, names, arguments, keywords)
            if keywords.get("descale") in self._tiled and keywords.keys() >= set(names[:3]):
                keywords["descale"] = self._untiled(*(keywords[name] for name in names[:3]))
        elif operation.startswith("conv_"):
            arguments, keywords = arguments[:2], _geometry(operation, arguments[2:], keywords)
        elif operation == "concatenate":
            arguments, keywords = arguments[:2], _named(operation, ("in_place_index", "name"), arguments[2:], keywords)
        elif operation == "batchnorm_backward" and len(arguments) == 6 and isinstance(arguments[5], Sequence):
            arguments, keywords = arguments[:5], _named(operation, ("peer_stats",), arguments[5:], keywords)
        keywords.pop(_WITHOUT_EFFECT.get(operation, ""), None)
        results = method(self, *arguments, **keywords)
        for ours, theirs in _RESULT_NAMES.get(operation, {}).items():
            for tensor in filter(None, results):
                if (name := tensor.get_name()).endswith(ours):
                    self._other_names[name] = tensor.set_name(name.removesuffix(ours) + theirs)
        return results

    return add


def _refuse_overrides(*overrides: object) -> None:
    if any(overrides):
        raise NotSupportedError(
            "shapes cannot be overridden at execution: build a graph for each shape. "
            "With is_dynamic_shape_enabled or a kernel cache, they share kernels"
        )


class PyGraph(Graph):
    """docs/migration.md lists how it differs from dnnjit.Graph."""

    _new_inference = CudnnInference
    _refusal = ""  # which waits for validation, where scripts that have a fallback look for it

    def __init__(
        self,
        name: str = "",
        io_data_type: object = DataType.NOT_SET,
        intermediate_data_type: object = DataType.NOT_SET,
        compute_data_type: object = DataType.NOT_SET,
        handle: Handle | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: KernelCache | None = None,
        device_property: DeviceProperties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
    ) -> None:
        """`sm_count` and `sm_version` steer only cuDNN's choice of kernels, and are ignored."""
        for given, kind, maker in (
            (kernel_cache, KernelCache, "create_kernel_cache"),
            (device_property, DeviceProperties, "create_device_properties"),
        ):
            if not isinstance(given, kind | None):
                raise GraphError(f"{given!r} is not what {maker} gives")
        handle = create_handle(device_property._device) if device_property else handle
        types = io_data_type, intermediate_data_type, compute_data_type
        super().__init__(name, *types, handle, is_dynamic_shape_enabled=is_dynamic_shape_enabled or bool(kernel_cache))
        self._kernel_cache, self._is_loaded = kernel_cache, False
        self._other_names: dict[str, Tensor] = {}  # dnnjit.Graph's, for the results that cuDNN names otherwise
        self._adopted: dict[Tensor, Tensor] = {}  # for each input that another graph made, its copy in this one
        self._tiled: set[Tensor] = set()
        if kernel_cache:
            self._carried = kernel_cache._bundles

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: object = DataType.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: Tensor | None = None,
        reordering_type: TensorReordering = TensorReordering.NONE,
        name: str = "",
        uid: int = -1,
        *,
        alignment: int = 16,
    ) -> Tensor:
        if (order := choice(TensorReordering, reordering_type)) not in (
            TensorReordering.NONE,
            TensorReordering.F8_128x4,
        ):
            raise NotSupportedError("dnnjit has no reordered tensors but block scales, in F8_128x4")
        offsets = None if ragged_offset is None else self._own(ragged_offset, "ragged_offset")
        flags = is_virtual, is_pass_by_value
        tensor = super().tensor(dim, stride, data_type, *flags, name=name, uid=uid, alignment=alignment)
        self._tiled.update([tensor] * (order is TensorReordering.F8_128x4))
        return tensor.set_ragged_offset(offsets)

    def _untiled(self, x: Tensor, scales: Tensor, block_size: int | Sequence[int]) -> Tensor:
        """Their blocks lie along the one of the last two axes that is contiguous."""
        *batch, down, across = range(len(dims := x.get_dim()))
        order = [*batch, down, across] if scales.get_stride()[-1] == 1 else [*batch, across, down]
        *outer, rows, depth = (dims[axis] for axis in order)
        blocks, dtype = -(-depth // int(np.max(block_size))), scales.get_data_type()
        self._tiled.remove(scales)
        try:
            in_memory = self.transpose(scales, order).set_data_type(dtype)
        finally:
            self._tiled.add(scales)
        plain = untiled(self, in_memory, math.prod(outer), rows, blocks)
        return rearranged(self, plain, [*outer, rows, blocks], order, [[*outer, rows, blocks][axis] for axis in order])

    def _own(self, given: object, what: str) -> Tensor:
        return self._tensor(self._operand(given, what) if isinstance(given, Tensor) else given, what)

    def tensor_like(self, template: object = None, name: str = "", *, input: object = None) -> Tensor:
        """On a GPU, a host array of one element declares a number that is passed by value."""
        template = input if template is None else template
        tensor = super().tensor_like(template, name)
        if math.prod(tensor.get_dim()) == 1 and not isinstance(template, Tensor) and describe(template).device == HOST:
            device = self._handle.device if self._handle else open_device()
            tensor.set_is_pass_by_value(device.name != "cpu")
        return tensor

    def tensor_scalar(self, value: float, scalar_type: ScalarType) -> Tensor:
        """A constant, whichever the `scalar_type`: as in cuDNN, the pack need not give it."""
        choice(ScalarType, scalar_type)
        if not isinstance(value, numbers.Real):
            raise GraphError(f"tensor_scalar takes a number, not a {type(value).__name__}")
        dtype = to_data_type(value.dtype) if isinstance(value, np.generic) else DataType.FLOAT
        return self._new_tensor("", Declared((1,), dtype=dtype, value=float(value) if dtype.is_float else int(value)))

    def _operand(self, given: object, label: str) -> Tensor | Declared:
        if isinstance(given, Tensor) and given in getattr(given._graph, "_tiled", ()):
            raise NotSupportedError(f"{given} is reordered, so only block_scale_dequantize can read it, as its scales")
        if not isinstance(given, Tensor) or given._graph is self or given.get_is_virtual():
            return super()._operand(given, label)
        if given not in self._adopted:
            spec = given._graph._described(given)
            declared = replace(given._declared, dims=spec.dims, strides=spec.strides, dtype=spec.dtype)
            copy, uid = self._new_tensor(given.get_name(), declared), given.get_uid()
            if uid not in given._graph._automatic_uids:
                copy.set_uid(uid)
            elif uid in self._automatic_uids or uid not in self._tensors:
                self._automatic_uids.add(copy.set_uid(uid).get_uid())
            self._adopted[given] = copy
            if declared.ragged_offset:
                copy.set_ragged_offset(self._own(declared.ragged_offset, label))
        return self._adopted[given]

    def find_tensor(self, name_or_uid: str | int) -> Tensor:
        return self._other_names.get(str(name_or_uid)) or super().find_tensor(name_or_uid)

    def query_tensor_attributes_of_uid(self, uid: int) -> Tensor:
        return self.find_tensor(uid)

    def reshape(
        self, input: Tensor, name: str = "", reshape_mode: ReshapeMode | str = ReshapeMode.VIEW_ONLY, **options: Any
    ) -> Tensor:
        """VIEW_ONLY reads the input's memory with the result's strides; LOGICAL keeps the row-major order."""
        method = Graph.view if choice(ReshapeMode, reshape_mode) is ReshapeMode.VIEW_ONLY else Graph.reshape
        return method(self, input, name=name or f"reshape_{len(self._nodes)}", **options)

    def _resolved(self) -> Resolved:
        if self._refusal:
            raise NotSupportedError(self._refusal)
        return super()._resolved()

    def _names(self) -> Names:
        positions, labels = super()._names()
        aliases = (*self._other_names.items(), *self._adopted.items())
        return Names({**{alias: positions[tensor] for alias, tensor in aliases}, **positions}, labels)

    def _built_plan(self, candidate: Candidate | None = None) -> Plan:
        with self._lock:
            plan, chosen = super()._built_plan(candidate), candidate or self._chosen()
            if self._kernel_cache:
                self._kernel_cache._add(self._planner()[0], plan, chosen.name == "eng0" and not self._filters.notes)
            return plan

    def _new_executor(self, candidate: Candidate | None, constants: Pack | None = None) -> Executor:
        with self._lock:
            return CudnnExecutor(self, candidate, constants, self._is_loaded)

    def execute(  # type: ignore[override]
        self,
        tensor_to_device_buffer: Any = None,
        workspace: Any = None,
        handle: Handle | None = None,
        override_uids: object = None,
        override_shapes: object = None,
        override_strides: object = None,
        *,
        tensor_dict: Any = None,
    ) -> None:
        _refuse_overrides(override_uids, override_shapes, override_strides)
        super().execute(tensor_to_device_buffer if tensor_dict is None else tensor_dict, workspace, handle)

    def execute_plan_at_index(  # type: ignore[override]
        self,
        tensor_to_device_buffer: Any = None,
        workspace: Any = None,
        index: Any = None,
        handle: Handle | None = None,
        override_uids: object = None,
        override_shapes: object = None,
        override_strides: object = None,
        *,
        tensor_dict: Any = None,
    ) -> None:
        _refuse_overrides(override_uids, override_shapes, override_strides)
        pack = tensor_to_device_buffer if tensor_dict is None else tensor_dict
        super().execute_plan_at_index(pack, workspace, index, handle)

    @classmethod
    def from_json(
        cls, text: str | bytes, handle: Handle | None = None, *, is_dynamic_shape_enabled: bool = False
    ) -> Self:
        graph = super().from_json(text, handle, is_dynamic_shape_enabled=is_dynamic_shape_enabled)
        graph._is_loaded = True  # JSON does not say which strides were inferred
        return graph

    def deserialize(self, handle: Any = None, data: Any = None, *, handle_: Any = None, pyobj: Any = None) -> None:
        """`deserialize([handle,] data)`. The data may be a list of bytes, which is what cuDNN's `serialize` gives."""
        given = [x for x in (handle, handle_, data, pyobj) if x is not None]
        super().deserialize(*(bytes(x) if isinstance(x, list) else x for x in given))


for _operation in set(OPERATION_NAMES) - {*vars(PyGraph), "reinterpret"}:
    setattr(PyGraph, _operation, _in_cudnns_order(_operation))
for _suffix in ("", "_backward"):
    setattr(PyGraph, f"scaled_dot_product_flash_attention{_suffix}", getattr(PyGraph, f"sdpa{_suffix}"))
