"""`dnnjit doctor`: what was found, whether it works, and how to mend what is missing."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable

import dnnjit
from dnnjit import cache
from dnnjit._errors import Error
from dnnjit.cli.console import Status, counted, say, size
from dnnjit.graph.graph import Graph
from dnnjit.graph.verification import verify
from dnnjit.runtime.devices import cuda, hip
from dnnjit.runtime.handle import create_handle, open_device
from dnnjit.toolchain import libraries

_PROBE = 'extern "C" __global__ void probe(float* x) { *x = 1.0f; }'
_HOST_PROBE = 'extern "C" void probe(float* x) { *x = 1.0f; }'


def _processor() -> str:
    device = open_device("cpu")
    return f"{device.model}, {device.architecture}"


def _gpus(kind: str, count: int) -> str:
    # Opening the first of none gives the reason why there is none.
    devices = [open_device(f"{kind}:{index}") for index in range(max(count, 1))]
    return "; ".join(f"{device.name} is {device.model} ({device.architecture})" for device in devices)


def _host_compiler() -> str:
    compiler = open_device("cpu").compiler
    compiler.compile(_HOST_PROBE)
    return compiler.identity.rpartition(" (/")[0] or compiler.identity


def _gpu_compiler(architecture: str, library: Callable[[], object]) -> str:
    open_device(architecture).compiler.compile(_PROBE)
    return f"{library()}, which compiled for {architecture}"


def _store() -> str:
    store = cache.current_store()
    entries = counted(len(store.entries()), "entry", "entries")
    if not os.access(store.directory, os.W_OK):
        raise Error(f"{store.directory} cannot be written; set DNNJIT_CACHE_DIR to a folder that can")
    return f"{store.directory}: {entries}, {size(store.volume())} of {size(store.limit)}"


def _bundles() -> str:
    wanted, usable = cache.bundle_paths(), cache.current_bundles()
    if len(usable) < len(wanted):
        raise Error(
            f"{len(usable)} of the {len(wanted)} in DNNJIT_BUNDLE can be used; `dnnjit warm --bundle` makes one"
        )
    return "; ".join(bundle.name for bundle in usable)


def _default_device() -> str:
    g = Graph(handle=(handle := create_handle()))
    g.relu(g.conv_fprop(g.tensor([1, 8, 8, 8]), g.tensor([8, 8, 3, 3]), padding=1)).set_output(True)
    if not handle.device.can_execute:
        g.build()
        return f"{handle.device.name} built a fused convolution; it is an architecture, and cannot execute"
    if not (verdict := verify(g)):
        raise Error(f"{handle.device.name} gave a wrong result: {verdict}")
    return f"{handle.device.name} built, ran and verified a fused convolution"


def doctor() -> Status:
    """Fails only for what this machine needs: a GPU or its compiler may be absent."""
    say(f"dnnjit {dnnjit.__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("cpu", _processor, True),
        ("AMD GPU", lambda: _gpus("hip", hip.device_count()), False),
        ("NVIDIA GPU", lambda: _gpus("cuda", cuda.device_count()), False),
        ("C++", _host_compiler, False),
        ("hiprtc", lambda: _gpu_compiler("gfx90a", lambda: libraries.rocm_library("hiprtc")), False),
        ("NVRTC", lambda: _gpu_compiler("sm_80", libraries.nvrtc_library), False),
        ("cache", _store, True),
        *[("bundles", _bundles, True)] * ("DNNJIT_BUNDLE" in os.environ),
        ("default", _default_device, True),
    ]
    failed = False
    for label, check, is_needed in checks:
        try:
            say(f"{label:<11} ok       {check()}")
        except Error as error:
            say(f"{label:<11} {'FAILED' if is_needed else 'missing':<8} {error}")
            failed = failed or is_needed
    for name in sorted(os.environ):
        if name.startswith("DNNJIT_") or name in ("CXX", "ROCM_PATH"):
            say(f"{name}={os.environ[name]}")
    return Status.of(failed=failed)
