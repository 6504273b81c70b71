"""Whole models give what ONNX Runtime gives, in the kernels that they would get from torch."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import dnnjit
from benchmarks.onnx_models import EXPORTERS, exported, published
from tests.frontends.onnx.support import assert_close, check, opened, peer
from tests.runtime.helpers import ROOT
from tests.sweeps import sampled

SIZES = {
    "resnet": [(1,), (3, 97, 130)],
    "vit": [(1,), (3,)],
    "detr": [(1,), (2, 200, 333)],
    "whisper": [(1, 1), (2, 9)],
    "gpt2": [(3, 4, 17), (1, 5, 0), (1, 1, 5)],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize(("name", "exporter"), sampled(list(itertools.product(SIZES, EXPORTERS)), [("vit", "script")]))
def test_an_export(name, exporter, folder):
    path, feed = exported(name, exporter, folder)
    check(str(path), *itertools.starmap(feed, SIZES[name]), tolerance=1e-4)


@pytest.mark.parametrize("exporter", sampled(EXPORTERS, ["script"]))
def test_attention_norms_and_gelu_are_fused_and_a_new_batch_compiles_nothing(exporter, folder):
    path, feed = exported("vit", exporter, folder)
    (session := opened(path)).run(None, feed(2))
    with dnnjit.profile() as report:
        session.run(None, feed(2))
    assert sum(row.calls for row in report.kernels if "attention" in row.schedule) == 2
    assert not [row.name for row in report.kernels if "erf" in row.name or "sqrt" in row.name]
    compiles = dnnjit.cache_info().compiles
    session.run(None, feed(5))
    assert dnnjit.cache_info().compiles == compiles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "tolerance"),
    [("minilm", [(1, 1), (1, 9), (5, 70)], 1e-4), ("piper", [(7,), (60,)], 2e-3)],
)
def test_a_published_model(name, sizes, tolerance):
    path, feed = published(name)
    check(path, *itertools.starmap(feed, sizes), tolerance=tolerance)


@pytest.mark.slow
def test_a_quantised_model_is_as_near_to_the_original_as_onnx_runtime_makes_it():
    """One value that rounds the other way changes all that follow, so the two cannot be compared closely."""
    (path, feed), (original, _) = published("minilm-int8"), published("minilm")
    (exact,) = peer(original).run(None, feed(3, 20))
    ours, theirs = (np.linalg.norm(x.run(None, feed(3, 20))[0] - exact) for x in (opened(path), peer(path)))
    assert ours < 1.2 * theirs


@pytest.mark.slow
def test_what_onnx_runtimes_optimiser_writes():
    from onnxruntime.transformers.optimizer import optimize_model

    path, feed = published("minilm")
    optimised = optimize_model(path, "bert", 12, 384, opt_level=0).model
    assert {"Attention", "SkipLayerNormalization", "BiasGelu"} <= {node.op_type for node in optimised.graph.node}
    ours, theirs = opened(optimised), peer(optimised)
    for sizes in ((1, 9), (4, 33)):
        given = {x.name: feed(*sizes)[x.name].astype(x.type[7:-1]) for x in ours.get_inputs()}
        assert_close(ours.run(None, given), theirs.run(None, given), 1e-4)


@pytest.mark.slow
def test_the_example_finds_the_sentence_that_means_the_same():
    published("minilm")
    folder = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    said = subprocess.check_output([sys.executable, ROOT / "examples" / "embed_sentences.py", folder], text=True)
    itself, unrelated, alike = (float(line.split()[0]) for line in said.splitlines())
    assert itself == 1 and unrelated < 0.2 and alike > 0.5
