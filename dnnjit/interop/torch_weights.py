"""What inference has made of a model's weights, kept for as long as they stay the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.fx import Node

from dnnjit._dtypes import DataType
from dnnjit.runtime import arrays

_SAMPLES = 8  # of each weight


@dataclass
class Prepared:
    derived: dict[Node, Any]  # the values that depend on weights alone
    bound: dict[object, Any] = field(default_factory=dict)  # for each region, its graphs with these weights bound


class _Watch:
    """Notices that tensors have changed.

    Writes through `.data`, and batchnorm's to its running statistics, leave the version counter as it was.
    They change nearly every element, so on the CPU a few are compared too. On a GPU that would stall the stream.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._kept = [tensor.detach() for tensor in tensors]  # so that no other tensor gets the same address
        self._stamp = _stamp(tensors)
        sampled = [_sampled_bytes(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel()]
        addresses = np.concatenate([np.zeros(0, np.int64), *sampled])
        first, last = (int(addresses.min()), int(addresses.max())) if sampled else (0, 0)
        self._memory = arrays.view(first, DataType.UINT8, [last - first + 1], [1]) if sampled else np.zeros(0)
        self._offsets = addresses - first
        self._samples = self._memory[self._offsets].tobytes()

    def is_current(self, tensors: Sequence[Any]) -> bool:
        # In this order, because only unchanged addresses are safe to read.
        return _stamp(tensors) == self._stamp and self._memory[self._offsets].tobytes() == self._samples


def _sampled_bytes(tensor: Any) -> Any:
    """The addresses of the bytes of some elements, spread over the tensor."""
    chosen = np.linspace(0, tensor.numel() - 1, _SAMPLES).astype(np.int64)
    offsets = np.dot(tensor.stride() or [0], np.unravel_index(chosen, tensor.shape or [1]))
    return (tensor.data_ptr() + offsets[:, None] * tensor.element_size() + np.arange(tensor.element_size())).ravel()


def _stamp(tensors: Sequence[Any]) -> object:
    try:
        return [tensor.data_ptr() for tensor in tensors], [tensor._version for tensor in tensors]
    except RuntimeError:  # a tensor made under inference_mode counts no versions, so it may always have changed
        return object()


class Preparations:
    """One for each model that runs through a compiled graph: torch shares the graph among a class's instances."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[_Watch, Prepared, list[Any]]] = {}

    def get(self, weights: Sequence[Any], derive: Callable[[], dict[Node, Any]]) -> Prepared:
        key, entries = tuple(map(id, weights)), self._entries
        entry = entries.get(key)
        if entry is None or not entry[0].is_current(weights):
            entries.pop(key, None)
            entry = None  # free the old copies before making new ones
            forget = [weakref.ref(weight, lambda _: entries.pop(key, None)) for weight in weights]
            entry = entries[key] = (_Watch(weights), Prepared(derive()), forget)
        return entry[1]
