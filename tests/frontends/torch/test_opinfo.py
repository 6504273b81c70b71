"""torch's own samples of its operators, against eager code.

Every operator's translation runs on the reference, and a seeded share is compiled too. OPINFO_SAMPLES sets how many
of an operator's samples are drawn for float32; the other types get a quarter of that.
"""

import contextlib
import os
import random
import warnings

import pytest

from tests.frontends.torch.helpers import compiled, fresh_start, torch
from tests.frontends.torch.interpreted import interpreting

pytestmark = pytest.mark.slow
pytree = torch.utils._pytree

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", "32"))
SHARDS = 16
TYPES = (torch.float32, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
TYPES += (torch.bfloat16, torch.float16, torch.float64)
TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Their results are not a function of their arguments.
UNDEFINED = ("empty", "new_empty", "resize")


@pytest.fixture(scope="module")
def operators():
    pytest.importorskip("expecttest", reason="torch's samples import expecttest, which the bench extra has")
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if not info.name.startswith(UNDEFINED)]


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    """Whether a call can be traced and repeated."""

    is_plain = True

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tags = torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
        is_exempt = operator is torch.ops.aten.index.Tensor and all(
            x is None or x.dtype is not torch.bool for x in arguments[1]
        )
        is_exempt |= "scaled_dot_product" in operator.__name__ and not any(arguments[3:4])
        self.is_plain &= is_exempt or not any(tag in operator.tags for tag in tags)
        return operator(*arguments, **keywords or {})


def tensors_of(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Call:
    """One sample, as a function of its tensors."""

    def __init__(self, info, sample):
        self.info, self.label = info, sample.summary()
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = tensors_of(self.leaves)

    def __call__(self, tensors):
        """It takes its own from an iterator."""
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self.structure)
        results = tensors_of(self.info.op(*arguments, **keywords))
        has_ties = self.info.name == "topk" and results[0].dtype not in (torch.float32, torch.float64)
        return results[:1] if has_ties else results  # eager code promises equal values no order

    def copies(self):
        """Samples share tensors, and some operators write to theirs."""
        copies = [
            x.detach().new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
            for x in self.tensors
        ]
        return [copy.requires_grad_(x.requires_grad) for copy, x in zip(copies, self.tensors)]

    def is_usable(self):
        if any(x.layout is not torch.strided or x.numel() > 20_000 for x in self.tensors):
            return False
        try:
            with Watch() as watch:
                results = self(iter(self.copies()))
                torch.autograd.backward([y.sum() for y in results if y.requires_grad and y.is_floating_point()])
        except Exception:
            return False
        return watch.is_plain and bool(results) and all(x.layout is torch.strided for x in results)


def calls_of(info, dtype, count):
    if dtype not in info.supported_dtypes("cpu"):
        return []
    has_gradients = dtype is torch.float32 and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    random.Random(f"{info.full_name} {dtype}").shuffle(samples)
    return [call for call in (Call(info, sample) for sample in samples[:count]) if call.is_usable()]


def outcomes(calls, wrap):
    """For each call, its results and then its inputs' gradients. One graph holds all the calls."""

    def together(*tensors):
        given = iter(tensors)
        return [call(given) for call in calls]

    inputs = [call.copies() for call in calls]
    results = wrap(together)(*tensors_of(inputs))
    generator = torch.Generator().manual_seed(0)
    losses = [y for y in tensors_of(results) if y.requires_grad and y.is_floating_point()]
    weights = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in losses]
    torch.autograd.backward(losses, weights)
    gradients = [[torch.zeros_like(x) if x.grad is None else x.grad for x in own if x.requires_grad] for own in inputs]
    return [[*ys, *dxs] for ys, dxs in zip(results, gradients)]


def through(backend):
    def wrap(function):
        """TorchDynamo need not understand the samples' Python."""
        fresh_start()
        opaque = torch.compiler.allow_in_graph(function)
        return backend(lambda *tensors: opaque(*tensors))

    return wrap


def in_float64(function):
    return lambda *tensors: function(*(x.double() if x.is_floating_point() else x for x in tensors))


def difference(actual, expected, dtype):
    tolerance = max(TOLERANCES.get(expected.dtype, 0), TOLERANCES.get(dtype, 0)) * expected.is_floating_point()
    if expected.is_complex():
        tolerance = TOLERANCES[expected.dtype.to_real()]
    finite = expected.detach().abs().double().nan_to_num(0, 0, 0) if tolerance else torch.zeros(1)
    scale = max(finite.square().mean().sqrt().item(), 1) if finite.numel() else 1
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def faults(calls, dtype, is_compiled):
    """What differs from eager code, in this type and in float64, unless torch's own tracing differs too."""
    expected = outcomes(calls, lambda function: function)
    with contextlib.nullcontext() if is_compiled else interpreting() as tally:
        try:
            actual = outcomes(calls, through(lambda function: compiled(function, dynamic=False, fallback=True)))
        except Exception as error:
            actual = error
    if not isinstance(actual, Exception):
        wrong = [any(difference(*pair, dtype) for pair in zip(*both, strict=True)) for both in zip(actual, expected)]
        if not any(wrong):
            return [], tally
    try:
        traced = outcomes(calls, through(lambda function: torch.compile(function, backend="aot_eager", dynamic=False)))
    except Exception:
        print(f"torch cannot trace {calls[0].info.full_name} in {dtype}")
        return [], tally
    if isinstance(actual, Exception):
        return [f"{type(actual).__name__}: {str(actual)[:400]}"], tally
    try:
        exact = outcomes(calls, in_float64)
    except RuntimeError:
        exact = expected
    return [
        f"result {at} of {call.label}: {text}"
        for call, *results in zip(calls, actual, traced, expected, exact)
        for at, (ours, theirs, eager, truth) in enumerate(zip(*results))
        if (text := difference(ours, eager, dtype))
        and difference(ours, truth.to(eager.dtype), dtype)
        and not difference(theirs, eager, dtype)
    ], tally


def sweep(info, types, count, is_compiled=False):
    """The faults, and how many samples ran."""
    found, total = [], 0
    for dtype in types:
        with warnings.catch_warnings(action="ignore"):
            if not (calls := calls_of(info, dtype, count if dtype is torch.float32 else max(count // 4, 1))):
                continue
            texts, tally = faults(calls, dtype, is_compiled)
        found += [f"{info.full_name} in {dtype}: {text}" for text in texts[:2]]
        if tally and not (tally.taken or texts) and dtype is torch.float32:
            break
        total += len(calls)
    return found, total


def check(swept):
    found, totals = zip(*swept)
    print(f"{sum(totals)} samples of {sum(map(bool, totals))} operators")
    assert not any(found), "\n".join(text for texts in found for text in texts)
    assert sum(totals) > len(totals) // 4


@pytest.mark.parametrize("shard", range(SHARDS))
def test_translations_follow_eager_code(operators, shard):
    """Each operator meets float32, int64 and two of the other types."""
    others = [random.Random(info.full_name).sample(TYPES[2:], 2) for info in operators]
    check(sweep(info, [*TYPES[:2], *some], SAMPLES) for info, some in list(zip(operators, others))[shard::SHARDS])


@pytest.mark.parametrize("shard", range(SHARDS))
def test_kernels_follow_eager_code(operators, shard):
    chosen = random.Random(0).sample(operators, len(operators) // 4)[shard::SHARDS]
    check(sweep(info, [torch.float32, random.Random(info.name).choice(TYPES[1:])], 2, True) for info in chosen)
