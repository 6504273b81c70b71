"""`warm`, `bench` and `inspect` on ONNX files."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks.onnx_models import exported
from tests.frontends.onnx.support import assert_close, encoder, floats, model, peer, tokens, upsampler
from tests.sweeps import slow
from tests.toolchain.toolchains import needs_hiprtc

_SERVE = """
import sys

import numpy as np
from dnnjit.onnx import InferenceSession

session = InferenceSession(sys.argv[1], device="cpu")
for feed in sys.argv[2:]:
    np.savez(feed, *session.run(None, dict(np.load(feed))))
"""
CHOICE = """(float[n, 300] x) => (float[n, 300] y) {
    sum = ReduceSum<keepdims = 0>(x)
    is_up = Greater(sum, zero)
    y = If(is_up) <then_branch = up () => (float a) { a = Relu(x) }, else_branch = down () => (float b) { b = Neg(x) }>
}"""


def saved(made, folder):
    onnx.save(made, path := folder / "model.onnx")
    return path


def _gpt2(folder):
    path, feed = exported("gpt2", "dynamo", folder)
    return path, [
        feed(*sizes) for sizes in ((1, 5, 0), (1, 1, 5), (3, 1, 9), (2, 7, 1), (1, 1, 0), (2, 1, 0), (1, 3, 8))
    ]


SERVED = {
    "encoder": lambda at: (saved(encoder(), at), [tokens(*x) for x in ((1, 1), (1, 9), (6, 1), (3, 200))]),
    "upsampler": lambda at: (saved(upsampler(), at), [{"x": floats(n) * 3} for n in (1, 5, 300)]),
    "choice": lambda at: (
        saved(model(CHOICE, zero=np.float32(0)), at),
        [{"x": floats(n, 300) + shift} for n in (1, 4) for shift in (-1, 1)],
    ),
    "gpt2": _gpt2,
}


@pytest.mark.parametrize("name", ["encoder", slow("upsampler"), "choice", slow("gpt2")])
def test_a_bundle_serves_every_shape_with_no_compiler_and_an_empty_cache(name, cli, tmp_path):
    path, feeds = SERVED[name](tmp_path)
    done = cli("warm --arch cpu -j 1", path, "--bundle", bundle := tmp_path / "bundle")
    assert "only some sizes" not in done.err
    files = [tmp_path / f"{at}.npz" for at in range(len(feeds))]
    for file, feed in zip(files, feeds):
        np.savez(file, **feed)
    bare = {"PATH": "", "CXX": "absent", "DNNJIT_BUNDLE": str(bundle), "DNNJIT_CACHE_DIR": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", _SERVE, path, *files], env=os.environ | bare, check=True)
    for file, feed in zip(files, feeds):
        assert_close(list(np.load(file).values()), peer(str(path)).run(None, feed), 1e-4)


@needs_hiprtc
@pytest.mark.slow
def test_warming_for_gpus_needs_none(cli, tmp_path):
    assert "for gfx942, gfx1201" in cli("warm --arch gfx942,gfx1201", saved(encoder(), tmp_path)).out


def test_kernels_that_serve_only_some_sizes_are_remarked_on(cli, tmp_path):
    made = model("(float[n] x) => (float[2, 3] y) { y = Reshape(x, dims) }", dims=np.array([2, 3]))
    assert "only some sizes" in cli("warm --arch cpu --shape x=6", saved(made, tmp_path)).err


def test_bench_and_inspect_take_the_shapes_given(cli, tmp_path):
    path = saved(encoder(), tmp_path)
    (problem,) = cli("bench --device cpu --seconds 0 --json --shape ids=2,9", path).json()["problems"]
    assert problem["verified"] and problem["name"] == "model"
    done = cli("inspect --arch cpu", path)
    assert "taking the shapes ids=7,37" in done.err and "matmul" in done.out


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("ids", "such as pixels=1,3,224,224, not 'ids'"),
        ("ids=2,-1", "such as pixels"),
        ("ids=2", "'ids' has rank 2"),
        ("idz=2,9", "'idz', which no model has"),
    ],
)
def test_a_bad_shape_is_named(shape, cause, cli, tmp_path):
    assert cause in cli("inspect --arch cpu --shape", shape, saved(encoder(), tmp_path), status=2).err
