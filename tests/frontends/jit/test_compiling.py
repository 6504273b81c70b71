"""A @jit function inside torch.compile."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnjit
from dnnjit import ops
from dnnjit.frontends.jit.extrapolation import extrapolated
from tests.frontends.jit.cases import CASES, F, assert_near, expected_of, normal, results_and_gradients, torch
from tests.sweeps import sampled, slow

BACKENDS = ["eager", "aot_eager", "inductor", "dnnjit"]


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **keywords):
    options = {"fallback": False} if backend == "dnnjit" else None
    return torch.compile(function, backend=backend, fullgraph=True, options=options, **keywords)


def check(fast, reference, inputs):
    assert_near(results_and_gradients(fast, inputs), expected_of(reference, inputs))


@pytest.mark.parametrize("backend", sampled(BACKENDS, ["aot_eager"]))
def test_one_graph_serves_every_size_with_gradients(backend):
    ours, theirs, _ = CASES["layers"]
    layers = dnnjit.jit(ours)
    fast = compiled(lambda x, *weights: layers(x, *weights).sum(1), backend)
    for at, rows in enumerate([(2, 3), (3, 7), (5, 2)]):
        with torch._dynamo.config.patch(error_on_recompile=at == 2):
            check(fast, lambda *x: theirs(*x).sum(1), normal((*rows, 4), (4, 6), (6,), (6, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_case_with_symbolic_sizes(name, backend):
    ours, theirs, shapes = CASES[name]
    function = dnnjit.jit(ours)
    check(compiled(lambda *x: function(*x) * 2, backend, dynamic=True), lambda *x: theirs(*x) * 2, normal(*shapes))


@pytest.mark.parametrize(
    ("ours", "theirs", "graphs"),
    [
        slow(lambda x: ops.concatenate([x, x[1::2]], 0).reshape(-1), lambda x: torch.cat([x, x[1::2]]).flatten(), 1),
        slow(lambda x: x[:8] * 2, lambda x: x[:8] * 2, 3),
        slow(lambda x: x / x.shape[0], lambda x: x / x.shape[0], 1),
        slow(lambda x: x.reshape(-1, 5), lambda x: x.reshape(-1, 5), 1),
    ],
)
def test_sizes_are_formulas_where_they_can_be_and_constants_where_not(ours, theirs, graphs):
    from torch._dynamo.testing import CompileCounterWithBackend

    function, counter = dnnjit.jit(ours), CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: (y := function(x)) * y.shape[0], counter, dynamic=True)
    for rows in (5, 10, 15):
        check(fast, lambda x: (y := theirs(x)) * y.shape[0], normal((rows, 3)))
    assert counter.frame_count == graphs


@pytest.mark.slow
def test_a_size_that_the_function_singles_out_is_an_error_and_no_wrong_result():
    function = dnnjit.jit(lambda x: x[: 1 + (x.shape[0] == 37)] * 2)
    (fast := compiled(lambda x: function(x), dynamic=True))(torch.ones(5))
    with pytest.raises(dnnjit.Error, match="dynamic=False"):
        fast(torch.ones(37))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.offset = torch.nn.Parameter(normal((3, 4))[0]), np.arange(3, dtype=np.float32)

    @dnnjit.jit
    def mixed(self, parts, rate, *, count, activation):
        return {"y": activation(parts["x"][0] @ self.weight.T * rate + self.offset) * count, "kind": ("mixed", None)}

    def forward(self, x, rate, number):
        found = self.mixed({"x": [x]}, rate, count=x.shape[0], activation=ops.tanh)
        assert found["kind"] == ("mixed", None)
        return scaled(ops.gelu(found["y"]), number)


scaled = dnnjit.jit(lambda x, number: x * number)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_methods_structures_constants_and_captured_parameters(backend):
    layer = Layer()
    fast = compiled(layer, backend)
    for rows, rate in [(2, 0.5), (5, 0.25), (6, 0.125)]:
        (x,) = normal((rows, 4))

        def reference(x, weight, rows=rows, rate=rate):
            return F.gelu(torch.tanh(x @ weight.T * rate + torch.arange(3)) * rows) * rows

        found = results_and_gradients(lambda x, _: fast(x, rate, np.float32(rows)), [x, layer.weight])  # noqa: B023
        assert_near(found, expected_of(reference, [x, layer.weight]))
        with torch.no_grad():
            layer.weight *= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient_functions_layouts_and_numpy(backend):
    slope, (x,) = dnnjit.grad(lambda x: (x**3).sum()), normal((2, 3, 4, 5))
    x = x.detach().contiguous(memory_format=torch.channels_last)
    for fast in (lambda x: slope(x) + 1, lambda x: dnnjit.grad(cubes)(x) + 1):
        assert_near([y := compiled(fast, backend)(x)], [3 * x.double() ** 2 + 1])
        assert y.stride() == x.stride()
    y = compiled(lambda x: ops.relu(x), backend)(x.numpy())
    np.testing.assert_array_equal(y, x.relu().numpy(), strict=True)


@pytest.mark.slow
def test_a_closure_is_never_taken_for_an_earlier_one():
    def scaling(factor):
        return lambda x: x * factor

    def naming(x, w):
        factor = w * 2
        return apply(x, lambda x: x * factor) + dnnjit.jit(lambda x: x * factor)(x)

    apply, x = dnnjit.jit(lambda x, function: function(x)), torch.ones(3)
    given, named = compiled(lambda x, function: apply(x, function)), torch.compile(naming, backend="aot_eager")
    for factor in range(2, 14):
        assert torch.equal(named(x, x * factor), x * 4 * factor)
    for factor in (2, 3):
        assert torch.equal(given(x, scaling(x * factor)), x * factor)


@pytest.mark.slow
def test_a_modules_forward_method():
    class Scale(torch.nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.weight = torch.nn.Parameter(normal((3,), seed=seed)[0])

        @dnnjit.jit
        def forward(self, x):
            return x * self.weight if self.training else x + 0

    first, second = Scale(0), Scale(1)
    fast, x = compiled(torch.nn.Sequential(first, second)), torch.ones(3)
    check(lambda *_: fast(x), lambda a, b: a * b, [first.weight, second.weight])
    assert all(torch.equal(compiled(each)(x), each.weight) for each in (first, second))
    assert torch.equal(fast.eval()(x), x) and torch.equal(first(x), x)


def cubes(x):
    return (x**3).sum()


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_two_calls_drop_other_weights_and_each_backward_pass_its_own(backend):
    function = dnnjit.jit(lambda q, v: ops.attention(q, q, v, dropout=0.5))
    q, v = torch.zeros(8, 4), torch.eye(8, requires_grad=True)
    a, b = compiled(lambda q, v: (function(q, v), function(q, v)), backend)(q, v)
    (a + 2 * b).backward(torch.eye(8))
    assert not torch.equal(a, b) and torch.equal(v.grad, (a + 2 * b).T)


@given(st.integers(1, 32), st.integers(-1, 40), st.integers(4, 300), st.integers(2, 40), st.integers(2, 10**5))
def test_extrapolation_finds_quotients_sums_and_products(stride, offset, length, batch, other):
    def sizes(length, batch):
        return [strided := (length + offset) // stride + 1, strided * batch, 2 * length + batch, 7]

    formulas, fixed = extrapolated(lambda point: (None, sizes(*point)), (length, batch))
    assert not fixed and [formula.at((other, 11)) for formula in formulas] == sizes(other, 11)


@pytest.mark.parametrize("size", [lambda n: min(n, 512), lambda n: n * n, lambda n: max(n, 16), lambda n: n % 3])
def test_extrapolation_fixes_what_no_line_gives(size):
    formulas, fixed = extrapolated(lambda point: (None, [size(point[0]), point[1]]), (20, 5))
    assert fixed == {0} and [formula.at((20, 9)) for formula in formulas] == [size(20), 9]
