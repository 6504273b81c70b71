"""Branches and loops."""

from __future__ import annotations

from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import axis_in, flipped, moved
from dnnjit.frontends.onnx.algebra.sizes import most
from dnnjit.frontends.onnx.algebra.types import BOOL
from dnnjit.frontends.onnx.algebra.values import Value, known, positions
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.table import REQUESTS, constants, numbers, rule


@rule("If")
def _branch(condition: Value, *, then_branch: Any, else_branch: Any) -> Any:
    (holds,) = constants(condition)
    return then_branch() if holds else else_branch()


def backwards(x: Value, is_wanted: object = True) -> Value:
    return flipped(x, 0) if is_wanted else x


@rule("Scan", takes=("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"))
def _scan(*given: Value, node: Node, body: Any, num_scan_inputs: int, **attrs: Any) -> list[Value]:
    if node.opset < 9:
        raise NotSupportedError("dnnjit lacks Scan of opset 8")
    kept = len(given) - num_scan_inputs

    def each(values: Any, side: str) -> Any:
        return zip(values, *(attrs.get(f"scan_{side}_{key}", [0] * len(values)) for key in ("axes", "directions")))

    def step(states: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*states, *elements)
        return results[:kept], results[kept:]

    sequences = [backwards(moved(x, axis_in(axis, x.rank), 0), back) for x, axis, back in each(given[kept:], "input")]
    results = REQUESTS.get().repeat(step, sequences[0].dims[0], given[:kept], sequences)
    return results[:kept] + [moved(backwards(y, back), 0, axis) for y, axis, back in each(results[kept:], "output")]


@rule("Loop")
def _loop(trips: Value | None = None, condition: Value | None = None, *states: Value, body: Any) -> list[Value]:
    refusal = NotSupportedError("dnnjit lacks a Loop that ends by a condition")

    def step(states: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        goes_on, *results = body(*elements, known(True, BOOL), *states)
        if condition and not goes_on.number:
            raise refusal
        return results[: len(states)], results[len(states) :]

    if trips is None:
        raise refusal
    count = most(numbers(trips)[0], 0) if not condition or constants(condition)[0] else 0
    return REQUESTS.get().repeat(step, count, states, [positions(count)])
