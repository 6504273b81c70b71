"""The `cpu` device: kernels from the host's C++ compiler, run by a pool of native threads."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dnnjit import _settings, cache
from dnnjit._errors import DeviceError
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.runtime.arrays import address_of
from dnnjit.runtime.devices.base import Call, Device, Run, Slots
from dnnjit.toolchain.cxx import CxxCompiler, load_library

POOL_VERSION = 1
POOL_KEY = f"pool/{POOL_VERSION}/{platform.machine()}"  # in a bundle

# Linking libstdc++ and the start-up files would add to every compile, and no kernel needs them.
_LINK = ("-fno-exceptions", "-nostdlib", "-s", "-lm", "-lgcc", "-lc")

_pools: list[tuple[bytes, ctypes.CDLL]] = []  # never unloaded, since its threads never end


def _forget_threads() -> None:
    for _, library in _pools:
        library.dnnjit_forget_threads()


os.register_at_fork(after_in_child=_forget_threads)


def pool(bundles: Sequence[cache.Bundle] = ()) -> tuple[bytes, ctypes.CDLL]:
    """The process's one thread pool, as a binary and loaded."""
    for bundle in bundles if not _pools else ():
        if binary := bundle.get(POOL_KEY):
            try:
                _pools.append((binary, load_library(binary)))
                break
            except DeviceError as error:
                bundle.warn(f"has code that does not load here ({error})")
    if not _pools:
        source = (_settings.template_folder() / "cpu" / "pool.cpp").read_text()
        binary = cache.binary_for(CxxCompiler(("-O2", "-std=c++17", "-lpthread", *_LINK)), source)
        _pools.append((binary, load_library(binary)))
    return _pools[0]


class HostMemory:
    def __init__(self, nbytes: int, is_zeroed: bool = False) -> None:
        try:
            self.bytes = (np.zeros if is_zeroed else np.empty)(nbytes + 255, np.uint8)
        except MemoryError as error:
            raise DeviceError(f"{nbytes:,} bytes of host memory could not be allocated") from error
        self.start = -address_of(self.bytes) % 256
        self.address = address_of(self.bytes) + self.start


@functools.cache
def _processor_name() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        named = next((line for line in lines if line.startswith("model name")), "")
    return named.partition(":")[2].strip() or platform.machine()


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, targets: Sequence[CpuTarget]) -> None:
        """Of the targets that this processor runs, the first is the one to compile for."""
        self.targets, self._target = tuple(targets), targets[0]
        self.model = f"{_processor_name()}, {self.target.threads} threads"
        self.compiler = CxxCompiler((*self.target.options, *_LINK))

    @property
    def target(self) -> CpuTarget:
        return self.targets[0]

    def load(self, binary: bytes, name: str) -> object:
        library = load_library(binary)
        try:
            return library, ctypes.c_size_t.from_buffer(library[name]).value
        except AttributeError as error:
            raise DeviceError(f"a compiled library lacks the kernel {name}") from error

    def prepare(self, calls: Sequence[Call], slots: Slots) -> Run:
        functions: list[Any] = [call.function for call in calls]
        fields = [
            field
            for call, (_, address) in zip(calls, functions)
            for field in (
                address,
                ctypes.addressof(slots) + 8 * call.first_slot,
                call.grid[0] * call.grid[1] * call.grid[2],
            )
        ]
        launches = (ctypes.c_uint64 * len(fields))(*fields)
        scratch = max((call.scratch for call in calls), default=0)
        job = (ctypes.c_uint64 * 4)(ctypes.addressof(launches), len(calls), scratch, self.target.threads)
        run_job = pool()[1].dnnjit_run

        def run(stream: int, _kept: object = (functions, launches, slots)) -> None:
            if run_job(job):
                raise DeviceError(f"{scratch:,} bytes of scratch memory could not be allocated")

        return run

    def allocate(self, nbytes: int) -> HostMemory:
        return HostMemory(nbytes)
