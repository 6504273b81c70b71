"""A graph's sizes as symbols, from running its operations' shape rules on them."""

from __future__ import annotations

from collections.abc import Iterable

from dnnjit._spec import GraphSpec
from dnnjit.operations import OPERATIONS
from dnnjit.operations.shapes import Dims, Shapes, Sizes


class Symbol(int):
    """A size, with its value in the graph at hand. Symbols that are known to be equal have one root."""

    parent: Symbol | None = None
    factors: tuple[Symbol, ...] = ()  # of a root that is known to be their product

    @property
    def root(self) -> Symbol:
        root = self
        while root.parent is not None:
            root = root.parent
        if root is not self:
            self.parent = root
        return root

    @property
    def leaves(self) -> list[Symbol]:
        """The roots whose product this is."""
        return [leaf for factor in self.root.factors for leaf in factor.leaves] or [self.root]

    def unite(self, other: Symbol) -> None:
        if self.root is not other.root:
            other.root.parent = self.root


def _symbols(sizes: Iterable[int]) -> list[Symbol]:
    return [size for size in sizes if isinstance(size, Symbol)]


def _leaf_ids(symbols: Iterable[Symbol]) -> set[int]:
    return {id(leaf) for symbol in symbols for leaf in symbol.leaves}


def _attention_products(spec: GraphSpec) -> dict[int, dict[str, str]]:
    """For the two products around a softmax, which of the sizes m, k and n is the head's."""
    if not any(node.op == "softmax" for node in spec.nodes):
        return {}
    maker = {tensor: at for at, node in enumerate(spec.nodes) for tensor in node.outputs if tensor is not None}

    def sources(tensor: int | None, op: str) -> set[int]:
        """The nodes of one kind that it comes from, by way of pointwise work and views."""
        seen, waiting = set[int](), [tensor]
        while waiting:
            if (earlier := waiting.pop()) in maker and (at := maker[earlier]) not in seen:
                seen.add(at)
                if spec.nodes[at].op == "pointwise" or OPERATIONS[spec.nodes[at].op].is_view:
                    waiting += spec.nodes[at].inputs
        return {at for at in seen if spec.nodes[at].op == op}

    features: dict[int, dict[str, str]] = {}
    for last, node in enumerate(spec.nodes):
        for weights, size in zip(node.inputs, "nm") if node.op == "matmul" else ():
            for first in (x for at in sources(weights, "softmax") for x in sources(spec.nodes[at].inputs[0], "matmul")):
                operands = (*spec.nodes[first].inputs, *node.inputs)
                if all(len(spec.tensors[x].dims) > 2 for x in operands if x is not None):  # none is a layer's weights
                    features |= {first: {"features": "k"}, last: {"features": size}}
    return features


class SymbolicSizes(Sizes):
    """Each size of each tensor, as a product of symbols that are either constant or left to run time.

    A size of 1 broadcasts, so it is no symbol. Channels, on axis 1, are constant unless a rule frees them.
    """

    def __init__(self, spec: GraphSpec, has_products: bool) -> None:
        self._fixed: list[Symbol] = []
        self._freed: list[Symbol] = []
        self._products: list[tuple[list[Symbol], list[Symbol]]] = []
        self.dims = [tuple(map(self.new, tensor.dims)) for tensor in spec.tensors]
        products = _attention_products(spec)
        for index, node in enumerate(spec.nodes):
            inputs, outputs = ([() if at is None else self.dims[at] for at in x] for x in (node.inputs, node.outputs))
            shapes = Shapes(
                node.op, inputs, [""] * len(inputs), outputs[0], {**node.attrs, **products.get(index, {})}, self
            )
            for dims, given in zip(outputs, OPERATIONS[node.op].shape(shapes)):
                shapes.same(dims, given)
        # The least first, so that each product's factors have been taken apart.
        for whole, factors in sorted(self._products, key=lambda sides: sides[0][0]):
            if not (has_products and len(whole) == 1 and self._factorize(whole[0].root, factors)):
                self.fix(*whole, *factors)
        channels = _symbols(dims[1] for dims in self.dims if len(dims) > 1)
        self._constant = (_leaf_ids(channels) - _leaf_ids(self._freed)) | _leaf_ids(self._fixed)

    def _factorize(self, whole: Symbol, factors: list[Symbol]) -> bool:
        """False if it is already a product of other numbers."""
        leaves = [leaf for factor in factors for leaf in factor.leaves]
        whole.factors = whole.factors or tuple(leaves)
        if whole.leaves != leaves:
            return False
        for ours, theirs in zip(whole.leaves, leaves):
            ours.unite(theirs)
        return True

    def varying(self, size: int) -> list[Symbol]:
        """Those factors of one of `dims` that are left to run time."""
        return [leaf for symbol in _symbols([size]) for leaf in symbol.leaves if id(leaf) not in self._constant]

    def new(self, size: int) -> int:
        return Symbol(size) if size > 1 else size

    def multiply_alike(self, a: Dims, b: Dims) -> None:
        fewer, more = sorted((_symbols(a), _symbols(b)), key=len)
        if len(fewer) == len(more) == 1:
            fewer[0].unite(more[0])
        elif fewer:
            self._products.append((fewer, more))

    def fix(self, *sizes: int) -> None:
        self._fixed += _symbols(sizes)

    def free(self, *sizes: int) -> None:
        self._freed += _symbols(sizes)
