{# What both forms of attention share: ranges, and the micro-kernel of their matrix products. #}
struct Range {
    i64 begin, end;
    i64 size() const { return end - begin; }
    bool holds(Range other) const { return begin <= other.begin && other.end <= end; }
    Range operator&(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
};
constexpr float LEAST = -__FLT_MAX__;

INLINE Floats widened(const float* p) { return load(p); }
{% for type in ("float16", "bfloat16") if "halves.h" in headers %}
enum class {{ type }} : u16;
INLINE Floats widened(const {{ type }}* p) { return from_{{ type }}(load((const u16*)p)); }
{% endfor %}

INLINE i64 vectors_for(i64 count) { return quotient(count + L - 1, L); }
INLINE void fill(float* to, i64 count, float x) {
    for (i64 at = 0; at < count; at += L) store(to + at, splat(x));
}
INLINE void pad_with_zeros(float* to, i64 pitch, i64 rows, i64 cols) {
    const Ints is_kept = LANES < i32(modulo(cols, L));
    to += cols - modulo(cols, L);
    if (modulo(cols, L))
        for (i64 row = 0; row < rows; ++row, to += pitch) store(to, is_kept ? load(to) : Floats{});
}
INLINE bool any_nonzero(Floats x) {
{% if "avx512f" in target.features %}
    u16 mask;
    asm("vcmpneqps %2, %1, %0" : "=k"(mask) : "v"(x), "v"(Floats{}));
    return mask;
{% elif "avx2" in target.features %}
    return __builtin_ia32_movmskps256(Floats(x != 0));
{% else %}
    const auto halves = Vec<i64, 2>(x != 0);
    return halves[0] | halves[1];
{% endif %}
}

// Memory to prefetch, the most urgent on top. It is fetched a little at a time, or it would stall the arithmetic.
struct Wanted {
    struct Span { u64 begin, end; } *const bottom, *top = bottom;
    template <class T> void add(const T* from, i64 count) { *top++ = {u64(from) & -64, u64(from + count)}; }
    void drop_above(Span* limit) { top = top < limit ? top : limit; }
    __attribute__((always_inline)) void fetch(i64 bytes) {
        for (; bytes > 0 && top > bottom; bytes -= top->end - top->begin) {
            --top;
            for (u64 line = top->begin; line < top->end; line += 64) __builtin_prefetch((const char*)line, 0, 2);
        }
    }
};

// c = a b, or c += a b where one side holds weights. Element (m, k) of a is at m * A_ROW + k * A_STEP.
// It prefetches a byte for every PACE multiply-adds.
enum Weights { NONE, IN_A, IN_B };
template <Weights WEIGHTS, i64 A_ROW, i64 A_STEP, i64 C_PITCH, int PACE, class B = float> struct Product {
    // A zero weight adds nothing, even to a value that is not finite.
    static __attribute__((noinline, cold)) void add_carefully(const float* a, const B* b, i64 b_pitch, float* c, i64 rows, i64 vectors, i64 depth) {
        for (i64 m = 0; m < rows; ++m)
            for (i64 n = 0; n < vectors; ++n) {
                Floats sum{};
                for (i64 k = 0; k < depth; ++k) {
                    const Floats x = splat(a[m * A_ROW + k * A_STEP]), y = widened(b + k * b_pitch + n * L);
                    sum = (WEIGHTS == IN_A ? x : y) == 0 ? sum : x * y + sum;
                }
                store(c + m * C_PITCH + n * L, load(c + m * C_PITCH + n * L) + sum);
            }
    }

    template <int M, int N> static __attribute__((noinline)) void in_registers(const float* a, const B* b, i64 b_pitch, float* c, i64 depth, Wanted& wanted) {
        wanted.fetch(quotient(depth * M * N * L, PACE));
        Floats sums[M * N] = {};
        i64 k = 0;
#pragma GCC unroll 2
        do {
            Floats y[N];
#pragma GCC unroll 8
            for (int n = 0; n < N; ++n) y[n] = widened(b + k * b_pitch + n * L);
#pragma GCC unroll 8
            for (int m = 0; m < M; ++m) {
                const Floats x = splat(a[m * A_ROW + k * A_STEP]);
#pragma GCC unroll 8
                for (int n = 0; n < N; ++n) sums[m * N + n] += x * y[n];
            }
        } while (++k < depth);
        if constexpr (WEIGHTS != NONE) {
            // A value that is not finite spoils every sum that it meets, so one sum for each value tells.
            Floats probe = sums[0];
#pragma GCC unroll 8
            for (int at = 1; at < (WEIGHTS == IN_A ? N : M); ++at) probe += sums[WEIGHTS == IN_A ? at : at * N];
            if (any_nonzero(probe - probe)) return add_carefully(a, b, b_pitch, c, M, N, depth);
        }
#pragma GCC unroll 32
        for (int at = 0; at < M * N; ++at) {
            float* const to = c + at / N * C_PITCH + at % N * L;
            store(to, WEIGHTS == NONE ? sums[at] : load(to) + sums[at]);
        }
    }

    // In tiles of up to M rows by N vectors. A count that is a constant leaves only the tiles that it needs.
    template <int M, int N> INLINE void run(const float* a, const B* b, i64 b_pitch, float* c, i64 rows, i64 vectors, i64 depth, Wanted& wanted) {
        constexpr int FEWER = M > 4 ? 4 : 1;
        for (i64 n = 0; n < vectors / N * N; n += N) {
            const i64 most = rows / M - (M > 4 && rows > M && rows % M == 2 * FEWER - M), some = (rows - most * M) / FEWER;
            i64 m = 0;
            for (; m < most * M; m += M) in_registers<M, N>(a + m * A_ROW, b + n * L, b_pitch, c + m * C_PITCH + n * L, depth, wanted);
            for (; m < most * M + some * FEWER; m += FEWER) in_registers<FEWER, N>(a + m * A_ROW, b + n * L, b_pitch, c + m * C_PITCH + n * L, depth, wanted);
            for (; m < rows; ++m) in_registers<1, N>(a + m * A_ROW, b + n * L, b_pitch, c + m * C_PITCH + n * L, depth, wanted);
        }
        if constexpr (N > 1) {
            const i64 done = vectors / N * N;
            if (done < vectors) run<M, (N + 1) / 2>(a, b + done * L, b_pitch, c + done * L, rows, vectors - done, depth, wanted);
        }
    }
};
