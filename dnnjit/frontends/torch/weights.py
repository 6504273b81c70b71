"""What `prepare_weights=True` has made of a model's weights, kept until torch shows that they have changed."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dnnjit.frontends.torch.foreign import are_refilled
from dnnjit.runtime.preparation import Shared


class Prepared:
    """It belongs to the weights, so the graphs that torch traces for different shapes share it."""

    def __init__(self, addresses: list[int], versions: list[int]) -> None:
        self.addresses, self.versions = addresses, versions
        self.derived: dict[object, list[Any]] = {}  # the results of graphs that read weights alone
        self.packed: Shared = weakref.WeakValueDictionary()  # bound graphs keep these alive
        self.users: MutableMapping[object, dict[Any, Any]] = weakref.WeakKeyDictionary()  # what each keeps here
        self.watchers: list[object] = []


_entries: dict[tuple[int, ...], Prepared] = {}
_optimizers = types.SimpleNamespace(have_stepped=False)
_wrappers_versions = ContextVar[dict[int, int]]("wrappers_versions")  # by the id of the tensor inside


def _note_step(*_: object) -> None:
    # A count would make torch trace a compiled optimiser again at every step.
    _optimizers.have_stepped = True


@functools.cache
def _watch_optimizers() -> None:
    """A fused step leaves the version counters as they were, and some optimisers write through `.data`."""
    register_optimizer_step_post_hook(_note_step)


def _inner(tensor: Any) -> list[Any]:
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [x for part in parts if isinstance(part, torch.Tensor) for x in _inner(part)]


def watching_wrappers(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph gets the tensor inside a DTensor or the like, but an update counts only in the wrapper's version."""
    places = [at for at, x in enumerate(inputs) if is_traceable_wrapper_subclass(x)]

    def run(*arguments: Any) -> Any:
        wrappers = [arguments[at] for at in places if not arguments[at].is_inference()]
        outer = _wrappers_versions.set({id(x): wrapper._version for wrapper in wrappers for x in _inner(wrapper)})
        try:
            return compiled(*arguments)
        finally:
            _wrappers_versions.reset(outer)

    return run if places else compiled


def prepared_for(weights: Sequence[Any]) -> Prepared | None:
    """Empty if the weights are new or have changed. None if there is no telling."""
    try:
        addresses, versions = [weight.data_ptr() for weight in weights], [weight._version for weight in weights]
    except RuntimeError:  # A tensor made under inference_mode counts no versions.
        return None
    if outer := _wrappers_versions.get(None):
        versions += [outer.get(id(weight), 0) for weight in weights]
    if _optimizers.have_stepped:
        _optimizers.have_stepped = False
        _entries.clear()
    entry = _entries.get(key := tuple(map(id, weights)))
    if entry is None or entry.addresses != addresses or entry.versions != versions:
        if are_refilled(weights):
            return None
        _watch_optimizers()
        for other_key, other in _entries.copy().items():
            if other.addresses == addresses:  # the same weights, through tensors that may be gone
                _entries.pop(other_key, None)
        entry = _entries[key] = Prepared(addresses, versions)
        # While a storage lives, no other gets its address. A reference to the tensor itself would stop swap_tensors.
        entry.watchers = [weakref.ref(x.untyped_storage(), lambda _: _entries.pop(key, None)) for x in weights]
    return entry
