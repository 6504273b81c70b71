{# Transposing a tile in scratch memory. Both sides must have room for whole squares of L by L. #}
template <class T> static __attribute__((noinline)) void transpose(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows, i64 cols) {
    for (i64 row = 0; row < rows; row += L)
        for (i64 col = 0; col < cols; col += L) {
            const T* const source = from + row * from_pitch + col;
            T* const destination = to + col * to_pitch + row;
            if constexpr (sizeof(T) == 4) {
                Vec<T> a[L], b[L];
#pragma GCC unroll 16
                for (int i = 0; i < L; ++i) a[i] = load(source + i * from_pitch);
{# Interleaving the two halves of the rows, once for each bit of L, transposes them. #}
{% for round in range(lanes.bit_length() - 1) %}
{% set source, result = ("a", "b") if round is even else ("b", "a") %}
#pragma GCC unroll 8
                for (int i = 0; i < L / 2; ++i) {
{% for half in (0, 1) %}
                    {{ result }}[2 * i + {{ half }}] = SHUFFLE({{ source }}[i], {{ source }}[i + L / 2]{% for at in range(half * lanes // 2, (half + 1) * lanes // 2) %}, {{ at }}, {{ at + lanes }}{% endfor %});
{% endfor %}
                }
{% endfor %}
#pragma GCC unroll 16
                for (int i = 0; i < L; ++i) store(destination + i * to_pitch, {{ "a" if lanes.bit_length() is odd else "b" }}[i]);
            } else {
                for (int i = 0; i < L; ++i)
                    for (int j = 0; j < L; ++j) destination[j * to_pitch + i] = source[i * from_pitch + j];
            }
        }
}
