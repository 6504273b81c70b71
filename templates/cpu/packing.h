{# Filling `to`, as [word of depth][pitch], from a reader. `raw` is scratch for when its order is another. #}
{% macro pack(reader, along_depth, to, pitch, begin, end, raw, depth_pitch, group, adds_128=false) %}
{% if along_depth %}
{% if group > 1 %}
if (modulo(k_end - k, {{ group }})) __builtin_memset({{ raw }}, 0, {{ pitch }} * {{ depth_pitch }} * sizeof *{{ raw }});
{% endif %}
// Whole squares are transposed, and leftovers that looked subnormal would slow every multiplication.
__builtin_memset({{ raw }} + ({{ end }} - {{ begin }}) * {{ depth_pitch }}, 0, modulo({{ begin }} - {{ end }}, L) * {{ depth_pitch }} * sizeof *{{ raw }});
{{ reader }}(arguments, batch, {{ begin }}, {{ end }}, k, k_end, {{ raw }} - ({{ begin }} * {{ depth_pitch }} + k));
transpose({{ to }}, {{ pitch }}, (decltype({{ to }})){{ raw }}, {{ depth_pitch // group }}, {{ end }} - {{ begin }}, quotient(k_end - k + {{ group - 1 }}, {{ group }}));
{% elif group > 1 %}
if (modulo(k_end - k, {{ group }})) __builtin_memset({{ raw }} + (k_end - k) * {{ pitch }}, 0, {{ group - 1 }} * {{ pitch }} * sizeof *{{ raw }});
{{ reader }}(arguments, batch, k, k_end, {{ begin }}, {{ end }}, {{ raw }} - (k * {{ pitch }} + {{ begin }}));
for (i64 word = 0; word * {{ group }} < k_end - k; ++word)
    for (i64 at = 0; at < {{ end }} - {{ begin }}; at += L) {
        const auto from = ({{ "u16" if group == 2 else "u8" }}*){{ raw }} + word * {{ group * pitch }} + at;
        store({{ to }} + word * {{ pitch }} + at, {% for at in range(group) %}{{ " | " if at }}convert<i32, {{ "u16" if group == 2 else "u8" }}>(load(from + {{ at * pitch }})) << {{ at * 32 // group }}{% endfor %});
    }
{% else %}
{{ reader }}(arguments, batch, k, k_end, {{ begin }}, {{ end }}, {{ to }} - (k * {{ pitch }} + {{ begin }}));
{% endif %}
{% if adds_128 %}
for (i64 at = 0; at < quotient(k_end - k + 3, 4) * {{ pitch }}; at += L) store({{ to }} + at, load({{ to }} + at) ^ i32(0x80808080));
{% endif %}
{% endmacro %}
