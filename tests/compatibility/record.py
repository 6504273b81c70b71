"""Writes the samples. They stand for what users already have, so they are never written again by later code.

They are commit c222a72's. From a checkout of that commit, on x86-64: `PYTHONPATH=. python THIS_FILE`
"""

import contextlib
import enum
import importlib
import inspect
import json
import lzma
import math
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import typer

import dnnjit
from dnnjit import cache, ops
from dnnjit.cli import main
from dnnjit.cli.app import app
from dnnjit.interop.miopen import problems
from tests import catalogue, networks
from tests.cache.compilers import Stub
from tests.random_graphs import grow

SAMPLES = Path(__file__).with_name("samples")
FLOAT, HALF = dnnjit.data_type.FLOAT, dnnjit.data_type.HALF
KEYED_FOR = ("cpu", "sim:gfx942")  # their variants differ

# None stands for a module's __all__.
MODULES = {
    "dnnjit": None,
    "dnnjit.ops": None,
    "dnnjit.hipdnn": None,
    "dnnjit.cudnn": None,
    "dnnjit.reference": None,
    "dnnjit.interop.miopen": None,
    "dnnjit.interop.torch_backend": None,
    "dnnjit.runtime.sim": ["simulation"],
    "dnnjit.graph.verification": ["Trial", "Verdict", "verify"],
    "dnnjit.cli": ["main"],
}
DRIVER_LINES = (
    "convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -b 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC",
    "conv -n 2 -c 8 -H 9 -W 9 -k 4 -u 2 -v 2 -m trans",
    "convint8 -n 2 -c 16 -H 8 -W 8 -k 16 -F 1",
    "bnormfp16 -n 4 -c 8 -H 6 -W 6 -m 1 -F 1 -s 1 -r 1",
    "bnorm -n 4 -c 8 -H 6 -W 6 -m 1 -F 0 -b 1",
    "pool -n 2 -c 4 -H 8 -W 8 -m avg",
    "activ -n 2 -c 3 -H 4 -W 4 -m 9",
)


def block(g, batch=2, side=6):
    """It has a weight that is prepared, a temporary, a number passed by value and, if dynamic, divisions by sizes."""
    x, w = g.tensor([batch, 4, side, side], name="x"), g.tensor([8, 4, 3, 3], name="w")
    y = g.relu(g.mul(g.conv_fprop(x, w, padding=1), g.tensor([1], None, FLOAT, is_pass_by_value=True, name="gain")))
    g.resample(y, "maxpool", 2, 2).set_output(True).set_name("y")
    return g


def corners(g):
    """What only JSON's extensions can say, strides with gaps, and a small alignment."""
    x, scale = g.tensor([2, 3, 8], [64, 16, 1], alignment=4), g.tensor([1, 3, 1])
    for y in (
        g.relu(x, lower_clip=-math.inf),
        g.add(g.max(x, -math.inf), math.nan),
        g.layernorm("inference", x, scale, 0)[0],
        *g.batchnorm_backward(x, x, scale, epsilon=0.5),
        g.add(g.tensor([4, 5], data_type=dnnjit.data_type.INT64), 2**62 + 1),
    ):
        y.set_output(True)
    return g


def product(g, a, b):
    g.gelu(g.matmul(g.tensor(a), g.tensor(b))).set_output(True)
    return g


def filled(g, fill, *arguments, **keywords):
    fill(g, *arguments, **keywords)
    return g


def traced(function, *shapes, dtype=np.float32):
    """The graph that `@jit` makes of a call, as DNNJIT_LOG_GRAPH_DIR gets it."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, DNNJIT_LOG_GRAPH_DIR=folder, DNNJIT_NO_COMPILE="1", DNNJIT_DEVICE="cpu"),
    ):
        with contextlib.suppress(dnnjit.CompileError):
            dnnjit.jit(function)(*(np.ones(shape, dtype) for shape in shapes))
        (path,) = Path(folder).iterdir()
        return dnnjit.Graph.from_json(path.read_text())


def programs():
    """Graphs as programs make them, each by its name."""
    new = dnnjit.Graph
    for name in catalogue.GRAPHS:
        yield f"{name} first", catalogue.fill(new(), name)
        yield f"{name} last", catalogue.fill(new("", HALF), name, "last")
    yield "conversions", filled(new(), catalogue.conversions)
    yield "resnet50", filled(new("", HALF), networks.resnet50, 2, 64, 8, (2, 1))
    yield "resnet18_step", filled(new("", HALF), networks.resnet18_step, 2, 64, 8, (1, 1))
    yield "corners", corners(new())
    for sizes in ((1, 6), (2, 6), (2, 16), (8, 50), (8, 64), (64, 2048)):
        yield f"block {sizes}", block(new(), *sizes)
    for shapes in (([6, 16], [16, 8]), ([2, 6, 16], [16, 8]), ([2, 6, 6], [2, 6, 6]), ([2, 4, 6, 8], [2, 4, 8, 6])):
        yield f"product {shapes}", product(new(), *shapes)
    for line in DRIVER_LINES:
        for problem in problems(f"MIOpenDriver {line}"):
            yield f"{line}: {problem.direction}", problem.graph
    images = (2, 4, 6, 6), (8, 4, 3, 3), (1, 8, 1, 1)
    yield "jit layer", traced(lambda x, w, b: ops.relu(ops.conv_fprop(x, w, padding=1) + b), *images)
    yield "jit operators", traced(lambda a, b: (1 - a @ b / 3) * 0.5, (6, 16), (16, 8), dtype=np.float16)


def random_graphs():
    for seed in range(60):
        yield f"random {seed}", filled(dnnjit.Graph(), grow, seed, mixed_types=seed % 4 == 0)


def described(g):
    """Its JSON, its hash, and for dynamic shapes the keys of its plans in a bundle, with the sizes that they take."""
    plans = {}
    for device in KEYED_FOR:
        again = dnnjit.Graph.from_json(g.to_json(), dnnjit.create_handle(device), is_dynamic_shape_enabled=True)
        provider = again._planner()[0]
        key = provider._bundle_key("plan", "PLATFORM", provider.variant, "default")
        plans[device] = {"key": key, "sizes": provider.family.sizes(provider.variant)}
    return {"json": g.to_json(), "key": g.key(), "dynamic": plans}


def parameters(function):
    """Each one's name and kind, and its default if it has one."""
    try:
        listed = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    listed = [p for p in listed if p.name != "keyword"]  # how hipDNN's getters held their field, and no argument
    return [[p.name, p.kind.name, *([] if p.default is p.empty else [plain(p.default)])] for p in listed]


def plain(default):
    if isinstance(default, enum.Enum):
        return default.name
    return "..." if " at 0x" in repr(default) else repr(default)


def entries(path, thing):
    """A public thing, and the public members that dnnjit gave it."""
    if not inspect.isclass(thing):
        yield path, parameters(thing) if inspect.isroutine(thing) else None
    elif issubclass(thing, enum.Enum):
        yield from ((f"{path}.{name}", None) for name in thing.__members__)
    else:
        yield path, parameters(thing)
        own = {name for base in thing.__mro__ if base.__module__.startswith("dnnjit") for name in vars(base)}
        for name in sorted(name for name in own if not name.startswith("_")):
            yield from entries(f"{path}.{name}", getattr(thing, name))


def commands(command=None, path="dnnjit"):
    """Each command's flags and arguments, with their defaults."""
    command = command or typer.main.get_command(app)
    yield path, {flag: plain(p.default) for p in command.params for flag in (*p.opts, *p.secondary_opts)}
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def surface():
    names = {}
    for path, listed in MODULES.items():
        module = importlib.import_module(path)
        names[path] = dict(entry for name in listed or module.__all__ for entry in entries(name, getattr(module, name)))
    return {"names": names, "commands": dict(commands())}


def write(name, data):
    (SAMPLES / name).write_bytes(lzma.compress(data) if name.endswith(".xz") else data)


def write_json(name, data):
    write(name, json.dumps(data, indent=1).encode())


def on(device, **keywords):
    return dnnjit.Graph("block", FLOAT, handle=dnnjit.create_handle(device), **keywords)


def tuned(g):
    """Tuning's winner would depend on the clock, so another plan than the default is declared to have won."""
    g.build_plan_at_index(2)
    g._planner()[0].remember(g._plan())
    return g


def record():
    write_json("surface.json.xz", surface())
    write_json("graphs.json.xz", {name: described(g) for name, g in (*programs(), *random_graphs())})

    cache.binary_for(Stub(nbytes=64), "a kernel")
    write("block.serialized", tuned(block(on("cpu"))).serialize())
    write("cache.db.xz", Path("cache/v1/cache.db").read_bytes())

    os.environ["DNNJIT_CACHE_DIR"] = str(Path("another cache").absolute())
    tuned(block(on("sim:gfx942")))
    bundled = block(on("gfx942"))._warm()
    for device in KEYED_FOR:
        bundled |= block(on(device))._warm() | block(on(device, is_dynamic_shape_enabled=True), side=10)._warm()
    write("block.bundle", cache.pack_bundle({key: bundled[key] for key in bundled if "code/sim" not in key}))

    Path("block.json").write_text(block(on("cpu")).to_json())
    assert main(["inspect", "block.json", "--arch", "gfx942", "--dump", "dump"]) == 0
    write("launches.json", Path("dump/launches.json").read_bytes())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(DNNJIT_CACHE_DIR=f"{scratch}/cache", DNNJIT_CPU_ISA="baseline", DNNJIT_NUM_THREADS="2")
        record()
