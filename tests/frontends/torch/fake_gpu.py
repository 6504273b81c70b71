"""Traces models on fake GPU tensors, and on the CPU for a GPU, and checks that both give the same dnnjit graphs.

It needs a CUDA build of torch but no GPU. It changes torch for good, so it runs in a process of its own.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

from benchmarks import models
from dnnjit.frontends.torch import backend
from tests.frontends.torch.helpers import batchnorm_by, translated


class Mixed(nn.Module):
    """What autocast or tracing treats differently on a GPU."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.group = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8)
        self.linear, self.layer, self.rms = nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8)

    def forward(self, x):
        x = F.interpolate(self.norm(self.conv(x)) + 0.1, scale_factor=2)
        x = self.linear(self.group(F.hardswish(x)).flatten(2).transpose(1, 2))
        gates = x.transpose(1, 2).softmax(1).sum(2)[:, None] + F.dropout(x, 0.2, self.training).exp()
        return self.layer(x) * gates + self.rms(x.float()), x.log_softmax(-1), (x @ x.mT).mean() ** 2


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.packed = attend, nn.Linear(32, 3 * 2 * 16)

    def forward(self, x):
        q, k, v = self.packed(x.flatten(1, 2)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.attend(q, k, v).transpose(1, 2).flatten(2)


aten = torch.ops.aten
ATTENTIONS = (
    # With no card, torch would write this one out, and its result would lie as flash attention's only for a packed q.
    lambda q, *xs: F.scaled_dot_product_attention(q.contiguous(), *xs, dropout_p=0.1, is_causal=True),
    lambda *xs: aten._scaled_dot_product_flash_attention(*xs, 0.1, True)[0],
    lambda *xs: aten._scaled_dot_product_efficient_attention(*xs, None, True, 0.1)[0],
    lambda *xs: aten._scaled_dot_product_cudnn_attention(*xs, None, True, 0.1)[0],
)


def run_backward(outputs, gradients, _, __, inputs, *___, **____):
    """torch's engine asks the driver for streams. This runs the same derivatives in the same order, latest first."""
    sums, ends = {}, [torch.autograd.graph.get_gradient_edge(x) for x in inputs]

    def send(node, slot, gradient):
        if node is not None and gradient is not None:
            wanted, slots = node._input_metadata[slot], sums.setdefault(node, {})
            if list(gradient.shape) != list(wanted.shape):
                gradient = gradient.sum_to_size(wanted.shape)
            gradient = gradient.to(wanted.dtype)
            slots[slot] = slots[slot] + gradient if slot in slots else gradient

    with torch.no_grad():
        for output, gradient in zip(outputs, gradients):
            send(output.grad_fn, output.output_nr, gradient)
        while waiting := sums.keys() - {end.node for end in ends}:
            slots = sums.pop(node := max(waiting, key=lambda node: node._sequence_nr()))
            results = getattr(node, "apply", node)(*map(slots.get, range(len(node._input_metadata))))
            for edge, gradient in zip(node.next_functions, results if isinstance(results, tuple) else [results]):
                send(*edge, gradient)
    return tuple(sums.get(end.node, {}).get(end.output_nr) for end in ends)


def graphs(make, place, is_training, autocast=None, dtype=torch.float32):
    """The keys of a step's graphs, and the operators that it leaves to torch."""
    keys, left = [], set()

    def program(module, *_, **__):
        partition, pieces = translated(module)
        keys.append([translation.graph.key() for translation in pieces])
        left.update(str(node.target) for node, _ in partition.left_to_torch())
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    backend.CompiledModule = program
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch.compiler.reset()
    torch.set_autocast_enabled(place, autocast is not None)  # torch.autocast asks for a real GPU
    torch.set_autocast_dtype(place, autocast or torch.bfloat16)
    with torch.device("meta"):
        model = make().train(is_training).to(dtype)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(is_training):
        for module in model.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
                setattr(module, name, nn.Parameter(fake) if tensor.requires_grad else fake)
        x = torch.empty(2, 3, 32, 32, dtype=dtype, device=place)
        options = {"device": "gfx942"} if place == "cpu" else {}
        torch.compile(model, backend="dnnjit", options=options, fullgraph=True)(x)
    torch.set_autocast_enabled(place, False)
    assert len(keys) == 1 + is_training and all(len(some) == 1 for some in keys), keys
    return keys, left


def check(make, is_training, *dtypes, build=contextlib.nullcontext, left=()):
    with build(), mock.patch.object(torch.autograd, "_engine_run_backward", run_backward):
        on_gpu = graphs(make, "cuda", is_training, *dtypes)
    assert on_gpu[1] == set(left), on_gpu[1]
    assert on_gpu == graphs(make, "cpu", is_training, *dtypes), (make, is_training, dtypes)


if __name__ == "__main__":
    for is_training in (False, True):
        check(models.resnet50, is_training, torch.float16, build=lambda: batchnorm_by(torch.miopen_batch_norm))
        check(lambda: models.resnet((1, 1), bottleneck=True, width=8), is_training, torch.bfloat16)
        for chosen in [(None,), (torch.float16,), (torch.bfloat16,), (None, torch.bfloat16)]:
            check(Mixed, is_training, *chosen)
        for attend in ATTENTIONS:
            check(functools.partial(Attending, attend), is_training, torch.bfloat16)
    print("the graphs agree")
