"""Twenty steps of a small ResNet beside eager code. Under torchrun, each rank runs them with its own data."""

import copy
import os

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks import models
from tests.frontends.torch.helpers import assert_close, batchnorm_by, compiled

STEPS = 20


def follow_eager(wrap=lambda model: model, seed=0, batchnorm=None, depths=(1, 1), **options):
    """The eager model is in float64. Its weights are reset to dnnjit's at each step, since training is chaotic:
    one ReLU that rounds the other way would part them. Its running statistics and a third, free model are not."""
    torch.manual_seed(0)
    ours = models.resnet(depths, bottleneck=False, width=8, classes=5)
    exact, free = copy.deepcopy(ours).double(), copy.deepcopy(ours)
    fast, build = compiled(wrap(ours), **options), batchnorm_by(batchnorm)

    def as_built(x):
        with build:
            return fast(x)

    runs = [(as_built, torch.float32), (wrap(exact), torch.float64), (wrap(free), torch.float32)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9) for model in (ours, exact, free)]
    torch.manual_seed(seed)
    x, labels, history = torch.randn(8, 3, 16, 16), torch.randint(5, (8,)), []
    for _ in range(STEPS):
        losses = []
        for (model, dtype), optimizer in zip(runs, optimizers):
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(model(x.to(dtype)), labels))
            losses[-1].backward()
        assert_close(losses[0], losses[1], 1e-4)
        assert_close(losses[0], losses[2], 1e-2)
        for actual, expected in zip(ours.parameters(), exact.parameters(), strict=True):
            assert_close(actual.grad, expected.grad, 1e-3)
        for actual, expected in zip(ours.buffers(), exact.buffers(), strict=True):
            assert_close(actual, expected, 1e-4)
        optimizers[0].step()
        optimizers[2].step()
        with torch.no_grad():
            for source, target in zip(ours.parameters(), exact.parameters()):
                target.copy_(source)
        history.append(losses[0].item())
    assert history[-1] < history[0] / 2
    return ours


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    # Small buckets make torch cut the model into several graphs, so that communication overlaps the backward pass.
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024  # TorchDynamo refuses a first bucket larger than the others
    trained = follow_eager(lambda model: DistributedDataParallel(model, bucket_cap_mb=0.005), int(os.environ["RANK"]))
    weights = torch.cat([parameter.detach().flatten() for parameter in trained.parameters()])
    everyone = [torch.empty_like(weights) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(everyone, weights)
    assert all(torch.equal(weights, other) for other in everyone)
    print(f"rank {os.environ['RANK']} followed eager")
    torch.distributed.destroy_process_group()
