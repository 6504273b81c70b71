"""Runs fused kernels in NumPy, so that lowering and fusion are tested with no compiler and no back end.

It is stricter than a device. A load must be in bounds and of something that an earlier kernel wrote, and each element
of a result must be written exactly once, or by a scatter twice.
"""

import math

import numpy as np

from dnnjit._spec import Role
from dnnjit.compiler.families import Family
from dnnjit.compiler.lowering import fused_kernels
from dnnjit.graph.builder import Builder
from dnnjit.graph.inference import GraphTypes
from dnnjit.graph.verification import Trial
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Contract, Reduce, Rows, Scan, Scatter, Sort
from dnnjit.ir.index import Lookup, Size
from dnnjit.ir.sorting import in_sorted_order
from dnnjit.ir.value import Ragged
from dnnjit.reference._rounding import round_to
from tests.support import judge


def _in_double(function):
    return lambda *args: function(*(np.asarray(x, np.float64) for x in args))


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _round_to_odd(x):
    nearest = x.astype(np.float32)
    towards_zero = np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, np.float32(0)), nearest)
    return (towards_zero.view(np.uint32) | (nearest != x)).view(np.float32)


_PRIMITIVES = {
    **{name: getattr(np, name) for name in ("add", "abs", "ceil", "floor", "rint", "sqrt")},
    **{name: _in_double(getattr(np, name)) for name in ("exp", "exp2", "expm1", "log", "log1p")},
    **{name: _in_double(getattr(np, name)) for name in ("sin", "cos", "tan", "tanh", "log2", "log10")},
    "atan2": _in_double(np.arctan2),
    "erfc": _in_double(np.vectorize(math.erfc, otypes=[float])),
    "fast_exp": _in_double(np.exp),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "neg": np.negative,
    "pow": _in_double(np.power),
    "rsqrt": _in_double(lambda x: 1 / np.sqrt(x)),
    "erf": _in_double(np.vectorize(math.erf, otypes=[float])),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "select": np.where,
    "convert": lambda x: x,
    "dequantise": lambda code, zero, scale, offset: (code - zero) * scale + offset,
    "round_to_odd": _round_to_odd,
}


class _Points:
    """Every point of some axes, each axis along its own dimension of an array."""

    def __init__(self, machine, axes, registers=()):
        self._machine, self._registers = machine, dict(registers)
        self.shape = tuple(machine.size(axis.extent) for axis in axes)
        assert len(set(axes)) == len(axes) and min(self.shape, default=1) > 0
        self._coords = dict(zip(axes, np.indices(self.shape, sparse=True)))

    def index(self, index):
        return np.asarray(index.evaluate(self._leaf))

    def _leaf(self, atom):
        if isinstance(atom, Lookup):
            return self._look_up(atom)
        return self._machine.sizes[atom.name] if isinstance(atom, Size) else self._coords[atom]

    def _look_up(self, atom):
        if atom.source.role is Role.BY_VALUE:  # a ragged tensor's capacity
            return self.index(atom.count) - 1
        (found,) = self.evaluate([scalar.load(atom.source, atom.offset, atom.conditions)])
        is_wanted, count = self.holds(atom.conditions), self.index(atom.count)
        found = found + count * (atom.from_end & (found < 0))
        assert np.all(~is_wanted | ((found >= 0) & (found < count) & (found % atom.unit == 0))), "out of range"
        return np.where(is_wanted, found // atom.unit, -(-np.maximum(count, 0) // atom.unit))

    def holds(self, guard):
        result = np.ones(self.shape, bool)
        for condition in guard:
            result &= self.index(condition) >= 0
        return result

    def places(self, value, offset, guard):
        mask = self.holds(guard)
        offsets = np.broadcast_to(self.index(offset), self.shape)[mask]
        assert np.all((offsets >= 0) & (offsets < self._machine.size(value.span))), f"{offset} is out of bounds"
        return mask, offsets

    def evaluate(self, roots):
        done = dict(self._registers)
        for expr in scalar.walk(roots):
            if expr not in done:
                done[expr] = np.asarray(self._step(expr, [done[arg] for arg in expr.args])).astype(expr.dtype.numpy)
        return [np.broadcast_to(done[root], self.shape) for root in roots]

    def _step(self, expr, args):
        match expr:
            case scalar.Const():
                return expr.number
            case scalar.Table():
                return self._machine.memory(expr.value)[0]
            case scalar.Op(name="entry"):
                assert args[1].min() >= 0
                return args[0][args[1]]
            case scalar.Op(name="convert") if expr.dtype.is_tiny and expr.dtype.is_float:
                return round_to(args[0].astype(np.float64), expr.dtype)
            case scalar.Op(name="saturated"):
                return np.clip(np.rint(np.nan_to_num(args[0])), expr.dtype.least, expr.dtype.greatest)
            case scalar.Op():
                operands = expr.args[1:] if expr.name == "select" else expr.args
                assert len({arg.dtype for arg in operands}) == 1, f"{expr.name} mixes types"
                if expr.name == "bit_cast":
                    return args[0].view(expr.dtype.numpy)
                assert expr.name == "convert" or not operands[0].dtype.is_narrow_float
                return _PRIMITIVES[expr.name](*args)
            case scalar.Where():
                assert expr.args[0].dtype is expr.args[1].dtype
                return np.where(self.holds(expr.guard), *args)
            case scalar.IndexValue():
                return self.index(expr.index)
            case scalar.Argument():
                return self._machine.memory(expr.value)[0][0]
            case scalar.Load():
                mask, offsets = self.places(expr.value, expr.offset, expr.guard)
                data, writes = self._machine.memory(expr.value)
                assert expr.value.role is Role.INPUT or writes[offsets].all(), "a load precedes its store"
                result = np.zeros(self.shape, data.dtype)
                result[mask] = data[offsets]
                return result
        raise AssertionError(f"a kernel cannot hold a {type(expr).__name__}")

    def store(self, stores):
        for store, numbers in zip(stores, self.evaluate([store.expr for store in stores])):
            assert store.expr.dtype is store.value.storage and store.value.role in (Role.OUTPUT, Role.VIRTUAL)
            mask, offsets = self.places(store.value, store.offset, store.guard)
            data, writes = self._machine.memory(store.value)
            data[offsets] = numbers[mask]
            if self._machine.is_scattering and writes.sum() == self._machine.size(store.value.count):  # after its copy
                assert len(set(offsets.tolist())) == len(offsets), "two points of a scatter land together"
            else:
                np.add.at(writes, offsets, 1)


class _Machine:
    def __init__(self, arrays, sizes):
        self.sizes, self._arrays, self._memory = sizes, arrays, {}
        self.is_scattering = False

    def size(self, index):
        return index.evaluate(lambda size: self.sizes[size.name])

    def memory(self, value):
        """A value's flat storage, and how often each element has been written."""
        if value not in self._memory:
            span = self.size(value.span)
            if value.role is Role.VIRTUAL:
                data = np.zeros(span, value.storage.numpy)
            else:
                array = self._arrays[value.position].view(f"u{value.dtype.itemsize}")
                data = np.lib.stride_tricks.as_strided(array, [span], [array.itemsize]).view(value.storage.numpy)
            self._memory[value] = data, np.zeros(span, np.int32)
        return self._memory[value]

    def run(self, kernel):
        assert not set(kernel.reads) & set(kernel.writes)
        anchor, results = kernel.anchor, []
        if isinstance(anchor, Reduce | Contract):
            points = _Points(self, anchor.axes + anchor.over)
            shape = (*points.shape[: len(anchor.axes)], -1)
            terms = [x.reshape(shape) for x in points.evaluate(anchor.operands)]
            points.store(kernel.input_stores)
            results = self._merged(anchor, terms) if isinstance(anchor, Reduce) else _sums_of_products(anchor, *terms)
        elif isinstance(anchor, Attend):
            results = self._attended(anchor)
        elif isinstance(anchor, Sort):
            results = self._sorted(anchor)
        elif isinstance(anchor, Scan):
            return _Points(self, anchor.axes, [(anchor.total, self._scanned(anchor))]).store(kernel.stores)
        _Points(self, anchor.axes, zip(anchor.results, results)).store(kernel.stores)

    def _scanned(self, anchor):
        points = _Points(self, anchor.axes + (anchor.step,) * (not anchor.is_running))
        terms, start = points.evaluate(anchor.operands)
        if anchor.is_running:
            return start + np.cumsum(terms, anchor.axes.index(anchor.step), terms.dtype)
        is_taken = points.index(anchor.step.index) < points.index(anchor.length)
        return start[..., 0] + np.where(is_taken, terms, 0).sum(-1, terms.dtype)

    def _sorted(self, anchor):
        (keys,) = _Points(self, anchor.rows + anchor.over).evaluate(anchor.operands)
        keys = keys.reshape(*keys.shape[: len(anchor.rows)], -1)
        origins = keys.argsort(kind="stable")[..., : self.size(anchor.place.extent)]
        kept = np.take_along_axis(keys, origins, -1)
        equal = kept[..., None] == kept[..., None, :]
        return origins, equal.sum(-1) * (np.triu(equal).sum(-1) == 1)

    def run_rows(self, kernel):
        assert not set(kernel.reads) & set(kernel.writes)
        anchor, held = kernel.anchor, {}
        for each in anchor.reductions:
            terms = _Points(self, (anchor.row, anchor.column), held).evaluate(each.operands)
            merged = self._merged(each, [x.reshape(len(x), -1, each.segment or x.shape[1]) for x in terms])
            held |= {result: x.repeat(each.segment or 1, 1) for result, x in zip(each.results, merged)}
        points = _Points(self, (anchor.row, anchor.column), held)
        terms = points.evaluate(kernel.statistics.anchor.operands) if kernel.statistics else ()
        points.store(kernel.input_stores)
        _Points(self, anchor.axes, {result: x[:, 0] for result, x in held.items()}).store(kernel.stores)
        if kernel.statistics:
            columns = kernel.statistics.anchor
            results = zip(columns.results, self._merged(columns, [x.T for x in terms]))
            _Points(self, columns.axes, results).store(kernel.statistics.stores)

    def _attended(self, anchor):
        pairs, summed = (*anchor.batch, *anchor.rows, *anchor.over), tuple(range(-len(anchor.over), 0))
        held = {}
        for result, (depth, a, b) in zip(anchor.product_results, anchor.products):
            for side, foreign in ((a, anchor.over), (b, anchor.rows)):
                assert side.dtype is anchor.values[0].dtype
                assert all(index.vars.isdisjoint(foreign) for index in scalar.indices([side])), "not a matrix product"
            a, b = (x.astype(np.float64) for x in _Points(self, (*pairs, depth)).evaluate([a, b]))
            held[result] = np.sum(a * b, -1).astype(np.float32)
        (mask,), statistics = _Points(self, pairs).evaluate([anchor.mask]), []
        if anchor.is_softmax:
            scores = np.where(mask, _Points(self, pairs, held).evaluate([anchor.score])[0], -np.inf)
            greatest = np.maximum(scores.max(summed, keepdims=True), np.float32(anchor.accumulator.least))
            held[anchor.exponential] = np.exp(scores - greatest)
            statistics = [x.sum(summed)[..., None] for x in (greatest, held[anchor.exponential])]
        weights = _Points(self, pairs, held).evaluate(anchor.weights)
        sums = []
        for weight, value in zip(weights, _Points(self, (*pairs, anchor.col)).evaluate(anchor.values)):
            weight = np.where(mask, weight, 0).astype(value.dtype).astype(np.float64)[..., None]
            terms = np.where(weight == 0, 0, weight * value.astype(np.float64))
            sums.append(terms.sum(tuple(axis - 1 for axis in summed)).astype(np.float32))
        return sums + statistics

    def _merged(self, anchor, state):
        """Pairwise, padded with the identity."""
        identity = _Points(self, ()).evaluate(anchor.combiner.identity)
        a, b = ([scalar.register(f"{side}{at}", x.dtype) for at, x in enumerate(anchor.results)] for side in "ab")
        merged = anchor.combiner.merge(tuple(a), tuple(b))
        while state[0].shape[-1] > 1:
            if state[0].shape[-1] % 2:
                state = [np.concatenate([x, np.full_like(x[..., :1], e)], -1) for x, e in zip(state, identity)]
            halves = [x[..., side::2] for side in (0, 1) for x in state]
            points = _Points(self, (), zip(a + b, halves))
            points.shape = halves[0].shape
            state = points.evaluate(merged)
        return [x[..., 0] for x in state]

    def check_coverage(self):
        for value, (_, writes) in self._memory.items():
            if isinstance(value, Ragged):
                assert writes.max() <= 1, "written twice"
            elif value.role in (Role.OUTPUT, Role.VIRTUAL):
                assert writes.max() == 1 and writes.sum() == self.size(value.count), "not written exactly once"


def _sums_of_products(anchor, a, *others):
    for at, operand in enumerate(anchor.operands):
        foreign = set(anchor.rows if at else anchor.cols)
        assert operand.dtype is anchor.operands[0].dtype
        assert all(index.vars.isdisjoint(foreign) for index in scalar.indices([operand])), "not a matrix product"
    wide = np.float64 if anchor.accumulator.is_float else np.int64
    return [np.sum(a.astype(wide) * b.astype(wide), -1).astype(anchor.accumulator.numpy) for b in others]


def builder(dtype, **types):
    """A graph that can take operations, but has no device."""
    return Builder("", GraphTypes(dtype, **types))


def kernels(g, is_gpu=True):
    family = Family(g._resolved().spec, is_dynamic=False)
    return fused_kernels(family.spec, family.values(family.variant(is_gpu)), is_gpu=is_gpu)


def interpret(g, *, is_gpu=True, is_dynamic=False, may_be_inconclusive=False, **keywords):
    """Run a graph's kernels on a Trial's data, assert that the results are right, and give the Trial."""
    trial, resolved = Trial(g, **keywords), g._resolved()
    family = Family(resolved.spec, is_dynamic)
    variant = family.variant(is_gpu)
    arrays = {at: trial.pack.get(tensor) for at, tensor in enumerate(resolved.tensors)}
    machine = _Machine(arrays, family.sizes(variant))
    with np.errstate(all="ignore"):
        for fused in fused_kernels(resolved.spec, family.values(variant), is_gpu=is_gpu):
            is_grouped = isinstance(fused.kernel.anchor, Contract) and fused.kernel.anchor.groups
            machine.is_scattering = is_grouped or fused.reason.startswith("a scatter")  # over zeros, or over a copy
            if isinstance(fused.kernel.anchor, Rows):
                machine.run_rows(fused.kernel)
                continue
            is_scatter = isinstance(fused.kernel.anchor, Scatter)
            for kernel in in_sorted_order(fused.kernel) if is_scatter else fused.kernel.in_turn:
                machine.run(kernel)
    machine.check_coverage()
    judge(trial, may_be_inconclusive)
    return trial
