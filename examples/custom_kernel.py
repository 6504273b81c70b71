"""A fused kernel of your own as a PyTorch layer: its gradients come from the same few lines."""

import torch

import dnnjit
from dnnjit import ops


class GatedNorm(torch.nn.Module):
    """RMS norm of x * silu(gate)."""

    def __init__(self, features):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(features))

    @dnnjit.jit
    def forward(self, x, gate):
        x = x * ops.swish(gate)
        return x * ops.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.weight


torch.manual_seed(0)
layer, (x, gate), wanted = GatedNorm(256), torch.randn(2, 64, 256), torch.linspace(-1, 1, 256)
target = torch.nn.functional.rms_norm(x * torch.nn.functional.silu(gate), [256], wanted, 1e-6)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.2)
with dnnjit.profile() as report:
    for _ in range(100):
        optimizer.zero_grad()
        (layer(x, gate) - target).square().mean(0).sum().backward()
        optimizer.step()

print(report)
torch.testing.assert_close(layer.weight.detach(), wanted, rtol=0, atol=1e-3)
print("The layer has learnt its weights.")
