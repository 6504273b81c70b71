{# The micro-kernel of every matrix product. It needs `registers`, `table_pitch`, `step` and `prefetch_step`. #}
{% set kind = registers.element.name if registers.group > 1 else "" %}
using Element = {{ registers.element.cpu }};
using Sum = {{ registers.accumulator.cpu }};
using Word = {{ "i32" if kind else "Element" }};  // {{ registers.group }} of the elements
constexpr int GROUP = {{ registers.group }}, LANES_OF_SUMS = {{ registers.lanes }}, VECTORS = {{ registers.vectors }}, PANEL = {{ registers.panel }}, ROWS = {{ registers.rows }};
using Sums = Vec<{{ "float" if registers.sums_in_float else "Sum" }}, LANES_OF_SUMS>;
using Words = Vec<Word, LANES_OF_SUMS>;

INLINE Words broadcast(const Element* p) {
    Word word;
    __builtin_memcpy(&word, p, sizeof word);
    return splat<Word, LANES_OF_SUMS>(word);
}
INLINE Sums multiply_add(Words a, Words b, Sums sums) {
{% if registers.instruction %}
    // Volatile, or g++ gathers the steps of an unrolled loop by result, and runs out of registers.
    asm volatile("{{ registers.instruction }} %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
{% else %}
    return a * b + sums;
{% endif %}
}
{% if kind == "INT8" %}

// The instruction takes the panel as unsigned, so that holds 128 too much. This gives what makes up for it in each row's sums.
static void find_offsets(const Element* const* rows, i64 height, i64 segments, i64 words, Sum* offsets) {
    const Words excess = splat(i32(0x80808080));
    for (i64 m = 0; m < height; m += L) {
{% if step == 1 %}
        Sums totals[L] = {};
        for (i64 at = 0; at < segments; ++at)
            for (i64 k = 0; k < words; k += L)
#pragma GCC unroll 16
                for (int own = 0; own < L; ++own) totals[own] = multiply_add(load((const Word*)rows[at * {{ table_pitch }} + min(m + own, height - 1)] + k, first(words - k)), excess, totals[own]);
        store(offsets + m, -lane_sums<L>(totals));
{% else %}
        Sums totals = {};
        for (i64 k = 0; k < words; ++k) totals = multiply_add(load((const Word*)rows[m] + k * {{ step }}), excess, totals);
        store(offsets + m, -totals);
{% endif %}
    }
}
{% endif %}

// results = start + rows x panel. Each row is some segments of words. Meanwhile it prefetches the next panel from `ahead`,
// `pace` bytes a step, and a few lines from each place that is `wanted`, up to a null. All at once, they would stall it.
template <int M> static __attribute__((noinline)) void multiply(const Element* const* rows, i64 segments, i64 words, const Word* panel, const Sum* start, i64 start_pitch, Sum* results, const char* ahead, const char* const* wanted, i64 pace) {
    const auto start_of = [&](int i) { return load<LANES_OF_SUMS>(start + i / VECTORS * start_pitch + i % VECTORS * LANES_OF_SUMS); };
    Sums sums[M][VECTORS];
{% if kind == "INT8" %}
    if (!start_pitch)  // it has an offset for each row
#pragma GCC unroll 32
        for (int i = 0; i < M * VECTORS; ++i) sums[i / VECTORS][i % VECTORS] = splat(start[i / VECTORS]);
    else
{% endif %}
#pragma GCC unroll 32
    for (int i = 0; i < M * VECTORS; ++i) sums[i / VECTORS][i % VECTORS] = {{ "Sums{}" if registers.sums_in_float else "start_of(i)" }};
    const auto step = [&](i64 k) __attribute__((always_inline)) {
        Words b[VECTORS];
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; ++n) b[n] = load<LANES_OF_SUMS>(panel + n * LANES_OF_SUMS);
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) {
            const Words a = broadcast(rows[m] + k * ({{ step }} * GROUP));
#pragma GCC unroll 4
            for (int n = 0; n < VECTORS; ++n) sums[m][n] = multiply_add(a, b[n], sums[m][n]);
        }
        panel += PANEL;
    };
    constexpr int UNROLL = 4, LINES = (UNROLL * {{ prefetch_step }} + 63) / 64;
    do {
        i64 k = 0;
        for (; k + UNROLL <= words; k += UNROLL) {
#pragma GCC unroll 4
            for (int line = 0; line < LINES; ++line) __builtin_prefetch(ahead + line * (UNROLL * pace / max(LINES, 1)), 0, 2);
            ahead += UNROLL * pace;
{% if prefetch_bytes %}
            if (*wanted) {
#pragma GCC unroll 4
                for (int line = 0; line < {{ prefetch_bytes }}; line += 64) __builtin_prefetch(*wanted + line, 0, 2);
                ++wanted;
            }
{% endif %}
#pragma GCC unroll 8
            for (int at = 0; at < UNROLL; ++at) step(k + at);
        }
        for (; k < words; ++k) step(k);
        rows += {{ table_pitch }};
    } while (--segments);
#pragma GCC unroll 32
    for (int i = 0; i < M * VECTORS; ++i) store<LANES_OF_SUMS>(results + i * LANES_OF_SUMS, {{ ("start_of(i) + convert<i32, float>(%s)" if registers.sums_in_float else "%s") % "sums[i / VECTORS][i % VECTORS]" }});
}

// Mixing two heights wastes no row.
INLINE bool takes_fewer(i64 left) { return {{ "modulo(left, ROWS) && left < ROWS * ROWS" if registers.rows > 1 and is_ragged else "false" }}; }
INLINE i64 rows_to_take(i64 left) { return min(left, ROWS - takes_fewer(left)); }

// Multiplies the next of `left` rows.
INLINE void multiply_some(i64 left, const Element* const* rows, i64 segments, i64 words, const Word* panel, const Sum* start, i64 start_pitch, Sum* results, const char* ahead, const char* const* wanted, i64 pace = {{ prefetch_step }}) {
{% if registers.rows > 1 and is_ragged %}
    if (takes_fewer(left)) return multiply<ROWS - 1>(rows, segments, words, panel, start, start_pitch, results, ahead, wanted, pace);
{% endif %}
    multiply<ROWS>(rows, segments, words, panel, start, start_pitch, results, ahead, wanted, pace);
}

alignas(64) static const Sum NO_SUMS[PANEL] = {};
