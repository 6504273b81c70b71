"""The strides and types that cuDNN gives to results that have none. Scripts that pass addresses rely on them."""

from __future__ import annotations

from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit._spec import Role, TensorSpec
from dnnjit.frontends.shared.composer import packed_strides
from dnnjit.graph.inference import NOT_SET, Inference
from dnnjit.graph.tensor import Node, Tensor
from dnnjit.ir import layouts
from dnnjit.operations.shapes import Dims

_LIKE_THE_INPUT = (
    *("pointwise", "batchnorm", "batchnorm_inference"),
    *("layernorm", "adalayernorm", "rmsnorm", "instancenorm"),
)
_CHANNELS_LAST = (
    *("conv_fprop", "conv_dgrad", "conv_wgrad", "reduction", "genstats", "reshape", "view"),
    *("batchnorm", "instancenorm"),  # their statistics
    *("batchnorm_backward", "instancenorm_backward", "layernorm_backward", "rmsnorm_backward"),
)
_ROW_MAJOR = ("matmul", "adalayernorm_backward")
_SAME_NUMBERS = ("reshape", "view", "slice", "transpose")


def _strides(node: Node, is_first: bool, inputs: Sequence[TensorSpec], dims: Dims) -> Dims | None:
    x = inputs[0]
    if is_first and node.op in _LIKE_THE_INPUT:
        return next((each.strides for each in inputs if each.dims == dims), None)
    if node.op in _CHANNELS_LAST + _ROW_MAJOR:
        return packed_strides(dims, channels_last=node.op in _CHANNELS_LAST)
    if node.op == "transpose":
        return tuple(x.strides[axis] for axis in node.attrs["permutation"])
    if node.op == "slice":
        steps = [abs(step or 1) for _, _, step in node.attrs["slices"]] + [1] * len(dims)
        return tuple(stride * step for stride, step in zip(x.strides, steps))
    return None


class CudnnInference(Inference):
    """Where cuDNN has no rule, or its rule gives a tensor that cannot be written, dnnjit's holds."""

    def _result_strides(self, tensor: Tensor, node: Node, inputs: Sequence[TensorSpec], dims: Dims) -> Dims:
        strides = _strides(node, tensor is node.outputs[0], inputs, dims)
        if strides is None or layouts.may_overlap(dims, strides):
            return super()._result_strides(tensor, node, inputs, dims)
        return strides

    def _result_type(self, tensor: Tensor, node: Node, inputs: Sequence[TensorSpec], compute: DataType) -> DataType:
        has_no_type = tensor._declared.dtype is NOT_SET and self._given.io is NOT_SET
        if node.op in _SAME_NUMBERS and has_no_type and not tensor.get_is_virtual():
            source = node.inputs[0]
            if inputs[0].role is not Role.VIRTUAL or (source and source._declared.dtype is not NOT_SET):
                return inputs[0].dtype
        return super()._result_type(tensor, node, inputs, compute)
