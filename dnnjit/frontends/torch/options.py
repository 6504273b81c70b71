"""The torch.compile backend's options and modes."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.graph.enums import NumericalNote
from dnnjit.graph.graph import Graph

# torch takes a mode or options, never both, so each mode is a set of options.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"capture": True},
    "max-autotune": {"capture": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


class FallbackWarning(UserWarning):
    """Some of a model's operations are left to torch."""


@dataclasses.dataclass(frozen=True)
class BackendOptions:
    fallback: bool = True
    record: str | Path | None = None
    device: str | None = None
    prepare_weights: bool = False
    capture: bool = False
    autotune: bool = False
    deselect_numeric_notes: Collection[NumericalNote | str] = ()

    @staticmethod
    def checked(options: Mapping[str, Any], mode: str | None) -> BackendOptions:
        known = [field.name for field in dataclasses.fields(BackendOptions)]
        if unknown := options.keys() - known:
            raise GraphError(f"the dnnjit backend has no option {min(unknown)!r}; it has {', '.join(known)}")
        if mode is not None and mode not in _MODES:
            raise GraphError(f"the dnnjit backend has no mode {mode!r}; it has {', '.join(_MODES)}")
        chosen = BackendOptions(**_MODES[mode or "default"] | dict(options))
        chosen.restrict(Graph())  # Later, a misspelt note would pass for an operation that dnnjit lacks.
        return chosen

    def restrict(self, graph: Graph) -> None:
        graph.deselect_numeric_notes(self.deselect_numeric_notes)  # type: ignore[arg-type]

    def leave_to_torch(self, what: str) -> None:
        if not self.fallback:
            raise NotSupportedError(f"the option fallback is off, and dnnjit cannot run {what}")
        warnings.warn(f"dnnjit leaves to torch {what}", FallbackWarning, stacklevel=2)
