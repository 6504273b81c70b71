"""Recurrent layers. The inputs of all steps are multiplied at once, and one step's plan is repeated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dnnjit._errors import NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import along, element, matmul, moved, part, split, stacked, total, transposed
from dnnjit.frontends.onnx.algebra.types import INT64
from dnnjit.frontends.onnx.algebra.values import Value, cast, clamped, full, positions, where
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.control import backwards
from dnnjit.frontends.onnx.operators.table import REQUESTS, RULES, inputs, rule

Activation = Callable[[Value], Value]

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")


def _activations(names: list[str], attrs: dict[str, Any]) -> Iterator[Activation]:
    """Each takes the next alpha and beta, if it has such a parameter."""
    waiting = {key: list(attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for name in names:
        if not (found := [RULES[x] for x in _ACTIVATIONS if x.lower() == name.lower()]):
            raise NotSupportedError(f"dnnjit lacks the activation {name}")
        own = {key: given.pop(0) for key, given in waiting.items() if given and key in found[0].keywords}
        yield lambda x, translate=found[0].translate, own=own: translate(x, **own)  # type: ignore[misc]


class _Cell(NamedTuple):
    """One direction. Its methods take the step's share of the input's product and the states, and give new states."""

    weights: Value  # [gates * hidden, hidden]
    bias: Value  # of those weights
    peepholes: Value | None
    activations: list[Activation]
    attrs: dict[str, Any]

    def _gate(self, which: int, x: Value) -> Value:
        limit = self.attrs.get("clip")
        return self.activations[which](clamped(x, -limit, limit) if limit else x)

    def _product(self, h: Value, first: int, count: int) -> Value:
        rows = first * h.dims[-1], count * h.dims[-1]
        return matmul(h, transposed(part(self.weights, 0, *rows), [1, 0])) + part(self.bias, 0, *rows)

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self._gate(0, x + self._product(h, 0, 1))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        is_late = self.attrs.get("linear_before_reset")
        inputs, products = split(x, 1, 3), split(self._product(h, 0, 2 + bool(is_late)), 1, 2 + bool(is_late))
        update, reset = (self._gate(0, a + b) for a, b in zip(inputs[:2], products))
        new = self._gate(1, inputs[2] + (reset * products[2] if is_late else self._product(reset * h, 2, 1)))
        return [(1 - update) * new + update * h]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        i, o, f, new = split(x + self._product(h, 0, 4), 1, 4)
        peep_i, peep_o, peep_f = split(self.peepholes, 0, 3) if self.peepholes else (None, None, None)
        i = self._gate(0, total([i, peep_i and peep_i * c]))
        f = 1 - i if self.attrs.get("input_forget") else self._gate(0, total([f, peep_f and peep_f * c]))
        c = f * c + i * self._gate(1, new)
        return [self._gate(0, total([o, peep_o and peep_o * c])) * self.activations[2](c), c]


@rule(
    "RNN",
    "GRU",
    "LSTM",
    takes=(
        "activations",
        "activation_alpha",
        "activation_beta",
        "clip",
        "hidden_size",
        "input_forget",
        "linear_before_reset",
    ),
    widens=True,
    direction=("forward", "reverse", "bidirectional"),
)
def _recurrent(x: Value, w: Value, r: Value, *given: Any, node: Node, layout: int = 0, **attrs: Any) -> list[Value]:
    bias, lengths, h, c, peepholes = inputs(given, 5)
    x, h, c = (moved(each, 1, 0) if layout and each else each for each in (x, h, c))
    (steps, batch, _), (directions, rows, hidden), own = x.dims, r.dims, len(_DEFAULTS[node.op])
    activations = list(_activations(attrs.get("activations") or _DEFAULTS[node.op] * int(directions), attrs))
    starts = [each or full([directions, batch, hidden], 0, x.dtype) for each in (h, c)][: 1 + (node.op == "LSTM")]
    # A sample keeps its state through the steps past its length, whichever way they are taken.
    running = [positions(steps, 2) < along(cast(lengths, INT64), 1, 3)] if lengths else []
    results = []
    for side in range(directions):
        biases = split(element(bias, 0, side) if bias else full([2 * rows], 0, x.dtype), 0, 2)
        cell = _Cell(
            element(r, 0, side), biases[1], peepholes and element(peepholes, 0, side), activations[side * own :], attrs
        )

        def step(states: list[Value], elements: list[Value], cell: _Cell = cell) -> tuple[list[Value], list[Value]]:
            new = getattr(cell, node.op.lower())(elements[0], *states)
            new = [where(elements[1], a, b) for a, b in zip(new, states)] if running else new
            return new, new[:1]

        is_backward = side or attrs.get("direction") == "reverse"
        products = matmul(x, transposed(element(w, 0, side), [1, 0])) + biases[0]
        sequences = [backwards(each, is_backward) for each in (products, *running)]
        *last, y = REQUESTS.get().repeat(step, steps, [element(start, 0, side) for start in starts], sequences)
        y = backwards(y, is_backward)
        results.append(
            [where(running[0], y, 0), *(where(element(running[0], 0, 0), z, 0) for z in last)]
            if running
            else [y, *last]
        )
    y, *last = (stacked(each, -3) for each in zip(*results))
    return [moved(y, 2, 0), *(moved(each, 1, 0) for each in last)] if layout else [y, *last]
