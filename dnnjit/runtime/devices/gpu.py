"""A real GPU.

Synchronising, freeing or unloading would break a graph capture. So kernels stay loaded, and what has been dropped is
released only when a caller next allocates or waits.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dnnjit._errors import DeviceError
from dnnjit._forking import Lock
from dnnjit.backends.gpu.targets import GpuTarget, gpu_target
from dnnjit.runtime.arrays import ROCM
from dnnjit.runtime.devices.base import BadIndexError, Call, Device, Marks, Memory, Run, Slots, Stream
from dnnjit.runtime.devices.driver import Driver
from dnnjit.toolchain.rtc import compiler_for

# The vendors agree on these.
_NON_BLOCKING, _NO_TIMING = 1, 2
_THREAD_LOCAL, _RELAXED = 1, 2
_PORTABLE_AND_MAPPED = 3

_FLAGS_A_PAGE = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    name: str
    handle: object
    binary: bytes  # A driver may read it as late as the first launch.


@dataclasses.dataclass(frozen=True, eq=False)
class _Memory:
    address: int
    tensor: object = None  # if torch lent it


@dataclasses.dataclass(frozen=True, eq=False)
class _Stream:
    handle: int


class GpuDevice(Device):
    _target: GpuTarget
    can_capture = True

    def __init__(self, driver: Driver, index: int) -> None:
        self.name = f"{driver.kind}:{index}"
        if not 0 <= index < (count := driver.count()):
            raise DeviceError(f"there is no device {self.name}: the driver sees {count}")
        card = driver.describe(index)
        self.model, self.dlpack = card.model, (driver.dlpack_type, index)
        self._driver, self._index = driver, index
        self._target = gpu_target(card.architecture)
        self.compiler = self._rtc = compiler_for(self._target)
        self._functions: dict[tuple[bytes, str], _Function] = {}  # never unloaded: a captured graph may launch them
        # What has lost its last reference. Finalisers run at any moment, so they only add to this.
        self._dropped: collections.deque[tuple[str | None, object]] = collections.deque()
        self._streams: set[int] = set()  # that have been launched on
        self._process = os.getpid()
        # Flags lie in pinned host memory, where a wait reads them with no copy. A captured graph may set one at any
        # time, so they are never freed, and those with the same message are one.
        self._flags: dict[str, int] = {}
        self._flag_pages: list[tuple[ctypes.Array[ctypes.c_int32], list[str]]] = []
        self._flag_lock = Lock()

    @property
    def target(self) -> GpuTarget:
        return self._rtc.adapt(self._target)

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
        weakref.finalize(owner, self._dropped.append, (release, handle)).atexit = False

    def _give_back(self, lent: Memory, stream: int) -> None:
        """torch hands memory on in the order of one stream. If another may be using it, it is held a while longer."""
        if self._streams - {stream}:
            self._dropped.append((None, lent))

    def _release_dropped(self) -> None:
        if not self._dropped or self._process != os.getpid():  # A forked child may not touch its parent's GPU.
            return
        due = []
        with contextlib.suppress(IndexError):
            while True:
                due.append(self._dropped.popleft())
        with contextlib.suppress(DeviceError), self._current() as call:  # After a fault every call fails.
            call("CtxSynchronize")
            for release, handle in due:
                if release:
                    call(release, handle)

    def load(self, binary: bytes, name: str) -> object:
        if function := self._functions.get((binary, name)):
            return function
        with self._current() as call:
            module = call("ModuleLoadData", binary)
            try:
                function = _Function(name, call("ModuleGetFunction", module, name.encode()), binary)
            except DeviceError:
                call("ModuleUnload", module)
                raise
        return self._functions.setdefault((binary, name), function)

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
            self._streams.add(stream)
            previous = driver.enter(index)
            try:
                for function, shape, arguments in launches:
                    if status := launch(*shape, stream, arguments, 0)[0]:
                        raise driver.failure(f"launching {function.name}", status)
            finally:
                if previous is not None:
                    driver.leave(previous)

        return run

    def prepare_timed(self, calls: Sequence[Call], slots: Slots) -> Callable[[int], Marks]:
        runs = [self.prepare([call], slots) for call in calls]

        def timed(stream: int) -> Marks:
            with self._current() as call:
                events = [call("EventCreate", 0) for _ in range(len(runs) + 1)]
                queued = time.perf_counter()
                call("EventRecord", events[0], stream)
                for run, event in zip(runs, events[1:]):
                    run(stream)
                    call("EventRecord", event, stream)
            return functools.cache(lambda: self._moments(events, queued))

        return timed

    def _moments(self, events: Sequence[object], start: float) -> list[float]:
        """Events tell only the time between them, so the first is taken to have passed when it was queued."""
        with self._current() as call, contextlib.ExitStack() as read:
            for event in events:
                read.callback(call, "EventDestroy", event)
            call("EventSynchronize", events[-1])
            steps = [float(call("EventElapsedTime", *pair)) / 1000 for pair in itertools.pairwise(events)]
        return list(itertools.accumulate(steps, initial=start))

    def watch(self, run: Run, message: str) -> tuple[Run, int]:
        with self._flag_lock:
            if message not in self._flags:
                if len(self._flags) % _FLAGS_A_PAGE == 0:
                    address = self._address_from("MemHostAlloc", 4 * _FLAGS_A_PAGE, _PORTABLE_AND_MAPPED)
                    ctypes.memset(address, 0, 4 * _FLAGS_A_PAGE)
                    self._flag_pages.append(((ctypes.c_int32 * _FLAGS_A_PAGE).from_address(address), []))
                page, messages = self._flag_pages[-1]
                self._flags[message] = ctypes.addressof(page) + 4 * len(messages)
                messages.append(message)
        return run, self._flags[message]

    def _check_flags(self) -> None:
        raised = []
        for page, messages in self._flag_pages:
            for at, is_set in enumerate(page[: len(messages)]):
                if is_set:
                    page[at] = 0
                    raised.append(messages[at])
        if raised:
            raise BadIndexError(f"in work that was launched on {self.name}, {'; and '.join(raised)}")

    def _address_from(self, allocator: str, nbytes: int, *flags: int) -> int:
        with self._current() as call:
            before = self._driver.exchange_capture_mode(_RELAXED)
            try:
                return int(call(allocator, max(nbytes, 1), *flags))
            except DeviceError as error:
                raise DeviceError(f"{nbytes} bytes could not be allocated on {self.name}: {error}") from error
            finally:
                self._driver.exchange_capture_mode(before)

    def _allocate(self, nbytes: int) -> Memory:
        memory = _Memory(self._address_from("MemAlloc", nbytes))
        self._release_with(memory, "MemFree", memory.address)
        return memory

    def allocate(self, nbytes: int) -> Memory:
        self._release_dropped()
        return self._allocate(nbytes)

    def allocate_for(self, nbytes: int, stream: int) -> Memory:
        if self.is_capturing(stream):
            return self._allocate(nbytes)
        self._release_dropped()
        if (lent := self.borrow(nbytes, stream)) is None:
            return self._allocate(nbytes)
        weakref.finalize(memory := _Memory(lent.address), self._give_back, lent, stream).atexit = False
        return memory

    def borrow(self, nbytes: int, stream: int) -> Memory | None:
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized() and bool(torch.version.hip) == (self.dlpack[0] == ROCM)):
            return None
        if torch.cuda.current_stream(self._index).cuda_stream != stream:
            return None
        tensor = torch.empty(max(nbytes, 1), dtype=torch.uint8, device=f"cuda:{self._index}")
        return _Memory(tensor.data_ptr(), tensor)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        with self._current():
            self._driver.copy(destination, source, nbytes, stream)

    def synchronize(self, stream: int) -> None:
        with self._current() as call:
            call("StreamSynchronize", stream)
        self._release_dropped()
        self._check_flags()

    def wait(self, stream: int, other: int) -> None:
        with self._current() as call:
            event = call("EventCreate", _NO_TIMING)
            try:
                call("EventRecord", event, other)
                call("StreamWaitEvent", stream, event, 0)
            finally:
                call("EventDestroy", event)  # The driver keeps it for as long as it is waited for.

    def create_stream(self) -> Stream:
        with self._current() as call:
            stream = _Stream(int(call("StreamCreate", _NON_BLOCKING)))
        self._release_with(stream, "StreamDestroy", stream.handle)
        return stream

    def is_capturing(self, stream: int) -> bool:
        with self._current() as call:
            return bool(stream and call("StreamIsCapturing", stream))  # The default stream cannot be captured.

    def capture(self, work: Callable[[], None], stream: int) -> Run:
        with self._current() as call:
            call("StreamBeginCapture", stream, self._driver.capture_mode(_THREAD_LOCAL))
            try:
                work()
            except BaseException:
                with contextlib.suppress(DeviceError):
                    call("GraphDestroy", call("StreamEndCapture", stream))
                raise
            graph = call("StreamEndCapture", stream)
            try:
                executable = call("GraphInstantiate", graph, 0)
            finally:
                call("GraphDestroy", graph)

        def replay(stream: int) -> None:
            with self._current() as call:
                call("GraphLaunch", executable, stream)

        self._release_with(replay, "GraphExecDestroy", executable)
        return replay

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
            self._check_flags()
            return float(call("EventElapsedTime", start, stop)) / 1000
