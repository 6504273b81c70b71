"""Stand-ins for libamdhip64 and libcuda, which the vendors' real bindings load.

The library that `build` makes only forwards each call to a `StandIn`. That one checks what a driver would take on
trust, and runs kernels in the simulator. Work waits in its stream until that is synchronised, as on a card.
"""

import ctypes
import itertools
import struct
import traceback

from dnnjit.cache import binary_for
from dnnjit.runtime.devices.base import Call, Extent
from dnnjit.runtime.devices.sim import SimDevice
from dnnjit.toolchain import code_objects
from dnnjit.toolchain.cxx import CxxCompiler

# A method's name -> its symbol in HIP and in CUDA.
SYMBOLS = {
    "succeed": ("hipGetLastError", "cuInit"),
    "count": ("hipGetDeviceCount", "cuDeviceGetCount"),
    "properties": ("hipGetDevicePropertiesR0600", None),
    "get_device": (None, "cuDeviceGet"),
    "attribute": (None, "cuDeviceGetAttribute"),
    "model": (None, "cuDeviceGetName"),
    "retain_context": (None, "cuDevicePrimaryCtxRetain"),
    "get_current": ("hipGetDevice", "cuCtxGetCurrent"),
    "set_current": ("hipSetDevice", "cuCtxSetCurrent"),
    "allocate": ("hipMalloc", "cuMemAlloc"),
    "pin": ("hipHostMalloc", "cuMemHostAlloc"),
    "free": ("hipFree", "cuMemFree"),
    "copy": ("hipMemcpyAsync", "cuMemcpyAsync"),
    "load": ("hipModuleLoadData", "cuModuleLoadData"),
    "get_function": ("hipModuleGetFunction", "cuModuleGetFunction"),
    "unload": ("hipModuleUnload hipGraphExecDestroy", "cuModuleUnload cuGraphExecDestroy"),
    "destroy": ("hipEventDestroy hipStreamDestroy hipGraphDestroy", "cuEventDestroy cuStreamDestroy cuGraphDestroy"),
    "launch": ("hipModuleLaunchKernel", "cuLaunchKernel"),
    "synchronize": ("hipStreamSynchronize", "cuStreamSynchronize"),
    "synchronize_all": ("hipDeviceSynchronize hipEventSynchronize", "cuCtxSynchronize cuEventSynchronize"),
    "create_event": ("hipEventCreateWithFlags", "cuEventCreate"),
    "record": ("hipEventRecord", "cuEventRecord"),
    "version": (None, "cuDriverGetVersion"),
    "current_card": (None, "cuCtxGetDevice"),
    "create_stream": ("hipStreamCreateWithFlags", "cuStreamCreate"),
    "wait": ("hipStreamWaitEvent", "cuStreamWaitEvent"),
    "exchange_mode": ("hipThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode"),
    "begin_capture": ("hipStreamBeginCapture", "cuStreamBeginCapture"),
    "is_capturing": ("hipStreamIsCapturing", "cuStreamIsCapturing"),
    "end_capture": ("hipStreamEndCapture", "cuStreamEndCapture"),
    "instantiate": ("hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags"),
    "replay": ("hipGraphLaunch", "cuGraphLaunch"),
    "elapsed": ("hipEventElapsedTime", "cuEventElapsedTime"),
}
INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE, NOT_FOUND = 1, 2, 200, 500  # The vendors agree on these.
RELAXED = 2  # the capture mode in which a thread may allocate
BREAK_A_CAPTURE = {"free", "load", "unload", "synchronize", "synchronize_all"}
CAPACITY = 1 << 30
CONTEXT = 0x1000  # plus the card's number

LIBRARY = """
#include <string.h>
extern "C" {
int (*stand_in)(const char* method, const long* arguments);
#define FORWARD(symbol, method) \\
  int symbol(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k) { \\
    long arguments[] = {a, b, c, d, e, f, g, h, i, j, k}; \\
    return stand_in(#method, arguments); \\
  }
%s
int cuGetProcAddress_v2(const char* name, void** function, int, long, int*) {
  *function = nullptr;
#define FIND(symbol) if (!strcmp(name, #symbol)) *function = (void*)symbol;
%s
  return 0;
}
}
"""


def build(kind, folder):
    symbols = {s: method for method, pair in SYMBOLS.items() for s in (pair[kind == "cuda"] or "").split()}
    source = LIBRARY % (
        "\n".join(f"FORWARD({symbol}, {method})" for symbol, method in symbols.items()),
        "\n".join(f"FIND({symbol})" for symbol in symbols),
    )
    path = folder / ("libcuda.so.1" if kind == "cuda" else "libamdhip64.so")
    path.write_bytes(binary_for(CxxCompiler([f"-Wl,-soname,{path.name}"]), source))
    return path


def put(address, layout, *values):
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def low(number):
    """A 32-bit argument, whose register's upper half is undefined."""
    return number & 0xFFFFFFFF


class StandIn:
    """Two cards. `sources` maps a binary to its source, and `problems` collects each rule that was broken."""

    def __init__(self, path, architecture):
        self.architecture, self.is_hip = architecture, architecture.startswith("gfx")
        self.simulator = SimDevice(architecture)
        self.sources, self.problems, self.launches = {}, [], []
        self.memory, self.objects, self.pending = {}, {}, []
        self.calls, self.captures, self.mode, self.release = [], {}, 0, 13
        self.current = 0  # HIP's card, or CUDA's context
        self.handles = itertools.count(0x100)
        self.callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ulong))(self.dispatch)
        self.library = ctypes.CDLL(str(path))
        ctypes.c_void_p.in_dll(self.library, "stand_in").value = ctypes.cast(self.callback, ctypes.c_void_p).value

    def dispatch(self, name, arguments):
        try:
            self.calls.append(name := name.decode())
            is_unsafe = name in BREAK_A_CAPTURE or (name in ("allocate", "pin") and self.mode != RELAXED)
            assert not (self.captures and is_unsafe), f"{name} during a capture"
            method = getattr(self, name)
            return method(*arguments[: method.__code__.co_argcount - 1]) or 0
        except Exception:
            self.problems.append(traceback.format_exc())
            return INVALID_VALUE

    @property
    def card(self):
        assert self.is_hip or self.current, "no context is current"
        return self.current if self.is_hip else self.current - CONTEXT

    def new(self, out, thing):
        self.objects[handle := next(self.handles)] = thing
        put(out, "Q", handle)

    def succeed(self):
        pass

    def count(self, out):
        put(out, "i", 2)

    def properties(self, out, index):
        put(out, "256s904x256s", b"Stand-in %d" % low(index), f"{self.architecture}:sramecc+:xnack-".encode())

    def get_device(self, out, index):
        put(out, "i", low(index))

    def attribute(self, out, attribute):
        major, minor = divmod(int(self.architecture[3:]), 10)
        put(out, "i", {75: major, 76: minor}[low(attribute)])

    def model(self, out, _, index):
        put(out, "16s", b"Stand-in %d" % low(index))

    def retain_context(self, out, index):
        put(out, "Q", CONTEXT + low(index))

    def get_current(self, out):
        put(out, "i" if self.is_hip else "Q", self.current)

    def set_current(self, current):
        self.current = low(current)

    def allocate(self, out, nbytes):
        if nbytes > CAPACITY:
            return OUT_OF_MEMORY
        memory = self.simulator.allocate(nbytes)
        self.memory[memory.address] = (nbytes, self.card, memory)
        put(out, "Q", memory.address)

    def pin(self, out, nbytes, flags):
        assert low(flags) & 2, "the memory is not mapped for the card"
        return self.allocate(out, nbytes)

    def free(self, address):
        assert not self.pending, "memory was freed while work was pending"
        del self.memory[address]

    def room_at(self, address):
        """The bytes from here to the end of an allocation on the current card."""
        for start, (nbytes, card, _) in self.memory.items():
            if start <= address < start + nbytes:
                assert card == self.card, f"{address:#x} is on another card"
                return start + nbytes - address
        return None

    def copy(self, destination, source, nbytes, fourth, fifth):
        assert not self.is_hip or low(fourth) == 4, "the direction is not hipMemcpyDefault"
        assert all((self.room_at(address) or nbytes) >= nbytes for address in (destination, source)), "a copy overruns"
        self.queue(fifth if self.is_hip else fourth, lambda: ctypes.memmove(destination, source, nbytes))

    def queue(self, stream, work):
        self.captures.get(stream, self.pending).append((stream, work))

    def load(self, out, image):
        if ctypes.string_at(image, 4) != b"\x7fELF":
            return INVALID_IMAGE
        # An image has no stated length. These end with their tables of sections or of segments.
        segments, sections, segment, segment_count, section, section_count = struct.unpack(
            "<32xQQ6x4H", ctypes.string_at(image, 62)
        )
        size = max(segments + segment * segment_count, sections + section * section_count)
        self.new(out, (ctypes.string_at(image, size), self.card))

    def get_function(self, out, module, name):
        binary, name = self.objects[module][0], ctypes.string_at(name)
        if b"\0" + name + b"\0" not in binary:
            return NOT_FOUND
        code = code_objects.read(binary, name.decode())
        assert not self.is_hip or code.architecture == self.architecture
        self.new(out, (module, code))

    def unload(self, handle):
        assert not self.pending, "something was unloaded while work was pending"
        del self.objects[handle]

    def destroy(self, handle):
        del self.objects[handle]

    def launch(self, function, gx, gy, gz, bx, by, bz, scratch, stream, parameters, extra):
        module, code = self.objects[function]
        binary, card = self.objects[module]
        grid, block = (low(gx), low(gy), low(gz)), (low(bx), low(by), low(bz))
        assert card == self.card, "the module is on another card"
        assert not extra and not low(scratch) and min(grid) > 0
        assert block[0] * block[1] * block[2] <= code.max_threads, "the block is past the kernel's launch bounds"
        given = [(ctypes.c_uint64.from_address(parameters + 8 * at).value, x) for at, x in enumerate(code.parameters)]
        if given and given[0][1].size > 8:  # a table of slots
            ((start, table),) = given
            given = [(start + at, code_objects.Parameter(at, 8, None)) for at in range(0, table.size, 8)]
        slots, extents = (ctypes.c_uint64 * len(given))(), []
        for position, (pointer, parameter) in enumerate(given):
            slots[position] = int.from_bytes(ctypes.string_at(pointer, parameter.size), "little")
            whole = ctypes.c_int64.from_address(pointer).value
            assert whole >> 8 * parameter.size in (0, -1), f"argument {position} is too big for its parameter"
            room = self.room_at(slots[position])
            assert parameter.is_pointer in (None, bool(room)), f"argument {position} is {whole:#x} for {parameter}"
            extents.append(Extent(room, True) if room else None)
        source = next(source for known, source in self.sources.items() if known.startswith(binary))
        simulated = self.simulator.load(binary_for(self.simulator.compiler, source), code.name)
        run = self.simulator.prepare([Call(simulated, grid, block, 0, 0, tuple(extents))], slots)
        self.launches.append((code.name, stream))
        self.queue(stream, lambda: run(0))

    def synchronize(self, stream):
        due = [work for its_stream, work in self.pending if its_stream == stream]
        self.pending = [entry for entry in self.pending if entry[0] != stream]
        for work in due:
            work()

    def synchronize_all(self):
        while self.pending:
            self.synchronize(self.pending[0][0])

    def version(self, out):
        put(out, "i", 1000 * self.release)

    def current_card(self, out):
        put(out, "i", self.card)

    def create_stream(self, out):
        self.new(out, None)

    def create_event(self, out):
        self.new(out, {})

    def record(self, event, stream):
        self.objects[event].update(stream=stream, launches=len(self.launches))

    def elapsed(self, out, start, stop):
        # A quarter of a second for each launch.
        put(out, "f", 250 * (self.objects[stop]["launches"] - self.objects[start]["launches"]))

    def wait(self, stream, event):
        other = self.objects[event]["stream"]
        self.queue(stream, lambda: self.synchronize(other))

    def exchange_mode(self, mode):
        held = ctypes.c_int.from_address(mode)
        self.mode, held.value = held.value, self.mode

    def begin_capture(self, stream):
        assert stream and stream not in self.captures
        self.captures[stream] = []

    def is_capturing(self, stream, out):
        put(out, "i", stream in self.captures)

    def end_capture(self, stream, out):
        self.new(out, self.captures.pop(stream))

    def instantiate(self, out, graph):
        self.new(out, self.objects[graph])

    def replay(self, graph, stream):
        assert stream not in self.captures, "a graph was launched into a capture"
        self.pending += [(stream, work) for _, work in self.objects[graph]]
