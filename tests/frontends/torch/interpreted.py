"""The backend with the float64 reference in place of kernels. It checks rules at a small part of compiling's cost."""

import contextlib
import operator
from collections import Counter
from unittest import mock

import numpy as np

from tests.frontends.torch.helpers import torch

# isort: split
import dnnjit
from dnnjit.frontends.torch.partition import Partition, Piece
from dnnjit.frontends.torch.region import run_in_torch
from dnnjit.frontends.torch.sizes import Formulas
from dnnjit.frontends.torch.translation import Translation
from dnnjit.reference._evaluate import walk
from dnnjit.reference._interval import Interval


class Tally:
    def __init__(self):
        self.taken, self.left = Counter(), Counter()


def _numbers(x):
    x = x.detach().resolve_neg()
    return (x.double() if x.is_floating_point() else x.long()).numpy().reshape(x.shape or 1)


def _without_bounds(node, dtype, results):
    """A whole model's would grow until they allowed anything."""
    return [Interval.exactly(results[0].value)]


def _evaluate(piece, values, sizes):
    translation = Translation(dnnjit.Graph("", torch.float32), sizes)
    given = {translation.add_input(node, values[node].stride()): _numbers(values[node]) for node in piece.inputs}
    for node in piece.nodes:
        translation.add_node(node)
    made = {node: translation.add_output(node, any_layout=False) for node in piece.outputs}
    given |= translation.numbers
    resolved = translation.graph._resolved()
    position = {tensor: at for at, tensor in enumerate(resolved.tensors)}
    results = walk(resolved.spec, {position[x]: given[x] for x in given if x in position}, 1, _without_bounds)
    for node, tensor in made.items():
        shaped, numbers = sizes[node], torch.from_numpy(np.array(results[position[tensor]].value))
        values[node] = torch.empty_strided(shaped.dims, tensor.get_stride()[: len(shaped.dims)], dtype=shaped.dtype)
        values[node].copy_(numbers.reshape(shaped.dims))
    for new, old in piece.in_place.items():
        values[old].copy_(values[new])


@contextlib.contextmanager
def interpreting():
    """Gives a tally of the operators that graphs traced in this context take, and of those that they leave."""
    tally = Tally()

    def module(traced, *_, **__):
        nodes = list(traced.graph.nodes)
        partition = Partition(nodes, formulas := Formulas(nodes), (), ())
        steps = partition.steps()
        tally.left.update(f"{node.target} ({reason})" for node, reason in partition.left_to_torch())
        tally.taken.update(node.target for step in steps if isinstance(step, Piece) for node in step.nodes)

        def run(arguments):
            values = dict(zip((node for node in nodes if node.op == "placeholder"), arguments))
            values |= {node: operator.attrgetter(node.target)(traced) for node in nodes if node.op == "get_attr"}
            sizes = formulas.sizes(formulas.read(values))
            values |= {node: sizes[node] for node in nodes if formulas.is_number(node)}
            for step in steps:
                _evaluate(step, values, sizes) if isinstance(step, Piece) else run_in_torch(step, values)
            return list(torch.fx.map_arg(nodes[-1].args[0], values.__getitem__))

        run._boxed_call = True
        return run

    with mock.patch("dnnjit.frontends.torch.backend.CompiledModule", module):
        yield tally
