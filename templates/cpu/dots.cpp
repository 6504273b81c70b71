{% extends "cpu/kernel.cpp" %}
{% block helpers %}

using Element = {{ element.cpu }};
constexpr int ROWS = {{ dots.height }}, COLS = {{ cols }}, SEGMENT = {{ dots.segment }}, SEGMENTS = {{ segments }};
constexpr int RESULTS = (ROWS * COLS + L - 1) / L * L;
alignas(64) static const Element PADDING[SEGMENT] = {};

{% include "cpu/lane_sums.h" %}

template <class Find> INLINE void multiply(Find find, const float* weights, float* results) {
    Floats sums[RESULTS] = {};
    for (i64 segment = 0; segment < SEGMENTS; ++segment, weights += SEGMENT) {
        const Element* rows[ROWS];
#pragma GCC unroll 8
        for (int m = 0; m < ROWS; ++m) rows[m] = find(m, segment);
        const auto step = [&](i64 k, auto... mask) __attribute__((always_inline)) {
            const auto row = [&](int m) __attribute__((always_inline)) { return {{ "from_" ~ element.value if element.is_narrow_float }}(load(rows[m] + k, mask...)); };
            const auto col = [&](int n) __attribute__((always_inline)) { return load(weights + n * (SEGMENTS * SEGMENT) + k, mask...); };
{# The shorter side stays in registers while the other passes by. #}
{% set held, passing = (("n", "COLS", "col"), ("m", "ROWS", "row"))[:: 1 if cols <= dots.height else -1] %}
            Floats held[{{ held[1] }}];
#pragma GCC unroll 8
            for (int at = 0; at < {{ held[1] }}; ++at) held[at] = {{ held[2] }}(at);
#pragma GCC unroll 16
            for (int {{ passing[0] }} = 0; {{ passing[0] }} < {{ passing[1] }}; ++{{ passing[0] }}) {
                const Floats passing = {{ passing[2] }}({{ passing[0] }});
#pragma GCC unroll 8
                for (int {{ held[0] }} = 0; {{ held[0] }} < {{ held[1] }}; ++{{ held[0] }}) sums[m * COLS + n] += passing * held[{{ held[0] }}];
            }
        };
        for (i64 k = 0; k + L <= SEGMENT; k += L) step(k);
        if (SEGMENT % L) step(SEGMENT / L * L, first(SEGMENT % L));
    }
#pragma GCC unroll 8
    for (int at = 0; at < RESULTS; at += L) store(results + at, lane_sums<L>(sums + at));
}
{% endblock %}
{% block body %}
    const i64 batch = modulo(task, {{ index(batches) }}), row = quotient(task, {{ index(batches) }}) * {{ dots.block }};
    const i64 row_end = min(row + {{ dots.block }}, {{ index(rows) }});
    const float* const weights = {{ name_of(weights) }} + batch * (COLS * SEGMENTS * SEGMENT);
    const auto results = {{ scratch(sum, dots.block * cols + lanes) }} - row * COLS;
    for (i64 top = row; top < row_end; top += ROWS) {
        const auto find = [&](int m, i64 segment) __attribute__((always_inline)) { return find_row(arguments, batch, min(top + m, row_end - 1), segment, PADDING); };
        const Element* starts[ROWS];
        bool is_inside = true;
#pragma GCC unroll 8
        for (int m = 0; m < ROWS; ++m) is_inside &= ((starts[m] = find(m, 0)) != PADDING) & (find(m, SEGMENTS - 1) != PADDING);
        if (is_inside) multiply([&](int m, i64 segment) { return starts[m] + offset_in_row(arguments, segment); }, weights, results + top * COLS);
        else multiply(find, weights, results + top * COLS);
    }
    write(arguments, batch, 0, 1, row * COLS, row_end * COLS, results);
{% endblock %}
