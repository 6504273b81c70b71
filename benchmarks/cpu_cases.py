"""The sets of the CPU benchmark. Each yields cases that are already verified, with dnnjit as the first runner."""

import copy
from dataclasses import dataclass

import numpy as np
import torch

import dnnjit
from benchmarks import cpu_peers, layers, models
from dnnjit.graph.verification import Trial

STREAMED = (16, 64, 256, 256)  # 268 MB in float32
THREE_BY_THREE = {str(layer) for layer in layers.resnet50(8) if (layer.w[2], layer.stride) == (3, 1)}


@dataclass
class Case:
    name: str
    runners: dict
    schedule: str = ""


def _graph(dtype):
    return dnnjit.Graph(io_data_type=getattr(torch, dtype), handle=dnnjit.create_handle("cpu"))


def _verified(name, g, constants=(), judge=None):
    trial = Trial(g)
    run = g.bind({tensor: trial.inputs[tensor] for tensor in constants})
    pack = {tensor: array for tensor, array in trial.pack.items() if tensor not in constants}
    run(pack)
    verdict = judge(trial) if judge else trial.check()
    if not verdict:
        raise SystemExit(f"{name} is wrong: {verdict}")
    schedule = "; ".join(kernel.schedule for kernel in g.kernels if kernel.purpose == "main")
    return Case(name, {"dnnjit": lambda: run(pack)}, schedule), trial.inputs


def fused(layer):
    """Convolution, bias and ReLU. For int8, also a scale for each filter and a saturating store."""
    g, is_int8 = _graph(layer.dtype), layer.dtype == "int8"
    x, w = (g.tensor(dims, layer.strides(dims)) for dims in (layer.x, layer.w))
    each_filter = (1, layer.w[0], *[1] * (len(layer.w) - 2))
    constants = [w, *(g.tensor(each_filter, data_type=np.float32 if is_int8 else None) for _ in range(1 + is_int8))]
    y = g.conv_fprop(x, w, **layer.geometry)
    g.relu(g.bias(g.scale(y, constants[2]) if is_int8 else y, constants[1])).set_output(True)
    case, data = _verified(str(layer), g, constants)
    peers = {"oneDNN": cpu_peers.onednn_quantized if is_int8 else cpu_peers.onednn_fused}
    if layer.dtype == "float32":
        peers["ONNX Runtime"] = cpu_peers.onnxruntime_layer
    if not is_int8 and (layer.dtype == "float16" or not layer.channels_last):
        peers["eager"] = cpu_peers.eager
    case.runners |= {name: peer(layer, data[x], data[w], data[constants[1]]) for name, peer in peers.items()}
    return case


def gradient(layer, which):
    g = _graph(layer.dtype)
    dy, other = (g.tensor(dims, layer.strides(dims)) for dims in (layer.y, (layer.w, layer.x)[which]))
    dims = (layer.x, layer.w)[which]
    result = g.conv_wgrad(other, dy, **layer.geometry) if which else g.conv_dgrad(dy, other, **layer.geometry)
    result.set_dim(dims).set_stride(layer.strides(dims)).set_output(True)
    case, data = _verified(str(layer), g)
    unread = np.zeros([dims[axis] for axis in (0, 2, 3, 1)], np.float32).transpose(0, 3, 1, 2)
    operands = (data[other], unread) if which else (unread, data[other])
    case.runners["eager"] = cpu_peers.eager_gradient(layer, which, data[dy], *operands)
    return case


def batchnorm_training():
    for layer in {layer.y: layer for layer in layers.resnet50(8)}.values():
        g = _graph("float32")
        x, scale, bias = (g.tensor(dims, layer.strides(dims)) for dims in (layer.y, *[(1, layer.y[1], 1, 1)] * 2))
        y, mean, inverse, _, _ = g.batchnorm(x, scale, bias)
        for result in (g.relu(y), mean, inverse):
            result.set_output(True)
        case, data = _verified(str(list(layer.y)), g)
        operands = [cpu_peers.as_torch(data[x]), *(cpu_peers.as_torch(data[each]).flatten() for each in (scale, bias))]
        case.runners["eager"] = lambda on=operands: torch.native_batch_norm(*on, None, None, True, 0.1, 1e-5)[0].relu_()
        yield case


def _streamed(name, build, dims, channels_last, moved):
    """Against a copy of as many bytes. The reference would need gigabytes, so it judges a graph of one image."""

    def graph(batch):
        g, layer = _graph("float32"), layers.Layer((), (), channels_last=channels_last)
        for result in build(g, lambda: g.tensor((batch, *dims[1:]), layer.strides(dims))):
            result.set_output(True)
        return g

    _verified(name, graph(1))
    case, _ = _verified(
        name, graph(dims[0]), judge=lambda trial: all(np.isfinite(y).all() for y in trial.outputs.values())
    )
    source = torch.ones(int(np.prod(dims)) * moved // 2)
    case.runners["copy"] = lambda destination=torch.zeros_like(source): destination.copy_(source)
    return case


def bandwidth():
    def normalize(g, full):
        return [g.relu(g.batchnorm_inference(full(), *(g.tensor((1, STREAMED[1], 1, 1)) for _ in range(4))))]

    def chain(g, full):
        x = full()
        return [g.relu(g.add(g.mul(x, g.sigmoid(x)), full()))]

    for channels_last in (True, False):
        yield _streamed(
            f"batchnorm+ReLU, channels {'last' if channels_last else 'first'}", normalize, STREAMED, channels_last, 2
        )
    for weights in (1, 4):
        yield _streamed(
            f"PReLU backward, {weights} weights",
            lambda g, full, weights=weights: g.prelu_backward(full(), full(), g.tensor([weights])),
            (2048, 4, 1, 1, 8723),
            False,
            3,
        )
    yield _streamed("x * sigmoid(x) + y, ReLU", chain, STREAMED, True, 3)


def _require_close(name, actual, expected):
    if not (actual - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise SystemExit(f"{name} differs from eager by {(actual - expected).abs().max()}")


def inference(is_frozen):
    """Frozen, every side prepares its weights once. Otherwise each has its defaults, and sees any change to them."""
    torch.manual_seed(0)
    for batch in (1, 8):
        torch.compiler.reset()
        model, x = cpu_peers.channels_last(
            models.with_random_statistics(models.resnet50()).eval(), torch.randn(batch, 3, 224, 224)
        )
        options = {"fallback": False, "prepare_weights": is_frozen}
        ours = torch.no_grad()(torch.compile(copy.deepcopy(model), backend="dnnjit", options=options))
        _require_close("ResNet-50", ours(x), model(x))
        with torch._inductor.config.patch(freezing=is_frozen):
            inductor = torch.no_grad()(torch.compile(copy.deepcopy(model)))
            inductor(x)
        runners = {"dnnjit": lambda f=ours, x=x: f(x), "TorchInductor": lambda f=inductor, x=x: f(x)}
        if is_frozen:
            runners["ONNX Runtime"] = cpu_peers.onnxruntime_model(model, x)
        yield Case(f"ResNet-50, batch {batch}", runners)


def training():
    torch.manual_seed(0)
    torch.compiler.reset()
    original, x = cpu_peers.channels_last(models.resnet18(), torch.randn(16, 3, 224, 224))
    labels, runners = torch.randint(1000, (len(x),)), {}
    for name, backend in (("dnnjit", "dnnjit"), ("eager", None), ("TorchInductor", "inductor")):
        model = copy.deepcopy(original)
        compiled = torch.compile(model, backend=backend) if backend else model

        def step(compiled=compiled, optimizer=torch.optim.SGD(model.parameters(), lr=1e-4)):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(compiled(x), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        runners[name] = step
    for _ in range(2):
        _require_close("ResNet-18's loss", runners["dnnjit"](), runners["eager"]())
    yield Case(f"ResNet-18, batch {len(x)}", runners)


SETS = {
    "forward": (
        "ResNet-50's fused float32 layers, channels last, batch 1 and 8",
        lambda: map(fused, layers.resnet50(1) + layers.resnet50(8)),
    ),
    "3x3": ("of those, 3x3 at stride 1, batch 8", None),
    "inference": ("ResNet-50 through torch.compile, with prepared weights", lambda: inference(True)),
    "defaults": ("ResNet-50 through torch.compile, with default options", lambda: inference(False)),
    "training": ("A ResNet-18 training step", training),
    "first": ("ResNet-50's layers, channels first", lambda: map(fused, layers.resnet50(8, channels_last=False))),
    "bfloat16": ("ResNet-50's layers in bfloat16", lambda: map(fused, layers.resnet50(8, dtype="bfloat16"))),
    "int8": ("ResNet-50's layers in int8", lambda: map(fused, layers.resnet50(8, dtype="int8"))),
    "awkward": ("Dilated, depthwise, 3-D and decoder layers", lambda: map(fused, layers.AWKWARD)),
    "others": ("Other shapes in float32", lambda: map(fused, layers.OTHERS)),
    "dgrad": ("ResNet-50's data gradients", lambda: (gradient(layer, 0) for layer in layers.resnet50(8))),
    "wgrad": ("ResNet-50's weight gradients", lambda: (gradient(layer, 1) for layer in layers.resnet50(8))),
    "batchnorm": ("Batchnorm training with ReLU", batchnorm_training),
    "bandwidth": ("Memory-bound kernels, against a copy", bandwidth),
}
