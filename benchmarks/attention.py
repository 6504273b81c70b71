"""dnnjit's attention against PyTorch's, in float32 and on all of this machine's cores.

python -m benchmarks.attention [SET...]
"""

import argparse
import math
import statistics
from typing import NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import dnnjit
from benchmarks.timing import THREADS, details, keep_freed_memory, lead, race
from dnnjit import ops


class Shape(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    layout: str = "heads"  # or "tokens", where heads lie side by side, or "packed", where q, k and v do too
    causal: bool = False

    def __str__(self):
        heads = f"{self.heads}" + f"/{self.key_heads}" * (self.heads != self.key_heads)
        text = f"batch {self.batch}, {heads} heads of {self.size}, {self.queries}x{self.keys}"
        return (
            text + ", causal" * self.causal + {"heads": "", "tokens": ", by token", "packed": ", packed"}[self.layout]
        )

    def tensor(self, heads, length):
        if self.layout == "heads":
            return torch.randn(self.batch, heads, length, self.size)
        return torch.randn(self.batch, length, heads, self.size).transpose(1, 2)

    def operands(self):
        if self.layout == "packed":
            heads = [self.heads, self.key_heads, self.key_heads]
            return self.tensor(sum(heads), self.keys).split(heads, 1)
        return self.tensor(self.heads, self.queries), *(self.tensor(self.key_heads, self.keys) for _ in "kv")


ENCODERS = [
    Shape(8, 12, 12, 128, 128, 32, "tokens"),  # MiniLM
    Shape(1, 12, 12, 197, 197, 64, "packed"),  # ViT-base
    Shape(4, 12, 12, 512, 512, 64, "tokens"),  # BERT-base
    Shape(1, 16, 16, 257, 257, 80, "packed"),  # ViT-huge
    Shape(1, 6, 6, 1500, 1500, 64),  # Whisper-tiny
    Shape(2, 8, 8, 4096, 77, 40, "tokens"),  # Stable Diffusion's attention to its prompt
    Shape(1, 4, 4, 2048, 2048, 128),
]
CAUSAL = [
    Shape(8, 8, 8, 128, 128, 64, causal=True),
    Shape(1, 12, 12, 1024, 1024, 64, "packed", True),  # GPT-2
    Shape(1, 32, 8, 512, 512, 128, "tokens", True),  # Llama 3 8B
    Shape(1, 14, 2, 2048, 2048, 64, "packed", True),  # Qwen2 0.5B
    Shape(1, 2, 2, 4096, 4096, 96, causal=True),
]
DECODING = [
    Shape(1, 12, 12, 1, 512, 64),
    Shape(1, 32, 32, 1, 2048, 128),
    Shape(1, 32, 8, 1, 4096, 128),
    Shape(8, 16, 16, 1, 1024, 64, "tokens"),
    Shape(4, 14, 2, 1, 1000, 64),
    Shape(2, 32, 8, 4, 2048, 128),  # checking a draft of four tokens
]


def _capped(library):
    return lambda score, batch, head, i, j: 30 * library.tanh(score / 30)


def _sloped(library):
    return lambda score, batch, head, i, j: score - library.abs(i - j) * ((head + 1) / 64)


class Variant(NamedTuple):
    name: str
    shape: Shape
    window: tuple[int, int] | None = None  # how many keys a query sees before and after its own
    score: object = None  # from a library to a score function
    is_additive: bool = True

    def __str__(self):
        return f"{self.name}, {self.shape}"

    @property
    def keeps(self):
        before, after = self.window or (self.shape.keys, 0 if self.shape.causal else self.shape.keys)
        return lambda batch, head, i, j: (j >= i - before) & (j <= i + after)


VARIANTS = [
    Variant("window of 256", Shape(1, 8, 2, 2048, 2048, 128, causal=True), window=(255, 0)),
    Variant("window of 64 each way", Shape(2, 12, 12, 1024, 1024, 64, "packed"), window=(64, 64)),
    Variant("soft cap", Shape(1, 8, 4, 1024, 1024, 128, causal=True), score=_capped, is_additive=False),
    Variant("soft cap", Shape(4, 12, 12, 256, 256, 32, "tokens"), score=_capped, is_additive=False),
    Variant("slopes", Shape(2, 12, 12, 512, 512, 64), score=_sloped),
]


def _graph(*given):
    """A graph, and its tensors for those given."""
    g = dnnjit.Graph(handle=dnnjit.create_handle("cpu"))
    return g, [g.tensor_like(x) for x in given]


def _runner(g, inputs, outputs):
    """Each is a dict from the graph's tensors to torch's. It runs once, on outputs full of NaN."""
    for tensor, x in outputs.items():
        tensor.set_output(True).set_stride(x.stride())
        x.fill_(math.nan)
    run, pack = g.bind({}), {tensor: x.numpy() for tensor, x in (inputs | outputs).items()}
    run(pack)
    return lambda: run(pack)


def _verify(name, results, expected):
    for result, exact in zip(results, expected, strict=True):
        if not torch.allclose(result.double(), exact, rtol=1e-4, atol=2e-5):
            raise SystemExit(f"{name} is wrong, by up to {(result - exact).abs().max()}")


def _fused(shape, q, k, v, mask=None):
    is_causal = shape.causal and mask is None
    return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=shape.heads != shape.key_heads)


def forward(shape):
    given, o = shape.operands(), shape.tensor(shape.heads, shape.queries)
    g, inputs = _graph(*given)
    run = _runner(g, dict(zip(inputs, given)), {g.attention(*inputs, causal=shape.causal): o})
    _verify(shape, [o], [_fused(shape, *(x.double() for x in given))])
    return {"dnnjit": run, "fused": lambda: _fused(shape, *given)}


def training(shape):
    """Two graphs, since a loss comes between them."""
    given, (o, do) = shape.operands(), (shape.tensor(shape.heads, shape.queries) for _ in range(2))
    stats = torch.empty(*o.shape[:3], 1)
    options = {"attn_scale": shape.size**-0.5, "use_causal_mask": shape.causal}
    g, inputs = _graph(*given)
    first = _runner(g, dict(zip(inputs, given)), dict(zip(g.sdpa(*inputs, generate_stats=True, **options), (o, stats))))
    g, inputs = _graph(*(saved := (*given, o, do, stats)))
    gradients = [torch.empty_like(x) for x in given]
    second = _runner(g, dict(zip(inputs, saved)), dict(zip(g.sdpa_backward(*inputs, **options), gradients)))

    def peer(given, do):
        leaves = [x.detach().requires_grad_() for x in given]
        return torch.autograd.grad(_fused(shape, *leaves), leaves, do)

    _verify(shape, gradients, peer([x.double() for x in given], do.double()))
    return {"dnnjit": lambda: (first(), second()), "fused": lambda: peer(given, do)}


def varied(variant):
    """Eager PyTorch has its fused kernel wherever a mask, made beforehand, can say the same."""
    shape, has_mask = variant.shape, variant.shape.causal or variant.window
    given, o = shape.operands(), shape.tensor(shape.heads, shape.queries)
    g, inputs = _graph(*given)
    result = g.attention(
        *inputs, causal=shape.causal, window=variant.window, score_mod=variant.score and variant.score(ops)
    )
    run = _runner(g, dict(zip(inputs, given)), {result: o})

    score = variant.score(torch) if variant.score else lambda score, *_: score
    places = 0, torch.arange(shape.heads)[:, None, None], torch.arange(shape.queries)[:, None], torch.arange(shape.keys)
    mask = torch.where(variant.keeps(*places), 0.0, -math.inf)[None, None]

    def written_out(q, k, v):
        k, v = (x.repeat_interleave(shape.heads // shape.key_heads, 1) for x in (k, v))
        scores = score(q * shape.size**-0.5 @ k.mT, *places)
        return (scores.add_(mask) if has_mask else scores).softmax(-1) @ v

    blocks = create_block_mask(variant.keeps, None, None, shape.queries, shape.keys, "cpu") if has_mask else None
    compiled, bias = torch.compile(flex_attention, dynamic=False), score(mask, *places)
    peers = {
        "eager": lambda: _fused(shape, *given, bias) if variant.is_additive else written_out(*given),
        "Inductor": lambda: compiled(*given, score, blocks, enable_gqa=shape.heads != shape.key_heads),
    }
    _verify(variant, [o, *(peer() for peer in peers.values())], [written_out(*(x.double() for x in given))] * 3)
    return {"dnnjit": run, **peers}


SETS = {
    "forward": ("Forward", forward, ENCODERS + CAUSAL + DECODING),
    "training": ("Forward and backward", training, ENCODERS + CAUSAL),
    "variants": ("With a score function or a window", varied, VARIANTS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(SETS)}; all by default")
    chosen = parser.parse_args().sets or SETS
    if unknown := set(chosen) - set(SETS):
        parser.error(f"no set is called {min(unknown)}")
    keep_freed_memory()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    summary = ["| Work | Cases | Geometric mean | Worst | Best |", "|---|--:|--:|--:|--:|"]
    for title, runners, cases in map(SETS.get, chosen):
        seconds = {str(case): race(runners(case), turns=5) for case in cases}
        print(f"## {title}", "", *details(seconds), "", sep="\n", flush=True)
        leads = list(map(lead, seconds.values()))
        figures = (statistics.geometric_mean(leads), min(leads), max(leads))
        summary.append(f"| {title} | {len(leads)} | " + " | ".join(f"{each:.2f}" for each in figures) + " |")
    print(*summary, sep="\n")


if __name__ == "__main__":
    main()
