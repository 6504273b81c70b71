"""What the torch.compile backend promises around its operators: weights, mutation, aliasing, fallback and options."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, fresh_start, in_double, recorded, torch

# isort: split
import dnnjit
from benchmarks.models import with_random_statistics
from dnnjit.graph import tuning
from dnnjit.interop.torch_backend import FallbackWarning

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        with_random_statistics(self).eval()

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)))


def image():
    return torch.randn(2, 4, 6, 6)


def check(model, fast, x):
    with torch.no_grad():
        assert_close(fast(x), in_double(model)(x.double()))


def test_calls_from_threads_keep_apart():
    model, inputs = Layer().requires_grad_(False), [image() for _ in range(32)]
    fast = compiled(model)
    expected = [fast(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fast, inputs), expected))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_have_the_strides_of_eager_code(layout):
    model, x = Layer().requires_grad_(False), image().contiguous(memory_format=layout)
    assert compiled(model)(x).stride() == model(x).stride()


def test_a_misaligned_input_is_right():
    model, x = Layer(), torch.randn(1 + image().numel())[1:].view_as(image())
    check(model, compiled(model), x)


def test_mutation_and_aliasing_are_as_in_eager_code():
    def function(a, b):
        before = a * 2
        a.add_(b)
        b.mul_(before)
        hidden = a + b
        return before, a.view(-1), hidden, hidden.t()

    ours = torch.randn(3, 4), torch.randn(3, 4)
    theirs = [x.double() for x in ours]
    results = compiled(function)(*ours)
    for actual, expected in zip((*results, *ours), (*function(*theirs), *theirs), strict=True):
        assert_close(actual, expected)
    assert results[1].data_ptr() == ours[0].data_ptr() and results[2].data_ptr() == results[3].data_ptr()


def test_an_input_is_not_overwritten_before_its_last_reader():
    def function(a):
        a.add_(a.t().clone())
        return a.sum(0)

    ours = torch.randn(40, 40)
    theirs = ours.double()
    assert_close(compiled(function)(ours), function(theirs))
    assert_close(ours, theirs)


def test_inputs_that_trade_values_or_move_them_are_written_back():
    def function(a, b, c):
        first, second = b * 2, a * 3
        a.copy_(first), b.copy_(second), c.copy_(c.t() + c.sum(0))

    ours = [torch.randn(40, 40) for _ in range(3)]
    theirs = [x.double() for x in ours]
    compiled(function)(*ours), function(*theirs)
    for actual, expected in zip(ours, theirs):
        assert_close(actual, expected)


def with_a_scan(x, w):
    return F.conv2d(F.conv2d(x, w).relu().view(2, -1).logcumsumexp(1).view(2, 4, 6, 6).tanh(), w)


def test_what_is_left_to_torch_is_reported_and_right(tmp_path):
    x, w = image(), torch.randn(4, 4, 1, 1)
    with pytest.warns(FallbackWarning, match=r"1 of the inference graph's operations:\n  1 x aten.logcumsumexp"):
        actual = compiled(with_a_scan, fallback=True, record=tmp_path)(x, w)
    assert_close(actual, with_a_scan(x.double(), w.double()))
    assert len(recorded(tmp_path, "inference")) == 2


def test_without_fallback_it_is_an_error():
    with pytest.raises(Exception, match=r"NotSupportedError: the option fallback is off.*\n.*aten.logcumsumexp"):
        compiled(with_a_scan)(image(), torch.randn(4, 4, 1, 1))


def test_torch_gets_saved_tensors_in_the_layout_that_it_traced():
    def function(x, w):
        return F.conv2d(x, w).erf().view(2, -1).logcumsumexp(1)[:, :3].sum() + F.conv2d(x, w).amax(1).cumsum(1).sum()

    ours = [image().requires_grad_(), torch.randn(4, 4, 1, 1, requires_grad=True)]
    theirs = [x.detach().double().requires_grad_() for x in ours]
    with pytest.warns(FallbackWarning):
        compiled(function, fallback=True)(*ours).backward()
    function(*theirs).backward()
    for actual, expected in zip(ours, theirs):
        assert_close(actual.grad, expected.grad)


def test_sizes_that_dnnjit_cannot_take_go_to_torch():
    def function(x):
        return F.adaptive_avg_pool2d(x + 1, 2)

    fast = compiled(function, dynamic=True, fallback=True)
    assert_close(fast(x := torch.randn(3, 5, 6, 6)), function(x.double()))
    with pytest.warns(FallbackWarning, match=r"\[2, 2\] does not divide its input size \[7, 7\]"):
        assert_close(fast(x := torch.randn(3, 5, 7, 7)), function(x.double()))


def test_sizes_that_depend_on_contents_stay_with_torch():
    def function(x):
        return (x + 1)[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.warns(FallbackWarning):
        assert torch.equal(compiled(function, fallback=True)(x := torch.randn(9)), function(x))


def test_random_numbers_are_those_of_eager_code_and_divide_no_graph(tmp_path):
    def function(x):
        return torch.rand_like(x + 1) + 2 * torch.randn(4) + (x * 2).bernoulli_(0.5)

    (fast := compiled(function, record=tmp_path))(torch.zeros(4))
    assert len(recorded(tmp_path, "inference")) == 1
    torch.manual_seed(1)
    actual = fast(torch.zeros(4))
    torch.manual_seed(1)
    assert_close(actual, function(torch.zeros(4)))


def test_saved_tensors_survive_until_their_backward_pass():
    """They are large enough to be recycled between steps."""

    def function(x):
        return (x * 2).tanh().sum()

    fast = compiled(function)
    for _ in range(2):
        inputs = [torch.randn(200, 200, requires_grad=True) for _ in range(3)]
        for x, loss in zip(inputs, [fast(x) for x in inputs]):
            loss.backward(retain_graph=True)
            loss.backward()
            assert_close(x.grad, 4 * (1 - (x.detach().double() * 2).tanh() ** 2))


@pytest.mark.parametrize("holder", ["nothing", "tensor", "view", "array", "storage", "shared memory"])
def test_a_gradients_memory_is_used_again_only_once_it_is_let_go(holder):
    x, fast = torch.randn(200, 200, requires_grad=True), compiled(lambda x: (x * 2).tanh().sum())
    fast(x).backward()
    holds = {"nothing": lambda _: None, "tensor": lambda g: g, "view": lambda g: g[1:], "array": torch.Tensor.numpy}
    holds |= {"storage": torch.Tensor.untyped_storage, "shared memory": lambda g: g.share_memory_().is_shared()}
    held = holds[holder](x.grad)
    storage, x.grad = weakref.ref(x.grad.untyped_storage()), None
    fast(x).backward()
    assert (x.grad.untyped_storage() is storage()) == (held is None)


def test_autocast_gives_its_types(tmp_path):
    model, x = Layer().requires_grad_(False), image()
    with torch.autocast("cpu", torch.bfloat16):
        actual = compiled(model, record=tmp_path)(x)
    assert actual.dtype is torch.bfloat16
    assert_close(actual, in_double(model)(x.double()), rounding=2**-5)


def test_the_device_option_runs_a_model_on_the_simulator(monkeypatch):
    used, execute = set(), dnnjit.Graph.build
    monkeypatch.setattr(dnnjit.Graph, "build", lambda g: used.add(g._handle_in_use().device.name) or execute(g))
    model = Layer()
    check(model, compiled(model, device="sim:gfx942"), image())
    assert used == {"sim:gfx942"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"fall_back": True}}, "no option 'fall_back'"),
        ({"mode": "max"}, "no mode 'max'; it has default, reduce-overhead"),
        ({"options": {"deselect_numeric_notes": ["vinograd"]}}, "'vinograd' is not one of"),
    ],
)
def test_unknown_settings_are_named(keywords, message):
    with pytest.raises(Exception, match=message):
        torch.compile(Layer(), backend="dnnjit", **keywords)(image())


def test_winograd_keeps_an_infinity_to_its_window_and_can_be_deselected():
    def convolve(x, w):
        return F.conv2d(x, w, padding=1)

    x, w = torch.zeros(1, 64, 56, 56), torch.ones(64, 64, 3, 3)
    x[0, 5, 21, 22] = torch.inf
    y = compiled(convolve)(x, w)
    assert y.isposinf().sum((0, 2, 3)).tolist() == [9] * 64 and y.count_nonzero() == 9 * 64
    x[0, 5, 21, 22], w = 10_000, torch.rand_like(w)
    y = compiled(convolve, deselect_numeric_notes=["WINOGRAD"])(x, w)
    assert y.min() == 0 and y.count_nonzero() == 9 * 64


def test_reduce_overhead_needs_no_gpu():
    model = Layer()
    check(model, torch.compile(model, backend="dnnjit", mode="reduce-overhead"), image())


def test_max_autotune_times_plans_once_and_updates_buffers_once(monkeypatch, tmp_path):
    timed, time = [], tuning._time
    monkeypatch.setattr(tuning, "_time", lambda runs, *rest: timed.append(len(runs)) or time(runs, *rest))
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 2)
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64)), torch.randn(48, 64)
    exact = in_double(model)
    for _ in range(2):
        fresh_start()
        with torch.no_grad():
            assert_close(torch.compile(model, backend="dnnjit", mode="max-autotune")(x), exact(x.double()))
        assert_close(model[1].running_mean, exact[1].running_mean)
    assert timed == [2]
