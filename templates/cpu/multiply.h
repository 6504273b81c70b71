{# The register-blocked heart of every matrix product. It needs `registers`, `table_pitch`, `step` and `ahead_step`. #}
{% set kind = registers.element.name if registers.group > 1 else "" %}
using Element = {{ c_type(registers.element) }};
using Sum = {{ c_type(registers.accumulator) }};
using Word = {{ "i32" if kind else "Sum" }};  // {{ registers.group }} of the elements
constexpr int GROUP = {{ registers.group }}, LANES_OF_SUMS = {{ registers.lanes }}, VECTORS = {{ registers.vectors }}, PANEL = {{ registers.panel }}, ROWS = {{ registers.rows }};
using Sums = Vec<Sum, LANES_OF_SUMS>;
using Words = Vec<Word, LANES_OF_SUMS>;

INLINE Words broadcast(const Element* p) {
    Word word;
    __builtin_memcpy(&word, p, sizeof word);
{% if kind == "INT8" %}
    return splat(word) ^ i32(0x80808080);  // the instruction wants one side unsigned, so 128 is added here and taken off later
{% else %}
    return splat<Word, LANES_OF_SUMS>(word);
{% endif %}
}
INLINE Sums multiply_add(Words a, Words b, Sums sums) {
{% if kind %}
    asm("{{ "vpdpbusd" if kind == "INT8" else "vdpbf16ps" }} %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
{% else %}
    return a * b + sums;
{% endif %}
}

// results = start + rows x panel. Each row is some segments of words, and `ahead` is memory that will be needed soon.
template <int M> static __attribute__((noinline)) void multiply(const Element* const* rows, i64 segments, i64 words, const Word* panel, const Sum* start, i64 start_pitch, Sum* results, const char* ahead) {
    Sums sums[M][VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < M * VECTORS; ++i) sums[i / VECTORS][i % VECTORS] = load<LANES_OF_SUMS>(start + i / VECTORS * start_pitch + i % VECTORS * LANES_OF_SUMS);
    do {
        i64 k = 0;
        do {
            Words b[VECTORS];
            __builtin_prefetch(ahead += {{ ahead_step }}, 0, 2);
{% if prefetches_rows %}
            __builtin_prefetch(rows[M + k % 8ul] + k * GROUP, 0, 2);
{% endif %}
#pragma GCC unroll 4
            for (int n = 0; n < VECTORS; ++n) b[n] = load<LANES_OF_SUMS>(panel + n * LANES_OF_SUMS);
#pragma GCC unroll 8
            for (int m = 0; m < M; ++m) {
                const Words a = broadcast(rows[m] + k * ({{ step }} * GROUP));
#pragma GCC unroll 4
                for (int n = 0; n < VECTORS; ++n) sums[m][n] = multiply_add(a, b[n], sums[m][n]);
            }
            panel += PANEL;
        } while (++k < words);
        rows += {{ table_pitch }};
    } while (--segments);
#pragma GCC unroll 32
    for (int i = 0; i < M * VECTORS; ++i) store<LANES_OF_SUMS>(results + i * LANES_OF_SUMS, sums[i / VECTORS][i % VECTORS]);
}

// Mixing two heights wastes no row.
INLINE bool takes_fewer(i64 left) { return {{ "rest(left, ROWS) && left < ROWS * ROWS" if registers.rows > 1 and is_ragged else "false" }}; }
INLINE i64 rows_to_take(i64 left) { return min(left, ROWS - takes_fewer(left)); }

// Multiplies the next of `left` rows.
INLINE void multiply_some(i64 left, const Element* const* rows, i64 segments, i64 words, const Word* panel, const Sum* start, i64 start_pitch, Sum* results, const char* ahead) {
{% if registers.rows > 1 and is_ragged %}
    if (takes_fewer(left)) return multiply<ROWS - 1>(rows, segments, words, panel, start, start_pitch, results, ahead);
{% endif %}
    multiply<ROWS>(rows, segments, words, panel, start, start_pitch, results, ahead);
}

alignas(64) static const Sum NO_SUMS[PANEL] = {};
