"""The simulator: a GPU's source, run on the host with every access checked."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dnnjit._errors import DeviceError
from dnnjit._settings import flag
from dnnjit.backends.gpu.targets import GpuTarget, gpu_target
from dnnjit.runtime.devices.base import Call, Device, Extent, Marks, Memory, Run, Slots, timed_on_host
from dnnjit.toolchain.cxx import load_library
from dnnjit.toolchain.sim_compiler import SimCompiler, runtime_library

_POISON = 0xFF  # NaN in every floating-point type
_MOST_POISONED = 256 << 20  # Past this, memory is left untouched, so that a huge tensor costs only the pages used.
_BLOCKS_AT_ONCE = 64  # Python sees Ctrl-C between calls.


@dataclass(frozen=True)
class _Order:
    reverse: bool
    blocks: Sequence[int] | None = None
    above: int = 0


_order: contextvars.ContextVar[_Order | None] = contextvars.ContextVar("order", default=None)
_lock = threading.Lock()  # The runtime has one set of fibers.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def simulation(*, reverse: bool = False, blocks: Sequence[int] | None = None, above: int = 0) -> Iterator[None]:
    """Changes how this thread's simulated launches run.

    `reverse` runs blocks, waves and lanes from last to first. With `blocks`, a launch of more than `above` blocks
    runs only those. They are numbered with x fastest, and -1 is the last.
    """
    token = _order.set(_Order(reverse, blocks, above))
    try:
        yield
    finally:
        _order.reset(token)


class _Launch(ctypes.Structure):
    _fields_ = (
        ("enter", ctypes.c_void_p),
        ("slots", ctypes.c_void_p),
        ("regions", ctypes.c_void_p),
        ("region_count", ctypes.c_uint32),
        ("wave", ctypes.c_uint32),
        ("is_reversed", ctypes.c_uint32),
        ("dynamic_lds_bytes", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
    )


@dataclass(frozen=True)
class _Function:
    name: str
    library: ctypes.CDLL
    entry: int | None
    parameters: int


class _Memory:
    def __init__(self, nbytes: int) -> None:
        try:
            self._pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise DeviceError(f"the simulator could not allocate {nbytes} bytes: {error}") from error
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        _poison(self.address, nbytes)


def _poison(address: int, nbytes: int) -> None:
    if nbytes <= _MOST_POISONED:
        ctypes.memset(address, _POISON, nbytes)


def _poison_workspace(calls: Sequence[Call], slots: Slots) -> None:
    for call in calls:
        for position, extent in enumerate(call.arguments, call.first_slot):
            if extent and extent.is_workspace and extent.is_written:
                _poison(slots[position], extent.nbytes)


class SimDevice(Device):
    _target: GpuTarget
    checks_extents = True

    def __init__(self, architecture: str) -> None:
        self._target = gpu_target(architecture)
        self.compiler = SimCompiler(self._target)
        self.name = self.model = f"sim:{self._target.name}"

    def load(self, binary: bytes, name: str) -> object:
        with _lock:
            runtime_library()
        library = load_library(binary)
        try:
            entry = ctypes.c_char.in_dll(library, f"sim_enter_{name}")
            parameters = ctypes.c_int.in_dll(library, f"sim_count_{name}").value
        except ValueError:
            raise DeviceError(f"the simulator found no kernel named {name} in its binary") from None
        return _Function(name, library, ctypes.addressof(entry), parameters)

    def prepare(self, calls: Sequence[Call], slots: Slots) -> Run:
        def run(stream: int) -> None:
            _poison_workspace(calls, slots)
            for call in calls:
                self._launch(call, slots)

        return run

    def prepare_timed(self, calls: Sequence[Call], slots: Slots) -> Callable[[int], Marks]:
        def launcher(call: Call) -> Run:
            return lambda _: self._launch(call, slots)

        timed = timed_on_host(list(map(launcher, calls)))

        def run(stream: int) -> Marks:
            _poison_workspace(calls, slots)
            return timed(stream)

        return run

    def _launch(self, call: Call, slots: Slots) -> None:
        function = call.function
        assert isinstance(function, _Function)
        where = f"{function.name} on {self.name}"
        if len(call.arguments) != function.parameters:
            raise DeviceError(f"{where} takes {function.parameters} arguments, not {len(call.arguments)}")
        if not self._fits(call):
            raise DeviceError(f"{where}: a grid of {call.grid} blocks of {call.block} is past the device's limits")
        if call.scratch > self._target.lds_bytes:
            raise DeviceError(f"{where} asks for {call.scratch} bytes of shared memory, of {self._target.lds_bytes}")
        numbers: list[int] = []
        for position, argument in enumerate(call.arguments, call.first_slot):
            extent = argument or Extent(0, False)
            count = 1 if extent.count_slot is None else slots[extent.count_slot]
            numbers += slots[position], extent.nbytes * count, extent.is_written
        regions = (ctypes.c_uint64 * len(numbers))(*numbers)
        order = _order.get() or _Order(flag("DNNJIT_SIM_REVERSE"))
        launch = _Launch(
            function.entry,
            ctypes.addressof(slots) + 8 * call.first_slot,
            ctypes.addressof(regions),
            len(call.arguments),
            self._target.wave,
            order.reverse,
            call.scratch,
            call.grid,
            call.block,
        )
        blocks = _chosen_blocks(math.prod(call.grid), order)
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some = blocks[start : start + _BLOCKS_AT_ONCE]
            with _lock:
                fault = runtime_library().sim_run(ctypes.byref(launch), (ctypes.c_uint64 * len(some))(*some), len(some))
            if fault:
                raise DeviceError(f"{where}, {fault.decode()}")

    def _fits(self, call: Call) -> bool:
        x, y, z = call.grid
        fits_x = x * call.block[0] < 1 << 32 if self._target.vendor == "amd" else x < 1 << 31
        return fits_x and max(y, z) < 1 << 16 and 0 < math.prod(call.block) <= 1024

    def allocate(self, nbytes: int) -> Memory:
        return _Memory(nbytes)


def _chosen_blocks(count: int, order: _Order) -> Sequence[int]:
    blocks: Sequence[int] = range(count)
    if order.blocks is not None and count > order.above:
        blocks = sorted({number % count for number in order.blocks if -count <= number < count})
    return blocks[::-1] if order.reverse else blocks
