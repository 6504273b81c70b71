{% extends "cpu/kernel.cpp" %}
{% block helpers %}

{% include "cpu/multiply.h" %}

constexpr i64 DEPTH = {{ depth }}, HALF = DEPTH / 2, CHUNK = {{ chunk }}, PITCH = {{ pitch }}, HEIGHT = {{ plan.height }};
constexpr i64 QUARTER = (HEIGHT + ROWS) * PANEL, PAIR = (2 + 7 * HALF) * PANEL;  // of the results, and of the prepared weights
alignas(64) static const float ZEROS[DEPTH] = {};

// The quarters of the rows A and of the results C are numbered 11, 12, 21, 22 from 0. A step adds the product of
// A[first] + sign * A[second] and its own sum of weights to C[start], or to nothing, and leaves that in C[result].
// Before the third, C22 = C12 - C21, and after the last, C11 += C21 - C12.
constexpr struct { int first, sign, second, start, result; } STEPS[] = {
    {2, 1, 3, -1, 2}, {0, 0, 0, -1, 1}, {0, 1, 3, 3, 3}, {1, -1, 3, 3, 0}, {2, -1, 0, 3, 3}, {3, 0, 3, 2, 2}, {0, 1, 1, 1, 1}};

struct Row {
    const float* elements;  // zeros, if it is past the end or not finite
    float shrink, restore;
    bool has_nan;
};

INLINE Row scaled_row(const float* elements) {
    Ints sizes = {}, others = {};
    for (i64 k = 0; k < DEPTH; k += 2 * L) sizes = greater_size(sizes, load(elements + k)), others = greater_size(others, load(elements + k + L));
    sizes = greater_size(sizes, Floats(others));
    i32 size = 0;
    for (int lane = 0; lane < L; ++lane) size = size > sizes[lane] ? size : sizes[lane];
    return {size < INFINITE ? elements : ZEROS, shrinking(splat(size))[0], restoring(splat(size))[0], size > INFINITE};
}

// Results that are not finite are summed again directly, so that they are so only where a direct sum is.
static __attribute__((noinline)) void sum_again(const u64* arguments, i64 row, i64 col, i64 step, float* results) {
    const float* const elements = find_row(arguments, 0, row, 0, ZEROS);
    for (i64 n = 0; n < min(PANEL, {{ index(cols) }} - col); ++n) {
        if (results[n] - results[n] == 0) continue;
        const float* const weights = find_col(arguments, 0, col + n, 0, ZEROS);
        float sum = 0;
        for (i64 k = 0; k < DEPTH; ++k) sum += elements[k] * weights[k * step];
        results[n] = sum;
    }
}
{% endblock %}
{% block body %}
    const i64 row = quotient(task, {{ index(col_blocks) }}) * 2 * HEIGHT, count = min({{ index(rows) }} - row, 2 * HEIGHT), height = (count + 1) / 2;
    const i64 first_pair = modulo(task, {{ index(col_blocks) }}) * {{ plan.pairs }}, pairs = min({{ index(cols.ceil_div(2 * registers.panel)) }} - first_pair, {{ plan.pairs }});
    const float* const prepared = {{ name_of(packed) }} + first_pair * PAIR;
    const auto mixed = {{ scratch(packed.dtype, plan.height * pitch) }}, sums = {{ scratch(packed.dtype, plan.pairs * 4 * (plan.height + registers.rows) * registers.panel) }};
    const float* table[HEIGHT + ROWS];
    Row rows[2][HEIGHT];
    for (i64 m = 0; m < height + ROWS; ++m) table[m] = mixed + min(m, height - 1) * PITCH;
    for (i64 m = 0; m < 2 * height; ++m) rows[m >= height][m - (m >= height) * height] = scaled_row(m < count ? find_row(arguments, 0, row + m, 0, ZEROS) : ZEROS);

    for (int at = 0; at < 7; ++at)
    for (i64 k = 0; k < HALF; k += CHUNK) {
        const auto step = STEPS[at];
        const i64 words = min(CHUNK, HALF - k);
        const bool is_last_chunk = k + CHUNK >= HALF;
        for (i64 m = 0; m < height; ++m) {
            const Row a = rows[step.first / 2][m], b = rows[step.second / 2][m];
            const float *x = a.elements + step.first % 2 * HALF + k, *y = b.elements + step.second % 2 * HALF + k;
            const Floats of_x = splat(a.shrink), of_y = splat(b.shrink * step.sign);
#pragma GCC unroll 4
            for (i64 i = 0; i < words; i += L) store(mixed + m * PITCH + i, load(x + i) * of_x + load(y + i) * of_y);
        }
        for (i64 pair = 0; pair < pairs; ++pair) {
            const i64 place = (2 + at * HALF + k) * PANEL;
            const float* const panel = prepared + pair * PAIR + place;
            auto ahead = (const char*)(pair + 1 < pairs ? panel + PAIR : prepared + place + words * PANEL);
            for (i64 m = 0, taken; m < height; m += taken, ahead += words * {{ prefetch_step }}) {
                taken = rows_to_take(height - m);
                float* const c = sums + pair * 4 * QUARTER + m * PANEL;
                for (i64 i = 0; i < taken * PANEL && at == 2 && k == 0; i += L) store(c + 3 * QUARTER + i, load(c + QUARTER + i) - load(c + 2 * QUARTER + i));
                const int start = k ? step.result : step.start;
                const float* const next = m + taken < height ? c + taken * PANEL : sums + (pair + 1) * 4 * QUARTER;
#pragma GCC unroll 8
                for (int i = 0; i < ROWS * PANEL; i += 16) __builtin_prefetch(next + step.result * QUARTER + i, 1);
                const char *wanted[2 * ROWS * {{ streams }} + 1], **last = wanted;
                for (i64 i = 0; i < 2 * taken && at == 6 && is_last_chunk; ++i)
                    last = find_results(arguments, 0, row + min(m + i / 2 + i % 2 * height, count - 1), 2 * (first_pair + pair) * PANEL, last);
                *last = nullptr;
                multiply_some(height - m, table + m, 1, words, panel, start < 0 ? NO_SUMS : c + start * QUARTER, start < 0 ? 0 : PANEL, c + step.result * QUARTER, ahead, wanted);
                if (at < 6 || !is_last_chunk) continue;

                for (i64 i = 0; i < taken * PANEL; i += L) store(c + i, load(c + i) + (load(c + 2 * QUARTER + i) - load(c + QUARTER + i)));
                for (int quarter = 0; quarter < 4; ++quarter) {
                    const i64 top = row + quarter / 2 * height + m, bottom = min(top + taken, row + count), col = (2 * (first_pair + pair) + quarter % 2) * PANEL;
                    const Row* const own = rows[quarter / 2] + m;
                    float* const results = c + quarter * QUARTER;
                    Floats spoilt = {};
                    for (i64 i = 0; i < bottom - top; ++i)
#pragma GCC unroll 4
                        for (int n = 0; n < PANEL; n += L) {
                            const Floats result = load(results + i * PANEL + n) * (load(prepared + pair * PAIR + quarter % 2 * PANEL + n) * own[i].restore) + 0.0f;
                            store(results + i * PANEL + n, result);
                            spoilt = Floats(Ints(spoilt) | Ints(result - result));
                        }
                    if (is_any(Ints(spoilt)))
                        for (i64 i = 0; i < bottom - top; ++i)
                            if (!own[i].has_nan) sum_again(arguments, top + i, col, {{ index(weight_step) }}, results + i * PANEL);
                    if (col < {{ index(cols) }}) write(arguments, 0, top, bottom, col, min(col + PANEL, {{ index(cols) }}), results - (top * PANEL + col));
                }
            }
        }
    }
{% endblock %}
