"""Through torch.compile a result is never of old weights, and prepared weights are made and kept once."""

import gc
import weakref

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, fresh_start, in_double, torch

# isort: split
from dnnjit.frontends.torch import weights
from dnnjit.runtime import preparation
from tests.frontends.torch.test_backend import Layer, check, image

nn = torch.nn


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def replace_data(model):
    for _ in range(2):  # the second tensor would get the original's address, if that were free
        model.conv.weight.data = torch.randn_like(model.conv.weight)


def recalibrate(model):
    model.train()(image() + 3)
    model.eval()


def step(model, kind, **keywords):
    model.conv.weight.grad = torch.zeros_like(model.conv.weight)
    model.conv.weight.grad[1, 1, 0, 1] = 1
    kind([model.conv.weight], lr=1, **keywords).step()


class ThroughData(torch.optim.SGD):
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        weight.data -= weight.grad


SHOWN = [
    lambda model: model.conv.weight[1, 1, 0, 1].add_(5),
    lambda model: model.load_state_dict(Layer().state_dict()),
    lambda model: setattr(model.conv, "weight", nn.Parameter(torch.randn_like(model.conv.weight))),
    replace_data,
    lambda model: torch.utils.swap_tensors(model.conv.weight, nn.Parameter(torch.randn_like(model.conv.weight))),
    lambda model: step(model, torch.optim.Adam, fused=True),
    lambda model: step(model, torch.optim.SGD, fused=True),
    lambda model: step(model, ThroughData),
]
HIDDEN = [
    lambda model: model.conv.weight.data[1, 1, 0, 1].add_(5),
    lambda model: model.conv.weight.detach().numpy().put(37, 9),
    lambda model: model.norm.running_var.data[3].mul_(4),
    recalibrate,
]


@pytest.mark.parametrize(
    ("options", "changes"), [({}, SHOWN + HIDDEN), ({"prepare_weights": True}, SHOWN)], ids=["default", "prepared"]
)
def test_changed_weights_are_seen(options, changes):
    model, x = Layer(), image()
    fast = compiled(model, **options)
    check(model, fast, x)
    for change in changes:
        with torch.no_grad():
            before = model(x)
            change(model)
            assert not torch.equal(before, model(x))
        check(model, fast, x)


@pytest.mark.parametrize("prepare_weights", [False, True])
def test_a_fused_step_that_changes_three_columns_is_seen(prepare_weights):
    model, x = nn.Linear(64, 128, bias=False), torch.zeros(5, 64)
    x[:, 1:4] = torch.randn(5, 3)
    fast, optimizer = (
        compiled(model, prepare_weights=prepare_weights),
        torch.optim.Adam(model.parameters(), 1, fused=True),
    )
    for _ in range(2):
        check(model, fast, x)
        model(x).square().sum().backward()
        optimizer.step()


@pytest.fixture
def preparations(monkeypatch):
    """One entry for each time that kernels pack weights."""
    made, program = [], preparation.Launcher
    monkeypatch.setattr(preparation, "Launcher", lambda *given: made.append(None) or program(*given))
    return made


@pytest.mark.parametrize("prepare_weights", [False, True])
def test_two_models_that_share_a_graph_are_each_prepared_once_if_asked(preparations, prepare_weights):
    pairs = [(model, compiled(model, prepare_weights=prepare_weights)) for model in (Layer(), Layer())]
    for model, fast in pairs * 3:
        check(model, fast, image())
    assert len(preparations) == 2 * prepare_weights


@pytest.mark.parametrize("shapes", [4, pytest.param(12, marks=pytest.mark.slow)])
def test_every_shape_shares_one_prepared_copy(preparations, shapes):
    model = Layer()
    fast = compiled(model, dynamic=True, prepare_weights=True)
    for size in range(6, 6 + shapes):  # torch traces a batch of one by itself
        check(model, fast, torch.randn(1 + size % 3, 4, size, size))
    (prepared,) = (x for x in weights._entries.values() if model.conv.weight.data_ptr() in x.addresses)
    assert (len(preparations), len(prepared.packed), len(prepared.derived)) == (1, 1, 1)


def test_weights_made_in_inference_mode_are_never_stale():
    with torch.inference_mode():
        model, x = Layer(), image()
        fast = compiled(model, prepare_weights=True)
        before = fast(x)
        model.conv.weight[1, 1, 0, 1] += 5
        assert_close(fast(x), model(x))
        assert not torch.equal(before, fast(x))


def test_a_deleted_model_is_let_go():
    model = Layer()
    check(model, compiled(model, prepare_weights=True), image())
    (prepared,) = (x for x in weights._entries.values() if model.conv.weight.data_ptr() in x.addresses)
    references = weakref.ref(model.conv.weight.untyped_storage()), weakref.ref(prepared)
    del model, prepared
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("prepare_weights", [False, True])
@pytest.mark.filterwarnings("ignore:dnnjit leaves to torch")
def test_a_result_computed_from_weights_is_new_each_time(prepare_weights):
    class Scaled(nn.Linear):
        def forward(self, x):
            w = self.weight
            return (w * 2).t(), (w * 3).unsafe_chunk(2)[0], (w * 4).unsafe_split_with_sizes([1, 3])[1].t(), x + w * 5

    model, x = Scaled(4, 4).requires_grad_(False), torch.ones(4)
    fast = compiled(model, prepare_weights=prepare_weights, fallback=True)
    for _ in range(2):
        for actual, expected in zip(fast(x), in_double(model)(x.double()), strict=True):
            assert_close(actual, expected)
            actual.zero_()
