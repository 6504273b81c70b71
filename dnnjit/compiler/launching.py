"""From fused kernels to launches, of which siblings share theirs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from dnnjit import backends
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Argument, Launch, Number, Purpose
from dnnjit.compiler.fusion import Fused
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Kernel, Map, Rows, Store, extent
from dnnjit.ir.binding import Binding, bind_stores
from dnnjit.ir.index import MEMORY, ONE, ZERO, Index, Size, Var
from dnnjit.ir.value import Value

Emit: TypeAlias = Callable[[Kernel], list[Launch]]

_LENGTH = Size("length", 2**16).index
_LONGEST = 2**29  # elements that 32-bit offsets are sure to reach


class Batch(NamedTuple):
    """Kernels that run as one, and their launches."""

    fused: list[Fused]
    launches: list[Launch]


class Linked(NamedTuple):
    """Kernels whose launches follow from one choice: siblings, or a product and the row kernel that may finish it."""

    siblings: list[Fused]
    follower: Fused | None = None

    @property
    def groups(self) -> list[list[Fused]]:
        return [self.siblings, [self.follower]] if self.follower else [self.siblings]


def linked(fused: Sequence[Fused], target: backends.Target) -> list[Linked]:
    found: list[Linked] = []
    for work in fused:
        is_after_one = found and len(found[-1].siblings) == 1 and not found[-1].follower
        if work.is_sibling:
            found[-1].siblings.append(work)
        elif (
            is_after_one
            and not isinstance(target, CpuTarget)
            and _may_finish(work.kernel, found[-1].siblings[0].kernel)
        ):
            found[-1] = found[-1]._replace(follower=work)
        else:
            found.append(Linked([work]))
    return found


def batches(work: Linked, emit: Emit, target: backends.Target, choice: Choice) -> list[Batch]:
    """One for each of its groups."""
    kernels, follower = [each.kernel for each in work.siblings], work.follower
    if len(kernels) > 1:
        return [Batch(work.siblings, list(_shared(_each_emitted(kernels, emit), target, choice)))]
    if not follower:
        return [Batch(work.siblings, emit(kernels[0]))]
    launches = emit(replace(kernels[0], follower=follower.kernel))
    lasts = {launch.case: launch for launch in launches}
    if sum(launch.purpose is Purpose.MAIN for launch in launches) == len(lasts):
        return [Batch(work.siblings, launches), Batch([follower], emit(follower.kernel))]
    # The last launch of each case is the follower's, and may finish the product too.
    own = [launch for launch in launches if launch is not lasts[launch.case]]
    return [Batch(work.siblings, own), Batch([follower], list(lasts.values()))]


def _may_finish(kernel: Kernel, product: Kernel) -> bool:
    """Whether, if the product is split, the kernel after it might merge the partial results itself."""
    if not (isinstance(kernel.anchor, Rows) and isinstance(product.anchor, Contract)):
        return False
    return not (product.statistics or kernel.statistics or set(product.writes).isdisjoint(kernel.reads))


def _shared(lists: list[list[Launch]], target: backends.Target, choice: Choice) -> Iterator[Launch]:
    """Each list keeps its order. Weights that may be bound are prepared one by one, since not all of them need be."""
    for case in dict.fromkeys(launch.case for launches in lists for launch in launches):
        own = [[launch for launch in launches if launch.case == case] for launches in lists]
        preparing = [launch for launches in own for launch in launches if launch.purpose is Purpose.PREPARE]
        yield from backends.joined(preparing, target) if choice.weights_vary else preparing
        rest = ([launch for launch in launches if launch.purpose is not Purpose.PREPARE] for launches in own)
        for layer in itertools.zip_longest(*rest):
            yield from backends.joined(list(filter(None, layer)), target)


def _each_emitted(kernels: Sequence[Kernel], emit: Emit) -> list[list[Launch]]:
    """Maps that differ only in length share their code, as do those of an optimiser's many parameters."""
    flat = [_Flat.of(kernel) for kernel in kernels]
    launches = [each and emit(each.kernel) for each in flat] if len({x.length for x in flat if x}) > 1 else []
    lengths: dict[str, set[int]] = {}
    for each, own in zip(flat, launches):
        if each and own:
            lengths.setdefault(own[0].source, set()).add(each.length)
    return [
        list(map(each.placed, own)) if each and own and len(lengths[own[0].source]) > 1 else emit(kernel)
        for kernel, each, own in itertools.zip_longest(kernels, flat, launches)
    ]


class _Flat(NamedTuple):
    """A map that runs straight through its tensors, written for any length."""

    kernel: Kernel
    length: int
    originals: dict[Value, Value]

    @staticmethod
    def of(kernel: Kernel) -> _Flat | None:
        length = extent(kernel.anchor.axes).value
        if not isinstance(kernel.anchor, Map) or not length or not 1 < length < _LONGEST:
            return None
        if any(MEMORY in index.vars for index in kernel.indices):
            return None
        axes = sorted(kernel.anchor.axes, key=lambda axis: -kernel.stores[0].offset.mean_stride(axis))
        known, position = Var("i", length), Var("i", _LENGTH)
        bound = Kernel(Map((known,)), bind_stores(kernel.stores, [Binding(tuple(axes), known.index, True)]))
        terms = scalar.walk(bound.exprs)
        places: list[scalar.Load | Store] = [*scalar.loads(terms), *bound.stores]
        if any(place.guard or place.offset not in (known.index, ZERO) for place in places):
            return None
        if any(isinstance(term, scalar.Where | scalar.IndexValue) for term in terms):
            return None
        if any((place.offset == ZERO) != (place.value.span == 1) for place in places):
            return None

        @functools.cache
        def generic(value: Value) -> Value:
            return Value(value.dtype, (ONE if value.span == 1 else _LENGTH,), (ONE,), value.role, value.alignment)

        def moved(expr: scalar.Expr) -> scalar.Expr:
            if not isinstance(expr, scalar.Load):
                return expr
            return scalar.load(generic(expr.value), position.index if expr.offset.vars else ZERO)

        exprs = scalar.rewrite(bound.exprs, moved)
        stores = tuple(Store(generic(store.value), position.index, x) for store, x in zip(bound.stores, exprs))
        return _Flat(Kernel(Map((position,)), stores), length, {generic(x.value): x.value for x in places})

    def placed(self, launch: Launch) -> Launch:
        """One of `kernel`'s launches, at this length and on the original tensors."""

        def known(index: Index) -> Index:
            return Index.of(index.evaluate(lambda _: self.length))

        def original(given: Argument) -> Argument:
            if isinstance(given, Number):
                return replace(given, index=known(given.index))
            return replace(given, value=self.originals.get(given.value, given.value))

        assert launch.part
        x, y, z = map(known, launch.grid)
        part = replace(launch.part, blocks=known(launch.part.blocks))
        return replace(launch, arguments=tuple(map(original, launch.arguments)), grid=(x, y, z), part=part)
