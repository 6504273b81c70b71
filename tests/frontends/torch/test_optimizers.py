"""A compiled optimiser's step leaves nothing to torch, and stores each new value over the old."""

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, fresh_start, torch
from tests.sweeps import slow

optim = torch.optim
OPTIMIZERS = {
    "AdamW": lambda weights, **form: optim.AdamW(weights, 0.1, weight_decay=0.2, **form),
    "AMSGrad": lambda weights, **form: optim.Adam(weights, 0.1, weight_decay=0.2, amsgrad=True, **form),
    "SGD": lambda weights, **form: optim.SGD(weights, 0.1, 0.9, weight_decay=0.2, nesterov=True, **form),
    "RMSprop": lambda weights, **form: optim.RMSprop(weights, momentum=0.5, centered=True, **form),
    **{name: getattr(optim, name) for name in ("Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop", "ASGD")},
}


@pytest.mark.parametrize("name", ["AdamW", *(slow(name) for name in list(OPTIMIZERS)[1:])])
@pytest.mark.parametrize("foreach", [True, slow(False)])
def test_steps_follow_eager_code_in_place(name, foreach):
    fresh_start()
    ours = [torch.randn(shape, requires_grad=True) for shape in ((5, 7), (7,))]
    exact = [x.detach().double().requires_grad_() for x in ours]
    optimizer, eager = OPTIMIZERS[name](ours, foreach=foreach), OPTIMIZERS[name](exact, foreach=False)
    step, addresses = compiled(optimizer.step), [x.data_ptr() for x in ours]
    for _ in range(4):
        for x, y in zip(ours, exact):
            x.grad = torch.randn_like(x)
            y.grad = x.grad.double()
        version = ours[0]._version
        with torch.profiler.profile() as profile:
            step()
        eager.step()
        assert ours[0]._version > version
        for x, y in zip(ours, exact):
            assert_close(x, y, 1e-4)
    assert addresses == [x.data_ptr() for x in ours]
    assert not {event.name for event in profile.events() if event.name.startswith("aten::")}
