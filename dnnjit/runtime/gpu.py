"""A real GPU. HIP's module API follows CUDA's driver API, so a vendor supplies little but the calls' names."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dnnjit._errors import DeviceError
from dnnjit.runtime.device import Call, Compiler, Device, Memory, Run, Slots
from dnnjit.runtime.rtc import compiler_for
from dnnjit.schedule.targets import GpuTarget, gpu_target


class Card(NamedTuple):
    model: str
    architecture: str


class Driver(abc.ABC):
    """A vendor's bindings. Their calls give a tuple with the status first, and raise only if a library is missing."""

    kind: str  # the device's name
    dlpack_type: int
    module: Any
    prefix: str
    names: dict[str, str]  # where this vendor's name for a call is not CUDA's

    def function(self, name: str) -> Any:
        return getattr(self.module, self.prefix + self.names.get(name, name))

    def call(self, name: str, *arguments: object) -> Any:
        try:
            status, *results = self.function(name)(*arguments)
        except RuntimeError as error:
            raise DeviceError(f"the {self.kind} driver cannot be used: {error}") from error
        if status:
            raise self.failure(self.prefix + self.names.get(name, name), status)
        return results[0] if results else None

    def failure(self, what: str, status: Any) -> DeviceError:
        return DeviceError(f"{what} failed on the {self.kind} device: {status.name}")

    @abc.abstractmethod
    def count(self) -> int: ...

    @abc.abstractmethod
    def describe(self, index: int) -> Card: ...

    @abc.abstractmethod
    def enter(self, index: int) -> object:
        """Makes a card this thread's current one. Gives what `leave` needs to undo that, or None if nothing changed."""

    @abc.abstractmethod
    def leave(self, previous: Any) -> None: ...

    @abc.abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None: ...

    def allow_scratch(self, function: object, nbytes: int) -> None:  # noqa: B027 (most vendors need nothing)
        """Lets a function take this much dynamic shared memory."""


def count_devices(open_driver: Callable[[], Driver]) -> int:
    try:
        return open_driver().count()
    except DeviceError:
        return 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    name: str
    handle: object
    binary: bytes  # A driver may read it as late as the first launch.


@dataclasses.dataclass(frozen=True, eq=False)
class _Memory:
    address: int


class GpuDevice(Device):
    def __init__(self, driver: Driver, index: int) -> None:
        self.name = f"{driver.kind}:{index}"
        if not 0 <= index < (count := driver.count()):
            raise DeviceError(f"there is no device {self.name}: the driver sees {count}")
        card = driver.describe(index)
        self.model, self.dlpack = card.model, (driver.dlpack_type, index)
        self._driver, self._index = driver, index
        self._target = gpu_target(card.architecture)
        self._compiler = compiler_for(self._target)

    @property
    def architecture(self) -> str:
        return self._target.name

    @property
    def target(self) -> GpuTarget:
        return self._compiler.adapt(self._target)

    @property
    def compiler(self) -> Compiler:
        return self._compiler

    @contextlib.contextmanager
    def _current(self) -> Iterator[Callable[..., Any]]:
        """The thread's current card is the application's, so it is put back."""
        previous = self._driver.enter(self._index)
        try:
            yield self._driver.call
        finally:
            if previous is not None:
                self._driver.leave(previous)

    def _release_with(self, owner: object, release: str, handle: object) -> None:
        weakref.finalize(owner, self._release, release, handle, os.getpid()).atexit = False

    def _release(self, release: str, handle: object, process: int) -> None:
        # A forked child may not touch its parent's GPU, and after a fault every call fails.
        if process == os.getpid():
            with contextlib.suppress(DeviceError), self._current() as call:
                call("CtxSynchronize")  # A launch may still be using it.
                call(release, handle)

    def load(self, binary: bytes, name: str) -> object:
        with self._current() as call:
            module = call("ModuleLoadData", binary)
            try:
                function = _Function(name, call("ModuleGetFunction", module, name.encode()), binary)
            except DeviceError:
                call("ModuleUnload", module)
                raise
        self._release_with(function, "ModuleUnload", module)
        return function

    def prepare(self, calls: Sequence[Call], slots: Slots) -> Run:
        # The driver copies each argument from its slot, at the size that the kernel's metadata gives.
        start = ctypes.addressof(slots)
        pointers = (ctypes.c_void_p * len(slots))(*range(start, start + ctypes.sizeof(slots), 8))
        launches = []
        for call in calls:
            assert isinstance(call.function, _Function)
            if call.scratch:
                with self._current():
                    self._driver.allow_scratch(call.function.handle, call.scratch)
            shape = (call.function.handle, *call.grid, *call.block, call.scratch)
            launches.append((call.function, shape, ctypes.addressof(pointers) + 8 * call.first_slot))
        driver, index, launch = self._driver, self._index, self._driver.function("LaunchKernel")

        def run(stream: int, _kept: object = (slots, pointers)) -> None:
            previous = driver.enter(index)
            try:
                for function, shape, arguments in launches:
                    if status := launch(*shape, stream, arguments, 0)[0]:
                        raise driver.failure(f"launching {function.name}", status)
            finally:
                if previous is not None:
                    driver.leave(previous)

        return run

    def allocate(self, nbytes: int) -> Memory:
        with self._current() as call:
            try:
                memory = _Memory(int(call("MemAlloc", max(nbytes, 1))))
            except DeviceError as error:
                raise DeviceError(f"{nbytes} bytes could not be allocated on {self.name}: {error}") from error
        self._release_with(memory, "MemFree", memory.address)
        return memory

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        with self._current():
            self._driver.copy(destination, source, nbytes, stream)

    def synchronize(self, stream: int) -> None:
        with self._current() as call:
            call("StreamSynchronize", stream)

    def time(self, work: Callable[[], None], stream: int) -> float:
        with self._current() as call, contextlib.ExitStack() as events:
            start = call("EventCreate", 0)
            events.callback(call, "EventDestroy", start)
            stop = call("EventCreate", 0)
            events.callback(call, "EventDestroy", stop)
            call("EventRecord", start, stream)
            work()
            call("EventRecord", stop, stream)
            call("EventSynchronize", stop)
            return float(call("EventElapsedTime", start, stop)) / 1000
