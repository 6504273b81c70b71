{% extends "cpu/kernel.cpp" %}
{% macro each_height(function, arguments) %}
{% for each in heights %}
{{ "else " if not loop.first }}{{ "if (taken == %d) " % each if not loop.last }}{{ function }}<{{ each }}>({{ arguments }});
{% endfor %}
{% endmacro %}
{% set has_totals = thin.decoder and decoder.terms and (decoder.terms.zero or decoder.terms.offset) %}
{% set totals = -(-depth // decoded_step) * lanes if has_totals else 0 %}
{% block helpers %}

using Element = {{ element.cpu }};
constexpr i64 DEPTH = {{ depth }}, DEPTH_PITCH = {{ depth_pitch }}, PITCH = {{ pitch }}, MATRICES = {{ thin.matrices | length }}, TILE = {{ height }} * PITCH;
template <class... Masks> INLINE Floats widened(const Element* p, Masks... mask) { return {{ "from_" ~ element.value if element.is_narrow_float else "convert<float, Element>" }}(load(p, mask...)); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sums) {
{% if "fma" in target.features %}
    // Volatile, or g++ gathers the steps of an unrolled loop by result, and runs out of registers.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
{% else %}
    return a * b + sums;
{% endif %}
}

{% if thin.along_depth %}
constexpr int COLS = 4, LINE = 64 / sizeof(Element);

{% include "cpu/lane_sums.h" %}

template <int M, int COUNT> INLINE void finish(Floats (&sums)[COUNT], float* results) {
    float totals[COUNT];
#pragma GCC unroll 8
    for (int at = 0; at < COUNT; at += L) store(totals + at, lane_sums<L>(sums + at));
#pragma GCC unroll 8
    for (int m = 0; m < M; ++m) store<COLS>(results + m * PITCH, load<COLS>(totals + m * COLS));
}
{% endif %}
{% if thin.decoder %}
{% include "cpu/decoding.h" %}
constexpr i64 TOTALS = {{ totals }};  // of a row: for each step, the sum of its vectors

// M rows by COLS columns of dot products. Meanwhile it prefetches from `ahead`, `pace` bytes a step.
template <int M> static __attribute__((noinline)) void multiply(const u64* arguments, i64 batch, const float* rows, const float* totals, const i64* given, const Parameters* parameters, float* results, const char* ahead, i64 pace) {
    Floats sums[(M * COLS + L - 1) / L * L] = {}, held[M * COLS];
    const i64 cols[] = {given[0], given[1], given[2], given[3]};
{% if decoder.terms %}
    const auto use = [&](int vector, int n, Floats codes, Floats zero, Floats scale, Floats offset) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) {
            const Floats given = load(rows + m * DEPTH_PITCH + vector * L);
{% if has_totals %}
            const Floats total = load(totals + m * TOTALS);
{% endif %}
            Floats& own = held[m * COLS + n];
            own = vector ? own + given * codes : {{ "given * codes - zero * total" if decoder.terms.zero else "given * codes" }};
            if (vector < STEP / L - 1) continue;
            sums[m * COLS + n] = multiply_add(own, scale, sums[m * COLS + n]);
{% if decoder.terms.offset %}
            sums[m * COLS + n] = multiply_add(total, offset, sums[m * COLS + n]);
{% endif %}
        }
    };
{% else %}
    const auto use = [&](int vector, int n, Floats weights) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) {
            if (n == 0) held[m] = load(rows + m * DEPTH_PITCH + vector * L);
            sums[m * COLS + n] = multiply_add(held[m], weights, sums[m * COLS + n]);
        }
    };
{% endif %}
    for (i64 step = 0; step < WHOLE_STEPS; ++step, rows += STEP, totals += TOTALS ? L : 0, ahead += pace) {
#pragma GCC unroll 8
        for (int at = 0; at < COLS * STEP_BYTES; at += 64) __builtin_prefetch(ahead + at, 0, 2);
        decode(arguments, batch, cols, parameters, step, use);
    }
{% if depth % decoded_step %}
    decode_last(arguments, batch, cols, parameters, WHOLE_STEPS, use);
{% endif %}
    finish<M>(sums, results);
}
{% elif thin.along_depth %}
// M rows by COLS columns of dot products. Meanwhile it prefetches from `ahead`, `pace` bytes for each line that it reads.
template <int M> static __attribute__((noinline)) void multiply(const float* rows, const Element* const* cols, float* results, const char* ahead, i64 pace) {
    constexpr int COUNT = (M * COLS + L - 1) / L * L;
    Floats sums[COUNT] = {};
    const auto step = [&](i64 k, auto... mask) __attribute__((always_inline)) {
        Floats held[M];
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) held[m] = load(rows + m * DEPTH_PITCH + k, mask...);
#pragma GCC unroll 4
        for (int n = 0; n < COLS; ++n) {
            const Floats passing = widened(cols[n] + k, mask...);
#pragma GCC unroll 8
            for (int m = 0; m < M; ++m) sums[m * COLS + n] = multiply_add(held[m], passing, sums[m * COLS + n]);
        }
    };
    i64 k = 0;
    for (; k + LINE <= DEPTH; k += LINE) {
#pragma GCC unroll 4
        for (int n = 0; n < COLS; ++n, ahead += pace) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 8
        for (int at = 0; at < LINE; at += L) step(k + at);
    }
    for (; k + L <= DEPTH; k += L) step(k);
    if (DEPTH % L) step(k, first(DEPTH % L));
    finish<M>(sums, results);
}
{% else %}
constexpr int LINES = {{ 8 if height <= 4 else 16 }};

// Adds the product of M rows and some lines to two vectors of each row's sums.
template <int M, class... Masks> INLINE void multiply(const float* rows, const Element* line, i64 step, i64 lines, float* results, Masks... mask) {
    Floats sums[M][2];
    if (M > 1) asm volatile("" : "+r"(rows), "+r"(line));  // or g++ keeps every broadcast and address on the stack
#pragma GCC unroll 16
    for (int i = 0; i < 2 * M; ++i) sums[i / 2][i % 2] = load(results + i / 2 * PITCH + i % 2 * L);
#pragma GCC unroll 8
    for (i64 k = 0; k < lines; ++k, line += step) {
        const Floats low = widened(line, first(mask)...), high = widened(line + L, first(mask - L)...);
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) {
            const Floats factor = splat(rows[m * DEPTH_PITCH + k]);
            sums[m][0] = multiply_add(factor, low, sums[m][0]);
            sums[m][1] = multiply_add(factor, high, sums[m][1]);
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * M; ++i) store(results + i / 2 * PITCH + i % 2 * L, sums[i / 2][i % 2]);
}
{% endif %}
{% endblock %}
{% block body %}
    const i64 row = modulo(task, {{ index(row_blocks) }}) * {{ height }};
    task = quotient(task, {{ index(row_blocks) }});
    const i64 batch = quotient(task, {{ index(col_blocks) }}), col = modulo(task, {{ index(col_blocks) }}) * {{ width }}, col_end = min(col + {{ width }}, {{ index(cols) }});
{% if group_rows %}
    const i64 count = {{ index(group_rows) }}, height = min(count - row, {{ height }});
    if (height <= 0 || count > {{ thin.most }}) return;
{% else %}
    const i64 height = min({{ index(rows) }} - row, {{ height }});
{% endif %}
    const auto rows = {{ scratch(sum, height * depth_pitch) }}, results = {{ scratch(sum, thin.matrices | length * height * pitch) }};
    read_rows(arguments, batch, row, row + height, 0, DEPTH, rows - row * DEPTH_PITCH);
{% if thin.decoder %}
    for (float* line = rows; line < rows + height * DEPTH_PITCH; line += DEPTH_PITCH) {
        __builtin_memset(line + DEPTH, 0, modulo(-DEPTH, STEP) * sizeof(float));
        for (i64 k = 0; k < DEPTH; k += CODES * L) reorder((Floats*)(line + k));
    }
    const auto totals = {{ scratch(sum, height * totals) }};
    for (i64 m = 0; m < height; ++m)
        for (i64 step = 0; step < TOTALS / L; ++step) {
            Floats total{};
            for (i64 k = step * STEP; k < step * STEP + STEP; k += L) total += load(rows + m * DEPTH_PITCH + k);
            store(totals + m * TOTALS + step * L, total);
        }
    const auto parameters = (Parameters*){{ scratch(sum, 4 * (decoder.parameters | length * 2 * (parameter_pitch + lanes) + 1)) }};
{% endif %}
    // Tiles of rows are as equal as can be.
    const i64 tiles = quotient(height + {{ heights[-1] - 1 }}, {{ heights[-1] }}), least = quotient(height, tiles), taller = height - least * tiles;
    for (i64 matrix = 0; matrix < MATRICES; ++matrix) {
        float* const sums = results + matrix * TILE;
{% if thin.decoder %}
        const i64 pace = quotient(COLS * STEP_BYTES + tiles - 1, tiles);
        for (i64 at = col; at < col_end; at += COLS) {
            i64 cols[COLS];
            for (int n = 0; n < COLS; ++n) find_parameters(arguments, batch, cols[n] = min(at + n, col_end - 1), 0, WHOLE_STEPS + 1, parameters[n]);
            auto ahead = find_codes(arguments, batch, min(at + COLS, {{ index(cols) }} - 1));
            for (i64 tile = 0, m = 0, taken; tile < tiles; ++tile, m += taken, ahead += WHOLE_STEPS * pace) {
                taken = least + (tile < taller);
                {{ each_height("multiply", "arguments, batch, rows + m * DEPTH_PITCH, totals + m * TOTALS, cols, parameters, sums + m * PITCH + (at - col), ahead, pace") | indent(16) -}}
                {{ "" }}            }
        }
{% elif thin.along_depth %}
        const i64 pace = quotient(64 + tiles - 1, tiles);
        for (i64 at = col; at < col_end; at += COLS) {
            const Element* cols[COLS];
#pragma GCC unroll 4
            for (int n = 0; n < COLS; ++n) cols[n] = find_col(arguments, matrix, batch, min(at + n, col_end - 1));
            const bool is_last = at + COLS >= col_end;
            auto ahead = (const char*)find_col(arguments, is_last ? (matrix + 1) % MATRICES : matrix, batch, is_last && matrix + 1 < MATRICES ? col : min(at + COLS, {{ index(cols) }} - 1));
            for (i64 tile = 0, m = 0, taken; tile < tiles; ++tile, m += taken, ahead += DEPTH / LINE * COLS * pace) {
                taken = least + (tile < taller);
                {{ each_height("multiply", "rows + m * DEPTH_PITCH, cols, sums + m * PITCH + (at - col), ahead, pace") | indent(16) -}}
                {{ "" }}            }
        }
{% else %}
        const i64 step = {{ index(step) }}, width = col_end - col;
        const Element* lines = find_col(arguments, matrix, batch, col);
        __builtin_memset(sums, 0, height * PITCH * sizeof(float));
        for (i64 k = 0; k < DEPTH; k += LINES, lines += LINES * step) {
            const i64 count = DEPTH % LINES ? min(DEPTH - k, LINES) : LINES;
            const auto add = [&](i64 at, auto... left) __attribute__((always_inline)) {
                for (i64 tile = 0, m = 0, taken; tile < tiles; ++tile, m += taken) {
                    taken = least + (tile < taller);
                    {{ each_height("multiply", "rows + m * DEPTH_PITCH + k, lines + at, step, count, sums + m * PITCH + at, left...") | indent(20) -}}
                    {{ "" }}                }
            };
            i64 at = 0;
            for (; at + 2 * L <= width; at += 2 * L) {
#pragma GCC unroll 16
                for (int line = LINES; line < 2 * LINES; ++line)
                    for (u64 byte = 0; byte < 2 * L * sizeof(Element); byte += 64) __builtin_prefetch((const char*)(lines + line * step + at) + byte, 0, 2);
                add(at);
            }
{% if cols.multiple_of % (2 * lanes) %}
            if (at < width) add(at, width - at);
{% endif %}
        }
{% endif %}
    }
    write(arguments, batch, row, row + height, col, col_end{% for _ in thin.matrices %}, results + {{ loop.index0 }} * TILE - (row * PITCH + col){% endfor %});
{% endblock %}
