{# Winograd's F(side, 3) along one axis, on arrays of vectors. The points 0, ±A, ±B and infinity were chosen for their small error. #}
constexpr int SIDE = {{ side }}, SPAN = SIDE + 2;
{% if side == 4 %}
constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;

INLINE void transform_weights(const Floats (&g)[3], Floats (&u)[SPAN]) {
    const Floats even_a = g[0] + AA * g[2], even_b = g[0] + BB * g[2];
    constexpr float at_a = 1 / (2 * AA * (AA - BB)), at_b = 1 / (2 * BB * (BB - AA));
    u[0] = g[0] * (1 / (AA * BB));
    u[1] = (even_a + A * g[1]) * at_a, u[2] = (even_a - A * g[1]) * at_a;
    u[3] = (even_b + B * g[1]) * at_b, u[4] = (even_b - B * g[1]) * at_b;
    u[5] = g[2];
}
INLINE void transform_image(const Floats (&d)[SPAN], Floats (&v)[SPAN]) {
    const Floats even_a = d[4] - BB * d[2], odd_a = d[3] - BB * d[1], even_b = d[4] - AA * d[2], odd_b = d[3] - AA * d[1];
    v[0] = even_a - AA * (d[2] - BB * d[0]);
    v[1] = even_a + A * odd_a, v[2] = even_a - A * odd_a;
    v[3] = even_b + B * odd_b, v[4] = even_b - B * odd_b;
    v[5] = d[5] - BB * d[3] - AA * odd_a;
}
INLINE void transform_results(const Floats (&m)[SPAN], Floats (&y)[SIDE]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = A * odd_a + B * odd_b;
    y[2] = AA * even_a + BB * even_b;
    y[3] = m[5] + A * AA * odd_a + B * BB * odd_b;
}
{% else %}
INLINE void transform_weights(const Floats (&g)[3], Floats (&u)[SPAN]) {
    u[0] = g[0], u[1] = (g[0] + g[2] + g[1]) * 0.5f, u[2] = (g[0] + g[2] - g[1]) * 0.5f, u[3] = g[2];
}
INLINE void transform_image(const Floats (&d)[SPAN], Floats (&v)[SPAN]) {
    v[0] = d[0] - d[2], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
}
INLINE void transform_results(const Floats (&m)[SPAN], Floats (&y)[SIDE]) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
}
{% endif %}

// Applies a transform down the columns of a square of vectors, and then along its rows. With 2 or 4 results a side, it gives their total.
template <int FROM, int TO, void transform(const Floats (&)[FROM], Floats (&)[TO])>
INLINE Floats transform_square(const float* from, i64 from_down, i64 from_across, float* to, i64 to_down, i64 to_across) {
    Floats half[TO][FROM], given[FROM], made[TO], total{};
#pragma GCC unroll 6
    for (int x = 0; x < FROM; ++x) {
#pragma GCC unroll 6
        for (int y = 0; y < FROM; ++y) given[y] = load(from + y * from_down + x * from_across);
        transform(given, made);
#pragma GCC unroll 6
        for (int y = 0; y < TO; ++y) half[y][x] = made[y];
    }
#pragma GCC unroll 6
    for (int y = 0; y < TO; ++y) {
        transform(half[y], made);
#pragma GCC unroll 6
        for (int x = 0; x < TO; ++x) store(to + y * to_down + x * to_across, made[x]);
        total += TO == 2 ? made[0] + made[1] : (made[0] + made[1]) + (made[TO - 2] + made[TO - 1]);
    }
    return total;
}
