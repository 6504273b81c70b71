"""One trace of a function: its program, the arrays that it found elsewhere, and the form of what it returned."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnjit._errors import GraphError
from dnnjit.frontends.jit.program import Program, Result, name_sizes, seeded
from dnnjit.frontends.jit.tracing import TRACING, Trace, Traced
from dnnjit.frontends.shared.callers import is_array, mapped
from dnnjit.graph.graph import Graph
from dnnjit.runtime.arrays import is_torch


class Place:
    """Of a result, among the program's."""

    def __init__(self, at: int) -> None:
        self.at = at

    def __repr__(self) -> str:
        return f"result {self.at}"


class Recording:
    """The program takes the arguments' arrays, then those captured, and with `has_seed` an int64 from torch."""

    def __init__(
        self,
        function: Callable[..., Any],
        given: Any,
        graph: Graph,
        is_for_torch: bool,
        varying: Sequence[set[int]] = (),
    ) -> None:
        """`varying` has, for each of the arguments' arrays, the axes whose sizes are named."""
        trace, inputs, results = Trace(graph), list[Traced](), list[Result]()

        def stand_in(leaf: Any) -> Any:
            if not (isinstance(leaf, np.floating) or is_array(leaf)):
                return leaf
            inputs.append(trace.argument(leaf))
            return inputs[-1]

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, Traced):
                return leaf
            leaf = leaf.view(np.uint8) if leaf.dtype.is_packed else leaf  # no library's arrays pack 4 bits
            stored = trace.converted(leaf._tensor, leaf.dtype).set_output(True)
            results.append(Result(stored, leaf._tensor not in trace.given_bare))
            return Place(len(results) - 1)

        arguments, keywords = mapped(stand_in, given)
        for at, (x, axes) in enumerate(zip(inputs, varying)):
            name_sizes(x._tensor, at, axes)
        tracing = TRACING.set(trace)
        try:
            # With gradients on, what torch computes from a parameter meanwhile can be told from a constant.
            with sys.modules["torch"].inference_mode(False) if is_for_torch else contextlib.nullcontext():
                self.form = mapped(output, function(*arguments, **keywords))
        finally:
            TRACING.reset(tracing)
            trace.is_open = False
        if not results:
            raise GraphError(f"{graph.get_name()!r} returns no array computed from its arguments")
        self.captured: list[Any] = [array for _, array in trace.captured.values()]
        self.captured_tensors = list(filter(is_torch, self.captured))
        inputs += [x for x, _ in trace.captured.values()]
        seeds = list(map(Result, seeded(graph) if is_for_torch else ()))
        self.has_seed = bool(seeds)
        ports = [Result(x._tensor, x._tensor not in trace.bare) for x in inputs]
        self.program = Program(graph, [*ports, *seeds], results, trace.numbers)

    def check_captured(self) -> None:
        """For a call that takes part in autograd."""
        for tensor in self.captured_tensors:
            if tensor.grad_fn and not (tensor._is_view() and tensor._base.is_leaf):
                raise GraphError(
                    f"{self.program.graph.get_name()!r} reads a tensor {list(tensor.shape)} that torch computed from "
                    "one that requires gradients, and would keep that value for good: give it as an argument"
                )

    def returned(self, results: Sequence[Any]) -> Any:
        return mapped(lambda leaf: results[leaf.at] if isinstance(leaf, Place) else leaf, self.form)
