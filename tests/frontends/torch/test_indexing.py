"""The operators whose indices are data, forward and backward, against eager code in float64."""

import math

import pytest

from tests.frontends.torch.helpers import assert_close, assert_same, compiled, compiles, fresh_start, recorded, torch
from tests.support import main_kernels
from tests.sweeps import sampled

F = torch.nn.functional
ROWS = torch.tensor([[3, 0, 3], [1, 4, 3]])
SIGNED = torch.tensor([-1, 2, -4])
PLACES = torch.tensor([[[0, 2, 2, 1, 0, 2, 5]] * 3] * 2)
CLASSES = torch.tensor([1, -100, 4, 0, 4])


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def assigned(x, v):
    y = x * 2
    y[ROWS[1], :, SIGNED] = v
    y[:, SIGNED[1]] = 0.5
    return y, x.index_put((ROWS,), v[0, :, None], accumulate=True), x.index_put((x > 0,), v[0, 0])


def losses(x, w):
    w = w.detach().abs()
    return F.cross_entropy(x, CLASSES, w), F.nll_loss(x, CLASSES, reduction="none"), F.cross_entropy(x[0], CLASSES[0])


CASES = {
    "embedding": (lambda w: F.embedding(ROWS, w, padding_idx=1).tanh(), [(6, 19)]),
    "by frequency": (lambda w: F.embedding(ROWS.int(), w, scale_grad_by_freq=True), [(6, 19)]),
    "reading": (lambda x: (x.index_select(1, ROWS[0]), x.gather(2, PLACES), x.take(SIGNED)), [(2, 4, 6)]),
    "subscripts": (lambda x: (x[ROWS, SIGNED], x[:, SIGNED], x[ROWS, :, SIGNED], x[:, SIGNED[0]]), [(5, 4, 6)]),
    "assignment": (assigned, [(5, 4, 6), (3, 4)]),
    "scatter": (
        lambda x, v: (x.scatter_add(2, PLACES, v), x.scatter(2, PLACES[..., 2:5], v[..., :3]), x.scatter(2, PLACES, 2)),
        [(2, 4, 6), (2, 3, 7)],
    ),
    "means": (lambda x, v: x.scatter_reduce(2, PLACES, v, "mean", include_self=False), [(2, 4, 6), (2, 3, 7)]),
    "extremes": (
        lambda x, v: (
            x.scatter_reduce(2, PLACES, v, "amax"),
            x.scatter_reduce(2, PLACES, v, "amin", include_self=False),
        ),
        [(2, 4, 6), (2, 3, 7)],
    ),
    "slices": (
        lambda x, v: (x.index_add(1, ROWS[0], v, alpha=2), x.index_copy(1, ROWS[1], v), x.index_fill(1, SIGNED, 3)),
        [(2, 5, 6), (2, 3, 6)],
    ),
    "ordering": (lambda x: (x.cumsum(1), x.max(1).values, x.topk(2, largest=False).values, x.sort(0)[0]), [(3, 4, 6)]),
    "losses": (losses, [(5, 7), (7,)]),
    "pixels": (lambda x: F.cross_entropy(x, PLACES, ignore_index=2, reduction="sum"), [(2, 6, 3, 7)]),
    "resizing": (
        lambda x: (
            F.interpolate(x, (7, 3), mode="bicubic"),
            F.interpolate(x, scale_factor=1.6, mode="bilinear"),
            F.interpolate(x[0], 9, mode="linear", align_corners=True),
            F.interpolate(x[None], (2, 9, 4)),
        ),
        [(2, 3, 4, 6)],
    ),
    "padding": (
        lambda x: tuple(F.pad(x, (2, 1, -1, 3), mode) for mode in ("reflect", "replicate", "circular")),
        [(2, 3, 5, 6)],
    ),
    "unpooling": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), [(2, 3, 4, 6)]),
    "smoothing": (lambda x: F.cross_entropy(x, CLASSES, label_smoothing=0.1), [(5, 7)]),
}


def results_and_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    losses = [torch.arange(y.numel()).double().cos().view(y.shape).to(y.dtype) for y in results]
    return *results, *(dx for dx in torch.autograd.grad(results, inputs, losses, allow_unused=True) if dx is not None)


@pytest.mark.parametrize("name", sampled(CASES, ["losses"]))
def test_operator(name):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    expected = results_and_gradients(function, [x.double() for x in inputs])
    for actual, exact in zip(results_and_gradients(compiled(function), inputs), expected, strict=True):
        assert_close(actual, exact)


@pytest.mark.parametrize("dtype", sampled([torch.float32, torch.bfloat16, torch.int64], [torch.float32]), ids=str)
def test_ties_and_nans_go_as_in_eager(dtype):
    def order(x):
        return x.argmax(), x.argmin(0), *x.max(1), *x.min(1), *x.sort(descending=True, stable=True), x.topk(3).values

    rows = [[1, 3, 3, -2, -2], [0.0, -0.0, 0, 0, 0], [2, math.nan, math.inf, math.nan, -9], [-math.inf] * 5]
    x = torch.tensor(rows).to(dtype)
    for actual, expected in zip(compiled(order)(x), order(x), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize(("bad", "function"), [(-1, F.embedding), (5, F.embedding), (-6, lambda ids, w: w[ids])])
def test_an_index_that_eager_refuses_is_refused(bad, function):
    with pytest.raises(IndexError, match=rf"has {bad} at \[1\]"):
        compiled(lambda ids, w: function(ids, w))(torch.tensor([4, bad]), torch.ones(5, 3))


@pytest.mark.slow
def test_cross_entropy_saves_only_the_logits():
    def loss(hidden, weight):
        return F.cross_entropy((hidden @ weight).float().view(-1, 50), CLASSES)

    inputs, saved = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((1, 5, 8), (8, 50))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        actual = compiled(loss)(*inputs)
    assert [x.dtype for x in saved if x.numel() == 250] == [torch.bfloat16]
    for ours, eager in zip(torch.autograd.grad(actual, inputs), torch.autograd.grad(loss(*inputs), inputs)):
        assert_close(ours, eager, 2**-6)


@pytest.mark.slow
def test_embeddings_and_their_norm_are_one_kernel_for_every_length(tmp_path):
    def embed(ids, words, places):
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        return F.layer_norm(F.embedding(ids, words) + F.embedding(positions, places), [32])

    tables = torch.randn(50, 32), torch.randn(20, 32)
    compiled(embed, record=tmp_path)(torch.randint(50, (2, 7)), *tables)
    assert [len(main_kernels(g.build() or g)) for g in recorded(tmp_path, "inference")] == [1]
    fast, counts = compiled(embed), []
    for shape in ((2, 7), (3, 9), (4, 20), (2, 3)):
        ids = torch.randint(50, shape)
        assert_close(fast(ids, *tables), embed(ids, *(x.double() for x in tables)))
        counts.append(compiles())
    assert len(set(counts[1:])) == 1


@pytest.mark.slow
def test_a_mask_made_by_indexing_stays_inside_attention(tmp_path):
    def attend(q, k, v, is_token):
        batch, position = torch.arange(q.shape[0]), torch.arange(k.shape[2])
        queries, keys = position[None, None, :, None], position[None, None, None, :]
        return F.scaled_dot_product_attention(q, k, v, (keys <= queries) & is_token[batch[:, None, None, None], keys])

    (q, k, v), is_token = torch.randn(3, 2, 2, 40, 16), torch.arange(40) < torch.tensor([[40], [25]])
    assert_close(
        compiled(attend, record=tmp_path)(q, k, v, is_token), attend(q.double(), k.double(), v.double(), is_token)
    )
    assert [len(main_kernels(g.build() or g)) for g in recorded(tmp_path, "inference")] == [1]


def test_dropout_saves_its_seed_and_no_mask():
    def function(x):
        return F.dropout(x.t(), 0.5), *torch.native_dropout(x, 0.75, True), F.dropout(x, 1.0)

    fast, x, saved = compiled(function), torch.ones(30, 40, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        halved, quartered, mask, nothing = fast(x)
    assert [x.numel() for x in saved] == [1, 1]
    assert halved.unique().tolist() == [0, 2] and 0.19 < mask.float().mean() < 0.31 and not nothing.any()
    assert_same(quartered, 4.0 * mask)
    assert_same(torch.autograd.grad(halved.sum() + quartered.sum(), x)[0], halved.t() + quartered)
    assert not torch.equal(fast(x)[0], halved)
    torch.manual_seed(0)
    assert_same(fast(x)[0], halved)


@pytest.mark.slow
def test_dropout_without_gradients_and_left_to_torch():
    with torch.inference_mode():
        y = compiled(lambda x: F.dropout(x, 0.5))(torch.ones(50))
    torch.manual_seed(0)
    assert_same(torch.ops.dnnjit.dropout(torch.ones(50), 0.5, torch.randint(2**63 - 1, (1,))), y)
    assert y.unique().tolist() == [0, 2]


@pytest.mark.parametrize("how", sampled(["index_copy_", "indices", "slice", "position"], ["slice"]))
def test_a_static_cache_is_updated_in_place(how, tmp_path):
    def step(cache, x, places, at):
        if how == "index_copy_":
            cache.index_copy_(2, places, x * 2)
        elif how == "position":
            cache[:, :, at] = x[:, :, 0] * 2
        else:
            cache[:, :, places if how == "indices" else slice(at, at + 2), :] = x * 2
        return F.scaled_dot_product_attention(x, cache, cache)

    fast, cache, counts = compiled(step, record=tmp_path), torch.randn(1, 2, 40, 8), []
    exact = cache.double()
    for at in (2, 4, 9, 30):
        x, places = torch.randn(1, 2, 2, 8), torch.arange(at, at + 2)
        assert_close(fast(cache, x, places, at), step(exact, x.double(), places, at))
        assert_same(cache.double(), exact)
        counts.append(compiles())
    assert counts[1] == counts[3] or how == "position"  # for which torch traces every value
    for g in recorded(tmp_path, "inference"):
        g.build()
        assert g.get_workspace_size() < cache.nbytes and len(g._replaceable()) == 1
        assert sum("return;  // in place" in kernel.source for kernel in g.kernels) == 1


@pytest.mark.slow
def test_one_translation_serves_sizes_that_were_equal_by_chance():
    def function(x, places, like):
        resized = F.interpolate(F.pad(x[None], (2, 1), "reflect"), like.shape[0], mode="linear")
        picked = x.gather(1, places), x.scatter_add(1, places, x), *x.topk(like.shape[0] - 1), x.sort().values
        return resized, F.interpolate(x[None], like.shape[0]), F.interpolate(x[None], scale_factor=41), *picked

    fast = compiled(function)
    for rows, length, used, count, size in (
        (2, 5, 2, 3, 4),
        (6, 8, 6, 8, 8),
        (4, 9, 3, 5, 9),
        (7, 7, 3, 4, 3),
        (6, 8, 2, 6, 5),
    ):
        x, places, like = torch.randn(rows, length), torch.randint(length, (used, count)), torch.empty(size)
        for actual, expected in zip(fast(x, places, like), function(x, places, like), strict=True):
            assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool], ids=str)
def test_assignment_by_masks_and_single_indices(dtype):
    def function(x, v, one, mask):
        put = torch.ops.aten.index_put
        by_one = put(x, [None, one], v[:3]), put(x, [one], v[0], True), put(x, [one, None, one], v[0, :4])
        by_all = put(x, [one, one, one], v[0, 0]), put(x, [None, None, one], v[:3, :1])
        return *by_one, *by_all, put(x, [mask], v[0]), put(x, [None, mask[0]], v[0, 0], True), put(x, [mask], v[:1, :1])

    x, v = (torch.randint(-1, 2, shape).to(dtype) for shape in ((3, 4, 5), (4, 5)))
    inputs = x, v, torch.tensor(-2), torch.rand(3, 4) > 0.5
    fast = torch.compile(function, backend="dnnjit", fullgraph=True, options={"fallback": False})
    for actual, expected in zip(fast(*inputs), function(*inputs), strict=True):
        assert_same(actual, expected)
