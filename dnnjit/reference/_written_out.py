"""A softmax whose only use is to weight a matmul may run as attention.

Its result is then never formed, so the roundings that its tensors declare move or vanish: the weights are rounded
before they are normalised. Here those tensors keep the compute type, and the product allows for each rounding.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dnnjit._spec import GraphSpec, NodeSpec, Role
from dnnjit.reference._attention import ROUNDINGS_OF_EXPONENTIAL
from dnnjit.reference._call import Call, defines
from dnnjit.reference._contraction import finite
from dnnjit.reference._interval import Interval
from dnnjit.reference._rounding import unit
from dnnjit.reference._weighting import half_ulps, rounding_errors, weighted_sum

_FIRST_STEPS = ("softmax", "SUB")
_LATER_STEPS = ("EXP", "reduction", "RECIPROCAL", "DIV", "MUL", "IDENTITY", "reshape", "view", "transpose")


def _step(node: NodeSpec) -> str:
    return str(node.attrs["mode"]) if node.op == "pointwise" else node.op


def _softmax_behind(spec: GraphSpec, makers: Mapping[int | None, NodeSpec], weights: int | None) -> dict[int, NodeSpec]:
    """The tensors from a softmax's first step to the weights, with their nodes. Empty if they are anything else."""
    found: dict[int, NodeSpec] = {}
    waiting = [weights]
    while waiting:
        if (at := waiting.pop()) is None or at in found or spec.tensors[at].role is Role.CONSTANT:
            continue
        if spec.tensors[at].role is not Role.VIRTUAL or _step(makers[at]) not in _FIRST_STEPS + _LATER_STEPS:
            return {}
        found[at] = makers[at]
        waiting += () if _step(makers[at]) in _FIRST_STEPS else makers[at].inputs
    steps = set(map(_step, found.values()))
    return found if "softmax" in steps or {"EXP", "reduction"} <= steps else {}


def with_attention(spec: GraphSpec) -> GraphSpec:
    makers = {at: node for node in spec.nodes for at in node.outputs}
    readings = Counter(at for node in spec.nodes for at in node.inputs)
    tensors, nodes = list(spec.tensors), list(spec.nodes)
    for position, node in enumerate(spec.nodes):
        if node.op != "matmul" or not node.compute.is_float:
            continue
        found = _softmax_behind(spec, makers, node.inputs[0])
        own = Counter(at for reader in (node, *found.values()) for at in reader.inputs)
        if not found or any(own[at] != readings[at] for at in found):
            continue
        rounded = {at: tensors[at].dtype for at in found if tensors[at].dtype.is_half}
        attrs = {
            "exponents": [dtype for at, dtype in rounded.items() if _step(found[at]) == "SUB"],
            "weights": list(rounded.values()),
            "types": tuple(tensors[at].dtype for at in node.inputs if at is not None),
        }
        nodes[position] = replace(node, op="softmax_matmul", attrs=attrs)
        for at in rounded:
            tensors[at] = replace(tensors[at], dtype=found[at].compute)
    return GraphSpec(tuple(tensors), tuple(nodes))


@defines("softmax_matmul")
def softmax_matmul(call: Call, weights: Interval, values: Interval) -> Interval:
    exponents = np.abs(finite(np.log(weights.magnitude)))  # no exponent is farther from 0
    relative = half_ulps(call.attrs["exponents"]) * exponents
    relative += unit(call.compute) * (exponents + ROUNDINGS_OF_EXPONENTIAL)
    errors = rounding_errors(weights, call.attrs["weights"]) + relative * weights.magnitude
    return weighted_sum(replace(call, input_types=call.attrs["types"]), weights, errors, values)
