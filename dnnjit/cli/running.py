"""Running one graph on seeded data, to check it and to time it."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from typing import Any

from dnnjit._errors import DeviceError
from dnnjit._spec import GraphSpec, Role
from dnnjit.cli.console import size
from dnnjit.cli.sampling import BUDGET, LONG_SUM, SampledTrial, longest_sum
from dnnjit.graph.enums import NumericalNote
from dnnjit.graph.graph import Graph
from dnnjit.graph.tuning import autotune
from dnnjit.graph.verification import Verdict, uploaded
from dnnjit.profiling.peaks import copies_to_defeat_cache, timings
from dnnjit.profiling.report import profile
from dnnjit.profiling.table import KernelRow
from dnnjit.runtime.arrays import HOST


def traffic(spec: GraphSpec, roles: tuple[Role, ...] = (Role.INPUT, Role.OUTPUT)) -> int:
    """The bytes of the tensors in these roles, each counted once."""
    tensors = (tensor for tensor in spec.tensors if tensor.role in roles)
    return sum(min(tensor.nbytes, math.prod(tensor.dims) * tensor.dtype.itemsize) for tensor in tensors)


class Run:
    """With `binds_weights`, the weights of convolutions are prepared once, as they would be for inference."""

    def __init__(
        self, graph: Graph, *, binds_weights: bool = False, checks_all: bool = False, tunes: bool = False
    ) -> None:
        self._graph, self.device = graph, graph._handle_in_use().device
        resolved = graph._resolved()
        self.spec = resolved.spec
        needed = sum(tensor.nbytes for tensor in self.spec.tensors if tensor.role is not Role.VIRTUAL)
        if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) / 2:
            raise DeviceError(f"its tensors take {size(needed)}, more than half of this machine's {size(memory)}")
        graph.build()
        self._budget = math.inf if checks_all else BUDGET
        self.trial = SampledTrial(graph, self._budget)
        if tunes:
            autotune(graph, self.trial)
            self.trial.reset()
        self._pack = self.trial.pack
        self._execute: Callable[[Any], None] = graph.execute
        weights = {node.inputs[1] for node in self.spec.nodes if node.op in ("conv_fprop", "conv_dgrad")}
        constants = [t for at, t in enumerate(resolved.tensors) if at in weights and resolved[t].role is Role.INPUT]
        if binds_weights and constants:
            self._execute = graph.bind({tensor: self._pack.pop(tensor) for tensor in constants})

    def check(self) -> Verdict:
        self.trial.prepare(is_timed=False)
        self._execute(self._pack)
        verdict = self.trial.check()
        rounds_integers = NumericalNote.WINOGRAD in self._graph.get_numerical_notes()
        if not verdict.is_wrong and longest_sum(self.spec) >= LONG_SUM and not rounds_integers:
            # Small integers add up without rounding.
            verdict = self._confirmed(verdict, SampledTrial(self._graph, self._budget, integers=True))
        if verdict.is_inconclusive and any(array.size >= LONG_SUM for array in self.trial.inputs.values()):
            (positive := SampledTrial(self._graph, self._budget)).stop_cancelling()
            verdict = self._confirmed(verdict, positive)
        return verdict

    def _confirmed(self, first: Verdict, trial: SampledTrial) -> Verdict:
        """An output must be within bounds on all data, and within bounds that mean something on some."""
        self._graph.execute(trial.pack)
        if (second := trial.check()).is_wrong:
            return second
        return Verdict({y: second.comparisons[y] if c.weakness else c for y, c in first.comparisons.items()}, {})

    def _on_device(self) -> dict[Any, Any]:
        return uploaded(self._pack, self._graph._handle_in_use())

    def launcher(self, *, defeats_cache: bool = False) -> Callable[[], None]:
        """A launch that copies nothing. To defeat a GPU's cache, launches take turns among copies of the data."""
        self.trial.prepare(is_timed=True)
        if self.device.dlpack == HOST:
            return lambda: self._execute(self._pack)
        copies = copies_to_defeat_cache(traffic(self.spec)) if defeats_cache else 1
        packs = [self._on_device() for _ in range(copies)]
        for pack in packs:
            self._execute(pack)
        turns = itertools.cycle(packs)
        return lambda: self._execute(next(turns))

    def timings(self, duration: float) -> list[float]:
        return timings(self.device, self.launcher(defeats_cache=True), duration)

    def profile(self, runs: int) -> list[KernelRow]:
        launch = self.launcher(defeats_cache=True)
        launch()
        with profile() as report:
            for _ in range(runs):
                launch()
        return report.kernels
