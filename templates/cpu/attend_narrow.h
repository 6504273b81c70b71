{# Too few rows to fill a vector. Lanes run along features in the products, and along keys in between. #}
{% set together = [lanes // 4, 4 if plan.tile > 2 else plan.tile] | min %}
{% set height = [plan.tile, 6] | min %}
constexpr int TOGETHER = {{ together }};  // rows that share the loads of four keys

// Lane i is the sum of the lanes of v[i].
INLINE Floats sum_each(Floats (&v)[L]) {
{% for round in range(lanes.bit_length() - 1) %}
#pragma GCC unroll 8
    for (int i = 0; i < {{ lanes // 2 ** (round + 1) }}; ++i) v[i] = SHUFFLE(v[2 * i], v[2 * i + 1], {{ range(0, 2 * lanes, 2) | join(", ") }}) + SHUFFLE(v[2 * i], v[2 * i + 1], {{ range(1, 2 * lanes, 2) | join(", ") }});
{% endfor %}
    return v[0];
}

template <int DEPTH, i64, class B> static void multiply(const float* own, const B* block, i64 pitch, float* pairs, i64 rows, i64 keys, Wanted& wanted) {
    constexpr int WIDTH = (DEPTH + L - 1) / L * L, SOME = L / TOGETHER;
    for (i64 key = 0; key < keys; key += SOME)
        for (i64 row = 0; row < rows; row += TOGETHER) {
            Floats sums[L] = {};
#pragma GCC unroll 4
            for (int four = 0; four < SOME; four += 4) {
                wanted.fetch(4 * TOGETHER * WIDTH / PACE);
                const B* from[4];
#pragma GCC unroll 4
                for (int n = 0; n < 4; ++n) from[n] = block + min(key + four + n, keys - 1) * pitch;
#pragma GCC unroll 2
                for (int at = 0; at < WIDTH; at += L)
#pragma GCC unroll 16
                    for (int i = 0; i < 4 * TOGETHER; ++i) sums[i / 4 * SOME + four + i % 4] += load(own + (row + i / 4) * WIDTH + at) * widened(from[i % 4] + at);
            }
            const Floats products = sum_each(sums);
#pragma GCC unroll 4
            for (int m = 0; m < TOGETHER; ++m) __builtin_memcpy(pairs + (row + m) * KEYS + key, (const float*)&products + m * SOME, SOME * sizeof(float));
        }
}

template <i64, class B> INLINE void add_weighted(const float* weights, const B* block, i64 pitch, float* sums, i64 rows, i64 keys, Wanted& wanted) {
    constexpr int SOME = 16;  // few enough that memory is kept busy
    for (i64 key = 0; key < keys; key += SOME)
        Product<IN_A, KEYS, 1, COLS, PACE, B>::template run<{{ height }}, {{ vectors * (2 if height <= 2 else 1) }}>(weights + key, block + key * pitch, pitch, sums, rows, COLS / L, min(keys - key, SOME), wanted);
}
{% if anchor.is_softmax %}

// Every lane takes the merging of them all.
template <class Merge> INLINE Floats across(Floats x, Merge merge) {
{% for round in range(lanes.bit_length() - 1) %}
    x = merge(x, SHUFFLE(x, x{% for lane in range(lanes) %}, {{ (lane + 2 ** round) % lanes }}{% endfor %}));
{% endfor %}
    return splat(x[0]);
}

// Scores become exponentials, and what has been summed so far follows the greatest score.
static void exponentiate(float* scores, float* greatest, float* totals, float* sums, i64 rows, i64 keys) {
    for (i64 row = 0; row < rows; ++row, scores += KEYS, sums += COLS) {
        const auto score = [&](i64 key) { return LANES < i32(keys - key) ? load(scores + key) : splat(-__builtin_inff()); };
        const Floats before = splat(greatest[row]);
        Floats top = before, total{};
        for (i64 key = 0; key < keys; key += L) top = greater(score(key), top);
        top = across(top, [](Floats a, Floats b) { return greater(a, b); });
        for (i64 key = 0; key < keys; key += L) {
            const Floats exponential = fast_exp2((score(key) - top) * TO_BINARY);
            store(scores + key, exponential);
            total += exponential;
        }
        const Floats factor = fast_exp2((before - top) * TO_BINARY);
        greatest[row] = top[0];
        totals[row] = totals[row] * factor[0] + across(total, [](Floats a, Floats b) { return a + b; })[0];
        for (i64 col = 0; col < COLS; col += L) store(sums + col, rescaled(load(sums + col), factor));
    }
}
{% endif %}

INLINE float* by_rows(float* sums, float*, i64) { return sums; }
