{# Transposing a tile in scratch memory. Both sides must have room for whole squares of L by L.
   With WAYS, each so many vectors of a row are dealt out in turn, lane by lane. #}
template <int WAYS = 1, class T> static __attribute__((noinline)) void transpose(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows, i64 cols) {
    for (i64 row = 0; row < rows; row += L)
        for (i64 col = 0; col < cols; col += L) {
            const T* const source = from + row * from_pitch + col;
            T* const destination = to + (col - col % (WAYS * L) + col / L % WAYS) * to_pitch + row;
            if constexpr (sizeof(T) == 4) {
                Vec<T> a[L], b[L];
#pragma GCC unroll 16
                for (int i = 0; i < L; ++i) a[i] = load(source + i * from_pitch);
{# Squares of 4 are transposed first, and then moved whole, since a shuffle across 16 bytes costs more. Each round interleaves two halves. #}
{% for round in range(lanes.bit_length() - 1) %}
{% set source, result = ("a", "b") if round is even else ("b", "a") %}
{% set unit, span = (1, 4) if round < 2 else (4, lanes) %}
{% set sources = [] %}
{% for at in range(lanes) %}
{% set _ = sources.append((at - at % span + at % span // (2 * unit) * unit + at % unit, at // unit % 2)) %}
{% endfor %}
{% for first, half in sources %}
                {{ result }}[{{ loop.index0 }}] = SHUFFLE({{ source }}[{{ first }}], {{ source }}[{{ first + span // 2 }}]{% for lane, side in sources %}, {{ lane + half * span // 2 + side * lanes }}{% endfor %});
{% endfor %}
{% endfor %}
#pragma GCC unroll 16
                for (int i = 0; i < L; ++i) store(destination + i * WAYS * to_pitch, {{ "a" if lanes.bit_length() is odd else "b" }}[i]);
            } else {
                for (int i = 0; i < L; ++i)
                    for (int j = 0; j < L; ++j) destination[j * WAYS * to_pitch + i] = source[i * from_pitch + j];
            }
        }
}
