{# Lanes along the rows. Operands, pairs and sums are all [feature or key][row], so no lane ever meets another. #}
constexpr int VECTORS = TILE / L;
INLINE i64 vectors_of(i64 rows) { return {{ "VECTORS" if rows.multiple_of % plan.tile == 0 else "vectors_for(rows)" }}; }

template <int DEPTH, i64 PITCH> INLINE void multiply(const float* own, const float* block, i64, float* pairs, i64 rows, i64 keys, Wanted& wanted) {
    Product<NONE, PITCH, 1, TILE, PACE>::template run<6, VECTORS>(block, own, TILE, pairs, keys, vectors_of(rows), DEPTH, wanted);
}

template <i64 PITCH> INLINE void add_weighted(const float* weights, const float* block, i64, float* sums, i64 rows, i64 keys, Wanted& wanted) {
    Product<IN_B, 1, PITCH, TILE, PACE>::template run<6, VECTORS>(block, weights, TILE, sums, {{ anchor.col.extent.const }}, vectors_of(rows), keys, wanted);
}
{% if across %}

// A tile's weights, which cover `keys`, as those of a whole block.
template <i64 PITCH> INLINE void keep_weights(float* to, const float* weights, Range block, Range keys) {
    for (i64 key = block.begin; key < block.end; ++key, to += PITCH)
        for (int at = 0; at < TILE; at += L) store(to + at, keys.holds({key, key + 1}) ? load(weights + (key - keys.begin) * TILE + at) : Floats{});
}
{% endif %}
{% if anchor.is_softmax %}

// Scores become exponentials, and what has been summed so far follows the greatest score.
static void exponentiate(float* scores, float* greatest, float* totals, float* sums, i64 rows, i64 keys) {
    for (i64 at = 0; at < vectors_of(rows) * L; at += L) {
        const Floats before = load(greatest + at);
        Floats tops[4] = {before, before, before, before};
        for (i64 key = 0; key < keys; key += 4)
#pragma GCC unroll 4
            for (int n = 0; n < 4; ++n) tops[n] = greater(load(scores + min(key + n, keys - 1) * TILE + at), tops[n]);
        const Floats top = greater(greater(tops[0], tops[1]), greater(tops[2], tops[3]));
        const Floats factor = fast_exp2((before - top) * TO_BINARY);
        Floats total{};
#pragma GCC unroll 2
        for (i64 key = 0; key < keys; ++key) {
            const Floats exponential = fast_exp2((load(scores + key * TILE + at) - top) * TO_BINARY);
            store(scores + key * TILE + at, exponential);
            total += exponential;
        }
        store(greatest + at, top);
        store(totals + at, load(totals + at) * factor + total);
        if (any_nonzero(factor - 1))
#pragma GCC unroll 4
            for (i64 col = 0; col < COLS; ++col) store(sums + col * TILE + at, rescaled(load(sums + col * TILE + at), factor));
    }
}
{% endif %}

INLINE float* by_rows(const float* sums, float* staging, i64 rows) {
    for (int value = 0; value < {{ values | length }}; ++value) transpose(staging + value * TILE * COLS, COLS, sums + value * TILE * COLS, TILE, COLS, rows);
    return staging;
}
