// Lane i of the result is the sum of the lanes of sums[i], for N of them.
template <int N, class V> INLINE V lane_sums(const V* sums) {
    if constexpr (N == 1) return *sums;
    else {
        const V a = lane_sums<N / 2>(sums), b = lane_sums<N / 2>(sums + N / 2);
        return SHUFFLE(a, b, {{ range(0, 2 * lanes, 2) | join(", ") }}) + SHUFFLE(a, b, {{ range(1, 2 * lanes, 2) | join(", ") }});
    }
}
