"""One translation, and one set of kernels, for every batch and length."""

import subprocess
import sys
from unittest import mock

import pytest

from dnnjit.frontends.torch import region
from tests.frontends.torch.helpers import (
    assert_close,
    assert_same,
    compiled,
    compiles,
    fresh_start,
    in_double,
    recorded,
    torch,
)

functional = torch.nn.functional
# Among them are sizes that equal each other, a constant of the models, and the whole table.
SHAPES = [(3, 7), (2, 2), (4, 4), (8, 8), (2, 12), (5, 3), (3, 7)]


@pytest.fixture
def translations():
    fresh_start()
    with mock.patch.object(region, "Translated", wraps=region.Translated) as counted, torch.no_grad():
        yield counted


def varying(x, *axes):
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(x, axis)
    return x


def whole(*dims):
    return torch.randint(-9, 10, dims).float()


def slices(x, table):
    batch, length = x.shape[:2]
    flat = x.transpose(0, 1).reshape(length * batch * 2, 4)
    return (
        x[:, -1] + x[-1, 0] + x[:, 1:].amax(1),
        x + table[:length] + table[batch : batch + length] + table[-length:] * length,
        torch.cat([x, x[:, -1:] * 2], 1)[:, 1:] - x[:, :, -3:-2],
        flat[batch:] + 1,
        x.repeat(1, 2, 1)[:, length - 1 :: 2] + 1,
        functional.pad(x, (0, 0, 1, 2), value=3).sum(0),
    )


@pytest.mark.parametrize("device", [None, pytest.param("sim:gfx942", marks=pytest.mark.slow)])
def test_slices_and_reshapes_follow_the_sizes(translations, device):
    fast, counts = compiled(slices, device=device), []
    for batch, length in [(3, 7), (4, 4), (8, 8), (2, 16), (5, 4), (6, 5), (3, 7)]:
        x, table = varying(whole(batch, length, 8), 0, 1), whole(20, 8)
        for ours, eager in zip(fast(x, table), slices(x, table), strict=True):
            assert_same(ours, eager, f"{batch}x{length}")
            assert ours.stride() == eager.stride()
        counts.append((compiles(), translations.call_count))
    assert len(set(counts)) == 1


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(11, 8), torch.nn.Parameter(torch.randn(24, 8))
        self.norm, self.qkv = torch.nn.LayerNorm(8), torch.nn.Linear(8, 24)

    def forward(self, ids, keys, values):
        (batch, length), past = ids.shape, keys.shape[2]
        x = self.norm(self.words(ids) + self.places[past : past + length])
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        is_seen = torch.arange(past + length) <= torch.arange(past, past + length)[:, None]
        return functional.scaled_dot_product_attention(q, keys, values, is_seen)[:, :, -1] * 2, keys, values


@pytest.mark.parametrize("prepare_weights", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_growing_cache_takes_one_translation(translations, prepare_weights):
    model, counts = Decoder(), []
    fast, exact = compiled(model, prepare_weights=prepare_weights), in_double(model)
    for past, (batch, length) in enumerate(SHAPES, 5):
        ids, cache = varying(torch.randint(11, (batch, length)), 0, 1), torch.randn(2, batch, 2, past, 4)
        ours = fast(ids, *(varying(x.clone(), 0, 2) for x in cache))
        for result, expected in zip(ours, exact(ids, *cache.double()), strict=True):
            assert_close(result, expected)
        counts.append((compiles(), translations.call_count))
    assert len(set(counts)) == 1


def test_many_inputs_of_one_shape_share_its_sizes_only_while_they_agree(translations, tmp_path):
    fast = compiled(lambda *cache: [x.amax(0) for x in cache], record=tmp_path)
    for lengths in ([3] * 5, [6] * 5, [4, 4, 7, 4, 4]):
        cache = [varying(whole(length, 8), 0) for length in lengths]
        assert_same(fast(*cache), [x.amax(0) for x in cache])
    assert sorted(len(graph._resolved().size_names) for graph in recorded(tmp_path, "inference")) == [1, 5]


def test_a_rule_that_looks_at_sizes_is_asked_at_each_shape(translations):
    def pooled(x):
        return functional.max_pool2d(x, 3, 3, ceil_mode=True)

    fast = compiled(pooled)
    for count, height in enumerate([9, 12, 10, 11], 1):
        x = varying(whole(1, 2, height, 6), 2)
        assert_same(fast(x), pooled(x))
        assert translations.call_count == count


@pytest.mark.parametrize("widths", [(1, -1), pytest.param((-1, 2), marks=pytest.mark.slow)])
def test_a_part_that_is_one_element_at_first_may_grow(translations, widths):
    fast = compiled(lambda x: functional.pad(x, widths))
    for length in (2, 5, 7):
        x = varying(whole(3, length), 1)
        assert_same(fast(x), functional.pad(x, widths))


@pytest.mark.slow
def test_an_embedding_counts_its_ids_in_a_table_that_grows():
    fresh_start()
    fast = compiled(function := lambda table, ids: functional.embedding(ids, table, scale_grad_by_freq=True))
    for rows in (5, 20):
        table, ids = varying(whole(rows, 3).requires_grad_(), 0), torch.tensor([rows - 1, 2, rows - 1, 0])
        assert_same(*(torch.autograd.grad(each(table, ids).sum(), table) for each in (fast, function)))


def test_an_input_with_gaps_has_its_strides_read_at_each_shape(translations):
    fast = compiled(lambda x: x * 2 + x.amax(0), dynamic=True)
    for rows, cols, pitch in [(3, 5, 9), (4, 6, 11), (7, 2, 30)]:
        x = whole(rows, pitch)[:, :cols].detach()
        assert_same(fast(x), x * 2 + x.amax(0))
    assert translations.call_count == 1


@pytest.mark.parametrize("device", [pytest.param(x, marks=pytest.mark.slow) for x in ("gfx942", "sim:gfx942")])
def test_a_recorded_model_needs_no_compiler_at_any_length(device, tmp_path, monkeypatch):
    def record(folder, batch, length):
        fresh_start()
        ids, cache = torch.randint(11, (batch, length)), torch.randn(2, batch, 2, 5, 4)
        fast = compiled(model, dynamic=True, device=device, record=tmp_path / folder)
        with torch.no_grad():
            assert_close(fast(ids, *map(torch.clone, cache))[0], in_double(model)(ids, *cache.double())[0])

    model, bundle = Decoder(), tmp_path / "decoder.bundle"
    model.places = torch.nn.Parameter(torch.randn(400, 8))
    record("first", 3, 7)
    where = ["--arch", device]
    subprocess.run([sys.executable, "-m", "dnnjit", "warm", tmp_path / "first", *where, "--bundle", bundle], check=True)
    if device == "gfx942":  # whose results the CPU works out
        record("later", 60, 300)
    for name, value in {"BUNDLE": bundle, "NO_COMPILE": 1, "CACHE_DIR": tmp_path / "empty"}.items():
        monkeypatch.setenv(f"DNNJIT_{name}", str(value))
    if device != "gfx942":
        record("later", 6, 11)
    (graph,) = recorded(tmp_path / "later", "inference", device)
    assert graph.kernels


def _assigned(x):
    y = x.clone()
    y[:, :, 1:3] = 7
    y[:, :, -1] = x[:, :, 0]
    return y


# Whatever a rule does with sizes, an answer that was right at the first shape must stay right.
ANY_SIZE = {
    "resizing": lambda x: [
        functional.interpolate(x, scale_factor=2),
        functional.interpolate(x, scale_factor=1.5, mode="bilinear"),
        functional.interpolate(x, (9, 9), mode="bicubic", align_corners=True),
        functional.interpolate(x, (x.shape[2] + 3, 2 * x.shape[3]), mode="bilinear"),
    ],
    "padding": lambda x: [functional.pad(x, (1, 2, 2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    "order": lambda x: [x.cumsum(2), x.sort(3)[0], x.topk(2, 2)[0], x.topk(x.shape[2] - 1, 2)[0], x.max(3)[0]],
    "indices": lambda x: [x[:, :, torch.arange(x.shape[2]) // 2], x.gather(2, x.argsort(2)), _assigned(x)],
    "statistics": lambda x: [x.var((0, 2)), x.mean((2, 3)), functional.group_norm(x, 2), x.softmax(2), x.tril(-1)],
    "windows": lambda x: [functional.avg_pool2d(x, 3, 2, 1), functional.conv2d(x, x[:1, :, :3, :3].detach(), stride=2)],
    "movement": lambda x: [x.roll(2, 2), x.flip(3), x.unfold(2, 2, 2) + 1, x.flatten(2).mT @ x.flatten(2)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ANY_SIZE)
def test_results_and_gradients_are_right_at_later_shapes(name):
    fresh_start()
    fast = compiled(function := ANY_SIZE[name])
    for batch, height, width in [(3, 5, 7), (2, 8, 8), (4, 11, 6), (2, 6, 13)]:
        x = varying(torch.randn(batch, 4, height, width, requires_grad=True), 0, 2, 3)
        exact = x.detach().double().requires_grad_()
        results = fast(x), function(exact)
        losses = [torch.randn_like(y) for y in results[0]]
        gradients = (
            torch.autograd.grad(ys, z, [dy.to(z.dtype) for dy in losses]) for ys, z in zip(results, (x, exact))
        )
        for ours, expected in zip(*([*ys, *dx] for ys, dx in zip(results, gradients)), strict=True):
            assert_close(ours, expected, 1e-4)
