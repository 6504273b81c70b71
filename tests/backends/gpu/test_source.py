"""Generated source is for people to read too."""

import re
import textwrap
from pathlib import Path

import pytest

import dnnjit
from benchmarks.code_objects import Case, layer_graph
from benchmarks.layers import square
from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import instructions
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.planning import make_recipe
from dnnjit.selftest import families
from tests.backends.gpu.convolutions import Convolution, small_gpu
from tests.support import FLOAT, HALF, LAYOUTS, check, main_kernels, new_graph, output, tensor
from tests.sweeps import spread

ARCHITECTURES = ("gfx942", "sm_90", "gfx1100")
# Names in which a number is a width or a shape: types, conversions and builtins.
SIZED = re.compile(
    r"[iu](8|16|32|64)|_Float16|(from|to)_b?float\w+|dot_\w+4\w*|__builtin_\w+|(fast_)?(exp|log)(2|m1|1p)f?"
)


def recipe_of(g, target=None):
    family = Family(g._resolved().spec, False)
    return make_recipe(family, Variant(), target or gpu_target("gfx942"), Choice())


def convolution(layout, sizes=(128, 28, 128, 3)):
    recipe = recipe_of(layer_graph(Case("gfx942", layout, "forward", square(256, *sizes))))
    return next(recipe.sources[step.source] for step in recipe.steps if step.purpose == "main")


def code_of(source):
    return re.sub(r'//.*|"[^"]*"', "", source)


def numbered_names(source):
    names = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*\d\w*", code_of(source)))
    return {name for name in names if not SIZED.fullmatch(name)}


def unused_functions(source):
    code = code_of(source)
    defined = re.findall(r"__forceinline__ [^(]*?(\w+)\(", code)
    assert defined
    return [name for name in defined if len(re.findall(rf"\b{name}\b", code)) < 2]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(64, 56, 64, 3), (128, 28, 128, 3), (256, 14, 256, 3), (512, 7, 512, 3)], ids=str)
def test_a_convolution_is_short_and_has_no_numbered_names(layout, sizes):
    source = convolution(layout, sizes)
    lines = source.splitlines()
    assert len(lines) < 250
    assert max(map(len, lines)) <= 120
    assert not numbered_names(source)
    assert lines[0] == "// Computes conv_fprop, then bias, then relu."
    assert lines[1].startswith("// Schedule for gfx942: tile")
    assert {"out_y", "tap_y", "a_padding"} <= set(re.findall(r"\w+", source))


def test_the_checks_notice_what_they_look_for():
    source = "__device__ __forceinline__ int idle(int v205) { return u32(rest7) + 1e5f; }  // p3 idle"
    assert numbered_names(source) == {"v205", "rest7"}
    assert unused_functions(source) == ["idle"]


@pytest.mark.parametrize(("family", "architecture"), spread(families(), ARCHITECTURES))
def test_every_family_has_no_numbered_name_and_no_idle_helper(family, architecture):
    samples = families()[family]
    sample = samples[ARCHITECTURES.index(architecture) % len(samples)]
    for source in recipe_of(sample.graph(dnnjit.create_handle(architecture)), gpu_target(architecture)).sources:
        assert not numbered_names(source), sample.name
        assert not unused_functions(source), sample.name
        assert "#if" not in source and "#include" not in source
        assert architecture == "sm_90" or not re.search(r"\basm\b", code_of(source))


def test_the_docs_show_the_main_loop_that_is_generated():
    page = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text()
    (excerpt,) = re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)
    assert "while (++step < end - 1)" in excerpt
    assert textwrap.indent(excerpt, " " * 8) in convolution("last")


@pytest.mark.parametrize("is_gpu", [True, False])
def test_kernels_are_named_after_their_operations(is_gpu):
    def names(build):
        g = new_graph("gfx942", HALF)
        output(build(g, tensor(g, (2, 32, 8, 8), "last").set_name("private")))
        recipe = recipe_of(g, None if is_gpu else dnnjit.create_handle("cpu").device.target)
        assert all(f"{step.name}(" in recipe.sources[step.source] for step in recipe.steps)
        assert not any("private" in source for source in recipe.sources)
        return [step.name for step in recipe.steps if step.purpose == "main"]

    def block(g, x):
        return g.relu(g.bias(g.conv_fprop(x, tensor(g, (32, 32, 1, 1), "last")), tensor(g, (1, 32, 1, 1))))

    def normalised(g, x):
        return g.batchnorm(x, *(tensor(g, (1, 32, 1, 1), dtype=FLOAT) for _ in range(2)))[0]

    def long(g, x):
        for _ in range(12):
            x = g.sigmoid(g.tanh(x))
        return x

    assert names(block) == ["conv_fprop_bias_relu"]
    assert names(lambda g, x: g.tanh(x)) == ["tanh_kernel"]
    assert names(lambda g, x: g.abs(g.add(x, x))) == ["add_abs"]
    assert names(normalised) == ["batchnorm_reduce", "batchnorm_kernel"]
    assert names(long) == ["tanh_sigmoid_" * 4 + "etc"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_instruction_of_another_shape_is_one_row(layout, monkeypatch, tmp_path):
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    row = instructions.mfma("f32_32x32x8f16", HALF, "Vec<_Float16, 4>", 1024)
    monkeypatch.setitem(instructions._BY_FAMILY, "cdna3", (row,))
    g = Convolution((1, 40, 9, 8), 72, (3, 3), 1, layout=layout).graph(small_gpu("sim:gfx942"))
    check(g, integers=True)
    assert "mfma_f32_32x32x8f16(" in main_kernels(g)[0].source
