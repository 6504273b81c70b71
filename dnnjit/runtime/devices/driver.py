"""What a vendor supplies. HIP's module API follows CUDA's driver API, so that is little but the calls' names."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnjit._errors import DeviceError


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
    capture_mode: Callable[[int], Any]  # the enumeration of that name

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
    def current(self) -> int:
        """The card that the application has chosen for this thread."""

    @abc.abstractmethod
    def describe(self, index: int) -> Card: ...

    @abc.abstractmethod
    def enter(self, index: int) -> object:
        """Makes a card this thread's current one. Gives what `leave` needs to undo that, or None if nothing changed."""

    @abc.abstractmethod
    def leave(self, previous: Any) -> None: ...

    @abc.abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None: ...

    @abc.abstractmethod
    def exchange_capture_mode(self, mode: int) -> int:
        """Sets which captures forbid this thread to allocate, and gives the setting before."""

    def allow_scratch(self, function: object, nbytes: int) -> None:  # noqa: B027 (most vendors need nothing)
        """Lets a function take this much dynamic shared memory."""


def count_devices(open_driver: Callable[[], Driver]) -> int:
    try:
        return open_driver().count()
    except DeviceError:
        return 0
