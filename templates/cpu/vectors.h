{# Vectors of L lanes, whatever their type, and the ways in which they move to and from memory. #}
{% set avx512, avx2 = "avx512f" in target.features, "avx2" in target.features %}
using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long;
using u64 = unsigned long;

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Vec<i32>{__VA_ARGS__})
#endif

constexpr int L = {{ lanes }};
template <class T, int N> struct VectorOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
    typedef T loose __attribute__((vector_size(N * sizeof(T)), aligned(1), may_alias));
};
template <class T, int N = L> using Vec = typename VectorOf<T, N>::type;
using Floats = Vec<float>;
using Ints = Vec<i32>;  // also truth values, with every bit set or clear
using Mask = u32;       // a bit for each lane
constexpr Mask ALL = (1u << L) - 1;
constexpr Ints LANES = { {{- range(lanes) | join(", ") -}} };

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 quotient(u64 a, u64 b) { return a / b; }
INLINE i64 modulo(u64 a, u64 b) { return a % b; }
INLINE Mask first(i64 count) { return (1u << min(max(count, 0), L)) - 1; }
INLINE Mask only_if(bool holds) { return -Mask(holds) & ALL; }
INLINE Ints truth(Mask mask) { return ((Ints{} + 1) << LANES & i32(mask)) != 0; }

// An index from memory, over UNIT. If it is not wanted, or out of range, it is the first past the range.
template <int UNIT, bool FROM_END = false, class T> INLINE i64 look_up(const T* table, i64 at, bool is_wanted, i64 count, i32* flag) {
    if (is_wanted) {
        const i64 found = table[at] + (FROM_END && table[at] < 0 ? count : 0);
        if (found >= 0 && found < count && found % UNIT == 0) return found / UNIT;
        *flag = 1;
    }
    return (max(count, 0) + UNIT - 1) / UNIT;
}

template <class T> INLINE T argument(const u64& slot) {
    T value;
    __builtin_memcpy(&value, &slot, sizeof value);
    return value;
}
template <class T, int N = L> INLINE Vec<T, N> splat(T x) { return x - Vec<T, N>{}; }
template <class T, class F> INLINE Vec<T> by_lane(F element) {
    Vec<T> v;
    for (int lane = 0; lane < L; ++lane) v[lane] = element(lane);
    return v;
}
template <class F> INLINE Mask lanes_where(F holds) {
    Mask mask = 0;
    for (int lane = 0; lane < L; ++lane) mask |= Mask(holds(lane)) << lane;
    return mask;
}
template <class V> INLINE V select(Ints condition, V a, V b) {
    return __builtin_convertvector(condition, decltype(a < b)) ? a : b;
}
// A comparison of 64-bit lanes. g++ would make it lane by lane, since they fill two registers.
template <class T, class F> INLINE Ints by_halves(Vec<T> a, Vec<T> b, F holds) {
    Vec<T, L / 2> x[2], y[2];
    __builtin_memcpy(x, &a, sizeof a), __builtin_memcpy(y, &b, sizeof b);
    return SHUFFLE(Ints(holds(x[0], y[0])), Ints(holds(x[1], y[1])), {{ range(0, 2 * lanes, 2) | join(", ") }});
}
// Each group of N lanes takes the value of its lane AT.
template <int N, int AT, class V> INLINE V spread(V v) { return V{ {%- for lane in range(lanes) %}v[{{ lane }} / N * N + AT], {% endfor -%} }; }

template <int N = L, class T> INLINE Vec<T, N> load(const T* p) { return *(const typename VectorOf<T, N>::loose*)p; }
template <int N = L, class T> INLINE void store(T* p, Vec<T, N> v) { *(typename VectorOf<T, N>::loose*)p = v; }

// Lanes outside the mask read as zero, and their memory is never touched.
template <class T> static __attribute__((noinline)) Vec<T> gather(const T* p, i64 stride, Mask mask) {
    Vec<T> v{};
    for (; mask; mask &= mask - 1) v[__builtin_ctz(mask)] = p[__builtin_ctz(mask) * stride];
    return v;
}
template <class T> static __attribute__((noinline)) void scatter(T* p, i64 stride, Vec<T> v, Mask mask) {
    for (; mask; mask &= mask - 1) p[__builtin_ctz(mask) * stride] = v[__builtin_ctz(mask)];
}
template <class T> INLINE Vec<T> load(const T* p, Mask mask) {
{% if avx512 %}
    if constexpr (sizeof(T) <= 4) {
        Vec<T> v;
        asm("vmovdqu%c3 %1, %0{{ "%{%2%}%{z%}" }}" : "=v"(v) : "m"(*(const T(*)[L])p), "Yk"(u16(mask)), "n"(8 * sizeof(T)));
        return v;
    }
{% elif avx2 %}
    if constexpr (sizeof(T) == 4) {
        if (mask == ALL) return load(p);
        Vec<T> v;
        asm("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const T(*)[L])p), "x"(truth(mask)));
        return v;
    }
{% endif %}
    return mask == ALL ? load(p) : gather(p, 1, mask);
}
template <class T> INLINE void store(T* p, Vec<T> v, Mask mask) {
{% if avx512 %}
    if constexpr (sizeof(T) <= 4) {
        asm("vmovdqu%c3 %1, %0{{ "%{%2%}" }}" : "+m"(*(T(*)[L])p) : "v"(v), "Yk"(u16(mask)), "n"(8 * sizeof(T)));
        return;
    }
{% endif %}
    mask == ALL ? store(p, v) : scatter(p, 1, v, mask);
}
template <class T> INLINE Vec<T> load_even(const T* p, Mask mask) {
{% for shift, bits in ((8, "00ff00ff"), (4, "0f0f0f0f"), (2, "33333333"), (1, "55555555")) if shift < lanes %}
    mask = (mask | mask << {{ shift }}) & 0x{{ bits }};
{% endfor %}
    const Vec<T> low = load(p, mask & ALL), high = load(p + L, mask >> L);
    if constexpr (sizeof(T) == 4) return SHUFFLE(low, high, {{ range(0, 2 * lanes, 2) | join(", ") }});
    return Vec<T>{ {%- for half in ("low", "high") %}{% for lane in range(0, lanes, 2) %}{{ half }}[{{ lane }}], {% endfor %}{% endfor -%} };
}
// Each element goes to N lanes.
template <int N, class T> INLINE Vec<T> load_repeated(const T* p, Mask mask = ALL) {
    if (mask != ALL) return by_lane<T>([&](int lane) { return mask >> lane & 1 ? p[lane / N] : 0; });
    Vec<T> v{};
{% if avx2 %}
    if constexpr (sizeof(T) == 4) {  // g++ would go by way of the stack
        asm("vpermps %{{ "g" if avx512 else "t" }}2, %1, %0" : "=v"(v) : "v"(LANES / N), "v"(load<L / N>(p)));
        return v;
    }
{% endif %}
    __builtin_memcpy(&v, p, sizeof v / N);
    return Vec<T>{ {%- for lane in range(lanes) %}v[{{ lane }} / N], {% endfor -%} };
}

template <class To, class From> INLINE Vec<To> convert(Vec<From> x) {
{% if avx2 %}
    // g++ would change the width in halves, or lane by lane.
    if constexpr (sizeof(From) < 4 && sizeof(To) >= 4) {
        // Eight bytes travel as a double. To fill a longer vector with them, g++ would stall on the stack.
{% set bytes = "x" if avx512 else "Vec<double, 1>(x)[0]" %}
        Ints wide;
        if constexpr (sizeof(From) == 2) asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
        else if constexpr (From(-1) < 0) asm("vpmovsxbd %x1, %0" : "=v"(wide) : "vm"({{ bytes }}));
        else asm("vpmovzxbd %x1, %0" : "=v"(wide) : "vm"({{ bytes }}));
        return __builtin_convertvector(wide, Vec<To>);
    }
{% endif %}
{% if avx512 %}
    if constexpr (sizeof(To) < 4 && sizeof(From) == 4) {
        Vec<To> narrow;
        if constexpr (sizeof(To) == 2) asm("vpmovdw %1, %0" : "=v"(narrow) : "v"(__builtin_convertvector(x, Ints)));
        else asm("vpmovdb %1, %0" : "=v"(narrow) : "v"(__builtin_convertvector(x, Ints)));
        return narrow;
    }
{% endif %}
    return __builtin_convertvector(x, Vec<To>);
}
// The nearest byte, and 0 for NaN.
template <class T> INLINE Vec<T> saturated(Floats x) {
    constexpr bool IS_SIGNED = T(-1) < 0;
    const Floats least = splat(IS_SIGNED ? -128.f : 0.f), greatest = least + 255;
{% if avx512 %}
    Vec<T> bytes;
    u16 is_kept;  // The conversion makes the least i32 of whatever is below that.
    asm("vcmpps %3, %2, %1, %0" : "=Yk"(is_kept) : "v"(x), "v"(least), "n"(IS_SIGNED ? 7 : 14));  // ordered, or greater
    asm("vminps %1, %0, %0{{ "%{%2%}%{z%}" }}; vcvtps2dq %0, %0" : "+v"(x) : "v"(greatest), "Yk"(is_kept));
    if constexpr (IS_SIGNED) asm("vpmovsdb %1, %0" : "=v"(bytes) : "v"(x));
    else asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(x));
    return bytes;
{% else %}
    x = x == x ? x : Floats{}, x = x > least ? x : least, x = x < greatest ? x : greatest;
    return convert<T, i32>(Ints(x + 0x1.8p23f) - 0x4b400000);  // the addition rounds
{% endif %}
}
