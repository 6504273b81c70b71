"""Dividing an ATen graph into the fewest dnnjit graphs, and what stays with torch between them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

import dnnjit.frontends.torch.aten.arithmetic
import dnnjit.frontends.torch.aten.movement
import dnnjit.frontends.torch.aten.reductions
import dnnjit.frontends.torch.attention.flex
import dnnjit.frontends.torch.attention.operators
import dnnjit.frontends.torch.elementwise
import dnnjit.frontends.torch.indexing.dropout
import dnnjit.frontends.torch.indexing.losses
import dnnjit.frontends.torch.indexing.ordering
import dnnjit.frontends.torch.indexing.resizing
import dnnjit.frontends.torch.indexing.selections
import dnnjit.frontends.torch.layers
import dnnjit.frontends.torch.quantised.experts
import dnnjit.frontends.torch.quantised.scaled  # noqa: F401  (these fill RULES)
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.torch.foreign import is_by_design, resized
from dnnjit.frontends.torch.quantised.weights import widens_codes
from dnnjit.frontends.torch.sizes import AS_ON_GPU, Formulas, Shaped
from dnnjit.frontends.torch.translation import RULES, Translation, refuse
from dnnjit.graph.graph import Graph
from dnnjit.ir import layouts

aten = torch.ops.aten
_PREPARATION = -1  # the stage that depends on weights alone
_PLACES = ("cpu", "cuda")
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_ATTENTIONS = (torch.ops.dnnjit.attention.default, torch.ops.higher_order.flex_attention)
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}
_FREE.add(aten._unsafe_view)
_CHECKS = (aten._assert_tensor_metadata.default,)


@dataclass
class Piece:
    """The nodes of one dnnjit graph."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node] = field(default_factory=list)
    any_layout: set[Node] = field(default_factory=set)  # outputs that only dnnjit reads
    in_place: dict[Node, Node] = field(default_factory=dict)  # outputs that replace an input's contents


def producer(node: Node) -> Node:
    return producer(node.args[0]) if node.target is operator.getitem else node


def is_view(node: Node) -> bool:
    """An allocation counts as one, since it computes nothing either."""
    target = producer(node).target
    return getattr(target, "is_view", False) or getattr(target, "overloadpacket", None) in _FREE


def _gives_nothing(result: object) -> bool:
    results = result if isinstance(result, tuple) else (result,)
    return all(isinstance(x, Shaped) and 0 in x.dims for x in results)


def _written(node: Node) -> list[Node]:
    arguments = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    given = [x for x, argument in zip(node.args, arguments) if argument.is_write] + resized(node)
    return [x for some in given for x in (some if isinstance(some, list) else [some]) if isinstance(x, Node)]


class Partition:
    """A view is never stored: each side that reads one, dnnjit or torch, makes it for itself at no cost."""

    def __init__(
        self, nodes: Sequence[Node], formulas: Formulas, weights: Collection[Node], saved: Collection[Node]
    ) -> None:
        """`saved` are the results that only the backward pass sees."""
        self._nodes, self._formulas = [node for node in nodes if node.target not in _CHECKS], formulas
        self._output, self._saved = nodes[-1], saved
        self._calls = [node for node in self._nodes if node.op == "call_function" and not formulas.is_number(node)]
        self.device = formulas.device
        self._refusals: dict[Node, str] = {}
        self._tried: dict[object, str] = {}
        for node in self._calls:
            if reason := self._refusals.get(producer(node)) or self._refusal(node):
                self._refusals[node] = reason
        self._views = {node for node in self._calls if is_view(node) and node not in self._refusals}
        self._kernels = set(self._calls) - self._refusals.keys() - self._views
        addressed = {
            node for node in weights if not (formulas.example.is_host_scalar(node) or node.meta["val"].is_neg())
        }
        self.weights = addressed.difference(*map(_written, self._calls))
        self._stages = self._assign_stages()
        self._keep_attention_whole()
        self.written_in_place = {node: node.args[0] for node in self._calls if self._is_update(node)}

        self._for_torch = self._reached(
            [*(self._refusals.keys() - self.written_in_place.keys()), *set(self._output.all_input_nodes) - set(saved)]
        )
        self._for_torch |= self._reached(node for node in saved if node not in self._kernels)
        self._pieces = {stage: self._piece(stage) for stage in sorted({self._stages[node] for node in self._kernels})}
        self._find_outputs()
        self.preparation = self._pieces.pop(_PREPARATION, None)

    def _operands(self, node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if not self._formulas.is_number(x)]

    def _refusal(self, node: Node) -> str:
        """Why dnnjit cannot take a node. A model repeats its layers, so each distinct node is tried once."""
        if node.target is operator.getitem:
            return "" if producer(node).target in RULES else "dnnjit has no such operation"
        described = self._formulas.described
        arguments = map_aggregate((node.args, node.kwargs), lambda x: described(x) if isinstance(x, Node) else repr(x))
        used = frozenset(user.args[1] for user in node.users if user.target is operator.getitem and user.users)
        if (key := (node.target, arguments, described(node), used, AS_ON_GPU in node.meta)) not in self._tried:
            self._tried[key] = self._try_alone(node, used)
        return self._tried[key]

    def _try_alone(self, node: Node, used: Collection[int]) -> str:
        sizes, translation = self._formulas.example, Translation(Graph(), self._formulas.example)
        try:
            if node.target not in RULES:
                refuse("dnnjit has no such operation")
            if not all(map(self._formulas.is_known, [node, *node.all_input_nodes])):
                refuse("its sizes depend on a tensor's contents")
            for shaped in (sizes[x] for x in [node, *self._operands(node)] if x is node or not sizes.is_host_scalar(x)):
                if isinstance(shaped, Shaped) and (shaped.device != self.device or shaped.device.type not in _PLACES):
                    refuse(f"it has a tensor on {shaped.device}")
            for operand in self._operands(node):
                translation.add_input(operand, getattr(sizes[operand], "strides", ()))
            translation.add_node(node)
            if missing := [at for at in used if not translation.values[node][at]]:
                refuse(f"its result number {min(missing)} is used")
            translation.graph._resolved()
        except (GraphError, NotSupportedError) as error:
            return str(error)
        return ""

    def _reaches_torch(self, node: Node) -> bool:
        """torch may return an alias of whatever it is given, so it is never given memory that is kept."""
        return any(
            user is self._output or user in self._refusals or (user in self._views and self._reaches_torch(user))
            for user in node.users
        )

    def _assign_stages(self) -> dict[Node, int]:
        """In each stage torch runs its nodes, in their original order, and then dnnjit runs one graph."""
        for_dnnjit: dict[Node, int] = defaultdict(int)  # the first stage in which each can read a node
        for_torch: dict[Node, int] = defaultdict(int)
        stages: dict[Node, int] = {}
        constant, latest, earliest = set(self.weights), 0, 0
        for node in self._calls:
            operands = self._operands(node)
            stage = max((for_dnnjit[x] for x in operands), default=0)
            torch_stage = max((for_torch[x] for x in operands), default=0)
            is_constant = operands and constant.issuperset(node.all_input_nodes) and not self._reaches_torch(node)
            is_constant = is_constant and not widens_codes(node)  # which a product does in registers
            if node in self._refusals:
                if _written(node):  # after everything that reads the old contents
                    earliest = torch_stage = max(for_torch.values())
                stages[node] = for_dnnjit[node] = for_torch[node] = latest = max(torch_stage, latest)
            elif node in self._views:
                stages[node], for_dnnjit[node], for_torch[node] = torch_stage, stage, torch_stage
            elif node.target is operator.getitem:
                stages[node], for_dnnjit[node], for_torch[node] = stages[producer(node)], stage, torch_stage
            elif is_constant and not any(map(self._reaches_torch, (x for x in node.users if producer(x) is node))):
                stages[node] = _PREPARATION
            else:
                stages[node] = for_dnnjit[node] = max(stage, earliest)
                for_torch[node] = stages[node] + 1
            if stages[node] == _PREPARATION or (is_constant and node in self._views):
                constant.add(node)
        return stages

    def _readers(self, node: Node) -> list[Node]:
        """Past views, and past the parts of a result."""
        is_passed = [user in self._views or user.target is operator.getitem for user in node.users]
        return [x for user, passes in zip(node.users, is_passed) for x in (self._readers(user) if passes else [user])]

    def _keep_attention_whole(self) -> None:
        """What leads to attention waits for its reader. Or scores would be stored while torch works on their mask."""
        targets = {node.target for node in self._kernels}
        ends = {*_ATTENTIONS, *([aten.bmm.default] if targets.intersection(_SOFTMAXES) else [])}
        leading, latest = set(), max(self._stages.values(), default=0)
        for node in reversed(self._calls if targets & ends else []):
            if _written(node):
                latest = self._stages[node] - 1
            if node.target in ends or node in leading:
                leading.update(node.all_input_nodes)
            if node in leading and node in self._kernels and producer(node) is node:
                readers = self._readers(node)
                if readers and self._kernels.issuperset(readers) and self._stages[node] != _PREPARATION:
                    self._stages[node] = max(self._stages[node], min(latest, *(self._stages[x] for x in readers)))
                    self._stages.update({part: self._stages[node] for part in node.users if producer(part) is node})

    def _is_update(self, node: Node) -> bool:
        """Whether a copy to an input is left to the graph that computes the new value, which may store it there."""
        if node.target is not aten.copy_.default or node.users:
            return False
        old, new = node.args[:2]
        if new not in self._kernels or old.op != "placeholder" or (stage := self._stages[new]) == _PREPARATION:
            return False
        of_old, of_new = ({x for x in self._readers(value) if x is not node} for value in (old, new))
        shaped = self._formulas.example[old]
        return (
            self._kernels.issuperset(of_old | of_new)
            and all(self._stages[x] <= stage for x in of_old | of_new)
            and self._formulas.described(old) == self._formulas.described(new)
            and layouts.is_packed(shaped.dims, shaped.strides)
        )

    def _reached(self, starts: Iterable[Node]) -> set[Node]:
        """The nodes that torch needs for `starts`, as far back as dnnjit's results."""
        found, pending = set(), list(starts)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                if node not in self._kernels and not self._formulas.is_number(node):
                    pending += node.all_input_nodes
        return found

    def _piece(self, stage: int) -> Piece:
        members = {node for node in self._kernels if self._stages[node] == stage}
        inputs: set[Node] = set()
        for node in reversed(self._nodes):
            if node in members:
                for operand in self._operands(node):
                    (members if operand in self._views or operand in members else inputs).add(operand)
        return Piece([x for x in self._nodes if x in members], [x for x in self._nodes if x in inputs])

    def _find_outputs(self) -> None:
        updates = {copy.args[1]: old for copy, old in self.written_in_place.items()}
        read = self._for_torch.union(self._saved, updates, *(piece.inputs for piece in self._pieces.values()))
        for piece in self._pieces.values():
            piece.outputs = [node for node in piece.nodes if node in read and node in self._kernels]
            piece.in_place = {node: updates[node] for node in piece.outputs if node in updates}
            piece.any_layout = set(piece.outputs) - self._for_torch - updates.keys()

    def steps(self) -> list[Node | Piece]:
        """All but the preparation, in running order."""
        own = [node for node in self._calls if node in self._for_torch and node not in self._kernels]
        staged = [(self._stages[node], 0, node) for node in own]
        pieces = [(stage, 1, piece) for stage, piece in self._pieces.items() if piece.outputs]
        return [step for *_, step in sorted([*staged, *pieces], key=lambda entry: entry[:2])]

    def read_by_torch(self) -> list[Node]:
        return [node for node in self._nodes if node in self._for_torch]

    def left_to_torch(self) -> list[tuple[Node, str]]:
        """The computation that dnnjit cannot take.

        Views, empty results, checks of sizes, write-backs and the host's scalars give a kernel no work.
        """
        sizes = self._formulas.example
        return [
            (node, reason)
            for node, reason in self._refusals.items()
            if node.target not in (operator.getitem, aten.copy_.default)
            and not _gives_nothing(sizes[node])
            and not is_view(node)
            and not is_by_design(node)
            and not all(map(sizes.is_host_scalar, [node, *self._operands(node)]))
            and any(isinstance(x.meta.get("val"), torch.Tensor | tuple | list) for x in [node, *node.all_input_nodes])
        ]
