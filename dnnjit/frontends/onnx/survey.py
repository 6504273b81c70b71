"""The graphs that a model's calls would build, found without running it: for `warm`, `bench` and `inspect`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.sizes import Numbers
from dnnjit.frontends.onnx.algebra.types import BOOL
from dnnjit.frontends.onnx.entry import Entry, inputs_of, laid_out
from dnnjit.frontends.onnx.files.model import Model
from dnnjit.frontends.onnx.pieces import Weights
from dnnjit.frontends.onnx.stages import Point, Program, Stage, Symbols
from dnnjit.frontends.onnx.translation import check_operators
from dnnjit.graph.graph import Graph
from dnnjit.runtime.handle import Handle

Shapes = Mapping[str, Sequence[int]]

_MOST_VARIED = 4  # symbols that are tried at 1, in every combination


def _serves_other_sizes(stage: Stage | None) -> bool:
    return bool(stage and stage.sizes(Numbers({x: 3 * size for x, size in stage.guards.hints.items()})) is not None)


class Survey:
    def __init__(self, path: str | os.PathLike[str], shapes: Shapes, handle: Handle, say: Callable[[str], None]):
        """`shapes` may name inputs of other models too. `say` takes remarks for the user."""
        check_operators(model := Model(path))
        self._program, self._say = Program(model, Weights(model.storage, handle)), say
        self._inputs = [x for x in inputs_of(model) if x.name not in model.body.constants]
        self.shapes = {x.name: shapes[x.name] for x in self._inputs if x.name in shapes}
        named: dict[object, Any] = {}
        for given in self._inputs:
            if (dims := self.shapes.get(given.name)) is not None:
                given.check_shape(dims)
                named |= {name: size for name, size in zip(given.port.shape, dims) if isinstance(name, str)}
            elif not given.has_rank:
                raise GraphError(f"the model does not say what rank {given.name!r} has: give it with --shape")
        left_open = {x.name: [named.get(dim) or dim for dim in x.port.shape] for x in self._inputs}
        layout, symbols = laid_out([(x, self.shapes.get(x.name, left_open[x.name])) for x in self._inputs])
        self._entry = Entry(self._program, layout)
        self._given = {name: size for name, size in symbols.items() if isinstance(size, int)}

    def _symbols(self) -> Symbols:
        """Those that were given, and stand-ins that suit each other for the rest."""
        if len(self._given) == len(self._entry.fresh):
            return self._given
        if not (general := self._entry.general({})):
            raise GraphError("the model does not run at any sizes that were tried: give its inputs' with --shape")
        return {name: general.guards.hints[name] for name in self._entry.fresh} | self._given

    def _graphs(self, starts: Sequence[Stage]) -> list[Graph]:
        """With the stages that follow, at any size that is read from data and on both sides of a condition."""
        stages, seen = list(starts), set[Point]()
        for stage in stages:
            if (point := stage.next) and point not in seen:
                seen.add(point)
                is_condition = stage.asked is not None and stage.asked.dtype == BOOL and len(point.fresh) == 1
                choices = [{point.fresh[0]: side} for side in (True, False)] if is_condition else [{}]
                stages += (found := list(filter(None, map(point.general, choices))))
                if len(found) < len(choices):
                    self._say("a part of the model depends on its data in a way that only running it can tell")
        return [piece.graph for stage in stages for piece in stage.pieces]

    def at_one_shape(self) -> list[Graph]:
        symbols = self._symbols()
        if len(self._given) < len(symbols):
            sizes = {x.name: [symbols.get(str(dim), dim) for dim in dims] for x, dims in self._entry.layout}
            shapes = (f"{name}={','.join(map(str, dims))}" for name, dims in sizes.items())
            self._say(f"taking the shapes {' '.join(shapes)}; --shape gives others")
        return self._graphs([self._entry.exact(symbols)])

    def _special_sizes(self) -> Iterator[Symbols]:
        """An empty cache, and a batch or a length of 1."""
        entry = self._entry
        varied = [name for name in entry.fresh if name in entry.rows or name in entry.batches][:_MOST_VARIED]
        for zeros in ({}, *({name: 0} for name in entry.caches)):
            for count in range(len(varied) + 1):
                yield from (zeros | dict.fromkeys(ones, 1) for ones in itertools.combinations(varied, count))

    def for_all_shapes(self) -> list[Graph]:
        entry, stages = self._entry, list[Stage]()
        for special in self._special_sizes():
            for constant in entry.constant_choices(entry.stand_ins | special):
                stages += filter(None, [stage := entry.general(constant)])
                if stage and stage.sizes(Numbers(stage.guards.hints | special)) is not None:
                    break
        if self._given or not stages:
            stages.append(next(entry.stages(self._symbols()))[0])
        if entry.fresh and not _serves_other_sizes(entry.general({})):
            self._say("the model's kernels serve only some sizes: warm each one that it will meet, with --shape")
        return self._graphs(stages)
