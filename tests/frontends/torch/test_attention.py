"""torch's attention in each of its forms, against the same formula written out in float64."""

import contextlib
import math
import warnings
from unittest import mock

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, compiles, fresh_start, in_double, recorded, torch

# isort: split
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from dnnjit.frontends.torch.region import Region
from dnnjit.interop.torch_backend import FallbackWarning

aten, nn, F = torch.ops.aten, torch.nn, torch.nn.functional
sdpa, slow = F.scaled_dot_product_attention, pytest.mark.slow
B, H, SQ, SKV, D = 2, 4, 6, 9, 8
Q, KV = (B, H, SQ, D), (B, H, SKV, D)


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def signed(*shapes, grad=False):
    return [torch.randn(dims, requires_grad=grad) for dims in shapes]


def scores_of(q, k, scale=None):
    return q @ k.mT * (scale or q.shape[-1] ** -0.5)


def weights_of(scores):
    """A row with no key has no weight."""
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1) * ~is_empty


def by_formula(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = scores_of(q, k, scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores + (attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0, -math.inf))
    return weights_of(scores) @ v


def check(run, exact, inputs, rounding=2e-5):
    """The result and every gradient. Gives the result."""
    doubles = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    result, expected = run(*inputs), exact(*doubles)
    assert_close(result, expected, rounding)
    if wanted := [at for at, x in enumerate(inputs) if x.requires_grad]:
        loss = torch.randn_like(result)
        ours = torch.autograd.grad(result, [inputs[at] for at in wanted], loss)
        for actual, gradient in zip(ours, torch.autograd.grad(expected, [doubles[at] for at in wanted], loss.double())):
            assert_close(actual, gradient, rounding)
    return result


def launches(folder, name="inference"):
    """How many kernels the recorded graphs have, and how many of those are attention's."""
    for graph in (graphs := recorded(folder, name)):
        graph.build()
    kernels = sum(kernel.purpose == "main" for graph in graphs for kernel in graph.kernels)
    return kernels, sum(graph.explain().count(": attention,") for graph in graphs)


def with_empty_row(*dims):
    mask = torch.rand(dims) > 0.3
    mask[..., 0], mask[..., 1, :] = True, False
    return mask


CASES = [
    pytest.param([Q, (B, 2, SKV, D), (B, 2, SKV, 4)], None, {"is_causal": True, "enable_gqa": True}, id="grouped"),
    pytest.param([Q, KV, KV], lambda: with_empty_row(B, 1, SQ, SKV), {"scale": 0.7}, id="mask", marks=slow),
    pytest.param([Q, KV, KV], lambda: torch.randn(SQ, SKV, requires_grad=True), {}, id="bias", marks=slow),
    pytest.param([Q[2:], KV[2:], KV[2:]], None, {}, id="2-d", marks=slow),
    pytest.param([Q[1:], KV[1:], KV[1:]], lambda: with_empty_row(H, SQ, SKV), {}, id="3-d", marks=slow),
    pytest.param([Q[1:], (2, SKV, D), (1, SKV, D)], None, {"enable_gqa": True}, id="3-d grouped", marks=slow),
    pytest.param([(3, *Q), KV, KV], lambda: torch.randn(3, 1, 1, SQ, SKV), {}, id="5-d", marks=slow),
    pytest.param([(B, 1, SQ, D), (1, H, SKV, D), (B, 1, SKV, D)], None, {}, id="broadcast", marks=slow),
]


@pytest.mark.parametrize(("shapes", "mask", "keywords"), CASES)
def test_results_and_gradients(shapes, mask, keywords, tmp_path):
    inputs = signed(*shapes, grad=True) + ([mask()] if mask else [])
    run = compiled(lambda *xs: sdpa(*xs, **keywords), record=tmp_path)
    result = check(run, lambda *xs: by_formula(*xs, **keywords), inputs)
    assert result.stride() == sdpa(*inputs, **keywords).stride()
    assert launches(tmp_path, "forward")[1] == 1


@slow
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_autocast_gives_eagers_type_and_layout(backend, tmp_path):
    inputs = [x.bfloat16().float().transpose(1, 2).requires_grad_() for x in signed(*[(B, SQ, H, D)] * 3)]
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(backend):
        result, eager = check(compiled(lambda *xs: sdpa(*xs), record=tmp_path), by_formula, inputs, 0.05), sdpa(*inputs)
    assert (result.dtype, result.stride()) == (torch.bfloat16, eager.stride())
    assert launches(tmp_path, "forward")[1] == 1


def test_a_packed_projection_is_not_copied_and_takes_any_length(tmp_path):
    def attend(function, x):
        q, k, v = x.unflatten(2, (3, H, D)).permute(2, 0, 3, 1, 4).unbind(0)
        return function(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    run = compiled(lambda x: attend(sdpa, x), dynamic=True, record=tmp_path)
    check(run, lambda x: attend(by_formula, x), signed((2, 7, 3 * H * D)))
    assert launches(tmp_path) == (1, 1)
    before = compiles()
    check(run, lambda x: attend(by_formula, x), signed((5, 70, 3 * H * D)))
    assert compiles() == before


def falling_back(name):
    """In this context, the graphs of one pass run operator by operator."""
    build = Region._build
    return mock.patch.object(Region, "_build", lambda self, *rest: None if self._name == name else build(self, *rest))


@pytest.mark.parametrize("way", ["plain", pytest.param("checkpoint", marks=slow), pytest.param("apart", marks=slow)])
def test_both_passes_drop_the_same_weights_and_the_seed_repeats_them(way):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=0.25)

    q, k = signed(Q, (B, H, D, D), grad=True)
    v = torch.eye(D).expand(B, H, D, D).clone().requires_grad_()  # so the result shows each weight
    function = (lambda *xs: checkpoint(attend, *xs, use_reentrant=False)) if way == "checkpoint" else attend
    run = compiled(function, fallback=way == "checkpoint")

    def seeded(*inputs):
        torch.manual_seed(3)
        return run(*inputs)

    with warnings.catch_warnings(), falling_back("backward") if way == "apart" else contextlib.nullcontext():
        warnings.simplefilter("ignore", FallbackWarning)  # torch itself saves and restores a checkpoint's generator
        is_kept = seeded(q, k, v) != 0
        assert 0.65 < is_kept.float().mean() < 0.85
        assert not torch.equal(run(q, k, v) != 0, is_kept)
        check(seeded, lambda q, k, v: weights_of(scores_of(q, k)) * is_kept / 0.75 @ v, [q, k, v])


@slow
def test_the_cpus_kernel_by_name_with_its_statistics(tmp_path):
    inputs, kernel = signed(Q, KV, KV, grad=True), aten._scaled_dot_product_flash_attention_for_cpu
    run = compiled(lambda *xs: kernel(*xs, 0.0, True), record=tmp_path)
    check(lambda *xs: run(*xs)[0], lambda *xs: by_formula(*xs, is_causal=True), inputs)
    assert_close(run(*inputs)[1], kernel(*(x.double() for x in inputs), 0.0, True)[1])
    assert launches(tmp_path, "forward") == (1, 1)


# Each takes q, k, v, a bias, the probability of dropout and whether it is causal. Flash attention has no bias.
GPU_KERNELS = {
    "flash": lambda q, k, v, _, *rest: aten._scaled_dot_product_flash_attention(q, k, v, *rest)[0],
    "efficient": lambda *xs: aten._scaled_dot_product_efficient_attention(*xs[:4], True, *xs[4:])[0],
    "cudnn": lambda *xs: aten._scaled_dot_product_cudnn_attention(*xs[:4], True, *xs[4:])[0],
}


@slow
@pytest.mark.parametrize("name", GPU_KERNELS)
def test_a_gpus_kernel_by_name(name):
    """The CPU cannot run these operators, but it can trace them."""
    q, k = signed(Q, (B, H, D, D), grad=True)
    v, bias = torch.eye(D).repeat(B, H, 1, 1).requires_grad_(), torch.randn(B, H, SQ, D)
    is_seen = torch.ones(SQ, D, dtype=torch.bool).tril(D - SQ if name == "flash" else 0)
    run = compiled(lambda *xs: GPU_KERNELS[name](*xs, 0.25, True))

    def seeded(*inputs):
        torch.manual_seed(3)
        return run(*inputs)

    def exact(q, k, v, bias):
        scores = scores_of(q, k) + (0 if name == "flash" else bias)
        return weights_of(scores.masked_fill(~is_seen, -math.inf)) * is_kept / 0.75 @ v

    is_kept = seeded(q, k, v, bias.requires_grad_(name == "efficient")) != 0
    assert 0.6 < is_kept[:, :, is_seen].float().mean() < 0.9
    check(seeded, exact, [q, k, v, bias])


@slow
def test_the_gradient_of_a_forward_pass_that_torch_ran_stays_with_torch():
    inputs = signed(Q, KV, KV)
    saved = aten._scaled_dot_product_flash_attention_for_cpu(*inputs)
    run = compiled(lambda *xs: aten._scaled_dot_product_flash_attention_for_cpu_backward(*xs, 0.0, False))
    with pytest.raises(Exception, match="flash_attention_for_cpu_backward"):
        run(torch.randn(Q), *inputs, *saved)


@slow
def test_beneath_torch_func():
    def gradient(attend):
        return torch.func.grad(lambda *xs: attend(*xs).sin().sum())

    check(compiled(gradient(sdpa)), gradient(by_formula), signed(Q, KV, KV))


def causal(scores):
    return scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)


def as_in_transformers(q, k, v):
    places = torch.arange(q.shape[2])[:, None] >= torch.arange(k.shape[2])
    scores = q @ k.transpose(2, 3) * 0.4 + torch.where(places, 0, torch.finfo(torch.float32).min).to(q.dtype)
    weights = F.dropout(
        F.softmax(scores, -1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype), 0.1, False
    )
    return (weights @ v).transpose(1, 2).contiguous()


WRITTEN_OUT = {
    "transformers": as_in_transformers,
    "triangle": lambda q, k, v: causal(q @ k.mT / math.sqrt(D)).softmax(-1) @ v,
    "turned": lambda q, k, v: v.mT @ (q @ k.mT * 0.4).softmax(-1).mT,
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "transformers")) for x in WRITTEN_OUT])
def test_written_out_attention_is_one_kernel_for_any_lengths(name, tmp_path):
    run = compiled(function := WRITTEN_OUT[name], dynamic=True, record=tmp_path)
    check(run, function, signed(Q, KV, KV))
    assert launches(tmp_path) == (1, 1)
    before = compiles()
    check(run, function, signed((3, H, 7, D), *[(3, H, 70, D)] * 2))
    assert compiles() == before


@slow
@pytest.mark.parametrize("place", ["cpu", "sim:gfx942"])
def test_written_out_attention_that_cannot_fuse_takes_any_lengths_too(place):
    def function(q, k, v):
        return torch.cat([(weights := (q @ k.mT).softmax(-1)) @ v, weights[..., :2]], -1)

    run = compiled(function, dynamic=True, device=place)
    check(run, function, signed(Q, KV, KV))
    check(run, function, signed((3, H, 7, D), *[(3, H, 70, D)] * 2))


@slow
def test_an_empty_row_gives_what_each_softmax_gives(tmp_path):
    inputs = [*signed(Q, KV, KV), torch.where(with_empty_row(SQ, SKV), 0, -math.inf)]
    check(compiled(lambda *xs: aten._scaled_dot_product_attention_math(*xs)[0], record=tmp_path), by_formula, inputs)
    assert launches(tmp_path) == (1, 1)

    def function(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), equal_nan=True)


@slow
def test_scores_wait_for_a_mask_that_torch_makes(tmp_path):
    def function(q, k, v, lengths):
        scores = q @ k.mT
        return scores.masked_fill((lengths + 1).cummax(0).values > 9, -math.inf).softmax(-1) @ v

    with pytest.warns(FallbackWarning, match="cummax"):
        check(compiled(function, fallback=True, record=tmp_path), function, [*signed(Q, KV, KV), torch.arange(SKV)])
    assert launches(tmp_path) == (2, 1)


def layers():
    options = {"batch_first": True, "dropout": 0.0}
    return {
        "attention": nn.MultiheadAttention(32, H, **options),
        "encoder": nn.TransformerEncoderLayer(32, H, 48, **options),
        "norm first": nn.TransformerEncoderLayer(32, H, 48, activation="gelu", norm_first=True, **options),
    }


@slow
@pytest.mark.parametrize("name", ["attention", "encoder", "norm first"])
@pytest.mark.parametrize("is_training", [False, True])
def test_torchs_layers_have_one_attention_kernel(name, is_training, tmp_path):
    def call(layer, x, padding):
        if name == "attention":
            return layer(x, x, x, key_padding_mask=padding, need_weights=not is_training)[0]
        return layer(x, src_key_padding_mask=padding)

    layer = layers()[name].train(is_training)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.2)
    inputs = [torch.randn(B, 7, 32, requires_grad=is_training), torch.arange(7) >= torch.tensor([[7], [4]])]
    with torch.set_grad_enabled(is_training):
        check(compiled(lambda *xs: call(layer, *xs), record=tmp_path), lambda *xs: call(in_double(layer), *xs), inputs)
    assert launches(tmp_path, "forward" if is_training else "inference")[1] == 1


@slow
@pytest.mark.parametrize(("mask_type", "dims"), [(0, (7, 7)), (1, (B, 7)), (2, (B, H, 7, 7))])
def test_the_native_multi_head_operator(mask_type, dims):
    def function(x, y, mask, *parameters):
        results = torch._native_multi_head_attention(x, y, y, 32, H, *parameters, mask, True, True, mask_type)
        return torch.cat(results, -1)

    mask = torch.rand(dims) > 0.6
    mask[..., 0] = False
    parameters = [x * 0.2 for x in signed((96, 32), 96, (32, 32), 32)]
    check(compiled(function), function, [*signed((B, 7, 32), (B, 7, 32)), mask, *parameters])


@slow
def test_what_masks_are_made_of():
    def function(x):
        ranges = torch.arange(2, 17, 3) + torch.arange(5.0) * torch.arange(-1, 4)
        return torch.stack([x.tril(-1), x.triu(2), (x > 0).triu() * ranges, x.unbind(0)[1].expand_as(x)])

    check(compiled(function), function, signed((2, 4, 5), grad=True))


# flex_attention

DOCUMENTS = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2, 3], dtype=torch.int32)


def sees(b, h, i, j):
    """The first query sees nothing."""
    return (i > 0) & (((DOCUMENTS[i] == DOCUMENTS[j]) & ((i - j) % 3 != 1)) | (j // 4 == h // 2))


def modified(slopes, relative, cap):
    return lambda s, b, h, i, j: cap * torch.tanh(s / cap) + slopes[h] * (i - j).abs() + relative[h, i - j + SKV]


@pytest.mark.filterwarnings("ignore:return_lse is deprecated")
@pytest.mark.parametrize("is_training", [False, pytest.param(True, marks=slow)])
def test_flex_attention(is_training, tmp_path, monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it allows gradients on GPUs alone
    block_mask = flex_attention.create_block_mask(sees, B, H, SQ, SKV, "cpu")
    inputs = [*signed(Q, *[(1, 2, SKV, D)] * 2, H, (H, 2 * SKV), grad=is_training)]
    inputs.append(torch.tensor(2.0, requires_grad=is_training))

    def attend(q, k, v, *tables):
        return flex_attention.flex_attention(q, k, v, modified(*tables), block_mask, enable_gqa=True, return_lse=True)

    def joined(*xs):
        o, lse = run(*xs)
        assert o[:, :, 0].eq(0).all() and lse[:, :, 0].isneginf().all()
        return torch.cat([o, lse[..., None]], -1)[:, :, 1:]

    def exact(q, k, v, *tables):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        places = torch.meshgrid(*map(torch.arange, (B, H, SQ, SKV)), indexing="ij")
        scores = modified(*tables)(scores_of(q, k), *places).masked_fill(~sees(*places), -math.inf)[:, :, 1:]
        return torch.cat([scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)], -1)

    run = compiled(attend, record=tmp_path)
    check(joined, exact, inputs)
    assert launches(tmp_path, "forward" if is_training else "inference") == (1, 1)


@slow
def test_flex_attention_takes_any_lengths():
    def attend(q, k, v):
        lead = k.shape[2] - q.shape[2]
        return flex_attention.flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(j <= i + lead, s, -math.inf))

    def exact(q, k, v):
        return by_formula(q, k, v, torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2]))

    check(run := compiled(attend, dynamic=True), exact, signed(Q, KV, KV))
    before = compiles()
    check(run, exact, signed((3, H, 7, D), *[(3, H, 70, D)] * 2))
    assert compiles() == before


@slow
def test_a_score_function_that_cannot_be_translated_stays_with_torch():
    def attend(q, k, v, table):
        return flex_attention.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[(i - j).abs()])

    def exact(q, k, v, table):
        return by_formula(q, k, v, table[(torch.arange(SQ)[:, None] - torch.arange(SKV)).abs()])

    with pytest.warns(FallbackWarning, match=r"flex_attention \(an index that is not a number must be a sum"):
        check(compiled(attend, fallback=True), exact, signed(Q, KV, KV, SKV))
