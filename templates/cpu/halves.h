{# Conversions to and from the floats of 16 bits or fewer, which are held as their bits. #}
{% import "tiny_floats.j2" as tiny %}
INLINE Floats from_bfloat16(Vec<u16> x) { return Floats(convert<u32, u16>(x) << 16); }
INLINE Vec<u16> to_bfloat16(Floats x) {
    const auto bits = Vec<u32>(x);
    return convert<u16, u32>((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
{% if "f16c" in target.features %}
INLINE Floats from_float16(Vec<u16> x) {
    Floats wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
    return wide;
}
INLINE Vec<u16> to_float16(Floats x) {
    Vec<u16> narrow;
    asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
}
{% else %}
INLINE Floats from_float16(Vec<u16> x) {
    const Ints bits = convert<i32, u16>(x), size = (bits & 0x7fff) << 13;
    return Floats((size >= 0x0f800000 ? size | 0x7f800000 : Ints(Floats(size) * 0x1p112f)) | (bits & 0x8000) << 16);
}
INLINE Vec<u16> to_float16(Floats x) {
    const Ints size = Ints(x) & 0x7fffffff;
    const Ints subnormal = Ints(Floats(size) + 0.5f) - 0x3f000000;  // the addition rounds at 2^-24
    const Ints normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const Ints special = size > 0x7f800000 ? splat(0x7e00) : splat(0x7c00);
    return convert<u16, i32>((size >= 0x47800000 ? special : size < 0x38800000 ? subnormal : normal) | (Ints(x) >> 16 & 0x8000));
}
{% endif %}
// Rounds towards zero and sets the last bit if anything was lost, so that a second rounding acts as the only one.
INLINE Floats round_to_odd(Vec<double> x) {
    const Floats near = convert<float, double>(x);
    return Floats(by_lane<i32>([&](int lane) {
        const double back = near[lane];
        return back == x[lane] || back != back ? Ints(near)[lane] : (Ints(near)[lane] - (__builtin_fabs(back) > __builtin_fabs(x[lane]))) | 1;
    }));
}
{% set c = {
    "inline": "INLINE", "floats": "Floats", "ints": "Ints", "bytes": "Vec<u8>", "as_floats": "Floats(%s)", "as_ints": "Ints(%s)",
    "widened": "convert<i32, u8>(%s)", "narrowed": "convert<u8, i32>(%s)", "splat": "splat(%s)", "is_gpu": false,
} %}
{% for name in tiny.formats if name in converted %}
{{ tiny.from_tiny(name, c) }}
{{ tiny.to_tiny(name, c) }}
{% endfor %}
{% if "float8_e8m0fnu" in converted %}
{{ tiny.powers_of_two(c) }}
{% endif %}
