"""Small graphs, a device with memory of its own, and fresh processes."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np

import dnnjit
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.devices.cpu import HostMemory
from dnnjit.runtime.handle import Handle, open_device

ROOT = Path(__file__).parents[2]
DIMS = (2, 8, 4, 4)


def integers(*dims, seed=0):
    """Their sums and products are exact in float32."""
    return np.random.default_rng(seed).integers(-3, 4, dims).astype(np.float32)


def nans(*dims):
    return np.full(dims, np.nan, np.float32)


def new_graph(device="cpu", **keywords):
    handle = device if isinstance(device, Handle) else dnnjit.create_handle(device)
    return dnnjit.Graph(io_data_type=dnnjit.data_type.FLOAT, handle=handle, **keywords)


def add_relu(device="cpu", dims=DIMS, y_stride=None, **keywords):
    """y = relu(a + b)"""
    g = new_graph(device, **keywords)
    y = g.relu(g.add(g.tensor(dims, name="a"), g.tensor(dims, name="b")).set_name("sum")).set_output(True).set_name("y")
    if y_stride:
        y.set_stride(y_stride)
    return g


def product(device, dtype=dnnjit.data_type.HALF, depth=64):
    g = new_graph(device).set_io_data_type(dtype)
    g.matmul(g.tensor([32, depth]), g.tensor([depth, 32])).set_output(True)
    return g


def two_products(device="cpu", rows=6, **keywords):
    """y = relu(x @ (w * 2)) @ w, which needs a workspace and has work that depends only on w."""
    g = new_graph(device, **keywords)
    x, w = g.tensor([rows, 16], name="x"), g.tensor([16, 16], name="w")
    g.matmul(g.relu(g.matmul(x, g.mul(w, 2.0))), w).set_output(True).set_name("y")
    return g


def two_products_of(x, w):
    return np.maximum(x @ (w * 2), 0) @ w


def run_two_products(g, seed=0):
    rows = g.find_tensor("x").get_dim()[0]
    x, w, y = integers(rows, 16, seed=seed), integers(16, 16, seed=seed + 1), nans(rows, 16)
    g.execute({"x": x, "w": w, "y": y})
    np.testing.assert_array_equal(y, two_products_of(x, w))


def run_add_relu(g):
    dims = g.find_tensor("a").get_dim()
    a, b, y = integers(*dims), integers(*dims, seed=1), nans(*dims)
    g.execute({"a": a, "b": b, "y": y})
    np.testing.assert_array_equal(y, np.maximum(a + b, 0))


def compiles():
    return dnnjit.cache_info().compiles


def resources():
    gc.collect()
    with open("/proc/self/maps") as maps:
        libraries = sum("memfd" in line for line in maps)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), threading.active_count(), libraries


class Remote(Device):
    """Runs the cpu's kernels as a GPU would: on memory that it allocated, and only once it is synchronised."""

    name, model, dlpack = "hip:0", "remote", (10, 0)

    def __init__(self):
        self.cpu, self.allocations, self.queued, self.calls = open_device("cpu"), [], [], []

    architecture = "remote"
    target = property(lambda self: self.cpu.target)
    compiler = property(lambda self: self.cpu.compiler)

    def load(self, binary, name):
        return self.cpu.load(binary, name)

    def prepare(self, calls, slots):
        def run(stream):
            held = type(slots).from_buffer_copy(slots)
            for call in calls:
                for address, extent in zip(held[call.first_slot :], call.arguments):
                    if extent:
                        assert address % 16 == 0
                        assert any(m.address <= address <= m.address + n - extent.nbytes for m, n in self.allocations)
            self.calls.append(("launch", stream, len(calls)))
            self.queued.append((stream, lambda: self.cpu.prepare(calls, held)(0)))

        return run

    def allocate(self, nbytes):
        self.calls.append(("allocate", nbytes))
        self.allocations.append((memory := HostMemory(nbytes), nbytes))
        memory.bytes[:] = 0xFF
        return memory

    def copy(self, destination, source, nbytes, stream):
        self.calls.append(("copy", stream))
        self.queued.append((stream, lambda: ctypes.memmove(destination, source, nbytes)))

    def synchronize(self, stream):
        self.calls.append(("synchronize", stream))
        for on, work in self.queued:
            if on == stream:
                work()
        self.queued = [(on, work) for on, work in self.queued if on != stream]

    def time(self, work, stream):
        return self.cpu.time(lambda: (work(), self.synchronize(stream)), stream)


def start(script, **environment):
    """A new process, which has this module's names."""
    text = "from tests.runtime.helpers import *\n" + textwrap.dedent(script)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(x) for name, x in environment.items()}}
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", text]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, warnings=0):
    """What it printed. It must succeed, with just so many warnings."""
    try:
        printed, complaints = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, complaints
    assert complaints.count("RuntimeWarning") == warnings, complaints
    return printed.strip()


def in_new_process(script, warnings=0, **environment):
    return finish(start(script, **environment), warnings)
