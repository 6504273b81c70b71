"""Bounds for deep graphs, where the worst case of every node at once allows any result.

Beside the ranges run a few rehearsals of the graph, in which each node errs by all that it is allowed to, up or down
at random. Their errors cancel in a sum as a real implementation's do, and each range is cut to a multiple of their
spread. So these bounds are statistical, as those of long sums are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, NodeSpec, Role
from dnnjit.reference._compare import Estimate
from dnnjit.reference._evaluate import _estimate, _load, _run
from dnnjit.reference._interval import Array, Interval, distance

_REHEARSALS = 8
_SPREADS = 8  # a real error is under half a rehearsal's, so this is 16 or more of its standard deviations
_HALF_ULP = {DataType.HALF: 2.0**-11, DataType.BFLOAT16: 2.0**-8, DataType.FLOAT: 2.0**-24, DataType.DOUBLE: 2.0**-53}
_STEP_MODES = ("CMP_", "LOGICAL_", "FLOOR", "CEIL", "MOD", "BINARY_SELECT")


def _has_steps(node: NodeSpec) -> bool:
    """Whether a small change of an input can make a result jump, which a few rehearsals would seldom see."""
    if node.op == "pointwise":
        return bool(node.attrs["mode"].startswith(_STEP_MODES) or node.attrs["mode"].endswith("_BWD"))
    return node.op in ("resample_backward", "prelu_backward") or not node.compute.is_float


def _spread(value: Array, rehearsed: Sequence[Array]) -> Array:
    return np.sqrt(sum(np.square(distance(x, value)) for x in rehearsed) / len(rehearsed))


def _rehearse(
    whole: Interval, own: Sequence[Interval], dtype: DataType, has_steps: bool, rng: np.random.Generator
) -> tuple[Interval, list[Array]]:
    """A result's narrowed range and its value in each rehearsal, from the range that each rehearsal's inputs give."""
    # The first two err all one way, as a biased implementation would.
    upwards: list[Array] = [True, False, *(rng.random(np.shape(whole.value), np.float32) < 0.5 for _ in own[2:])]
    rehearsed: list[Array] = [np.where(up, x.hi, x.lo) for up, x in zip(upwards, own)]
    if dtype.is_float:  # a rounding that happens to agree in every rehearsal may still go the other way
        ulp = np.where(whole.in_doubt & np.isfinite(whole.value), _HALF_ULP[dtype] * np.abs(whole.value), 0.0)
        rehearsed = [x + np.where(up, ulp, -ulp) for up, x in zip(upwards, rehearsed)]
    spread = _spread(whole.value, rehearsed)
    if has_steps or not dtype.is_float:
        jumps = whole.radius > 4 * _SPREADS * spread
        return whole, [np.where(jumps, np.where(up, whole.hi, whole.lo), x) for up, x in zip(upwards, rehearsed)]
    known = np.isfinite(spread) & np.isfinite(whole.value)
    typical = (
        np.sqrt(np.mean(np.square(spread[known]))) if known.any() else 0.0
    )  # one element's spread is a rough guess
    reach = _SPREADS * np.maximum(spread, typical)
    lo = np.where(known, np.fmax(whole.lo, whole.value - reach), whole.lo)
    hi = np.where(known, np.fmin(whole.hi, whole.value + reach), whole.hi)
    return Interval(whole.value, lo, hi), rehearsed


def evaluate_narrowly(spec: GraphSpec, inputs: Mapping[int, ArrayLike]) -> dict[int, Estimate]:
    """As `evaluate`, at several times its cost, with bounds that grow as real errors do."""
    last_use = {i: step for step, node in enumerate(spec.nodes) for i in (*node.inputs, *node.outputs)}
    runs: list[dict[int, Interval]] = [{} for _ in range(1 + _REHEARSALS)]
    estimates, rng = {}, np.random.default_rng(0)
    with np.errstate(all="ignore"):
        for step, node in enumerate(spec.nodes):
            read = [i for i in node.inputs if i is not None]
            loaded = {i: _load(i, spec.tensors[i], inputs) for i in read if i not in runs[0]}
            for values in runs:
                values.update(loaded)
            ranges, *rehearsals = (_run(node, spec.tensors, values) for values in runs)
            for i, whole in ranges.items():
                tensor = spec.tensors[i]
                results = [whole] * len(runs)
                if not whole.is_exact:
                    own = [rehearsal[i] for rehearsal in rehearsals]
                    narrowed, rehearsed = _rehearse(whole, own, tensor.dtype, _has_steps(node), rng)
                    results = [narrowed, *map(Interval.exactly, rehearsed)]
                for values, result in zip(runs, results):
                    values[i] = result
                if tensor.role is Role.OUTPUT:
                    estimates[i] = _estimate(results[0], tensor.dtype)
            for values in runs:
                for i in {*read, *ranges}:
                    if last_use[i] == step:
                        del values[i]
    return estimates
