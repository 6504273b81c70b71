"""NVIDIA GPUs, through cuda-bindings and the driver API."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from dnnjit._errors import DeviceError
from dnnjit.runtime.devices.driver import Card, Driver, count_devices
from dnnjit.runtime.devices.gpu import GpuDevice
from dnnjit.toolchain import libraries


class _Cuda(Driver):
    kind, prefix, dlpack_type = "cuda", "cu", 2

    def __init__(self) -> None:
        try:
            ctypes.CDLL("libcuda.so.1")  # This fails far sooner than the bindings are imported.
            from cuda.bindings import driver
        except OSError as error:
            raise DeviceError(f"the cuda device needs NVIDIA's driver: {error}") from error
        except ImportError as error:
            raise DeviceError("the cuda device needs cuda-bindings: pip install 'dnnjit[cuda]'") from error
        self.module, self.names, self.capture_mode = driver, {}, driver.CUstreamCaptureMode
        self._contexts: dict[int, Any] = {}
        self.call("Init", 0)

    def count(self) -> int:
        return int(self.call("DeviceGetCount"))

    def current(self) -> int:
        return int(self.call("CtxGetDevice")) if int(self.call("CtxGetCurrent")) else 0

    def describe(self, index: int) -> Card:
        if (major := self.call("DriverGetVersion") // 1000) < (release := libraries.cuda_release()):
            remedy = "pip install 'dnnjit[cuda12]'" if major == 12 else "install a driver for CUDA 12 or later"
            raise DeviceError(f"NVIDIA's driver is for CUDA {major}, but cuda-bindings is for {release}: {remedy}")
        device, attributes = self.call("DeviceGet", index), self.module.CUdevice_attribute
        major, minor = (
            self.call("DeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
        )
        model = self.call("DeviceGetName", 256, device).partition(b"\0")[0].decode()
        return Card(model, f"sm_{major}{minor}")

    def enter(self, index: int) -> object:
        if index not in self._contexts:  # The primary context is the one that PyTorch and CuPy use.
            self._contexts[index] = self.call("DevicePrimaryCtxRetain", self.call("DeviceGet", index))
        if int(previous := self.call("CtxGetCurrent")) == int(self._contexts[index]):
            return None
        self.call("CtxSetCurrent", self._contexts[index])
        return previous

    def leave(self, previous: Any) -> None:
        self.call("CtxSetCurrent", previous)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        self.call("MemcpyAsync", destination, source, nbytes, stream)

    def exchange_capture_mode(self, mode: int) -> int:
        return int(self.call("ThreadExchangeStreamCaptureMode", self.capture_mode(mode)))

    def allow_scratch(self, function: object, nbytes: int) -> None:
        attribute = self.module.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("FuncSetAttribute", function, attribute, nbytes)


_driver = functools.cache(_Cuda)


def device_count() -> int:
    """0 without a GPU, its driver or cuda-bindings. `CudaDevice(0)` says which is missing."""
    return count_devices(_driver)


def current_device() -> int:
    return _driver().current()


class CudaDevice(GpuDevice):
    def __init__(self, index: int = 0) -> None:
        super().__init__(_driver(), index)
