"""Changes to torch's dispatcher that last while one graph is traced.

They act below the model's code and below torch.func's transforms, so they hold however an operator is reached.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch.utils._pytree import tree_leaves, tree_map

from dnnjit.frontends.torch.attention import forms
from dnnjit.frontends.torch.indexing.dropout import native_dropout

aten, Key = torch.ops.aten, torch.DispatchKey

INTERPOLATIONS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
# Of the operators that autocast converts on GPUs alone, these go to 16 bits, and these to their widest operand's
# type. The rest go to float32.
_NARROWED = ("conv", "_cell", "attention", "addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot")
_WIDENED = ("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "index_put", "tensordot", "scatter_add")
# Layers that autocast takes to float32 on the CPU alone.
_LEFT_ALONE = (
    *("adaptive_avg_pool3d", "adaptive_max_pool3d", "avg_pool3d", "max_pool3d", "max_unpool2d", "max_unpool3d"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "replication_pad3d"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "cross_entropy_loss"),
)


@contextmanager
def _replaced(operator: Any, kernels: dict[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Replace or, with None, remove the Python kernels that tracing uses. Eager code never sees those."""

    def install(table: dict[Any, Any]) -> None:
        operator.py_kernels.clear()
        operator.py_kernels.update({key: kernel for key, kernel in table.items() if kernel})
        operator._dispatch_cache.clear()

    original = dict(operator.py_kernels)
    install(original | kernels)
    try:
        yield
    finally:
        install(original)


def _interpolation(operator: Any, x: Any, sizes: Any, *rest: Any) -> Any:
    *align_corners, factors = rest
    return operator(x, upsample_compute_output_size(x.shape, sizes, factors), *align_corners, *(factors or ()))


def _interpolation_backward_like(dy: Any, _: Any, dims: Any, *__: Any, **___: Any) -> Any:
    return dy.new_empty(dims).contiguous(memory_format=torch._prims_common.suggest_memory_format(dy))


def _keep_interpolation(stack: ExitStack) -> None:
    """Tracing would turn it into a gather, by index arithmetic that differs from eager's at some sizes."""
    for name in INTERPOLATIONS:
        packet, keys = getattr(aten, name), (Key.Autograd, Key.CompositeImplicitAutograd)
        stack.enter_context(_replaced(packet.default, dict.fromkeys(keys)))
        stack.enter_context(
            _replaced(packet.vec, dict.fromkeys(keys, functools.partial(_interpolation, packet.default)))
        )
        backward = getattr(aten, f"{name}_backward").default
        stack.enter_context(_replaced(backward, {Key.Meta: _interpolation_backward_like}))


def _is_autocast(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and given.is_floating_point() and given.dtype is not torch.float64


def _call_in(dtype: torch.dtype, operator: Any, arguments: Any, keywords: Any) -> Any:
    arguments, keywords = tree_map(lambda x: x.to(dtype) if _is_autocast(x) else x, (arguments, keywords))
    with torch.autocast("cpu", enabled=False):
        return operator(*arguments, **keywords)


def _call_as_on_gpu(operator: Any, arguments: Any, keywords: Any) -> Any:
    name, dtype = operator.overloadpacket.__name__, torch.float32
    parameters = [parameter.name for parameter in operator._schema.arguments]
    if "dtype" in parameters:  # such an operator converts its input itself, and the caller's choice stands
        if _is_autocast(arguments[0]) and (dict(zip(parameters, arguments)) | keywords).get("dtype") is None:
            arguments, keywords = arguments[: parameters.index("dtype")], keywords | {"dtype": dtype}
        with torch.autocast("cpu", enabled=False):
            return operator(*arguments, **keywords)
    has_floats = any(_is_autocast(x) and x.dtype is dtype for x in tree_leaves(arguments))
    if any(part in name for part in _NARROWED) or (name in _WIDENED and not has_floats):
        dtype = torch.get_autocast_dtype("cpu")
    return _call_in(dtype, operator, arguments, keywords)


def _imitate_gpu(stack: ExitStack) -> None:
    """Give CPU tensors the types and the operators that a GPU's would get."""
    library, tracer = stack.enter_context(torch.library._scoped_library("aten", "IMPL")), threading.get_ident()

    def autocast(operator: Any, is_gpus: bool, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_gpus != (threading.get_ident() == tracer):  # other threads keep the CPU's types
            return operator.redispatch(keys.remove(Key.AutocastCPU), *arguments, **keywords)
        if is_gpus:
            return _call_as_on_gpu(operator, arguments, keywords)
        return _call_in(torch.float32, operator, arguments, keywords)

    on_cpus, on_gpus = (
        {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
        for key in ("AutocastCPU", "AutocastCUDA")
    )
    for name in (on_gpus - on_cpus) | (on_cpus - on_gpus).intersection(_LEFT_ALONE):
        if "::" not in name:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(
                    name, functools.partial(autocast, operator, name in on_gpus), "AutocastCPU", with_keyset=True
                )
    if hasattr(aten, "_fused_rms_norm_backward"):  # where it has a kernel, autograd takes it as one operator
        library.impl("_fused_rms_norm", aten._fused_rms_norm.default.decompose, "CPU")
        stack.enter_context(_replaced(aten._fused_rms_norm.default, {}))  # it remembers having had none


@contextmanager
def tracing(*, as_on_gpu: bool) -> Iterator[None]:
    with ExitStack() as stack:
        _keep_interpolation(stack)
        # MIOpen's operator updates the running statistics without declaring it. torch itself replaces cuDNN's so.
        stack.enter_context(_replaced(aten.miopen_batch_norm.default, {Key.Autograd: aten.native_batch_norm}))
        attention = functools.partial(forms.scaled_dot_product_attention, as_on_gpu)
        keys = (Key.Autograd, Key.CompositeImplicitAutograd)
        stack.enter_context(_replaced(aten.scaled_dot_product_attention.default, dict.fromkeys(keys, attention)))
        stack.enter_context(_replaced(aten.native_dropout.default, {Key.Autograd: native_dropout}))
        if as_on_gpu:
            _imitate_gpu(stack)
        yield
