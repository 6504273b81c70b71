"""torch's quantised and grouped products, torchao's models, and a mixture of experts."""

import copy
import itertools
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import dnnjit
from tests.frontends.torch.helpers import assert_close, assert_same, compiled, fresh_start, recorded, torch, translated
from tests.quantised.test_libraries import in_tiles
from tests.quantised.test_types import hard_floats
from tests.sweeps import sampled, slow

aten = torch.ops.aten
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()
    with torch.no_grad():
        yield


def small(*dims, dtype=torch.float32):
    return torch.randint(-3, 4, dims).to(dtype)


def run_untraced(function, *arrays):
    """For the operators that the CPU's torch traces and cannot run."""
    from torch.fx.experimental.proxy_tensor import make_fx

    partition, (translation,) = translated(module := make_fx(function, tracing_mode="fake")(*arrays))
    assert not partition.left_to_torch()
    g, (result,) = translation.graph, list(module.graph.nodes)[-1].all_input_nodes
    y = torch.full(result.meta["val"].shape, torch.nan, dtype=result.meta["val"].dtype)
    given = {translation.values[node]: x for node, x in zip(module.graph.nodes, arrays)}
    g.execute(given | {translation.values[result]: y})
    return y


def test_casts_to_fp8_overflow_as_torchs_do():
    def casts(x):
        return [x.to(dtype).float() for dtype in FP8]

    x = torch.from_numpy(hard_floats())
    x = x[(x.abs() >= 2.0**-126) | (x == 0) | x.isnan()]  # torch rounds subnormals to E8M0 in its own way
    for dtype, got, wanted in zip(FP8, compiled(casts)(x), casts(x)):
        assert_same(got, wanted, dtype)


@pytest.mark.parametrize(
    ("shapes", "result"),
    sampled(
        list(itertools.product([((), ()), ((20, 1), (1, 32))], [torch.bfloat16, torch.float8_e5m2])),
        [(((20, 1), (1, 32)), torch.bfloat16), (((), ()), torch.float8_e5m2)],
    ),
)
def test_scaled_mm_matches_eager(shapes, result):
    def product(a, b, *rest):
        return torch._scaled_mm(a, b.T, *rest, out_dtype=result)

    a, b = small(20, 64, dtype=FP8[0]), small(32, 64, dtype=FP8[1])
    given = (
        a,
        b,
        *(torch.randint(1, 4, dims).float() for dims in shapes),
        small(32, dtype=torch.bfloat16),
        torch.tensor(2.0),
    )
    assert_same(compiled(product)(*given).float(), product(*given).float())


def test_scaled_mm_by_blocks():
    a, b, sa, sb = small(16, 256, dtype=FP8[0]), small(144, 256, dtype=FP8[0]), small(16, 2), small(2, 2)
    y = run_untraced(lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32), a, b, sa, sb)
    wide = b.double().T * sb.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :144]
    assert_same(y.double(), (a.double() * sa.repeat_interleave(128, 1)) @ wide)


@pytest.mark.parametrize("codes", ["float4_e2m1fn", slow("float8_e4m3fn")])
def test_scaled_mm_with_tiled_scales(codes):
    dtype, rng = dnnjit.data_type(codes), np.random.default_rng(0)
    numbers, scales = rng.integers(-3, 4, (2, 32, 160)), 2.0 ** rng.integers(-2, 3, (2, 32, 5))
    held = numbers.astype(dtype.numpy)
    a, b = torch.from_numpy(dnnjit.pack_nibbles(held) if dtype.is_packed else held.view(np.uint8)).unbind()
    a, b = (x.clone().view(torch.float4_e2m1fn_x2 if dtype.is_packed else FP8[0]) for x in (a, b))
    tiled = [torch.from_numpy(in_tiles(x).view(np.uint8)).view(FP8[4]) for x in scales]
    y = run_untraced(lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32), a, b, *tiled)
    wide = numbers * scales.repeat(32, 2)
    np.testing.assert_array_equal(y, wide[0] @ wide[1].T)


def test_integer_weights_match_eager():
    def products(x, w, scales, codes):
        return torch._weight_int8pack_mm(x, w, scales), torch._int_mm(codes, w.T)

    given = (
        small(5, 64),
        torch.randint(-128, 128, (24, 64), dtype=torch.int8),
        small(24),
        small(20, 64, dtype=torch.int8),
    )
    for got, wanted in zip(compiled(products)(*given), products(*given)):
        assert_same(got, wanted)


class Int4(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        codes = torch.randint(0, 16, (rows, 128), dtype=torch.int32)
        self.register_buffer("packed", aten._convert_weight_to_int4pack_for_cpu(codes, 1))
        self.register_buffer("pairs", small(4, rows, 2))

    def forward(self, x):
        return aten._weight_int4pack_mm_for_cpu(x, self.packed, 32, self.pairs)


@pytest.mark.parametrize(
    ("rows", "prepares"), sampled(itertools.product([16, 64, 144], [False, True]), [(144, False), (144, True)])
)
def test_int4_weights_match_eager(rows, prepares, tmp_path):
    layer, x = Int4(rows), small(3, 128)
    assert_same(compiled(layer, prepare_weights=prepares, record=tmp_path)(x), layer(x))
    (g,) = recorded(tmp_path, "inference")
    assert len(g.kernels) == 1 and ("decoding" in g.kernels[0].schedule) == prepares


def test_the_prepared_int4_operators_also_run_in_torch():
    from dnnjit.frontends.torch.quantised.weights import PREPARING

    layer, x = Int4(80), small(3, 128)
    assert_same(PREPARING[aten._weight_int4pack_mm_for_cpu.default](x, layer.packed, 32, layer.pairs), layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_int4_weights_of_other_processors(capability):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", __file__, "-k", "int4_weights_match_eager"]
    subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_int4_weights_in_a_gpus_tiles(hip, monkeypatch):
    """The words are filled lane by lane, as torch's kernel does it."""
    codes, height = torch.randint(0, 16, (32, 128)), 16 if hip else 8
    words = []
    for tile, step, lane, word in itertools.product(range(32 // height), range(2), range(4 * height), range(2)):
        row, quarter = (lane % 16, lane // 16) if hip else divmod(lane, 4)
        pairs = [2 * quarter + at for at in (0, 1, 8, 9)] if hip else [quarter + at for at in (0, 4, 8, 12)]
        places = [(step * 2 + word) * 32 + 2 * pair + odd for odd in range(2) for pair in pairs]
        words.append(sum(int(codes[tile * height + row, k]) << 4 * at for at, k in enumerate(places)))
    packed, x = torch.tensor(words).int().view(4, 2, 32, 2), small(3, 128, dtype=torch.bfloat16)
    pairs = torch.randint(-1, 2, (4, 32, 2)).bfloat16()
    monkeypatch.setattr(torch.version, "hip", hip)
    y = run_untraced(lambda x, packed, pairs: aten._weight_int4pack_mm(x, packed, 32, pairs), x, packed, pairs)
    scales, offsets = pairs.double().repeat_interleave(32, 0).unbind(2)
    assert_same(y, (x.double() @ ((codes.T - 8) * scales + offsets)).bfloat16())


GROUPED = {"rows": ((24, 16), (3, 16, 8)), "columns": ((3, 8, 16), (16, 24)), "depth": ((8, 24), (24, 16))}


@pytest.mark.parametrize("split", GROUPED)
def test_grouped_mm_matches_eager(split):
    a, b = (small(*dims, dtype=torch.bfloat16) for dims in GROUPED[split])
    product = compiled(lambda a, b, ends: torch._grouped_mm(a, b, ends))
    for ends in ([8, 8, 24], [0, 24, 24]):
        ends = torch.tensor(ends, dtype=torch.int32)
        assert_same(product(a, b, ends), torch._grouped_mm(a, b, ends))
    for ends in ([16, 8, 24], [8, 16, 25]) if split != "depth" else ():
        with pytest.raises(dnnjit.Error, match=r"group's start|starts must"):
            product(a, b, torch.tensor(ends, dtype=torch.int32))


def test_scaled_grouped_mm():
    a, b, sa, sb = small(20, 32, dtype=FP8[0]), small(2, 16, 32, dtype=FP8[0]), small(20), small(2, 16)
    ends = torch.tensor([7, 18], dtype=torch.int32)
    y = run_untraced(
        lambda a, b, *rest: torch._scaled_grouped_mm(a, b.mT, *rest, out_dtype=torch.bfloat16), a, b, sa, sb, ends
    )
    each = (a.double() * sa[:, None]) @ (b.double() * sb[..., None]).mT
    assert_same(y, torch.cat([each[0, :7], each[1, 7:18], torch.zeros(2, 16)]).bfloat16())


def test_histc_matches_eager():
    x = torch.tensor([0, 3, 3, 1, -1, 4, 2.25, 0.75, torch.nan])
    assert_same(compiled(lambda x: torch.histc(x, 4, 0, 3))(x), torch.histc(x, 4, 0, 3))


def quantised(model, name):
    q = pytest.importorskip("torchao.quantization", reason="the test needs torchao")
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    configs = {
        "int8": q.Int8WeightOnlyConfig,
        "int8 by 32": lambda: q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
        "int4 in bytes": lambda: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
        "int4": lambda: PrototypeInt4WeightOnlyConfig(group_size=32),
        "fp8": q.Float8WeightOnlyConfig,
        "int8 activations": q.Int8DynamicActivationInt8WeightConfig,
        "fp8 activations": lambda: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
    }
    # torchao asks for a GPU before it rounds activations to fp8, though its layer then runs on a CPU.
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        q.quantize_(model, configs[name]())
    return model


FORMATS = ("int8", "int8 by 32", "int4 in bytes", "int4", "fp8", "int8 activations", "fp8 activations")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "prepares"), sampled(itertools.product(FORMATS, [False, True]), [("int4 in bytes", True)])
)
def test_torchaos_layers_keep_their_codes(name, prepares, tmp_path):
    layer, x = quantised(torch.nn.Sequential(torch.nn.Linear(256, 64)).bfloat16(), name), torch.randn(3, 256).bfloat16()
    assert_close(compiled(layer, prepare_weights=prepares, record=tmp_path)(x), layer(x), 2**-6)
    (g,) = recorded(tmp_path, "inference")
    specs = g._resolved().spec.tensors
    assert any(x.dtype.bits == 8 and x.nbytes >= 256 * 32 and x.role.name == "INPUT" for x in specs)
    assert len(g.kernels) == 1 or "activations" in name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["int8", "int4", "fp8"])
def test_a_pretrained_language_model_matches_eager(name):
    transformers = pytest.importorskip("transformers", reason="the test needs transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    for block in model.transformer.h:  # torchao quantises only Linear, and GPT-2 has its transpose
        for parent, key in ((block.attn, "c_attn"), (block.attn, "c_proj"), (block.mlp, "c_fc"), (block.mlp, "c_proj")):
            given = getattr(parent, key)
            setattr(parent, key, linear := torch.nn.Linear(*given.weight.shape))
            linear.load_state_dict({"weight": given.weight.T, "bias": given.bias})
    quantised(model.transformer, name)
    text = "The quick brown fox jumps over the lazy dog, and then"
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    wanted, got = (run(tokens, use_cache=False).logits for run in (model, compiled(model, prepare_weights=True)))
    assert_close(got, wanted, 1e-4)
    assert got.argmax(-1).tolist() == wanted.argmax(-1).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "device"), [("float32", "cpu"), slow("float32", "sim:gfx942"), slow("bfloat16", "cpu")]
)
def test_a_small_mixtral_matches_eager(dtype, device):
    transformers = pytest.importorskip("transformers", reason="the test needs transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=100, **sizes, num_hidden_layers=1, num_local_experts=4, initializer_range=0.2
    )
    model = transformers.MixtralForCausalLM(config).eval().to(getattr(torch, dtype))
    exact, ours = copy.deepcopy(model).double(), compiled(model, dynamic=False, device=device)
    exact.set_experts_implementation("eager")
    for tokens in torch.randint(0, 100, (2, 1, 9)):  # each routes in its own way
        wanted, eager, got = (run(tokens, use_cache=False).logits.double() for run in (exact, model, ours))
        assert_close(got, wanted, max(1e-4, 4 * ((eager - wanted).abs().max() / wanted.std()).item()))
