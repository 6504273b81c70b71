"""A program as one step of torch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from dnnjit.frontends.jit.program import Program, Wanted
from dnnjit.runtime.handle import Handle


class Passes(Protocol):
    @property
    def count(self) -> int:
        """Of the results."""

    def forward(self, wanted: Wanted, arrays: Sequence[Any]) -> list[Any]:
        """The results, and then what is saved."""

    def backward(self, wanted: Wanted, arrays: Sequence[Any], saved: Sequence[Any], losses: Sequence[Any]) -> list[Any]:
        """The wanted gradients. A loss may be None."""


def strides_of(tensors: Sequence[Any]) -> list[Any]:
    return [None if x is None else x.stride() for x in tensors]


def present(tensors: Sequence[Any]) -> list[Any]:
    return [x for x in tensors if x is not None]


def _plain(loss: Any) -> Any:
    """A collective's gradient may still be on its way."""
    return (loss.trigger_wait() if hasattr(loss, "trigger_wait") else loss).resolve_neg()


class Direct(NamedTuple):
    """Runs a program's passes at once."""

    program: Program
    device: torch.device
    handle_for: Callable[[torch.device], Handle]  # a backward pass has a thread, and may have a stream, of its own

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.program.results)

    def _run(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        like = next(x for x in arrays if isinstance(x, torch.Tensor) and x.device == self.device)
        return program.run(arrays, like, self.handle_for(self.device))

    def forward(self, wanted: Wanted, arrays: Sequence[Any]) -> list[Any]:
        return self._run(self.program.forward(wanted) if any(wanted) else self.program, arrays)

    def backward(self, wanted: Wanted, arrays: Sequence[Any], saved: Sequence[Any], losses: Sequence[Any]) -> list[Any]:
        losses = [x if x is None else _plain(x) for x in losses]
        if torch.is_grad_enabled():  # create_graph=True
            program = self.program.backward(wanted, None, strides_of(losses))
            return applied(self._replace(program=program), [*arrays, *present(losses)])
        program = self.program.backward(wanted, strides_of(saved), strides_of(losses))
        return self._run(program, [*arrays, *saved, *present(losses)])


class JitFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, passes: Passes, wanted: Wanted, *arrays: Any) -> tuple[Any, ...]:
        made = passes.forward(wanted, arrays)
        results, saved = made[: passes.count], made[passes.count :]
        context.passes, context.wanted = passes, wanted
        context.others = [None if isinstance(x, torch.Tensor) else x for x in arrays]
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in arrays), *saved)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *losses: Any) -> tuple[Any, ...]:
        kept, others, wanted = context.saved_tensors, context.others, context.wanted
        if not present(losses):
            return (None,) * (2 + len(wanted))
        arrays = [other if x is None else x for x, other in zip(kept, others)]
        found = iter(context.passes.backward(wanted, arrays, kept[len(others) :], losses))
        return None, None, *(next(found).to(x.device) if is_wanted else None for x, is_wanted in zip(arrays, wanted))


def applied(passes: Passes, arrays: Sequence[Any]) -> list[Any]:
    """The results, which know their gradient if any input asks for one."""
    is_enabled = torch.is_grad_enabled()
    wanted = tuple(is_enabled and isinstance(x, torch.Tensor) and x.requires_grad for x in arrays)
    return list(JitFunction.apply(passes, wanted, *arrays)) if any(wanted) else passes.forward(wanted, arrays)


def new_seed(device: torch.device) -> Any:
    return torch.randint(2**62, (1,), device=device)
