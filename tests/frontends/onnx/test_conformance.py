"""ONNX's own node tests: each passes or is refused by name, and the manual says how many do which."""

import re
from pathlib import Path

import onnx
import pytest

from dnnjit.frontends.onnx.operators import RULES
from dnnjit.frontends.onnx.operators.table import NEWEST_OPSET
from tests.frontends.onnx.conformance import MODULES, PASSED, UNMATCHED, cases_of, is_counted, outcome
from tests.sweeps import spread

MANUAL = " ".join((Path(__file__).parents[3] / "docs" / "onnx.md").read_text().split())

# One from each file of rules, and from each way of cutting a plan.
SAMPLE = [
    ("pow", "test_pow_types_float32_int64"),
    ("conv", "test_conv_with_autopad_same"),
    ("gathernd", "test_gathernd_example_int32_batch_dim1"),
    ("layernormalization", "test_layer_normalization_3d_axis1_epsilon"),
    ("slice", "test_slice_neg_steps"),
    ("quantizelinear", "test_quantizelinear_axis"),
    ("lstm", "test_lstm_with_peepholes"),
    ("reducel2", "test_reduce_l2_keep_dims_random"),
    ("resize", "test_resize_upsample_scales_linear"),
    ("rotaryembedding", "test_rotary_embedding"),
    ("if_", "test_if"),
    ("nonzero", "test_nonzero_example"),
]


@pytest.mark.parametrize(("case", "where"), spread(SAMPLE, ["cpu", "sim:gfx942", "cpu", "sim:gfx1201"]), ids=str)
def test_a_sample_passes(case, where, pytestconfig):
    assert outcome(*case, pytestconfig.getoption("--device") or where) == PASSED


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_each_passes_or_is_refused_by_name(module):
    for name in cases_of(module):
        if (said := outcome(module, name)) not in (PASSED, UNMATCHED):
            assert re.search(r"needs what dnnjit lacks: \w|^node .* \(\w+\): ", said), name


@pytest.mark.slow
def test_enough_pass():
    counted = [outcome(module, name) for module in MODULES for name, x in cases_of(module).items() if is_counted(x)]
    assert counted.count(PASSED) >= 0.85 * len(counted)
    assert f"{counted.count(PASSED):,} of the {len(counted):,} node tests" in MANUAL


def test_the_manual_has_the_table():
    """If it fails, paste the sentence that it shows."""
    standard = {x.name for x in onnx.defs.get_all_schemas_with_history() if not x.domain}
    others = sorted(name.removeprefix("com.microsoft.") for name in RULES.keys() - standard)
    for sentence in (
        f"dnnjit has {len(standard & RULES.keys())} of the {len(standard)} operators of opset {NEWEST_OPSET}. "
        f"It lacks {', '.join(sorted(standard - RULES.keys()))}.",
        f"it has {', '.join(others)}.",
    ):
        assert sentence in MANUAL, sentence
