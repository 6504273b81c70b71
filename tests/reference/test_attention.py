"""The reference's attention: its values against PyTorch, the reach of its bounds, and dropout's statistics."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from dnnjit import reference
from dnnjit.graph.verification import Trial
from dnnjit.operations import OPERATIONS
from dnnjit.reference._scores import COMMON_INPUTS, INTEGER_PORTS, random_words
from tests.operations.attention_cases import Case, problem, random_case
from tests.sweeps import drawn

torch = pytest.importorskip("torch", reason="PyTorch is the independent oracle for the reference")


def test_the_ports_are_where_the_reference_takes_them_to_be():
    ports = OPERATIONS["sdpa"].inputs
    assert len(ports) == COMMON_INPUTS
    assert tuple(at for at, port in enumerate(ports) if port.dtype and "INT" in port.dtype.name[:3]) == INTEGER_PORTS


def one_head(case, x, b, h, kept):
    """Its o and stats, from the tokens that it has. `x` holds the inputs, by port."""
    queries, keys = (own[b] for own in case.lengths) if case.lengths else case.scores[2:]

    def tokens(name):
        own = x[name][:, h * x[name].shape[1] // case.heads[0]]
        if (table := x.get(f"page_table_{name}")) is None:
            return own[b, :keys]
        return own[table[b, 0, :, 0].long().clamp(min=0)].flatten(0, 1)[:keys]

    def pairs(whole):
        return whole.expand(case.scores)[b, h, :queries, :keys]

    scores = x["q"][b, h, :queries] @ tokens("k").T * 3 * case.sharpness / math.sqrt(case.sizes[0])
    scores = 2 * torch.tanh(scores / 2) if case.score else scores
    scores = scores + (pairs(x["bias"]) if case.bias else 0)
    if case.alibi:
        whole = 2 ** math.floor(math.log2(case.heads[0]))
        slopes = [2 ** (-8 * at / whole) for at in (*range(1, whole + 1), *np.arange(0.5, whole))]
        scores = scores + slopes[h] * (torch.arange(keys) - torch.arange(queries)[:, None]).double()
    keeps, diagonal = scores > -math.inf, (keys - queries) * case.bottom_right
    keeps = keeps if case.right is None else keeps.tril(diagonal + case.right)
    keeps = keeps if case.left is None else keeps.triu(diagonal - case.left + 1)
    for i, j in np.ndindex(-(-queries // 128), -(-keys // 128)) if case.block_mask else ():
        keeps[128 * i : 128 * i + 128, 128 * j : 128 * j + 128] &= bool(
            int(x["block_mask"][b, h, i, j // 8]) >> j % 8 & 1
        )
    # A row with no key gives all its weight to this column, whether or not it is a sink.
    last = x["sink_token"][0, h].expand(queries, 1) if case.sink else scores.new_full((queries, 1), -1e200)
    scores = torch.cat([scores.masked_fill(~keeps, -math.inf), last], 1)
    o = (scores.softmax(1)[:, :-1] * pairs(kept)) @ tokens("v")
    stats, missing = scores.logsumexp(1, True), (0, 0, 0, case.queries - queries)
    pad = torch.nn.functional.pad
    return pad(o, missing), pad(stats.masked_fill(stats < -1e100, -math.inf), missing, value=-math.inf)


@drawn(40, 400, st.integers(0, 2**32))
def test_against_torch(seed):
    case = random_case(random.Random(seed), 3e5)
    plain = {
        name: getattr(Case, name) for name in ("is_torch", "mask", "has_nans", "prologue", "epilogue", "is_ragged")
    }
    case = replace(case, **plain, dtype="float64", has_scale_tensor=False, score=case.score and "cap", has_extras=True)
    made = problem("interpreter", replace(case, passes="forward" if case.passes == "forward" else "both"))
    trial, x, expected = Trial(made.g, given=made.given), {}, {}
    for node in (node for node in made.g._nodes if node.op.startswith("sdpa")):
        for port, tensor in OPERATIONS[node.op].by_name(node.inputs, node.outputs).items():
            if tensor in trial.inputs:
                x[port] = torch.tensor(trial.inputs[tensor].astype(np.float64), requires_grad=True)
            elif tensor in trial.outputs:
                expected[port] = trial.expected[tensor]
    kept = torch.ones(1)
    if case.dropout:
        kept = torch.tensor(expected["rng_dump"].value) * x.get("dropout_scale", 1 / 0.7)
    heads = [one_head(case, x, b, h, kept) for b, h in np.ndindex(case.scores[:2])]
    found = {name: torch.stack(own).unflatten(0, case.scores[:2]) for name, own in zip(("o", "stats"), zip(*heads))}
    if wanted := [name for name in x if f"d{name}" in expected]:
        gradients = torch.autograd.grad(found["o"], [x[name] for name in wanted], x["do"])
        found |= {f"d{name}": gradient for name, gradient in zip(wanted, gradients)}
    for name, y in found.items():
        assert (result := reference.compare(y.detach().numpy(), expected[name])).ok, (case, name, str(result))
        assert expected[name].bound.max() < 1e-7
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(expected["max"].value + np.log(expected["sum_exp"].value), expected["stats"].value)


@pytest.mark.parametrize("passes", ["forward", "backward"])
@pytest.mark.parametrize(
    "mistake",
    [{"right": 1}, {"left": 201}, {"sharpness": 1.03}, {"sink": True}, {"lengths": ((260,), (259,))}],
    ids=str,
)
def test_in_bfloat16_the_bounds_show_one_key_too_many_or_a_slightly_wrong_scale(mistake, passes):
    case = Case("bfloat16", 1, (1, 1, 1), 260, 260, (64, 64), passes, left=200, right=0, lengths=((260,), (260,)))
    right, wrong = (
        list(Trial(made.g, given=made.given).expected.values())
        for made in (problem("interpreter", each) for each in (case, replace(case, **mistake)))
    )
    assert not any(y.weakness for y in right)
    assert not reference.compare(wrong[0].value, right[0]).ok


def kept(probability, seed=1, offset=0, heads=4, side=256):
    return random_words(seed, offset, *np.indices((heads, side, side), sparse=True)) >= probability * 2**32


def assert_chance(events, chance):
    """Within 5 standard deviations."""
    assert abs(events.mean() - chance) < 5 * math.sqrt(chance * (1 - chance) / events.size)


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_dropout_keeps_its_share_of_each_row_and_column(probability):
    mask, chance = kept(probability), 1 - probability
    assert_chance(mask, chance)
    for axis in (1, 2):  # the counts vary as much as a binomial's, and no more
        assert abs(mask.sum(axis).var() / (256 * chance * probability) - 1) < 0.25


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_is_independent_across_keys_rows_heads_seeds_and_offsets(probability):
    mask = kept(probability)
    others = [np.roll(mask, step, axis) for axis in (1, 2) for step in (1, 2, 3, 4, 16, 64)]
    others += [np.roll(mask, 1, 0), np.roll(mask, (1, 1), (1, 2)), np.roll(mask, (1, -1), (1, 2))]
    others += [kept(probability, seed=seed) for seed in (0, 2, -1, 1 + 2**32, 1 - 2**63)]
    others += [kept(probability, offset=offset) for offset in (1, 4, 2**32)] + [kept(probability, 0, 1)]
    for other in others:
        assert_chance(mask & other, (1 - probability) ** 2)
    corners = mask[:, ::2, ::2] & mask[:, 1::2, ::2] & mask[:, ::2, 1::2] & mask[:, 1::2, 1::2]
    assert_chance(corners, (1 - probability) ** 4)


def test_no_two_rows_of_dropout_are_alike():
    signs = 2.0 * kept(0.5).reshape(-1, 256) - 1
    assert np.abs(np.triu(signs @ signs.T, 1)).max() < 6.5 * 16
