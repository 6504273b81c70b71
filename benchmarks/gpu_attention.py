"""Attention for `benchmarks.gpu`, forward and backward, against the FlashAttention backend of PyTorch's."""

import math
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import dnnjit


@dataclass(frozen=True)
class Attention:
    title: str
    dtype: torch.dtype
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    is_causal: bool = False
    is_backward: bool = False

    @property
    def set(self):
        return "attention backward" if self.is_backward else "attention"

    @property
    def name(self):
        lengths = f"{self.queries} by {self.keys}"
        return f"{self.set}, {self.title}, {self.batch} x {self.heads}/{self.key_heads} heads of {self.size}, {lengths}"

    @property
    def flop(self):
        """Two products forward and five backward, over the pairs that the mask leaves."""
        pairs = self.queries * (self.keys + 1) // 2 if self.is_causal else self.queries * self.keys
        return 2 * (5 if self.is_backward else 2) * self.batch * self.heads * pairs * self.size

    def eager(self, q, k, v):
        is_grouped = self.heads != self.key_heads
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=self.is_causal, enable_gqa=is_grouped
        )

    def graph(self, g, q, k, v, *saved):
        keywords = {"attn_scale": self.size**-0.5, "use_causal_mask": self.is_causal}
        if saved:
            return g.sdpa_backward(q, k, v, *saved, **keywords)
        return filter(None, g.sdpa(q, k, v, generate_stats=self.is_backward, **keywords))


def problems(is_small):
    half, bfloat = torch.float16, torch.bfloat16
    trained = [
        Attention("causal", bfloat, 2, 32, 8, 4096, 4096, 128, is_causal=True),
        Attention("causal", bfloat, 8, 16, 16, 2048, 2048, 64, is_causal=True),
        Attention("encoder", half, 32, 12, 12, 512, 512, 64),
        Attention("diffusion", bfloat, 1, 24, 24, 4608, 4608, 128),
        Attention("causal", bfloat, 2, 8, 8, 4096, 4096, 256, is_causal=True),
    ]
    decoding = [Attention("decoding", bfloat, batch, 32, 8, 1, keys, 128) for batch, keys in ((32, 4096), (2, 65536))]
    if is_small:
        trained = [replace(trained[0], batch=1, heads=4, key_heads=2, queries=48, keys=48)]
        decoding = [replace(decoding[0], batch=2, keys=64)]
    return [*trained, *decoding, *(replace(each, is_backward=True) for each in trained)]


class Prepared:
    """It has one set of data: arithmetic limits all but decoding, whose keys and values fill any cache."""

    def __init__(self, problem, handle, place):
        self.problem, self._handle, generator = problem, handle, torch.Generator(place).manual_seed(0)

        def draw(heads, length):
            """Tokens first, as a projection leaves them."""
            dims = (problem.batch, length, heads, problem.size)
            return torch.randn(dims, dtype=problem.dtype, device=place, generator=generator).transpose(1, 2)

        of_queries, of_keys = (problem.heads, problem.queries), (problem.key_heads, problem.keys)
        self.tokens, self.loss = [draw(*of_queries), draw(*of_keys), draw(*of_keys)], draw(*of_queries)
        g, pack, self.results = self._built(self.tokens)
        if problem.is_backward:
            g.execute(pack)
            o, stats = self.results
            g, pack, self.results = self._built([*self.tokens, o, self.loss, stats])
        self.run, self.packs, self.inputs = g.execute, [pack], [self.tokens]
        self.schedules = [kernel.schedule for kernel in g.kernels]
        self.nbytes = sum(each.nbytes for each in pack.values())

    def _built(self, inputs):
        g = dnnjit.Graph(io_data_type=self.problem.dtype, handle=self._handle)
        pack, results = {g.tensor_like(each): each for each in inputs}, []
        for y in self.problem.graph(g, *pack):
            dtype = torch.float32 if y.get_dim()[3] == 1 else self.problem.dtype
            results.append(torch.empty_strided(y.get_dim(), y.get_stride(), dtype=dtype, device=inputs[0].device))
            pack[y.set_output(True)] = results[-1].fill_(math.nan)
        g.build()
        return g, pack, results

    def _expected(self, part):
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            tokens = [part(each).float().requires_grad_() for each in self.tokens]
            o = self.problem.eager(*tokens)
            return torch.autograd.grad(o, tokens, part(self.loss).float()) if self.problem.is_backward else [o.detach()]

    def verify(self):
        """What is wrong, if anything. The judge is PyTorch's plain form in float32, on the first and last key head.

        An element may be off by its own rounding, and by a few of those of its row and of the whole.
        """
        self.run(self.packs[0])
        wrong = sum(int((~each.isfinite()).sum()) for each in self.results)
        for at in (0, -1):

            def part(x, at=at):
                return x[at].unflatten(0, (self.problem.key_heads, -1))[at][None]

            for result, expected in zip(self.results, self._expected(part), strict=True):
                typical = expected.square().mean(-1, keepdim=True).sqrt() + expected.square().mean().sqrt()
                allowed = torch.finfo(self.problem.dtype).eps * (expected.abs() + 4 * typical)
                wrong += int(((part(result) - expected).abs() > allowed).sum())
        return f"{wrong} elements differ from PyTorch's in float32" if wrong else None

    def peers(self, may_compile):
        tokens, saved = [each.detach().requires_grad_() for each in self.tokens], []

        def forward(*inputs):
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return self.problem.eager(*inputs)

        def backward(*_):
            if not saved:  # in the first call, which is not timed
                with torch.enable_grad():
                    saved.append(forward(*tokens))
            return torch.autograd.grad(saved, tokens, self.loss, retain_graph=True)

        return {"flash": backward if self.problem.is_backward else forward}
