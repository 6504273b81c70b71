"""One of two processes that share a model. test_distributed.py runs it, and each checks itself against eager code."""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import dnnjit


def compiled(model, **keywords):
    options = {"fallback": False, "prepare_weights": keywords.pop("prepare_weights", False)}
    return torch.compile(model, backend="dnnjit", options=options, **keywords)


def assert_near(found, expected):
    """The reference is in float64, and no sum is longer than a hundred."""
    found = found.full_tensor() if isinstance(found, DTensor) else found
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5 * max(expected.abs().max().item(), 1e-2))


def launched(report):
    return sum(row.calls for row in report.kernels if "matmul" in row.name)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **sizes))


def perceptron():
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))


def train(model, reference, parameters):
    """Each rank has half of the batch."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference)]
    for _ in range(3):
        ids = torch.randint(64, (4, 7))
        own = ids.chunk(2)[dist.get_rank()]
        with dnnjit.profile() as report:
            loss = model(own, labels=own, use_cache=False).loss
            forward = launched(report)
            loss.backward()
        assert 8 <= forward < launched(report)
        expected = reference(ids, labels=ids, use_cache=False).loss
        expected.backward()
        dist.all_reduce(total := loss.detach() / 2)
        assert_near(total, expected.detach().double())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for found, expected in zip(parameters(), reference.parameters(), strict=True):
        assert_near(found.detach(), expected.detach())


def fsdp(mesh, compiles_layers=False):
    reference = copy.deepcopy(model := llama()).double()
    for layer in model.model.layers:
        if compiles_layers:
            layer.compile(backend="dnnjit", options={"fallback": False})
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    train(model if compiles_layers else compiled(model), reference, model.parameters)


def fsdp_by_layer(mesh):
    fsdp(mesh, compiles_layers=True)


def first_fsdp(mesh):
    reference = copy.deepcopy(model := llama()).double()
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def parameters():
        with FullyShardedDataParallel.summon_full_params(model):
            return [x.clone() for x in model.parameters()]

    train(compiled(model), reference, parameters)


@torch.no_grad()
def changed_shards(mesh):
    """FSDP gathers new values into the same memory, and leaves the version counters as they were."""
    reference, x = copy.deepcopy(layers := perceptron()).double(), torch.randn(3, 8)
    (fast := compiled(copy.deepcopy(layers), prepare_weights=True))(x)  # so that the graph is one traced without FSDP
    fully_shard(model := nn.Sequential(compiled(layers, prepare_weights=True)), mesh=mesh)
    with mock.patch("torch.distributed.fsdp._fully_shard._fsdp_param.free_storage"):  # so that it keeps its address
        for _ in range(3):
            assert_near(model(x), reference(x.double()))
            model.reshard()
            for weight in (*model.parameters(), *reference.parameters()):
                weight.mul_(1.25)
    with dnnjit.profile() as report:
        fast(x)
    assert not [row for row in report.kernels if row.name.endswith("_prepare")]  # other models' weights stay prepared


@torch.no_grad()
def changed_dtensors(mesh):
    """An update of a DTensor leaves its local tensor's version as it was."""
    reference, x = copy.deepcopy(model := perceptron()).double(), torch.randn(3, 8)
    fast = compiled(
        parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()}), prepare_weights=True
    )
    for _ in range(2):
        assert_near(fast(x), reference(x.double()))
        for each in (model, reference):
            each[1].weight.mul_(1.25)
    with dnnjit.profile() as first:
        fast(x)
    with dnnjit.profile() as second:
        fast(x)
    assert launched(first) > launched(second) == 2


@torch.no_grad()
def changed_shards_of_first_fsdp(mesh):
    reference, x = copy.deepcopy(layers := perceptron()).double(), torch.randn(3, 8)
    model = nn.Sequential(compiled(layers, prepare_weights=True))
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    for _ in range(3):
        assert_near(model(x), reference(x.double()))
        with FullyShardedDataParallel.summon_full_params(model):
            for weight in (*model.parameters(), *reference.parameters()):
                weight.mul_(1.25)


@torch.no_grad()
def tensor_parallel(mesh):
    reference = copy.deepcopy(model := llama().eval()).double()
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, ends)
    model.forward = compiled(model.forward, fullgraph=True, prepare_weights=True)
    for shape in [(2, 5), (3, 9), (2, 6)]:
        ids = torch.randint(64, shape)
        with dnnjit.profile() as report:
            assert_near(model(ids, use_cache=False).logits, reference(ids, use_cache=False).logits)
        assert launched(report) >= 8
    tokens = [each.generate(ids, max_new_tokens=4, do_sample=False, pad_token_id=0) for each in (model, reference)]
    assert torch.equal(*tokens)


def sequence_parallel(mesh):
    """Its backward pass has collectives too, and its input has not yet arrived."""
    reference = copy.deepcopy(model := perceptron()).double()
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1))}
    fast = compiled(parallelize_module(model, mesh, plan | {"3": RowwiseParallel()}), fullgraph=True)
    x, dy = torch.randn(2, 3, 4, 8)
    arriving = collectives.reduce_scatter_tensor(x / 2, "sum", 1, mesh)
    assert isinstance(arriving, collectives.AsyncCollectiveTensor)
    (y := fast(arriving)).backward(dy)
    (expected := reference(x.double())).backward(dy.double())
    assert_near(y.detach(), expected.detach())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


def plain_collectives(mesh):
    """The first is ready last, and they must not trade places."""

    def function(x, y):
        late = collectives.all_reduce(x * x, "sum", mesh)
        dist.all_reduce(y)
        return late + collectives.all_gather_tensor(y, 0, mesh).sum()

    x, y, rank = torch.arange(4.0), torch.ones(3), dist.get_rank()
    assert torch.equal(compiled(function, fullgraph=True)(x + rank, y), x**2 + (x + 1) ** 2 + 12)
    assert torch.equal(y, torch.full((3,), 2.0))


if __name__ == "__main__":
    folder, rank, *names = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=int(rank), world_size=2)
    for name in names:
        torch.manual_seed(0)
        torch._dynamo.reset()
        globals()[name](init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()
    Path(folder, f"{rank}.json").write_text(json.dumps(dnnjit.cache_info()._asdict()))
