"""AMD GPUs, through hip-python."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

from dnnjit._errors import DeviceError
from dnnjit.runtime.devices.driver import Card, Driver, count_devices
from dnnjit.runtime.devices.gpu import GpuDevice
from dnnjit.toolchain import libraries


class _Hip(Driver):
    kind, prefix, dlpack_type = "hip", "hip", 10

    def __init__(self) -> None:
        library = libraries.hip_runtime_library()
        if library is None:
            raise DeviceError(
                "the hip device needs ROCm's libamdhip64, which was not found: install ROCm or set ROCM_PATH"
            )
        try:
            libraries.bind_hip_python("amdhip64", library)
            from rocm.bindings import hip
        except ImportError as error:
            raise DeviceError(f"the hip device needs hip-python, which exists for x86-64 Linux: {error}") from error
        self.module, self.capture_mode, self._library = hip, hip.hipStreamCaptureMode, library
        self.names = {
            "CtxSynchronize": "DeviceSynchronize",
            "EventCreate": "EventCreateWithFlags",
            "GraphInstantiate": "GraphInstantiateWithFlags",
            "LaunchKernel": "ModuleLaunchKernel",
            "MemAlloc": "Malloc",
            "MemFree": "Free",
            "MemHostAlloc": "HostMalloc",
            "StreamCreate": "StreamCreateWithFlags",
        }
        try:
            self._count: int = self.call("GetDeviceCount")
        except DeviceError as error:
            # conda-forge's build needs its own libstdc++, and NumPy has by now loaded the system's.
            if "libstdc++" in str(error) and (own := library.with_name("libstdc++.so.6")).exists():
                raise DeviceError(f"{error}. Install ROCm, or start Python with LD_PRELOAD={own}") from error
            raise

    def failure(self, what: str, status: Any) -> DeviceError:
        self.module.hipGetLastError()  # Clears it, or PyTorch's next check would report it as its own.
        return super().failure(what, status)

    def count(self) -> int:
        return self._count

    def current(self) -> int:
        return int(self.call("GetDevice")) if self._count > 1 else 0

    def describe(self, index: int) -> Card:
        properties = self.call("GetDeviceProperties", index)
        model, architecture = (
            os.fsdecode(text).partition("\0")[0] for text in (properties.name, properties.gcnArchName)
        )
        return Card(model or architecture, architecture)

    def enter(self, index: int) -> object:
        if self._count == 1 or (previous := self.call("GetDevice")) == index:
            return None
        self.call("SetDevice", index)
        return previous

    def leave(self, previous: Any) -> None:
        self.call("SetDevice", previous)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        self.call("MemcpyAsync", destination, source, nbytes, self.module.hipMemcpyKind.hipMemcpyDefault, stream)

    def exchange_capture_mode(self, mode: int) -> int:
        # hip-python takes this call's argument for a result alone, and so cannot set it.
        ctypes.CDLL(str(self._library)).hipThreadExchangeStreamCaptureMode(ctypes.byref(held := ctypes.c_int(mode)))
        return held.value


_driver = functools.cache(_Hip)


def device_count() -> int:
    """0 without a GPU, ROCm or hip-python. `HipDevice(0)` says which is missing."""
    return count_devices(_driver)


def current_device() -> int:
    return _driver().current()


class HipDevice(GpuDevice):
    def __init__(self, index: int = 0) -> None:
        super().__init__(_driver(), index)
