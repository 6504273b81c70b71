"""What each check does on a device. A case raises Error if it finds a fault, and otherwise says what ran."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnjit import cache
from dnnjit._errors import Error
from dnnjit.graph.graph import Graph
from dnnjit.graph.verification import Trial, uploaded
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.devices.sim import SimDevice
from dnnjit.runtime.handle import Handle, set_stream
from dnnjit.selftest.samples import SPLIT_CONVOLUTION, Sample, families
from dnnjit.toolchain.sim_compiler import runtime_library

NEED_STREAMS = ("streams", "capture")


class Case(NamedTuple):
    name: str
    run: Callable[[Device], str]
    starts_process: bool = False  # it must inherit nothing in memory from the cases before it


def _judge(trial: Trial) -> None:
    if not (verdict := trial.check()).ok:
        raise Error(str(verdict))


def _weights(trial: Trial) -> list[Any]:
    return list(trial.inputs)[1:]


def _verify(graph: Graph, binds: bool = False) -> str:
    trial = Trial(graph)
    graph.build()
    schedules = "; ".join(dict.fromkeys(kernel.schedule for kernel in graph.kernels))
    pack = trial.pack
    try:
        execute = graph.bind({tensor: pack.pop(tensor) for tensor in _weights(trial)}) if binds else graph.execute
        execute(pack)
        _judge(trial)
    except Error as error:
        raise Error(f"{error} [{schedules}]") from error
    return schedules


def _sample(sample: Sample, device: Device) -> str:
    return _verify(sample.graph(Handle(device)), sample.binds)


class _Lane:
    """A stream of its own, with a graph's tensors in device memory."""

    def __init__(self, device: Device, graph: Graph, seed: int) -> None:
        self.stream, self.handle = device.create_stream(), Handle(device)
        set_stream(self.handle, self.stream.handle)
        self.trial = Trial(graph, seed=seed)
        self.pack = uploaded(self.trial.pack, self.handle)

    def upload(self) -> None:
        """The trial's inputs, and NaN in the outputs."""
        self.trial.reset()
        uploaded(self.trial.pack, self.handle, into=self.pack)

    def download(self) -> Trial:
        """Waits for this stream alone."""
        for tensor, array in self.trial.outputs.items():
            self.pack[tensor].mark_device_modified()
            array[...] = self.pack[tensor].host()
        return self.trial


def _two_streams(device: Device) -> str:
    graph = SPLIT_CONVOLUTION.graph(Handle(device))
    lanes = [_Lane(device, graph, seed) for seed in (1, 2)]
    for lane in lanes * 3:
        graph.execute(lane.pack, handle=lane.handle)
    for lane in lanes:
        _judge(lane.download())
    return "one graph took turns on two streams"


def _events(device: Device) -> str:
    graph = SPLIT_CONVOLUTION.graph(Handle(device))
    lane = _Lane(device, graph, 3)
    launch = partial(graph.execute, lane.pack, handle=lane.handle)
    launch()
    lane.upload()
    seconds = device.time(launch, lane.stream.handle)
    _judge(lane.download())
    if not seconds > 0:
        raise Error(f"the events around a launch were {seconds} s apart")
    return f"a small convolution took {seconds * 1e6:,.0f} us"


def _capture(binds: bool, device: Device) -> str:
    sample = replace(SPLIT_CONVOLUTION, channels="first") if binds else SPLIT_CONVOLUTION  # which prepares its weights
    graph = sample.graph(Handle(device))
    lane = _Lane(device, graph, 4)
    pack = dict(lane.pack)
    execute = graph.bind({tensor: pack.pop(tensor) for tensor in _weights(lane.trial)}) if binds else graph.execute
    execute(pack)  # on the default stream, so the capture is this stream's first use
    device.synchronize(0)
    lane.upload()
    replay = device.capture(lambda: execute(pack, handle=lane.handle), lane.stream.handle)
    device.synchronize(0)
    if any((array == array).any() for array in lane.download().outputs.values()):
        raise Error("a kernel ran during the capture, instead of being recorded")
    kept = {tensor: lane.trial.inputs[tensor] for tensor in _weights(lane.trial) if binds}
    for seed in (5, 6):
        lane.trial = Trial(graph, seed=seed, given=kept)
        lane.upload()
        replay(lane.stream.handle)
        _judge(lane.download())
    return "replayed twice, on new data"


def _cached(device: Device, folder: str, *, compiles: bool) -> Graph:
    """Verifies a graph with the cache in a folder inside the run's own."""
    if isinstance(device, SimDevice):
        runtime_library()  # it stands for the driver, which no bundle holds
    os.environ["DNNJIT_CACHE_DIR"] = str(Path(os.environ["DNNJIT_CACHE_DIR"], folder))
    before = cache.cache_info().compiles
    _verify(graph := families()["maps"][0].graph(Handle(device)))
    if ((counts := cache.cache_info()).compiles > before) != compiles:
        raise Error(f"{'something' if compiles else 'nothing'} should have been compiled, but it saw {counts}")
    return graph


def _bundle() -> Path:
    return Path(os.environ["DNNJIT_CACHE_DIR"], "checked.bundle")


def _fills_cache(device: Device) -> str:
    bundle = _bundle()
    cache.write_bundle(bundle, _cached(device, "filled", compiles=True)._warm())
    return str(cache.cache_info())


def _reads_cache(device: Device) -> str:
    _cached(device, "filled", compiles=False)
    return str(cache.cache_info())


def _reads_bundle(device: Device) -> str:
    os.environ["DNNJIT_BUNDLE"] = str(_bundle())
    _cached(device, "empty", compiles=False)
    return str(cache.cache_info())


def cases(every_variant: bool) -> dict[str, list[Case]]:
    """Of every check, by its name."""
    kernels = {
        family: [Case(sample.name, partial(_sample, sample)) for sample in samples]
        for family, samples in families(every_variant=every_variant).items()
    }
    return kernels | {
        "streams": [Case("two streams", _two_streams), Case("events", _events)],
        "capture": [Case("execute", partial(_capture, False)), Case("bound weights", partial(_capture, True))],
        "cache": [
            Case("an empty cache", _fills_cache),
            Case("a second process", _reads_cache, starts_process=True),
            Case("a bundle", _reads_bundle, starts_process=True),
        ],
    }


def check_names() -> list[str]:
    return list(cases(every_variant=False))
