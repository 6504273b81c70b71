"""Mixed types, 0-d tensors and Python numbers give eager code's bits."""

import operator

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.frontends.torch.helpers import assert_same, compiled, fresh_start, torch

# isort: split
from dnnjit.interop.torch_backend import FallbackWarning

F = torch.nn.functional
DTYPES = (torch.bfloat16, torch.int64, torch.float16, torch.float32, torch.float64, torch.bool)
# Each is changed by some type's rounding, or is what another becomes.
NUMBERS = (0.1, 257, 1.001, 256, -2.7, 2049, 16777217, 2**24 + 2**16 + 1, 1700000000123, 2**60 + 1, 1e-60, 0, -3, True)

BINARY = (operator.add, operator.sub, operator.mul, operator.truediv, torch.mul, torch.maximum, torch.minimum)
BINARY += (operator.eq, operator.ne, operator.lt, operator.ge, torch.logical_and, torch.logical_or)
FUNCTIONS = {f"{function.__module__}.{function.__name__}": function for function in BINARY} | {
    "where": lambda a, b: torch.where(a > 1, a, b),
    "masked_fill": lambda a, b: a.masked_fill(a < 1, b + 0 if type(b) in (int, float) else 2.7),
    "clamp": lambda a, b: a.clamp(min=b + 0 if type(b) in (int, float) else 0.1),
    "pad": lambda a, b: F.pad(a, (1, 0), value=b),
    "full": lambda a, b: torch.full_like(a, b + 0 if type(b) in (int, float) else -2.7),
    "cat": lambda a, b: torch.cat([a, b]),
    "convert": lambda a, b: a.to(b.dtype if b.is_floating_point() else torch.bool),
    "move": lambda a, b: a.repeat(2, 2).t()[1:].reshape(-1) - b.expand(2, -1).clone()[0, 0],
}
OPERANDS = st.tuples(
    st.sampled_from(["vector", "0-d", "number", "vector", "single"]),
    st.sampled_from(DTYPES),
    st.integers(0, len(NUMBERS) - 1),
)
EXPRESSIONS = st.tuples(st.sampled_from(list(FUNCTIONS)), OPERANDS, OPERANDS)


def operand(kind, dtype, first):
    if kind == "number":
        return NUMBERS[first]
    numbers = (NUMBERS[first:] + NUMBERS[:first])[: None if kind == "vector" else 1]
    exact = [torch.tensor(n, dtype=torch.float64 if isinstance(n, float) else torch.int64) for n in numbers]
    tensor = torch.stack([x.to(dtype) for x in exact])
    return tensor[0].clone() if kind == "0-d" else tensor


def check(calls):
    """One compiled function makes all the calls, which are (label, function, a, b)."""
    fresh_start()
    actual = compiled(lambda: [function(a, b) for _, function, a, b in calls], dynamic=False)()
    for result, (label, function, a, b) in zip(actual, calls, strict=True):
        assert_same(result, function(a, b), label)


def check_expressions(expressions):
    calls = []
    for name, *described in expressions:
        a, b = (operand(*one) for one in described)
        try:
            is_valid = torch.is_tensor(FUNCTIONS[name](a, b)) and (torch.is_tensor(a) or torch.is_tensor(b))
        except (RuntimeError, TypeError, AttributeError, ZeroDivisionError):
            is_valid = False
        if is_valid:
            calls.append((f"{name}({a}, {b})", FUNCTIONS[name], a, b))
    check(calls)


@settings(max_examples=2, phases=[Phase.generate])
@given(st.lists(EXPRESSIONS, min_size=20, max_size=20, unique=True))
def test_mixed_types_give_the_bits_of_eager_code(expressions):
    check_expressions(expressions)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(EXPRESSIONS, min_size=80, max_size=80, unique=True))
def test_many_mixed_types_give_the_bits_of_eager_code(expressions):
    check_expressions(expressions)


def test_operands_are_rounded_first_and_integers_never():
    def bfloat16(number):
        return torch.tensor([number], dtype=torch.bfloat16)

    def double(number):
        return torch.tensor(number, dtype=torch.float64)

    large, mask = torch.tensor([16777217, 1700000000123]), torch.tensor([False, True])
    cases = [
        (operator.eq, bfloat16(0.1), 0.1, [True]),
        (operator.eq, torch.tensor([0.1]), double(0.1), [True]),
        (operator.eq, bfloat16(256), torch.tensor([257]), [True]),
        (operator.add, bfloat16(256), double(1.001), [256]),
        (torch.Tensor.repeat, large, 2, [16777217, 1700000000123] * 2),
        (lambda x, mask: x.masked_fill(mask, 0.0), large, mask, [16777217, 0]),
        (lambda x, mask: x.masked_fill(mask, 2.7), large, mask, [16777217, 2]),
    ]
    assert [function(a, b).tolist() for function, a, b, _ in cases] == [case[-1] for case in cases]
    check([(str(expected), function, a, b) for function, a, b, expected in cases])


@pytest.mark.slow
def test_numbers_that_change_between_calls_are_rounded_too():
    def function(x, counts, number):
        return x == number, x + number, x * number, counts + number, x + x.shape[0], x == x.shape[0]

    fresh_start()
    fast = compiled(function)
    for size, number in [(3, 0.1), (257, 1.001), (259, 0.3), (261, 257), (263, 259)]:
        x = torch.tensor([0.1, 256, 260, 0.3, 1], dtype=torch.bfloat16).repeat(size)[:size].clone()
        arguments = x, torch.full([size], 2**53 + 1), number
        for at, (actual, expected) in enumerate(zip(fast(*arguments), function(*arguments), strict=True)):
            assert_same(actual, expected, f"result {at} with {number}")


def test_integers_that_no_kernel_keeps_exact_stay_with_torch():
    def function(large, x):
        return F.max_pool2d(large, 2), large.sum(), large.abs(), x.long(), large.int() * 2

    fresh_start()
    arguments = torch.tensor([[[[2**53 + 1, -5], [2**31 - 1, 2**53]]]]), torch.tensor([2.7, -2.7])
    with pytest.warns(FallbackWarning, match=r"max_pool2d_with_indices.default \(it works on torch.int64"):
        results = compiled(function, fallback=True)(*arguments)
    for actual, expected in zip(results, function(*arguments), strict=True):
        assert_same(actual, expected)
