"""The least time that a problem could take, by the device's measured peaks."""

from __future__ import annotations

from dnnjit._errors import Error
from dnnjit._spec import GraphSpec
from dnnjit.cli.console import message_and_log, note
from dnnjit.cli.running import traffic
from dnnjit.cli.sampling import operations
from dnnjit.operations import OPERATIONS
from dnnjit.profiling.peaks import Peaks


class Limits(Peaks):
    _has_warned = False

    def least_seconds(self, spec: GraphSpec) -> dict[str, float]:
        """How long the graph's traffic alone, and its arithmetic alone, would take. Empty if that is not known."""
        try:
            seconds = {"memory": (nbytes := traffic(spec)) / self.bandwidth(nbytes)}
            for node in spec.nodes:
                if OPERATIONS[node.op].is_matrix_product:
                    rate = self.rate(spec.tensors[node.inputs[0] or 0].dtype)
                    seconds["compute"] = seconds.get("compute", 0) + operations(GraphSpec(spec.tensors, (node,))) / rate
            return seconds
        except (Error, MemoryError) as error:  # measuring compiles, which a problem from a bundle does not
            if not self._has_warned:
                self._has_warned = True
                note(f"The device's limits cannot be measured: {message_and_log(error)[0] or 'out of memory'}")
            return {}
