{# Scaling rows and columns, for Strassen's method. A size is the bits of a magnitude, which order as it does. #}
constexpr i32 INFINITE = 0x7f800000;

INLINE Ints greater_size(Ints sizes, Floats x) {
    const Ints own = Ints(x) & 0x7fffffff;
    return own > sizes ? own : sizes;
}
// The power of two at or below a size, kept where both it and its inverse are normal.
INLINE Ints exponent_of(Ints sizes) {
    const Ints bits = sizes & INFINITE;
    return bits < 0x00800000 ? splat(0x00800000) : bits > 0x7e800000 ? splat(0x7e800000) : bits;
}
INLINE Floats shrinking(Ints sizes) { return Floats(0x7f000000 - exponent_of(sizes)); }
// What undoes that. Zeros give zeros, whatever their partners leave behind, and what is not finite gives NaN.
INLINE Floats restoring(Ints sizes) { return Floats(sizes == 0 ? sizes : sizes >= INFINITE ? splat(0x7fc00000) : exponent_of(sizes)); }

INLINE bool is_any(Ints bits) {
    const auto words = Vec<u64, L / 2>(bits);
    u64 all = 0;
#pragma GCC unroll 8
    for (int at = 0; at < L / 2; ++at) all |= words[at];
    return all;
}
