"""What a caller may say about how a graph's kernels are scheduled."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Choice:
    tile: int = 0  # a rank among each kernel's schedules; past the last means the last
    split_k: int = 0  # 0 leaves it to the heuristic
    avoid: frozenset[str] = frozenset()  # numerical notes, by name, that no kernel may have
    has_exact_functions: bool = False  # the library's, even where a narrow result could not tell
    is_wide: bool = False  # run-time sizes may take a tensor past 2^29 elements
    weights_vary: bool = False  # nothing will be bound, so work on weights is paid for at every call
    saves_memory: bool = False  # no schedule may keep weights both as they are and as prepared

    def with_hints(self, hints: Choice) -> Choice:
        """With what another says about the weights."""
        return replace(self, weights_vary=hints.weights_vary, saves_memory=hints.saves_memory)
