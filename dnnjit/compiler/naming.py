"""Kernels are named after their operations, so that a profiler tells them apart. Users' own names stay out."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from dnnjit._spec import GraphSpec, NodeSpec
from dnnjit.backends.launch import UNNAMED, Launch, Purpose
from dnnjit.operations import OPERATIONS

_LONGEST = 56  # characters, before a suffix


def _word(spec: GraphSpec, node: NodeSpec) -> str:
    mode = str(node.attrs.get("mode", "")).lower().removesuffix("_fwd")
    if node.op != "pointwise":
        return f"{node.op}_{mode}" if mode else node.op
    # A graph stores a bias as an addition, and a scale as a product, of which one operand is broadcast.
    is_broadcast = len({math.prod(spec.tensors[at].dims) for at in node.inputs + node.outputs if at is not None}) > 1
    return {"add": "bias", "mul": "scale"}.get(mode, mode) if is_broadcast else mode


def _words(spec: GraphSpec, nodes: Sequence[int]) -> tuple[str, ...]:
    computing = [at for at in nodes if not OPERATIONS[spec.nodes[at].op].is_view]
    return tuple(word for word, _ in itertools.groupby(_word(spec, spec.nodes[at]) for at in computing or nodes))


def named(launch: Launch, spec: GraphSpec, siblings: Sequence[Sequence[int]], is_first_pass: bool) -> Launch:
    """The launch with the name of the nodes that it computes, and a comment that lists them.

    A first pass is a reduction whose last node needs another kernel too, as a normalisation does.
    """
    kinds = dict.fromkeys(_words(spec, nodes) for nodes in siblings)
    name = textwrap.shorten(" ".join(word for words in kinds for word in words), _LONGEST, placeholder=" etc").replace(
        " ", "_"
    )
    if launch.purpose is not Purpose.MAIN:
        name += f"_{launch.purpose.value}"
    elif is_first_pass:
        name += "_reduce"
    elif "_" not in name:  # C has its own tanh and abs
        name += "_kernel"
    verb = {Purpose.MAIN: "Computes", Purpose.PREPARE: "Rearranges weights for", Purpose.FINISH: "Finishes"}
    work = "; and beside that ".join(", then ".join(words) for words in kinds)
    comment = textwrap.fill(f"// {verb[launch.purpose]} {work}.", 120, subsequent_indent="// ")
    source = f"{comment}\n{launch.source.replace(UNNAMED, name)}"
    return replace(launch, name=launch.name.replace(UNNAMED, name), source=source)
