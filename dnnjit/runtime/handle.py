"""Handles: a device, and the stream on which work goes to it."""

from __future__ import annotations

import functools
import operator
import os
import re
from typing import Any

from dnnjit import _settings
from dnnjit._errors import DeviceError, GraphError
from dnnjit.backends.cpu.targets import host_targets
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.devices.cpu import CpuDevice


class Handle:
    """Made by `create_handle`."""

    def __init__(self, device: Device) -> None:
        self._device: Device | None = device
        self._stream: int | None = None

    @property
    def device(self) -> Device:
        if self._device is None:
            raise DeviceError("this handle has been destroyed")
        return self._device

    def __repr__(self) -> str:
        return f"<dnnjit handle for {self._device.name}>" if self._device else "<destroyed dnnjit handle>"


@functools.cache
def _cpu(threads: int, instruction_set: str | None) -> Device:
    return CpuDevice(host_targets(threads))


@functools.cache
def _gpu(kind: str, which: str) -> Device:
    # Each is imported only when it is asked for, along with its vendor's packages.
    if kind == "hip":
        from dnnjit.runtime.devices.hip import HipDevice

        return HipDevice(int(which))
    if kind == "cuda":
        from dnnjit.runtime.devices.cuda import CudaDevice

        return CudaDevice(int(which))
    if kind == "sim":
        from dnnjit.runtime.devices.sim import SimDevice

        return SimDevice(which)
    from dnnjit.runtime.devices.offline import OfflineDevice

    return OfflineDevice(which)


@functools.cache
def _best_device() -> str:
    from dnnjit.runtime.devices import cuda, hip

    return "hip" if hip.device_count() else "cuda" if cuda.device_count() else "cpu"


def _current_card(kind: str) -> int:
    """Each rank of a job chooses its own, through torch or the vendor's runtime."""
    from dnnjit.runtime.devices import cuda, hip

    return hip.current_device() if kind == "hip" else cuda.current_device()


def open_device(name: str | None = None) -> Device:
    """One device is one object."""
    if name is None:
        name = os.environ.get("DNNJIT_DEVICE", "").strip() or _best_device()
    if name == "cpu":
        return _cpu(_settings.threads(), os.environ.get("DNNJIT_CPU_ISA"))
    if isinstance(name, str):
        if numbered := re.fullmatch(r"(hip|cuda)(?::([0-9]{1,4}))?", name):
            return _gpu(numbered[1], str(int(numbered[2] or _current_card(numbered[1]))))
        if name.startswith("sim:"):
            return _gpu("sim", name.removeprefix("sim:"))
        if name.startswith(("gfx", "sm_")):
            return _gpu("offline", name)
    raise DeviceError(
        f"{name!r} is not a device: give hip[:N], cuda[:N], cpu, sim:ARCH, or an architecture such as gfx942 or sm_90"
    )


def create_handle(device: str | None = None) -> Handle:
    """The default device is DNNJIT_DEVICE, else the current GPU, else the CPU."""
    return Handle(open_device(device))


def checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise GraphError(f"{handle!r} is not a handle; make one with dnnjit.create_handle()")
    return handle


def destroy_handle(handle: Handle) -> None:
    """Any later use of the handle is an error. A handle that is simply dropped leaks nothing."""
    checked(handle)._device = None


def set_stream(handle: Handle, stream: Any) -> None:
    """The stream is an integer, or a torch or CuPy stream. None returns to following torch's current stream."""
    _ = checked(handle).device
    try:
        number = (
            None if stream is None else operator.index(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
        )
    except TypeError:
        raise GraphError(f"a stream is an integer, or a torch or CuPy stream, not a {type(stream).__name__}") from None
    if number is not None and not 0 <= number < 2**64:
        raise GraphError(f"{number} is not a stream")
    handle._stream = number


def get_stream(handle: Handle) -> int:
    """0, the default stream, until one is set."""
    _ = checked(handle).device
    return handle._stream or 0


def synchronize(handle: Handle) -> None:
    """Wait for the handle's stream. Raises GraphError if a kernel on its GPU has met an index that was out of range."""
    checked(handle).device.synchronize(get_stream(handle))
