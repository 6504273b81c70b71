"""What the rest of dnnjit needs from a device."""

from __future__ import annotations

import abc
import ctypes
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from dnnjit._errors import Error, GraphError, NotSupportedError

if TYPE_CHECKING:
    from dnnjit.backends import Target
    from dnnjit.cache.lookup import Compiler

Slots: TypeAlias = "ctypes.Array[ctypes.c_uint64]"
Run: TypeAlias = Callable[[int], None]  # takes a stream
# Waits for some launches, and gives the moment before the first and that after each, on `time.perf_counter`'s clock.
Marks: TypeAlias = Callable[[], list[float]]


class Extent(NamedTuple):
    """How far a pointer argument reaches. The simulator checks accesses against it."""

    nbytes: int
    is_written: bool
    is_workspace: bool = False
    count_slot: int | None = None  # if it has one, `nbytes` is an element's, and that slot has their number


class BadIndexError(GraphError, IndexError):
    """A kernel raised its flag: an index that it looked up in memory was out of range."""


class Call(NamedTuple):
    """A kernel and where its arguments are: in consecutive slots, each in the low bytes of its own."""

    function: object  # from `Device.load`
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    scratch: int
    first_slot: int
    arguments: tuple[Extent | None, ...]  # None for a number. Empty unless the device checks them


class Memory(Protocol):
    """An allocation, aligned to 256 bytes, that is freed after its last reference goes."""

    @property
    def address(self) -> int: ...


class Stream(Protocol):
    """A stream that is destroyed after its last reference goes."""

    @property
    def handle(self) -> int: ...


class _OnlyStream:
    handle = 0


def timed_on_host(runs: Sequence[Run]) -> Callable[[int], Marks]:
    def timed(stream: int) -> Marks:
        marks = [time.perf_counter()]
        for run in runs:
            run(stream)
            marks.append(time.perf_counter())
        return marks.copy

    return timed


class Device(abc.ABC):
    """Every method may be called from any thread. A stream is an integer, 0 being the default one.

    Where a method has a body, it is that of a device which runs on the host.
    """

    name: str  # as create_handle takes it
    model: str  # the product's name, which tuning records are kept under
    compiler: Compiler  # what makes the binaries that `load` takes
    _target: Target
    dlpack: tuple[int, int] = (1, 0)  # DLPack's device type and number; (1, 0) for one that works in host memory
    can_execute: bool = True
    checks_extents = False
    can_capture: bool = False

    @property
    def architecture(self) -> str:
        """The target's name. Unlike `target`, it never needs the compiler."""
        return self._target.name

    @property
    def target(self) -> Target:
        return self._target

    def require_execution(self) -> None:
        if not self.can_execute:
            raise Error(f"{self.name} builds but cannot execute; give a device such as hip, cpu or sim:{self.name}")

    @abc.abstractmethod
    def load(self, binary: bytes, name: str) -> object:
        """A function that stays loaded while it is referenced. Raises DeviceError if the binary is refused."""

    @abc.abstractmethod
    def prepare(self, calls: Sequence[Call], slots: Slots) -> Run:
        """Something that launches the calls in order, with whatever the slots then hold.

        It neither allocates nor synchronises, and the slots may change as soon as it returns.
        """

    def prepare_timed(self, calls: Sequence[Call], slots: Slots) -> Callable[[int], Marks]:
        """As `prepare`, but the launches are made one by one, and their times noted."""
        return timed_on_host([self.prepare([call], slots) for call in calls])

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    def allocate_for(self, nbytes: int, stream: int) -> Memory:
        """Memory whose first use is on this stream. It leaves a capture of the stream intact."""
        return self.allocate(nbytes)

    def borrow(self, nbytes: int, stream: int) -> Memory | None:
        """Memory from torch's allocator, if this is torch's stream. Let it go once the work that uses it is queued.

        That allocator holds most of a card, hands the memory on in stream order, and knows about captures.
        """
        return None

    def watch(self, run: Run, message: str) -> tuple[Run, int]:
        """Gives `run`, and the address of an int32 that its kernels may set.

        If they do, the next call that waits for them clears it and raises BadIndexError. On the host that is their own.
        """
        flag = ctypes.c_int32()

        def watched(stream: int) -> None:
            flag.value = 0
            run(stream)
            if flag.value:
                raise BadIndexError(message)

        return watched, ctypes.addressof(flag)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        """In stream order, between any two of host and device memory. Synchronise before the host touches either."""
        ctypes.memmove(destination, source, nbytes)

    def synchronize(self, stream: int) -> None:  # noqa: B027
        """On the host, work is done by the time that its launch returns."""

    def wait(self, stream: int, other: int) -> None:
        """Makes later work on `stream` wait for what `other` holds now."""
        self.synchronize(other)

    def create_stream(self) -> Stream:
        return _OnlyStream()

    def is_capturing(self, stream: int) -> bool:
        return False

    def capture(self, work: Callable[[], None], stream: int) -> Run:
        """Records what `work` launches on a stream other than 0, without running it. The result replays it."""
        raise NotSupportedError(f"{self.name} has no graph capture")

    def time(self, work: Callable[[], None], stream: int) -> float:
        """The seconds that the device spends on what `work` launches."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
