"""Attention problems, each described by one line: the graph and the data for it, and a way to draw them."""

import dataclasses
import math

import numpy as np

from dnnjit import knob_type, ops
from dnnjit._dtypes import to_data_type
from dnnjit.graph.gradients import backpropagate
from dnnjit.graph.verification import Trial
from dnnjit.ir import layouts
from dnnjit.runtime.sim import simulation
from tests.compiler.interpreter import builder, interpret
from tests.support import judge, new_graph, output

ORDERS = {"heads first": (0, 1, 2, 3), "tokens first": (0, 2, 1, 3), "transposed": (0, 1, 3, 2)}
LAYOUTS = (*ORDERS, "packed", "misaligned")
HOLE = 5  # every key whose place is a multiple of this is masked, by whatever can mask single keys


def _capped(g, score, table):
    return g.mul(g.tanh(g.mul(score, 0.5)), 2.0)


def _with_table(g, score, table):
    return g.mul(score, g.add(table, 1.5))


def _with_holes(g, score, table):
    is_hole = g.cmp_eq(g.mod(g.gen_index(score, 3), HOLE), 0)
    return g.binary_select(-math.inf, g.add(score, g.mul(g.gen_index(score, 1), 0.25)), is_hole)


def _causal(g, score, table):
    return g.binary_select(score, -math.inf, g.cmp_ge(g.gen_index(score, 2), g.gen_index(score, 3)))


SCORE_FUNCTIONS = {"cap": _capped, "table": _with_table, "holes": _with_holes, "causal": _causal}
TRACED_FUNCTIONS = {
    "cap": lambda score, b, h, i, j: ops.tanh(score * 0.5) * 2.0,
    "table": lambda score, b, h, i, j: score * (1 + (i + j + h) % 3) * 0.5,
    "holes": lambda score, b, h, i, j: ops.binary_select(-math.inf, score + b, j % HOLE == 0),
    "causal": lambda score, b, h, i, j: ops.binary_select(score, -math.inf, i >= j),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    dtype: str = "float32"
    batch: int = 1
    heads: tuple = (1, 1, 1)  # of q, k and v
    queries: int = 19
    keys: int = 37
    sizes: tuple = (16, 16)  # of a key and of a value
    passes: str = "forward"  # or "backward" alone, or "both"
    is_torch: bool = False  # through `attention` and automatic gradients, not `sdpa` and `sdpa_backward`
    sharpness: float = 1  # about the deviation of the scores
    has_scale_tensor: bool = False
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    alibi: bool = False
    bias: str = ""  # the axes that it has, of "bhij"
    bias_masks: bool = False
    mask: str = ""  # likewise
    lengths: tuple = ()  # those of the queries, and those of the keys
    is_ragged: bool = False
    pages: tuple = (0, 0)  # the size of those of k and of v
    block_mask: bool = False
    sink: bool = False
    dropout: str = ""  # "seed" or "mask"
    score: str = ""
    has_extras: bool = False  # the maximum, the sum and dropout's mask are results too
    has_nans: bool = False  # wherever nothing may be read
    layout: str = "heads first"
    prologue: bool = False
    epilogue: bool = False
    is_dynamic: bool = False
    engine: int = 0
    tile: int = 0
    split: int = 0

    def __repr__(self):
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def scores(self):
        return (self.batch, self.heads[0], self.queries, self.keys)


class Problem:
    """A case in a graph. `given` has the data that a Trial cannot choose."""

    def __init__(self, g, case):
        self.g, self.case, self.given, self._rng = g, case, {}, np.random.default_rng(0)
        self._lengths = [np.reshape(x, (-1, 1, 1, 1)) for x in case.lengths or case.scores[2:]]
        self._offsets, self._keywords = {}, {}
        is_live = self._add_masks()
        self._inputs = [self._tokens(name, ~is_live.any((1, 3 if name == "q" else 2))) for name in "qkv"]
        operands = [g.mul(x, 0.75) if case.prologue else x for x in self._inputs]
        self.results = (self._as_torch if case.is_torch else self._as_cudnn)(*operands)
        output(*self.results)
        if case.has_nans and case.passes == "backward" and not (case.is_torch or case.is_ragged):
            is_past, made = np.arange(case.queries)[:, None] >= self._lengths[0], Trial(g, given=self.given).inputs
            self.given |= {x: np.where(is_past, np.nan, made[x]) for x in self._saved}

    def _constant(self, values, dtype=None):
        self.given[x := self.g.tensor(np.shape(values), None, dtype)] = values
        return x

    def _signed(self, dims):
        return self._rng.uniform(1 / 32, 1, dims) * self._rng.choice([-1, 1], dims)

    def _along(self, axes):
        return [size if axis in axes else 1 for axis, size in zip("bhij", self.case.scores)]

    def _add_masks(self):
        """Gives the pairs that they leave."""
        case, keywords, (queries, keys) = self.case, self._keywords, self._lengths
        _, _, i, j = np.indices(case.scores, sparse=True)
        is_live, is_key = (i < queries) & (j < keys), (j % HOLE != 0) | (case.keys == 1)
        past_diagonal = j - i - (keys - queries) * case.bottom_right
        is_live = is_live & (past_diagonal > -(case.left or math.inf))
        is_live = is_live & (past_diagonal <= (math.inf if case.right is None else case.right))
        is_live = is_live & {"holes": j % HOLE != 0, "causal": i >= j}.get(case.score, True)
        if case.lengths:
            keywords["seq_len_q"], keywords["seq_len_kv"] = (self._constant(x, "int32") for x in self._lengths)
        if case.bias:
            bias = 2 * self._signed(self._along(case.bias))
            if case.bias_masks:
                bias = np.where((self._rng.random(bias.shape) < 0.8) & ("j" not in case.bias or is_key), bias, -np.inf)
            keywords["bias"], is_live = self._constant(bias), is_live & (bias > -np.inf)
        if case.mask:
            mask = (self._rng.random(self._along(case.mask)) < 0.8) & ("j" not in case.mask or is_key)
            keywords["mask"], is_live = self._constant(mask, "bool"), is_live & mask
        if case.block_mask:
            bits = self._rng.random((*case.scores[:2], -(-case.queries // 128), -(-case.keys // 1024) * 8)) < 0.7
            keywords["block_mask"] = self._constant(np.packbits(bits, -1, "little"), "uint8")
            is_live = is_live & bits[:, :, i[0, 0] // 128, j[0, 0] // 128]
        return np.broadcast_to(is_live, case.scores)

    def _strides(self, dims):
        _, heads, length, size = dims
        if self.case.layout == "packed":  # as in the result of one projection to q, k and v
            return (3 * length * heads * size, size, 3 * heads * size, 1)
        if self.case.layout == "misaligned":
            return (length * (heads * (size + 1) + 2), size + 1, heads * (size + 1) + 2, 1)
        return layouts.packed(dims, ORDERS[self.case.layout])

    def _input(self, dims, dtype=None):
        return self.g.tensor(dims, self._strides(dims), dtype, alignment=1 if self.case.layout == "misaligned" else 16)

    def _ragged(self, x, side):
        """Tensors with the same strides share their offsets."""
        if self.case.is_ragged:
            key = (side, *x.get_stride())
            x.set_ragged_offset(self._offsets.setdefault(key, self.g.tensor([self.case.batch + 1, 1, 1, 1])))
        return x

    def _result(self, x, side):
        return self._ragged(x.set_stride(self._strides(x.get_dim())), side)

    def _tokens(self, name, is_dead):
        """Named by their port. Those that are dead, [batch, length], take no part."""
        case, side = self.case, int(name in "kv")
        heads, size = case.heads[max(0, "qkv".find(name))], case.sizes[name not in "qk"]
        values = self._signed((case.batch, heads, case.scores[2 + side], size))
        values = np.where(is_dead[:, None, :, None] & case.has_nans, np.nan, values)
        if side and (page := case.pages[name == "v"]):
            return self._paged(name, values, page)
        self.given[x := self._ragged(self._input(values.shape), side)] = values
        return x

    def _paged(self, name, values, size):
        """In shuffled pages, among others that no table names. The entries past a sample's end name no page."""
        case, (batch, heads, _, features) = self.case, values.shape
        count = -(-case.keys // size)
        table = self._rng.permutation(batch * count + 2)[2:].reshape(batch, count)
        pool = np.full((batch * count + 2, heads, size, features), np.nan if case.has_nans else 1.0)
        key = np.arange(case.keys)
        pool[table[:, key // size], :, key % size] = values.swapaxes(1, 2)
        table = np.where(np.arange(count) * size < self._lengths[1][:, 0, 0], table, -7)
        self._keywords[f"paged_attention_{name}_table"] = self._constant(table[:, None, :, None], "int32")
        self._keywords["paged_attention_max_seq_len_kv"] = case.keys
        self.given[x := self._input(pool.shape)] = pool
        return x

    def _scale(self):
        scale = 3 * self.case.sharpness / math.sqrt(self.case.sizes[0])
        return self._constant(np.full((1, 1, 1, 1), scale), "float32") if self.case.has_scale_tensor else scale

    def _loss(self):
        return self._tokens("do", np.arange(self.case.queries) >= self._lengths[0][:, 0, 0])

    def _finished(self, x, side):
        if self.case.epilogue:
            x = self.g.relu(self.g.add(x, self._input(x.get_dim())), 0.25)
        return self._result(x, side)

    def _as_torch(self, q, k, v):
        case, g, bias = self.case, self.g, self._keywords.get("bias")
        o = g.attention(
            *(q, k, v),
            scale=self._scale(),
            mask=self._keywords.get("mask", bias),
            window=(case.left and case.left - 1, case.right),
            dropout=0.3 * bool(case.dropout),
            seed=2**40 + 3 if case.dropout else None,
            score_mod=TRACED_FUNCTIONS.get(case.score),
        )
        if case.passes == "forward":
            return [self._finished(o, 0)]
        return [o, *backpropagate(g, {o: self._loss()}, [*self._inputs, *filter(None, [bias])])]

    def _cudnn_keywords(self):
        case, g = self.case, self.g
        keywords = self._keywords | {
            "attn_scale": self._scale(),
            "use_padding_mask": bool(case.lengths),
            "use_alibi_mask": case.alibi,
            "diagonal_band_left_bound": case.left,
            "diagonal_band_right_bound": case.right,
            "diagonal_alignment": "bottom_right" if case.bottom_right else "top_left",
        }
        if case.sink:
            keywords["sink_token"] = self._constant(3 * self._signed(self._along("h")), "float32")
        if case.dropout == "seed":
            keywords["dropout"] = (0.3, *(self._constant([[[[x]]]], "int64") for x in (-(2**60) - 1, 2**33 + 5)))
        elif case.dropout:
            keywords["dropout"] = (g.tensor(case.scores), g.tensor([1, 1, 1, 1]))
        if case.score:
            table = g.tensor(self._along("hj")) if case.score == "table" else None
            keywords["score_mod"] = lambda g, score: SCORE_FUNCTIONS[case.score](g, score, table)
        return keywords

    def _as_cudnn(self, q, k, v):
        case, g, keywords, rows = self.case, self.g, self._cudnn_keywords(), self.case.scores[:3]
        extras = {"rng_dump": g.tensor(case.scores)} if case.has_extras and case.dropout else {}
        if case.passes == "backward":
            o, stats = self._input([*rows, case.sizes[1]]), self._input([*rows, 1], "float32")
            self._saved, results = (self._ragged(o, 0), self._ragged(stats, 0)), []
        else:
            extras |= {name: g.tensor([*rows, 1]) for name in ("score_max", "score_sum_exp") if case.has_extras}
            o, stats = g.sdpa(q, k, v, generate_stats=True, **keywords, **extras)
            results, extras = [self._finished(o, 0), self._result(stats, 0), *extras.values()], {}
        if case.passes == "forward":
            return results
        for name, x in (("dBias", keywords.get("bias")), ("dSink_token", keywords.get("sink_token"))):
            extras |= {name: g.tensor(x.get_dim())} if x else {}
        gradients = g.sdpa_backward(q, k, v, o, self._loss(), stats, **keywords, **extras)
        return [*results, *map(self._finished, gradients, (0, 1, 1)), *extras.values()]


def problem(device, case):
    """With its plan chosen. The device may be "interpreter"."""
    dtype = to_data_type(case.dtype)
    if device == "interpreter":
        return Problem(builder(dtype), case)
    made = Problem(g := new_graph(device, dtype, is_dynamic_shape_enabled=case.is_dynamic), case)
    if case.engine or case.tile or case.split:
        engine, wanted = case.engine % g.get_engine_count(), {knob_type.TILE: case.tile, knob_type.SPLIT_K: case.split}
        knobs = {
            k.type: min(max(wanted.get(k.type, 0), k.min_value), k.max_value) for k in g.get_knobs_for_engine(engine)
        }
        g.create_execution_plan(engine, knobs)
    return made


def run(device, case, may_be_inconclusive=False):
    """Assert that every result is right, and the same in a second run with the threads in another order."""
    made = problem(device, case)
    g, keywords = made.g, {"given": made.given, "may_be_inconclusive": may_be_inconclusive}
    if device == "interpreter":
        return made, interpret(g, is_dynamic=case.is_dynamic, **keywords)
    trial = Trial(g, given=made.given)
    g.build()
    g.execute(trial.pack)
    first = [array.tobytes() for array in trial.outputs.values()]
    judge(trial, may_be_inconclusive)
    trial.reset()
    with simulation(reverse=True):
        g.execute(trial.pack)
    assert [array.tobytes() for array in trial.outputs.values()] == first, "a second run gave other bits"
    return made, trial


_SIZES = (1, 3, 8, 16, 20, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256, 264, 320)
_LENGTHS = (1, 1, 2, 7, 16, 17, 31, 32, 33, 50, 64, 65, 100, 127, 128, 129, 192, 200, 257, 300)
_HEADS = ((1, 1, 1), (1, 1, 1), (2, 2, 2), (3, 3, 3), (2, 1, 1), (4, 2, 2), (4, 2, 1), (6, 2, 3), (8, 1, 1), (5, 1, 5))
_MOST_SCORES = 120_000


def _shapes(rng, work):
    while True:
        size, queries = rng.choice(_SIZES), rng.choice(_LENGTHS)
        keys = rng.choice([queries, *rng.sample(_LENGTHS, 2)])
        if rng.random() < 0.15:  # decoding
            queries, keys = rng.choice([1, 1, 2, 4]), rng.choice([513, 1100, 2048, 2500])
        sizes = (size, rng.choice([size, size, rng.choice(_SIZES)]))
        case = Case(batch=rng.choice([1, 2, 3]), heads=rng.choice(_HEADS), queries=queries, keys=keys, sizes=sizes)
        tokens = case.batch * case.heads[0] * max(queries, keys) * max(sizes)
        if math.prod(case.scores) <= min(_MOST_SCORES, work / sum(sizes)) and tokens <= work / 20:
            return case


def random_case(rng, work):
    """Any mixture of features that the interfaces allow, with up to `work` multiply-adds in the forward pass."""

    def seldom(chance, *choices, otherwise=None):
        return rng.choice(choices) if rng.random() < chance else otherwise

    def flag(chance):
        return rng.random() < chance

    case, axes = _shapes(rng, work), ("bhij", "hij", "bij", "ij", "bj", "j", "hj", "bhi", "h")
    chosen = {
        "dtype": rng.choice(["float32", "float16", "bfloat16"]),
        "passes": rng.choice(["forward", "forward", "backward", "backward", "both"]),
        "is_torch": flag(0.2),
        "sharpness": seldom(0.2, 4, 20),
        "has_scale_tensor": flag(0.15),
        "left": seldom(0.25, 1, 2, 9, 40, 64, 130),
        "right": seldom(0.5, 0, 0, 0, 0, 3, 70),
        "bias": seldom(0.25, *axes),
        "dropout": seldom(0.2, "seed", "seed", "mask"),
        "score": seldom(0.25, *SCORE_FUNCTIONS),
        "has_nans": flag(0.6),
        "layout": rng.choice([*LAYOUTS, "heads first", "tokens first"]),
        "is_dynamic": flag(0.3),
        "engine": seldom(0.1, 1),
        "tile": seldom(0.4, *range(8)),
        "split": seldom(0.2, 1, 2, 3, 8),
    }
    chosen["bias_masks"] = chosen["bias"] and flag(0.4)
    if chosen["is_torch"]:
        chosen["mask"] = not chosen["bias"] and seldom(0.6, *axes)
    else:
        chosen |= {"bottom_right": flag(0.4), "sink": flag(0.2), "has_extras": flag(0.15)}
        chosen |= {
            "alibi": chosen["right"] == 0 and flag(0.25),
            "block_mask": chosen["passes"] == "forward" and flag(0.2),
        }
        if flag(0.5):
            drawn = (
                [seldom(0.7, *range(most + 1), otherwise=most) for _ in range(case.batch)] for most in case.scores[2:]
            )
            chosen |= {"lengths": tuple(map(tuple, drawn)), "is_ragged": flag(0.4)}
        if "lengths" in chosen and chosen["passes"] == "forward":
            chosen["pages"] = seldom(0.5, (16, 16), (16, 16), (1, 1), (5, 5), (128, 128), (32, 8), (16, 0), (0, 64))
    if not chosen.get("is_ragged"):  # only attention itself reads and writes ragged tensors
        chosen |= {"prologue": flag(0.15), "epilogue": flag(0.15)}
    return dataclasses.replace(case, **{name: x for name, x in chosen.items() if x or (name, x) == ("right", 0)})
