"""Variant packs as cuDNN reads them: by uid and by address."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.graph.engines import Candidate
from dnnjit.graph.enums import HeurMode
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.executor import AMBIGUOUS, UNUSED, Executor, Pack
from dnnjit.runtime.handle import Handle
from dnnjit.runtime.pack import StridesError

_LEAST_HOST_ADDRESS = 2**22  # where Linux loads a program


def _number_at(address: int, dtype: DataType) -> object:
    """What is at an address of this process, or the integer itself if it is no such address."""
    reading, writing = os.pipe()
    try:  # the system answers a bad address with an error, where a load would crash
        count = os.write(writing, (ctypes.c_char * dtype.itemsize).from_address(address))
        return np.frombuffer(os.read(reading, count), dtype.numpy) if count == dtype.itemsize else address
    except OSError:
        return address
    finally:
        os.close(reading)
        os.close(writing)


class CudnnExecutor(Executor):
    """If an output's array lacks the strides that were only inferred, a copy of the graph is built for the array."""

    def __init__(self, graph: Graph, candidate: Candidate | None, constants: Pack | None, is_loaded: bool) -> None:
        names, resolved = graph._names(), graph._resolved()
        self._positions, self._uids = names.positions, [tensor.get_uid() for tensor in resolved.tensors]
        self._by_value = {at: x.dtype for at, x in enumerate(resolved.spec.tensors) if x.role is Role.BY_VALUE}
        self._inferred = {
            at
            for at, tensor in enumerate(resolved.tensors)
            if resolved[tensor].role is Role.OUTPUT and (is_loaded or tensor._declared.strides is None)
        }
        self._copies: dict[tuple[int, tuple[int, ...]], Executor] = {}
        self._kind, self._text, self._filters = type(graph), graph.to_json(), graph._filters
        self._engine = (candidate or graph._chosen()).engine
        self._constants = None if constants is None else self._own(constants)
        # A bound output is checked by each call, which can turn to a copy.
        outputs = {key: x for key, x in (self._constants or {}).items() if self._positions.get(key) in self._inferred}
        inputs = self._constants and {key: x for key, x in self._constants.items() if key not in outputs}
        super().__init__(graph._built_plan(candidate), names, graph._handle_in_use(), inputs)
        self._bound_outputs |= outputs
        for port in self._ports:
            port.takes_any_shape = True

    def _own(self, pack: Pack) -> Pack:
        own = {}
        for key, given in pack.items():
            if key is None:  # an optional tensor that the graph lacks
                continue
            if key not in self._positions and isinstance(key, Tensor) and key.get_uid() not in pack:
                key = key.get_uid()
            is_address = type(given) is int and _LEAST_HOST_ADDRESS <= given < 2**63
            if is_address and (dtype := self._by_value.get(self._positions.get(key, UNUSED))):
                given = _number_at(given, dtype)
            own[key] = given
        return own

    def __call__(self, tensor_dict: Pack, workspace: Any = None, handle: Handle | None = None) -> None:
        pack = self._own(tensor_dict) if isinstance(tensor_dict, Mapping) else tensor_dict
        try:
            return super().__call__(pack, workspace, handle)
        except StridesError as error:
            if error.position not in self._inferred:
                raise
            layout = error.position, error.strides
        if layout not in self._copies:
            self._copies[layout] = self._copy(*layout)
        self._copies[layout](self._by_uid(pack), None, handle)  # it may need more workspace than the caller has

    def _by_uid(self, pack: Pack) -> Pack:
        places = {key: self._positions.get(key, AMBIGUOUS) for key in pack}
        return {self._uids[at] if at >= 0 else key: pack[key] for key, at in places.items() if at != UNUSED}

    def _copy(self, position: int, strides: tuple[int, ...]) -> Executor:
        graph = self._kind.from_json(self._text, self._handle)
        graph.find_tensor(self._uids[position]).set_stride(strides)
        graph._filter(self._filters).create_execution_plans(HeurMode.FALLBACK if self._engine else None)
        return graph._new_executor(None, self._constants and self._by_uid(self._constants))
