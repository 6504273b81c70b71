{# float32 functions of whole vectors, within a few units in the last place. The others call libm lane by lane. #}
template <class... Rest> INLINE Floats polynomial(Floats x, float lowest, Rest... higher) {
    if constexpr (sizeof...(higher) == 0) return splat(lowest);
    else return polynomial(x, higher...) * x + lowest;
}
INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
INLINE Floats with_sign(Floats size, Floats of) { return Floats(Ints(size) | (Ints(of) & ~0x7fffffff)); }
INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
INLINE Floats rint(Floats x) {
{% if "avx2" in target.features %}
    asm("{{ "vrndscaleps" if "avx512f" in target.features else "vroundps" }} $8, %1, %0" : "=v"(x) : "v"(x));
    return x;
{% else %}
    return abs(x) < 0x1p23f ? with_sign(abs(x) + 0x1p23f - 0x1p23f, x) : x;
{% endif %}
}
INLINE Floats floor(Floats x) { return rint(x) > x ? rint(x) - 1 : rint(x); }
INLINE Floats ceil(Floats x) { return -floor(-x); }
INLINE Floats sqrt(Floats x) {
{% if "avx2" in target.features %}
    asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    return x;
{% else %}
    return by_lane<float>([&](int lane) { return __builtin_sqrtf(x[lane]); });
{% endif %}
}
INLINE Floats exp(Floats x) {
{% if "avx2" in target.features %}
    asm("vmaxps %0, %1, %0\n\tvminps %0, %2, %0" : "+&v"(x) : "v"(splat(-104.f)), "v"(splat(89.f)));  // NaN passes
{% else %}
    x = at_most(x < -104 ? splat(-104.f) : x, 89);
{% endif %}
    const Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    // A minimax fit, to a tenth of a unit in the last place.
    Floats near = polynomial(r, 1, 1, 0.499999934f, 0.166665205f, 0.0416683899f, 0.0083687357f, 0.00138145598f);
{% if "avx512f" in target.features %}
    asm("vscalefps %1, %0, %0" : "+v"(near) : "v"(n));
    return near;
{% else %}
    const Ints power = Ints(shifted) - 0x4b400000, half = power >> 1;  // in two steps, to reach the subnormals
    return near * Floats((half + 127) << 23) * Floats((power - half + 127) << 23);
{% endif %}
}
INLINE Floats exp2(Floats x) {
    x = at_most(x < -151 ? splat(-151.f) : x, 128);
    const Floats shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);  // the series is that of exp(r ln 2)
    const Floats near = polynomial(r, 1, 0.693147181f, 0.240226507f, 0.0555041087f, 0.00961812911f, 0.00133335581f, 1.54035304e-4f, 1.52527338e-5f);
    const Ints power = Ints(shifted) - 0x4b400000, half = power >> 1;
    return near * Floats((half + 127) << 23) * Floats((power - half + 127) << 23);
}
// Of x <= 0. Results that would be subnormal, and so slow to multiply, are zero.
INLINE Floats fast_exp2(Floats x) {
    const auto near = [](Floats r) { return polynomial(r, 1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f); };
{% if "avx512f" in target.features %}
    const Floats n = rint(x);
    Floats result;
    u16 is_normal;
    asm("vcmpnltps %2, %1, %0" : "=k"(is_normal) : "v"(x), "v"(splat(-126.f)));
    asm("vscalefps %2, %1, %0{{ "%{%3%}%{z%}" }}" : "=v"(result) : "v"(near(x - n)), "v"(n), "Yk"(is_normal));
    return result;
{% else %}
    const Floats shifted = x + (0x1.8p23f + 127), r = x - (shifted - (0x1.8p23f + 127));
    return x < -126 ? Floats{} : near(r) * Floats(Ints(shifted) << 23);
{% endif %}
}
INLINE Floats fast_exp(Floats x) { return fast_exp2(x * 1.44269504f); }
INLINE Floats expm1(Floats x) {
    const Floats series = polynomial(x, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f, 1 / 40320.f, 1 / 362880.f);
    return abs(x) < 0.7f ? x * x * series + x : exp(x) - 1;
}
INLINE Floats tanh(Floats x) {
    // expm1 of twice the size, which needs only one series since it is neither negative nor large.
    const Floats twice = at_most(abs(x), 10) * 2, shifted = twice * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Floats r = twice - n * 0.693359375f + n * 2.12194440e-4f, power = Floats((Ints(shifted) + 127) << 23);
    const Floats near = r * r * polynomial(r, 0.499999934f, 0.166665205f, 0.0416683899f, 0.0083687357f, 0.00138145598f) + r;
    const Floats grown = near * power + (power - 1);
    return with_sign(grown / (grown + 2), x);
}
INLINE Floats log(Floats x) {
    const Ints tiny = x < 0x1p-126f, bits = Ints(tiny ? x * 0x1p23f : x) - 0x3f3504f3;  // centred on 1, from sqrt(1/2)
    const Floats n = convert<float, i32>((bits >> 23) - (tiny & 23)), f = Floats((bits & 0x7fffff) + 0x3f3504f3) - 1;
    const Floats s = f / (f + 2), tail = s * s * polynomial(s * s, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
    const Floats result = n * 0.693359375f + (f - s * (f - tail) - n * 2.12194440e-4f);
    const Floats special = x == 0 ? splat(-__builtin_inff()) : x < 0 ? splat(__builtin_nanf("")) : x;
    return x > 0 ? (x < __builtin_inff() ? result : x) : special;
}
INLINE Floats log1p(Floats x) {
    const Floats u = x + 1;
    return log(u) + (abs(x) < 1 ? (x - (u - 1)) / u : Floats{});
}
INLINE Floats erf(Floats x) {
    // Least-squares fits of erf(x) / x in x^2 below 1, and of log(erfc(x)) from 1 to 4.
    const Floats near = polynomial(x * x, 1.12837917f, -0.376126269f, 0.112835975f, -0.0268543288f, 0.00518931194f, -8.018855e-4f, 7.88249712e-5f);
    const Floats far = polynomial(at_most(abs(x), 4) - 1, -1.84960551f, -2.63896743f, -0.843108413f, -0.0415560883f, 0.0100285382f, -0.00199137087f, 2.78634545e-4f, -1.9585673e-5f);
    return abs(x) < 1 ? x * near : with_sign(1 - exp(far), x);
}
