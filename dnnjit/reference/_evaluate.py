"""Runs a graph node by node, converting between types as a kernel must."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, NodeSpec, Role, TensorSpec
from dnnjit.reference import (  # noqa: F401  (these fill OPERATIONS)
    _attention,
    _contraction,
    _dropout,
    _indexing,
    _movement,
    _normalization,
    _pooling,
    _resizing,
    _softmax,
)
from dnnjit.reference._call import OPERATIONS, UNCONVERTED, Call
from dnnjit.reference._compare import Estimate, as_numbers
from dnnjit.reference._interval import Interval
from dnnjit.reference._quantised import _blocks, _experts  # noqa: F401
from dnnjit.reference._rounding import convert, round_to, settle
from dnnjit.reference._scores import INTEGER_PORTS
from dnnjit.reference._written_out import with_attention

# Among the inputs and then the outputs, the ports that hold integers which no compute type may round.
_INDEX_PORTS: dict[str, tuple[int, ...]] = {"resample": (2,), "resample_bwd": (1,), "moe_grouped_matmul": (2, 3, 4)}
_INDEX_PORTS |= dict.fromkeys(("sdpa_scores", "sdpa", "sdpa_backward"), INTEGER_PORTS)


def _fit(x: Interval, dims: tuple[int, ...]) -> Interval:
    if np.size(x.value) == math.prod(dims):  # they differ at most in axes of size 1
        return x.map(lambda end: np.reshape(end, dims))
    return x.map(lambda end: np.broadcast_to(end, dims))


def _load(position: int, tensor: TensorSpec, inputs: Mapping[int, ArrayLike]) -> Interval:
    given = tensor.value if tensor.role is Role.CONSTANT else inputs.get(position)
    if given is None:
        raise ValueError(f"no value was given for tensor {position}")
    numbers = as_numbers(given)
    if tensor.role is Role.INPUT and numbers.shape != tensor.dims:
        raise ValueError(f"tensor {position} has dimensions {tensor.dims}, but its array has {numbers.shape}")
    return _fit(Interval.exactly(round_to(numbers, tensor.dtype)), tensor.dims)


def _cast(x: Interval, source: DataType, target: DataType) -> Interval:
    return x if source is target else convert(x, target)


def _run_unrounded(
    node: NodeSpec, tensors: Sequence[TensorSpec], values: Mapping[int, Interval]
) -> dict[int, Interval]:
    """For a result whose rounding to 16 bits may be left out."""
    wide = [
        replace(x, dtype=DataType.FLOAT) if x.dtype.is_half and at in node.outputs else x
        for at, x in enumerate(tensors)
    ]
    ((at, y),) = _run(node, wide, values, True).items()
    rounded = convert(y, tensors[at].dtype)
    hull = Interval.between(rounded.value, np.minimum(y.lo, rounded.lo), np.maximum(y.hi, rounded.hi))
    return {at: hull if np.any(hull.in_doubt) else rounded}


def _run(
    node: NodeSpec, tensors: Sequence[TensorSpec], values: Mapping[int, Interval], is_multiplied: bool = False
) -> dict[int, Interval]:
    compute = node.compute
    if OPERATIONS[node.op].__module__ == _movement.__name__:  # nothing is computed, so elements convert only once
        compute = next(tensors[i].dtype for i in node.outputs if i is not None)
    call = Call(
        node.attrs,
        compute,
        tuple(tensors[i].dtype for i in node.inputs if i is not None),
        tuple(None if i is None else tensors[i].dims for i in node.outputs),
        tuple(tensors[i].dtype for i in node.outputs if i is not None),
        is_multiplied,
    )
    if node.op in UNCONVERTED:
        made = OPERATIONS[node.op](call, *(None if i is None else values[i] for i in node.inputs))
        pairs = zip(node.outputs, made if isinstance(made, tuple) else (made,))
        return {i: convert(y, tensors[i].dtype) for i, y in pairs if i is not None}
    whole = _INDEX_PORTS.get(node.op, ())
    held = [DataType.INT64 if at in whole else compute for at in range(len(node.inputs + node.outputs))]
    operands = (None if i is None else _cast(values[i], tensors[i].dtype, dtype) for i, dtype in zip(node.inputs, held))
    results = OPERATIONS[node.op](call, *operands)
    return {
        i: _fit(_cast(settle(y, dtype), dtype, tensors[i].dtype), tensors[i].dims)
        for i, y, dtype in zip(
            node.outputs, results if isinstance(results, tuple) else (results,), held[len(node.inputs) :]
        )
        if i is not None and y is not None
    }


def _estimate(x: Interval, dtype: DataType) -> Estimate:
    return Estimate(np.array(x.value, np.int64 if dtype is DataType.INT64 else np.float64), x.radius)


def walk(
    spec: GraphSpec,
    inputs: Mapping[int, ArrayLike],
    count: int,
    revise: Callable[[NodeSpec, DataType, list[Interval]], list[Interval]],
) -> dict[int, Estimate]:
    """The outputs of the first of `count` runs side by side. `revise` may change a tensor's values in all of them."""
    # The later runs stand for likely errors, and a rounding that attention moves is as large where it was written.
    forms = [with_attention(spec), *[spec] * (count - 1)]
    last_use = {i: step for step, node in enumerate(spec.nodes) for i in (*node.inputs, *node.outputs)}
    values: dict[int, list[Interval]] = {}
    estimates, unrounded = {}, _blocks.dequantised_operands(spec)
    with np.errstate(all="ignore"):
        for step, node in enumerate(spec.nodes):
            read = [i for i in node.inputs if i is not None]
            values |= {i: [_load(i, spec.tensors[i], inputs)] * count for i in read if i not in values}
            evaluated = _run_unrounded if node.outputs[0] in unrounded else _run
            results = [
                evaluated(x.nodes[step], x.tensors, {i: values[i][run] for i in read}) for run, x in enumerate(forms)
            ]
            for i in results[0]:
                values[i] = revise(node, spec.tensors[i].dtype, [result[i] for result in results])
                if spec.tensors[i].role is Role.OUTPUT:
                    estimates[i] = _estimate(values[i][0], spec.tensors[i].dtype)
            for i in {*read, *results[0]}:
                if last_use[i] == step:
                    del values[i]
    return estimates


def evaluate(spec: GraphSpec, inputs: Mapping[int, ArrayLike]) -> dict[int, Estimate]:
    """Compute every output of a graph. Inputs, by-value numbers and results are keyed by tensor position.

    A ragged tensor is given, and comes back, as if it were padded.

    Uncertainty passes from node to node at its worst, so bounds loosen with each convolution or matmul in a row.
    """
    return walk(spec, inputs, 1, lambda node, dtype, results: results)
