"""A graph's sizes as symbols, from running its operations' shape rules on them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dnnjit._spec import GraphSpec, Role
from dnnjit.operations import OPERATIONS
from dnnjit.operations.shapes import Dims, Shapes, Sizes


class Symbol(int):
    """A size, with its value in the graph at hand. Symbols that are known to be equal have one root."""

    parent: Symbol | None = None
    factors: tuple[Symbol, ...] = ()  # of a root that is known to be their product, or a constant multiple of that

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


def _whole(fewer: list[Symbol], more: list[Symbol], constant: set[int]) -> Symbol | None:
    """Of two equal products, the size that is a multiple of all that may vary on the other side."""
    ours, theirs = ([x for x in side if id(x.root) not in constant] for side in (fewer, more))
    lone = [side[0] for side in (ours, theirs) if len(side) == 1]
    return max(lone) if lone and ours and theirs and (len(lone) == 1 or lone[0] != lone[1] or not constant) else None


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

    A size of 1 broadcasts, so it is no symbol. In a graph that names its sizes, the names say which vary. In any
    other, channels, on axis 1, are constant unless a rule frees them.
    """

    def __init__(self, spec: GraphSpec, has_products: bool) -> None:
        self._fixed: list[Symbol] = []
        self._preferred: list[Symbol] = []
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
        names = self._apply_names(spec)
        self._known = _leaf_ids(self._fixed) if names else set()  # to be constant, before any product is taken apart
        # The least first, so that each product's factors have been taken apart.
        for sides in sorted(self._products, key=lambda sides: math.prod(sides[0])):
            if not (has_products and self._equate(*sides)):
                self.fix(*sides[0], *sides[1])
        self._constant = _leaf_ids(self._fixed)
        if names:
            self._settle_unnamed(spec, _leaf_ids(names))
        else:
            channels = _symbols(dims[1] for dims in self.dims if len(dims) > 1)
            self._constant |= (_leaf_ids(channels) - _leaf_ids(self._freed)) | _leaf_ids(self._preferred)

    def _apply_names(self, spec: GraphSpec) -> list[Symbol]:
        """Gives the sizes that have names. Those of one name become one, except where a reshape takes them apart."""
        declared, named = dict(spec.named), []
        for at, tensor in enumerate(spec.tensors if declared else ()):
            names = declared.get(at, [None] * len(tensor.dims) * (tensor.role is Role.INPUT))
            self.fix(*(size for size, name in zip(self.dims[at], names) if name is None))
            named += [(name, x) for x, name in zip(self.dims[at], names) if name is not None and isinstance(x, Symbol)]
        constant, first = _leaf_ids(self._fixed), dict[int, Symbol]()
        wholes = {id(whole.root) for sides in self._products if (whole := _whole(*sides, constant))}
        for name, size in named:
            if id(size.root) not in wholes and id(size.root) not in constant:
                first.setdefault(name, size).unite(size)
        return [size for _, size in named]

    def _settle_unnamed(self, spec: GraphSpec, named: set[int]) -> None:
        """A size with no name varies only if it is computed from one that does."""
        for node in spec.nodes:
            if not any(self.varying(size) for at in node.inputs if at is not None for size in self.dims[at]):
                made = _symbols(size for at in node.outputs if at is not None for size in self.dims[at])
                self._constant |= _leaf_ids(made) - named

    def _open(self, symbols: Iterable[Symbol]) -> list[Symbol]:
        return [leaf for symbol in symbols for leaf in symbol.leaves if id(leaf) not in self._known]

    def _equate(self, fewer: list[Symbol], more: list[Symbol]) -> bool:
        """Make the two products equal at every size, if their factors can be matched."""
        if self._known and sorted(map(id, self._open(fewer))) == sorted(map(id, self._open(more))):
            return True
        if not (whole := _whole(fewer, more, self._known)):
            return False
        factors = self._open(more if any(whole is x for x in fewer) else fewer)
        if not whole.root.factors and all(x is not whole.root for x in factors) and whole % math.prod(factors) == 0:
            whole.root.factors = tuple(factors)
        if not factors or (leaves := self._open([whole])) != factors:
            return False
        for ours, theirs in zip(leaves, factors):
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

    def prefer_fixed(self, *sizes: int) -> None:
        self._preferred += _symbols(sizes)

    def free(self, *sizes: int) -> None:
        self._freed += _symbols(sizes)
