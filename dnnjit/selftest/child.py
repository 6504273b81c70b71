"""The process that touches the device. It appends a line of JSON to a file for each thing that it finishes."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import dnnjit
from dnnjit._errors import Error
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.devices.gpu import GpuDevice
from dnnjit.runtime.handle import open_device
from dnnjit.selftest.checks import NEED_STREAMS, cases

_PACKAGES = ("numpy", "ml_dtypes", "hip-python", "cuda-bindings")
_SETTINGS = (
    "DNNJIT_CPU_ISA",
    "DNNJIT_NUM_THREADS",
    "DNNJIT_SIM_REVERSE",
    "HIPRTC_COMPILE_OPTIONS_APPEND",
    "HSA_OVERRIDE_GFX_VERSION",
)


def _driver_version(device: Device) -> dict[str, str]:
    with contextlib.suppress(Error):
        if isinstance(device, GpuDevice):
            return {"driver": str(device._driver.call("DriverGetVersion"))}
    return {}


def _describe(name: str | None) -> Iterator[dict[str, Any]]:
    try:
        (device := open_device(name)).require_execution()
        compiler = device.compiler.identity
    except Error as error:
        yield {"refusal": str(error)}
        return
    versions = {
        "dnnjit": dnnjit.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "compiler": compiler,
        **_driver_version(device),
        **{name: found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)},
    }
    yield {
        "device": device.name,
        "model": device.model,
        "architecture": device.architecture,
        "versions": versions,
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
        "not_applicable": [] if device.can_capture else list(NEED_STREAMS),
    }


def _check(device: str, check: str, every_variant: bool, places: list[int]) -> Iterator[dict[str, Any]]:
    opened, listed = open_device(device), cases(every_variant)[check]
    for case in (listed[at] for at in places):
        start, passed = time.perf_counter(), False
        try:
            detail, passed = case.run(opened), True
        except Error as error:
            detail = str(error)
        except Exception:
            detail = traceback.format_exc(-4)
        yield {"name": case.name, "passed": passed, "seconds": time.perf_counter() - start, "detail": detail}


if __name__ == "__main__":
    _path, _job, _arguments = sys.argv[1:]
    with open(_path, "w", buffering=1) as _answers:
        for _answer in (_describe if _job == "describe" else _check)(*json.loads(_arguments)):
            print(json.dumps(_answer), file=_answers)
