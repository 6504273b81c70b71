"""The same work in other libraries, each in its fastest form. Every function gives something to call and time."""

import copy
import io
import tempfile
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from benchmarks.timing import THREADS


def as_torch(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def onednn_fused(layer, x, w, bias):
    x, w, bias = as_torch(x), as_torch(w), as_torch(bias).flatten()
    geometry = [*layer.geometry.values()]
    if x.dim() == 3:  # oneDNN's fused form starts at two dimensions
        x, w = x.unsqueeze(2), w.unsqueeze(2)
        geometry = [[first, *each] for first, each in zip((0, 1, 1), geometry)]
    mkldnn = torch.ops.mkldnn
    if x.dtype is torch.float16 and not mkldnn._is_mkldnn_fp16_supported():
        # Without float16 instructions, converting on the way in and out is the fastest that PyTorch has.
        w, bias = w.float(), bias.float()
    packed = mkldnn._reorder_convolution_weight(w, *geometry, layer.groups, list(x.shape))

    def run():
        y = mkldnn._convolution_pointwise(x.to(w.dtype), packed, bias, *geometry, layer.groups, "relu", [], "")
        return (y if layer.channels_last else y.contiguous()).to(x.dtype)

    return run


def onednn_quantized(layer, x, w, bias):
    x, w, bias = (as_torch(x).to(torch.int16) + 128).to(torch.uint8), as_torch(w), as_torch(bias).flatten()
    padding, stride, dilation = layer.geometry.values()
    scales, zeros = torch.full((len(w),), 0.01), torch.zeros(len(w), dtype=torch.int64)
    packed = torch.ops.onednn.qconv_prepack(w, scales, 0.1, 0, stride, padding, dilation, layer.groups, list(x.shape))
    return lambda: torch.ops.onednn.qconv_pointwise(
        x, 0.1, 0, packed, scales, zeros, bias, stride, padding, dilation, layer.groups, 1.0, 0, None, "relu", [], ""
    )


def eager(layer, x, w, bias):
    x, w, bias = as_torch(x), as_torch(w), as_torch(bias).flatten()
    convolve = getattr(torch, f"conv{x.dim() - 2}d")
    return lambda: convolve(x, w, bias, groups=layer.groups, **layer.geometry).relu_()


def eager_gradient(layer, which, dy, x, w):
    padding, stride, dilation = layer.geometry.values()
    wanted, dy, x, w = [at == which for at in range(3)], *map(as_torch, (dy, x, w))
    return lambda: torch.ops.aten.convolution_backward(
        dy, x, w, None, stride, padding, dilation, False, [0, 0], layer.groups, wanted
    )


def _session(model, save_to=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.optimized_model_filepath = save_to
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _bound(session, x):
    binding, name, result = session.io_binding(), session.get_inputs()[0].name, session.get_outputs()[0].name
    binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(x))
    binding.bind_ortvalue_output(result, onnxruntime.OrtValue.ortvalue_from_numpy(session.run(None, {name: x})[0]))
    return lambda: session.run_with_iobinding(binding)


def onnxruntime_layer(layer, x, w, bias):
    padding, stride, dilation = layer.geometry.values()
    nodes = [
        helper.make_node("Conv", "xwb", "c", pads=padding * 2, strides=stride, dilations=dilation, group=layer.groups),
        helper.make_node("Relu", "c", "y"),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims)]
        for name, dims in (("x", layer.x), ("y", None))
    ]
    constants = [numpy_helper.from_array(np.ascontiguousarray(a), name) for a, name in ((w, "w"), (bias.ravel(), "b"))]
    graph = helper.make_graph(nodes, "layer", *ends, constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    if layer.channels_last and layer.x[1] % 16 * (layer.x[1] > 16) == layer.w[0] % 16 == 0:
        # Within a network its tensors stay in its own blocked layout, so the reorders at either end are left out.
        with tempfile.NamedTemporaryFile(suffix=".onnx") as optimized:
            _session(model.SerializeToString(), optimized.name)
            model = onnx.load(optimized.name)
        for node in model.graph.node:
            if node.op_type in ("ReorderInput", "ReorderOutput"):
                (convolution,) = (each for each in model.graph.node if "Conv" in each.op_type)
                convolution.input[0], convolution.output[0] = "x", "y"
        kept = [node for node in model.graph.node if "Reorder" not in node.op_type]
        del model.graph.node[:]
        model.graph.node.extend(kept)
    return _bound(_session(model.SerializeToString()), np.ascontiguousarray(x))


def onnxruntime_model(model, x):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, dynamo=False)
    return _bound(_session(file.getvalue()), x.contiguous().numpy())


def channels_last(model, x):
    return copy.deepcopy(model).to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
