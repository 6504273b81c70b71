"""Whole transformers in float32, against ONNX Runtime, TorchInductor and eager PyTorch, on all of this machine's cores.

python -m benchmarks.transformer_speed [SET...]
"""

import argparse
import copy
import functools
import itertools
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import torch

import dnnjit
from benchmarks import transformer_models as models
from benchmarks.timing import THREADS, details, keep_freed_memory, lead, race

PREPARED = {"backend": "dnnjit", "options": {"fallback": False, "prepare_weights": True}}
PROMPT, NEW_TOKENS, LENGTHS = 8, 24, 200


def _require_close(name, result, expected):
    if not torch.allclose(torch.as_tensor(result), expected, rtol=1e-3, atol=1e-3):
        raise SystemExit(f"{name} is wrong, by up to {(torch.as_tensor(result) - expected).abs().max()}")


def _onnxruntime(encoder, model, inputs):
    """Exported with attention written out, which is what its transformer optimiser looks for."""
    from onnxruntime.transformers.optimizer import optimize_model

    model, config = copy.deepcopy(model), model.model.config
    model.model.set_attn_implementation("eager")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(model, inputs, path, dynamo=False)
        optimized = optimize_model(path, encoder.family, config.num_attention_heads, config.hidden_size)
        fused = {name: count for name, count in optimized.get_fused_operator_statistics().items() if count}
        print(f"ONNX Runtime's optimiser made {fused}", flush=True)
        session = onnxruntime.InferenceSession(optimized.model.SerializeToString(), options)
    types = {"tensor(int32)": torch.int32}
    feed = {x.name: given.to(types.get(x.type, given.dtype)).numpy() for x, given in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feed)[0]


@torch.no_grad()
def encoders():
    for name, encoder in models.ENCODERS.items():
        for batch in (1, 8):
            torch.compiler.reset()
            model, inputs = encoder.model(), encoder.inputs(batch)
            runners = {
                "dnnjit": functools.partial(torch.compile(copy.deepcopy(model), **PREPARED), *inputs),
                "ONNX Runtime": _onnxruntime(encoder, model, inputs),
                "TorchInductor": functools.partial(torch.compile(copy.deepcopy(model)), *inputs),
            }
            expected = model(*inputs)
            for peer, run in runners.items():
                with torch._inductor.config.patch(freezing=True):
                    _require_close(f"{name} in {peer}", run(), expected)
            yield f"{name}, batch {batch}", race(runners | {"eager": functools.partial(model, *inputs)}, turns=3)


@torch.no_grad()
def decoding():
    """The median time from one token to the next within `generate`, whose own work counts too."""
    original = models.gpt2()
    contenders = {name: copy.deepcopy(original) for name in ("dnnjit", "TorchInductor")} | {"eager": original}
    contenders["dnnjit"].compile(**PREPARED)
    contenders["TorchInductor"].compile()
    seconds, tokens = {name: [] for name in contenders}, {}
    for turn in range(4):
        ids = torch.randint(50000, (1, PROMPT + turn * NEW_TOKENS))  # so that no length has been seen before
        for name, model in contenders.items():
            moments = []
            with torch._inductor.config.patch(freezing=True):
                tokens[name] = model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    logits_processor=[lambda _, scores, moments=moments: moments.append(time.perf_counter()) or scores],
                    min_new_tokens=NEW_TOKENS,
                    max_new_tokens=NEW_TOKENS,
                    pad_token_id=0,
                )
            seconds[name] += [b - a for a, b in itertools.pairwise(moments) if turn]
    if not torch.equal(tokens["dnnjit"], tokens["eager"]):
        raise SystemExit("GPT-2 gave other tokens")
    yield "GPT-2, a token", {name: statistics.median(times) for name, times in seconds.items()}


def training():
    original, ids, runners = models.small_llama(), torch.randint(4096, (8, models.TOKENS)), {}
    for name, backend in (("dnnjit", "dnnjit"), ("TorchInductor", "inductor"), ("eager", None)):
        model = copy.deepcopy(original)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        compiled = functools.partial(torch.compile, backend=backend) if backend else lambda function: function

        def step(forward=compiled(model), update=compiled(optimizer.step), optimizer=optimizer):
            optimizer.zero_grad()
            (loss := forward(input_ids=ids, labels=ids).loss).backward()
            update()
            return loss.detach()

        runners[name] = step
    for _ in range(3):
        losses = {name: run() for name, run in runners.items()}
        _require_close("Llama's loss", losses["dnnjit"], losses["eager"])
    yield f"A small Llama with AdamW, 8x{models.TOKENS} tokens", race(runners)


def _resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


@torch.no_grad()
def lengths():
    """Each shape is new when it is timed, and is then run again to see what being new cost."""
    model = models.ENCODERS["MiniLM"].model()
    fast = torch.compile(copy.deepcopy(model), **PREPARED)
    for shape in [(1, 16), (1, 24), (4, 32)]:
        fast(*models.text(*shape))
    shapes = random.Random(0).sample([(batch, n) for batch in (1, 2, 3) for n in range(8, 129)], LENGTHS)
    compiles, seconds, memory = dnnjit.cache_info().compiles, {"dnnjit": [], "again": [], "eager": []}, []
    for name, runs in (("dnnjit", ("dnnjit", "again")), ("eager", ("eager",))):
        for shape in shapes:
            inputs = models.text(*shape)
            for run in runs:
                began = time.perf_counter()
                (fast if name == "dnnjit" else model)(*inputs)
                seconds[run].append(time.perf_counter() - began)
            memory += [_resident_megabytes()] * (name == "dnnjit")
    extra = statistics.median(first - again for first, again in zip(seconds["dnnjit"], seconds.pop("again")))
    print(f"{dnnjit.cache_info().compiles - compiles} compiles; a new shape adds {extra * 1e3:.2f} ms (the median)")
    print(f"resident after 50, 100, 150 and 200 shapes: {', '.join(f'{x:.0f}' for x in memory[49::50])} MB")
    yield f"MiniLM, the mean of {LENGTHS} new shapes", {name: statistics.mean(x) for name, x in seconds.items()}


SETS = {"encoders": encoders, "decoding": decoding, "training": training, "lengths": lengths}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(SETS)}; all by default")
    chosen = parser.parse_args().sets or SETS
    if unknown := set(chosen) - set(SETS):
        parser.error(f"no set is called {min(unknown)}")
    keep_freed_memory()
    torch.set_num_threads(THREADS)
    for name in chosen:
        torch.compiler.reset()
        cases = {}
        for case, seconds in SETS[name]():
            print(f"{lead(seconds):5.2f}  {case}", flush=True)
            cases[case] = seconds
        mean = statistics.geometric_mean(map(lead, cases.values()))
        print("", *details(cases), "", f"{name}: a geometric mean of {mean:.2f}", "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
