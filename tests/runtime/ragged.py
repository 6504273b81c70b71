"""A ragged batch of queries that attend to ragged or paged keys, with its arrays and its results in float64."""

import numpy as np

from tests.runtime.helpers import nans, new_graph

H, D, LONGEST, PAGE = 2, 8, 7, 2
TOKEN = H * D
QUERIES, KEYS = (3, 0, 5), (7, 2, 4)
B, PAGES = len(QUERIES), -(-LONGEST // PAGE)


def column(numbers, dtype=np.int32):
    return np.array(numbers, dtype).reshape(-1, 1, 1, 1)


def starts(lengths, step=TOKEN):
    return column(np.cumsum([0, *lengths]) * step, np.int64)


def attention(device, paged=None, backward=False, token=TOKEN, **keywords):
    """`paged` is None, "padded" or "packed", for the table. With `backward`, a token of a gradient spans `token`."""
    g = new_graph(device, **keywords)
    lengths = {f"seq_len_{x}": g.tensor([B, 1, 1, 1], name=f"{x}_lengths") for x in ("q", "kv")}
    settings = {"use_padding_mask": True, "attn_scale": 0.5, **lengths}

    def ragged(tensor, name, token=TOKEN):
        tensor.set_name(name).set_stride([LONGEST * token, D, token, 1])
        return tensor.set_ragged_offset(g.tensor([B + 1, 1, 1, 1], name=f"{name}_starts"))

    q = ragged(g.tensor([B, H, LONGEST, D]), "q")
    if paged:
        k, v = (g.tensor([B * PAGES, H, PAGE, D], name=name) for name in "kv")
        table = g.tensor([B, 1, PAGES, 1], name="table")
        if paged == "packed":
            table.set_ragged_offset(g.tensor([B + 1, 1, 1, 1], name="table_starts"))
        settings |= {f"paged_attention_{x}_table": table for x in "kv"} | {"paged_attention_max_seq_len_kv": LONGEST}
    else:
        k, v = (ragged(g.tensor([B, H, LONGEST, D]), name) for name in "kv")
    o, stats = g.sdpa(q, k, v, generate_stats=backward, **settings)
    ragged(o.set_output(True), "o")
    if backward:
        do = ragged(g.tensor([B, H, LONGEST, D]), "do")
        for name, gradient in zip(("dq", "dk", "dv"), g.sdpa_backward(q, k, v, o, do, stats, **settings)):
            ragged(gradient.set_output(True), name, token)
    return g


def arrays(paged=None, queries=QUERIES, keys=KEYS, seed=0):
    """The pack, whose arrays hold only the tokens that exist, and the o that it should get."""
    rng = np.random.default_rng(seed)
    q, k, v = (rng.normal(size=(sum(n), H, D)).astype(np.float32) for n in (queries, keys, keys))
    pack = {"q": q, "o": nans(*q.shape), "q_lengths": column(queries), "kv_lengths": column(keys)}
    pack |= {"q_starts": starts(queries), "o_starts": starts(queries)}
    if not paged:
        pack |= {"k": k, "v": v, "k_starts": starts(keys), "v_starts": starts(keys)}
    else:
        pages, counts = rng.permutation(B * PAGES).reshape(B, PAGES), [-(-n // PAGE) for n in keys]
        for name, tokens in (("k", k), ("v", v)):
            pack[name] = nans(B * PAGES, H, PAGE, D)
            places = [(sample, key) for sample in range(B) for key in range(keys[sample])]
            for (sample, key), token in zip(places, tokens):
                pack[name][pages[sample, key // PAGE], :, key % PAGE] = token
        is_used = np.arange(PAGES) < np.array(counts)[:, None]
        if paged == "packed":
            pack |= {"table": pages[is_used].astype(np.int32), "table_starts": starts(counts, 1)}
        else:  # What lies past a sample's last page is never looked at.
            pack["table"] = np.where(is_used, pages, -(2**31)).astype(np.int32).reshape(B, 1, PAGES, 1)
    return pack, results(q, k, v, q, queries, keys)[0]


def results(q, k, v, do, queries=QUERIES, keys=KEYS):
    """o, dq, dk and dv."""
    found = []
    for q_, do_, k_, v_ in zip(*map(_samples, (q, do, k, v), (queries, queries, keys, keys))):
        weights = np.exp(q_ @ k_.swapaxes(1, 2) / 2)
        weights /= weights.sum(2, keepdims=True)
        o = weights @ v_
        dscore = weights * (do_ @ v_.swapaxes(1, 2) - (do_ * o).sum(2, keepdims=True)) / 2
        found.append([o, dscore @ k_, dscore.swapaxes(1, 2) @ q_, weights.swapaxes(1, 2) @ do_])
    return [np.concatenate(each, 1).swapaxes(0, 1) for each in zip(*found)]


def _samples(tokens, lengths):
    return np.split(tokens.astype(np.float64).swapaxes(0, 1), np.cumsum(lengths)[:-1], 1)


def dropout(device):
    """With values that are the identity, o is the weights, and so is dv's transpose when do is the identity too."""
    g = new_graph(device)
    q, k, v = (g.tensor([1, 1, 16, 16], name=name) for name in "qkv")
    o = g.attention(q, k, v, dropout=0.5).set_output(True).set_name("o")
    g._gradients({o: v}, [v])[0].set_output(True).set_name("dv")
    eye = np.eye(16, dtype=np.float32)[None, None]
    return g, {"q": 0 * eye, "k": 0 * eye, "v": eye}
