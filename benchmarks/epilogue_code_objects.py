"""The instructions of a product's epilogue for each result, read from hiprtc's code objects. Needs no GPU.

python -m benchmarks.epilogue_code_objects [--arch gfx942]
"""

import argparse
import itertools
import math
import sys

import dnnjit
from dnnjit import cache
from dnnjit.backends.choice import Choice
from dnnjit.toolchain import code_objects, disassembly


def _gelu_by_tanh(g, x):
    inner = g.mul(g.add(x, g.mul(g.mul(x, g.mul(x, x)), 0.044715)), math.sqrt(2 / math.pi))
    return g.mul(g.mul(x, 0.5), g.add(g.tanh(inner), 1))


ACTIVATIONS = {
    "none": lambda g, x: x,
    "SiLU": lambda g, x: g.swish(x),
    "GELU": lambda g, x: g.gelu(x),
    "GELU, tanh form": lambda g, x: g.gelu_approx_tanh(x),
    "GELU, written out with tanh": _gelu_by_tanh,
}
HALVED = ("SiLU", "GELU", "GELU, tanh form")


def instructions_a_result(activation, dtype, architecture, is_exact):
    """All that follow the last matrix instruction: the bias, the activation, the conversion and the stores."""
    g = dnnjit.Graph(io_data_type=dtype, handle=dnnjit.create_handle(architecture))
    product = g.matmul(g.tensor([3584, 4096]), g.tensor([4096, 10752], [1, 4096]))
    ACTIVATIONS[activation](g, g.add(product, g.tensor([1, 10752]))).set_output(True)
    provider = g._planner()[0]
    recipe = provider.plan(Choice(has_exact_functions=is_exact)).recipe
    (step,) = recipe.steps
    code = code_objects.read(cache.binary_for(provider.device.compiler, recipe.sources[0]), step.name)
    texts = [line.split(maxsplit=1)[1] for line in code.disassembly.splitlines()]
    after = list(itertools.takewhile(lambda text: not disassembly.is_matrix(text), reversed(texts)))
    return len(after) * 2 / sum(size * count for size, count in code.whole.global_stores.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    print("| Target | Type | Activation | Exact functions | Fast functions | Ratio |\n|---|---|---|--:|--:|--:|")
    missed = []
    architectures = parser.parse_args().arch or ["gfx942"]
    for architecture, dtype, name in itertools.product(architectures, ("bfloat16", "float16"), ACTIVATIONS):
        exact, fast = (instructions_a_result(name, dtype, architecture, is_exact) for is_exact in (True, False))
        print(f"| {architecture} | {dtype} | {name} | {exact:.1f} | {fast:.1f} | {fast / exact:.2f} |", flush=True)
        missed += [f"{architecture}, {dtype}, {name}: more than half"] * (name in HALVED and fast > exact / 2)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
