"""A bare architecture: it builds, with the real compiler, and cannot execute."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dnnjit._errors import DeviceError
from dnnjit.backends.gpu.targets import GpuTarget, gpu_target
from dnnjit.runtime.devices.base import Call, Compiler, Device, Memory, Run, Slots
from dnnjit.toolchain.rtc import compiler_for


class OfflineDevice(Device):
    can_execute = False

    def __init__(self, architecture: str) -> None:
        self._target = gpu_target(architecture)
        self._compiler = compiler_for(self._target)
        self.name = self.model = self._target.name

    @property
    def architecture(self) -> str:
        return self._target.name

    @property
    def target(self) -> GpuTarget:
        return self._compiler.adapt(self._target)

    @property
    def compiler(self) -> Compiler:
        return self._compiler

    def load(self, binary: bytes, name: str) -> object:
        raise self._refusal()

    def prepare(self, calls: Sequence[Call], slots: Slots) -> Run:
        raise self._refusal()

    def allocate(self, nbytes: int) -> Memory:
        raise self._refusal()

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        raise self._refusal()

    def synchronize(self, stream: int) -> None:
        pass

    def time(self, work: Callable[[], None], stream: int) -> float:
        raise self._refusal()

    def _refusal(self) -> DeviceError:
        real = "hip" if self._target.vendor == "amd" else "cuda"
        return DeviceError(
            f"{self.name} is an architecture, which builds but cannot execute; use the device {real!r} for a GPU "
            f"or 'sim:{self.name}' for the simulator"
        )
