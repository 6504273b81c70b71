"""The hardware's exp2 and reciprocal, in place of the library's functions where a result is narrow."""

import numpy as np
import pytest

import dnnjit
from benchmarks import epilogue_code_objects as epilogues
from dnnjit.ir import approximations
from tests.support import BFLOAT16, FLOAT, HALF, check, new_graph, output
from tests.sweeps import sampled, slow
from tests.toolchain.toolchains import needs_hiprtc

FUNCTIONS = {
    "forward": lambda g, x: [
        g.sigmoid(x),
        g.swish(x),
        g.swish(x, 1.702),
        g.gelu_approx_tanh(x),
        g.gelu(x),
        g.erf(x),
        g.tanh(x),
    ],
    "backward": lambda g, x: [
        g.pointwise(1, x, mode=f"{name}_BWD")
        for name in ("SIGMOID", "SWISH", "GELU", "GELU_APPROX_TANH", "TANH", "SOFTPLUS")
    ],
    # Each step has its own bound, which is tighter than that of the whole function.
    "written out": lambda g, x: [
        g.mul(x, g.sigmoid(x)),
        g.div(1, g.add(1, g.exp(x))),
        g.div(x, g.add(g.exp(g.neg(x)), 1)),
        g.add(g.erf(x), 1),
        g.add(g.tanh(x), 1),
        g.sub(g.exp(x), 1),
        g.sub(g.sigmoid(x), 0.5),
        epilogues.ACTIVATIONS["GELU, written out with tanh"](g, x),
    ],
}


def fast_functions(g):
    return {name for name in ("sigmoid", "tanh", "erf") if f"fast_{name}(" in "".join(g._plan().recipe.sources)}


def check_on(numbers, name, dtype, device):
    g = new_graph(device, dtype)
    output(*FUNCTIONS[name](g, x := g.tensor([numbers.size])))
    trial = check(g, may_be_inconclusive=True, given={x: numbers})
    assert device == "cpu" or fast_functions(g) == {"sigmoid", "tanh", "erf"}
    assert all(np.isfinite(estimate.bound).mean() > 0.9 for estimate in trial.expected.values())
    return trial


CASES = [(name, dtype) for name in FUNCTIONS for dtype in (BFLOAT16, HALF)]


@pytest.mark.devices("sim:gfx942", "sim:sm_90", in_turn=True)
@pytest.mark.parametrize(("name", "dtype"), sampled(CASES, [CASES[0], CASES[4]]))
def test_every_number_of_16_bits(name, dtype, device):
    check_on(np.arange(2**16, dtype=np.uint16).view(dtype.numpy), name, dtype, device)


@pytest.mark.devices("sim:gfx942")
@pytest.mark.parametrize(("name", "count"), [("forward", 2**12), *(slow(name, 2**17) for name in FUNCTIONS)])
def test_before_rounding_they_are_within_the_bounds_of_float32(name, count, device, monkeypatch, tmp_path):
    """So no argument, such as a product's sum, can put a rounded result out of bounds."""
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(approximations, "_seen_unrounded", lambda kernel: set())
    random = np.random.default_rng(0)
    sizes = [random.uniform(0, reach, count) for reach in (1, 6, 110)] + [np.exp2(random.uniform(-149, 127, count))]
    check_on((np.concatenate(sizes) * random.choice([-1, 1], 4 * count)).astype(np.float32), name, FLOAT, device)


def test_only_what_no_wide_store_can_see_is_changed():
    def found(fill, engine=0):
        fill(g := new_graph("gfx942", HALF), g.tensor([64, 64]))
        g.create_execution_plan(engine)
        return fast_functions(g)

    def both(g, x):
        output(y := g.tanh(x), dtype=FLOAT), output(g.erf(g.sigmoid(y)))

    def summed(dtype):
        return lambda g, x: output(g.reduction(g.tanh(x), "add").set_dim([64, 1]), dtype=dtype)

    assert found(both) == {"sigmoid", "erf"}
    assert found(both, engine=1) == set()
    assert found(lambda g, x: output(g.gelu(x), dtype=dnnjit.data_type.INT8)) == {"erf"}
    assert found(lambda g, x: output(g.tanh(g.sigmoid(x).set_data_type(HALF)), dtype=FLOAT)) == {"sigmoid"}
    assert found(summed(HALF)) == {"tanh"} and found(summed(FLOAT)) == set()


EPILOGUES = [(name, dtype) for name in epilogues.HALVED for dtype in ("bfloat16", "float16")]


@needs_hiprtc
@pytest.mark.parametrize(("name", "dtype"), sampled(EPILOGUES, EPILOGUES[:1]))
def test_an_epilogue_takes_at_most_half_the_instructions(name, dtype):
    exact, fast = (epilogues.instructions_a_result(name, dtype, "gfx942", is_exact) for is_exact in (True, False))
    assert fast <= exact / 2
