"""Builds GraphSpecs directly, so that these tests need nothing from the compiler."""

import numpy as np

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._spec import GraphSpec, NodeSpec, Role, TensorSpec
from dnnjit.reference import evaluate


class Builder:
    def __init__(self, compute=DataType.FLOAT):
        self.compute, self.tensors, self.nodes, self.inputs = compute, [], [], {}

    def tensor(self, role, dtype, dims, value=None):
        self.tensors.append(TensorSpec(role, dtype, tuple(dims), (0,) * len(dims), value=value))
        return len(self.tensors) - 1

    def input(self, array):
        if array is None:
            return None
        array = np.asarray(array)
        position = self.tensor(Role.INPUT, to_data_type(array.dtype), array.shape)
        self.inputs[position] = array
        return position

    def node(self, op, inputs, *shapes, dtype=None, role=Role.OUTPUT, **attrs):
        outputs = tuple(None if dims is None else self.tensor(role, dtype or self.compute, dims) for dims in shapes)
        self.nodes.append(NodeSpec(op, tuple(inputs), outputs, attrs, self.compute))
        return outputs[0] if len(outputs) == 1 else outputs

    def pointwise(self, mode, *inputs, **keywords):
        dims = np.broadcast_shapes(*(self.tensors[i].dims for i in inputs))
        return self.node("pointwise", inputs, dims, mode=mode, **keywords)

    def blurred(self, array, radius):
        """The array, uncertain by about radius: adding a large number and taking it away leaves its rounding."""
        big = self.input(np.float32([radius * 2**24]))
        return self.pointwise("SUB", self.pointwise("ADD", self.input(array), big), big)

    def evaluate(self):
        return evaluate(GraphSpec(tuple(self.tensors), tuple(self.nodes)), self.inputs)


def run(op, arrays, *shapes, compute=DataType.FLOAT, **keywords):
    """Evaluate a graph of one node, and list its outputs."""
    g = Builder(compute)
    g.node(op, [g.input(array) for array in arrays], *shapes, **keywords)
    return list(g.evaluate().values())


def pointwise(mode, *arrays, **keywords):
    return run("pointwise", arrays, np.broadcast_shapes(*map(np.shape, arrays)), mode=mode, **keywords)[0]


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).standard_normal(dims, np.float32)
