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
{% else %}
    return a != a ? a : a {{ sign }} b ? a : b;
{% endif %}
}
{% endfor %}
INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 3); }
