"""Judges an implementation's result against the reference's."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dnnjit.reference._interval import Array, distance

_WIDE = 0.25  # of an element's size, from which its bound tells little
_FEW = 0.1  # of the elements: some always lie at a step, such as a comparison's


@dataclass(frozen=True)
class Estimate:
    """A result, and element by element how far from it a correct one may be. An infinite bound accepts anything."""

    value: NDArray[Any]  # float64, but int64 for an INT64 tensor
    bound: NDArray[np.float64]

    def is_wider_than(self, share: float) -> bool:
        """Whether more than a few bounds exceed this share of their element, or of a typical one if that is larger."""
        sizes = np.where(np.isfinite(self.value), np.abs(self.value, dtype=np.float64), 0.0)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
        return bool(np.mean(self.bound > share * np.maximum(sizes, typical)) > _FEW)

    @functools.cached_property
    def weakness(self) -> str:
        """Why agreeing with this would prove too little. Empty if zeros or garbage could not pass."""
        if free := np.count_nonzero(~np.isfinite(self.bound)):
            return f"{free:,} of {self.bound.size:,} elements have no finite bound"
        if self.is_wider_than(_WIDE):
            return f"the bounds are over {_WIDE:.0%} of the values"
        return "zeros would pass" if self.value.any() and np.all(np.abs(self.value) <= self.bound) else ""


@dataclass(frozen=True)
class Comparison:
    """`ok` says that no element is out of bounds. That verifies the result only if there is no `weakness`."""

    mismatches: int
    worst: float  # the largest error / bound
    rms_error: float  # the rms of the difference, over the largest finite magnitude on either side
    first_mismatch: str = ""
    weakness: str = ""  # of the estimate

    @property
    def ok(self) -> bool:
        return self.mismatches == 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok and self.weakness:
            return f"inconclusive: {self.weakness} (rms error {self.rms_error:.3g})"
        verdict = "ok" if self.ok else f"{self.mismatches} out of bounds, the first {self.first_mismatch}"
        return f"{verdict} (worst error/bound {self.worst:.3g}, rms error {self.rms_error:.3g})"


def as_numbers(given: ArrayLike) -> Array:
    """As int64 if that holds the type, else as float64."""
    array = np.asarray(given)
    return array.astype(np.int64 if np.can_cast(array.dtype, np.int64) else np.float64, copy=False)


def compare(actual: NDArray[Any], expected: Estimate) -> Comparison:
    """Check every element. NaN matches only NaN, and an infinity only itself."""
    value, bound = expected.value, expected.bound
    with np.errstate(all="ignore"):
        got = as_numbers(actual)
        if got.shape != value.shape:
            raise ValueError(f"the result has dimensions {got.shape}, not {value.shape}")
        error = distance(got, value)
        free = np.isinf(bound)
        bad = ~((error <= bound) | free)
        ratio = np.where((error == 0) | free, 0.0, np.where(np.isnan(error), np.inf, error / bound))
        scale = max(np.max(np.abs(x, dtype=np.float64), where=np.isfinite(x), initial=0.0) for x in (got, value))
        rms = np.sqrt(np.mean(np.square(error / (scale or 1.0))))
    first = ""
    if bad.any():
        index = tuple(int(i) for i in np.unravel_index(np.argmax(bad), bad.shape))
        first = f"at {index}: got {got[index]}, expected {value[index]}, bound {bound[index]:.3g}"
    return Comparison(int(np.count_nonzero(bad)), float(ratio.max()), float(rms), first, expected.weakness)
