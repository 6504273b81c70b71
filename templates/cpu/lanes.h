{# What the row kernel needs beyond vectors.h. #}
{% for name, side in (("evens", 0), ("odds", 1)) %}
template <class V> INLINE V {{ name }}(V low, V high) {
    if constexpr (sizeof(V) == 4 * L) return SHUFFLE(low, high, {{ range(side, 2 * lanes, 2) | join(", ") }});
    else return V{ {%- for half in ("low", "high") %}{% for lane in range(side, lanes, 2) %}{{ half }}[{{ lane }}], {% endfor %}{% endfor -%} };
}
{% endfor %}
{% for name, instruction, sign in (("greater", "vmaxps", ">"), ("lesser", "vminps", "<")) %}
INLINE Floats {{ name }}(Floats a, Floats b) {
{% if "avx512f" in target.features %}
    u16 is_number;  // where b is not, the instruction gives b
    asm("vcmpordps %1, %1, %0" : "=k"(is_number) : "v"(a));
    asm("{{ instruction }} %1, %0, %0{{ "%{%2%}" }}" : "+v"(a) : "v"(b), "Yk"(is_number));
    return a;
{% elif "avx2" in target.features %}
    const Ints is_nan = a != a;  // all bits set, which is a NaN too
    asm("{{ instruction }} %1, %0, %0" : "+v"(a) : "v"(b));
    return Floats(Ints(a) | is_nan);
{% else %}
    return a != a ? a : a {{ sign }} b ? a : b;
{% endif %}
}
{% endfor %}
INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 3); }

// A store that bypasses the cache need not read its line first. `end_streams` puts such stores in order with later ones.
{% if "avx2" in target.features %}
template <class T> INLINE bool is_aligned(T* p, i64 stride) { return sizeof(Vec<T>) >= 16 && sizeof(T) <= 4 && (u64(p) | stride * sizeof(T)) % 16 == 0; }
template <class T> INLINE void stream(T* p, Vec<T> v, bool bypasses) {
    if constexpr (sizeof v >= 16 && sizeof(T) <= 4) {
        if (bypasses && u64(p) % sizeof v == 0) {
            asm("vmovntps %1, %0" : "=m"(*(T(*)[L])p) : "v"(v));
            return;
        }
        if (bypasses) {  // NumPy aligns its arrays to only 16 bytes
            const auto words = Vec<u32, sizeof v / 4>(v);
#pragma GCC unroll 4
            for (u64 at = 0; at < sizeof v / 4; at += 4) {
                const Vec<u32, 4> piece = {words[at], words[at + 1], words[at + 2], words[at + 3]};
                asm("vmovntps %1, %0" : "=m"(((u32(*)[4])p)[at / 4]) : "v"(piece));
            }
            return;
        }
    }
    store(p, v);
}
INLINE void end_streams() { asm volatile("sfence" ::: "memory"); }
{% else %}
template <class T> INLINE bool is_aligned(T*, i64) { return false; }
template <class T> INLINE void stream(T* p, Vec<T> v, bool) { store(p, v); }
INLINE void end_streams() {}
{% endif %}
