"""A bare architecture: it builds, with the real compiler, and cannot execute."""

from __future__ import annotations

from typing import NoReturn

from dnnjit._errors import DeviceError
from dnnjit.backends.gpu.targets import GpuTarget, gpu_target
from dnnjit.runtime.devices.base import Device
from dnnjit.toolchain.rtc import compiler_for


class OfflineDevice(Device):
    _target: GpuTarget
    can_execute = False

    def __init__(self, architecture: str) -> None:
        self._target = gpu_target(architecture)
        self.compiler = self._rtc = compiler_for(self._target)
        self.name = self.model = self._target.name

    @property
    def target(self) -> GpuTarget:
        return self._rtc.adapt(self._target)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        real = "hip" if self._target.vendor == "amd" else "cuda"
        raise DeviceError(
            f"{self.name} is an architecture, which builds but cannot execute; use the device {real!r} for a GPU "
            f"or 'sim:{self.name}' for the simulator"
        )

    load = prepare = allocate = copy = time = _refuse
