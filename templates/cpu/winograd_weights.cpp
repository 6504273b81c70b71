{# Weights, once, as [panel][point of the transform][channel][filter]. #}
{% extends "cpu/kernel.cpp" %}
{% from "cpu/packing.h" import pack %}
{% block helpers %}

{% include "cpu/winograd.h" %}
{% endblock %}
{% block body %}
    constexpr i64 PANEL = {{ panel }}, CHUNK = {{ chunk }}, DEPTH = {{ depth }};
    const i64 panel = quotient(task, {{ chunks }}), batch = quotient(panel, {{ panels }});
    const i64 col = modulo(panel, {{ panels }}) * PANEL, col_end = min(col + PANEL, {{ cols }});
    const i64 channel = modulo(task, {{ chunks }}) * CHUNK, count = min(DEPTH - channel, CHUNK);
    const auto raw = {{ scratch(float32, panel * chunk) }}, taps = {{ scratch(float32, 9 * panel * chunk) }};
    if (col_end - col < PANEL) __builtin_memset(raw, 0, 10 * PANEL * CHUNK * sizeof(float));
    for (i64 tap = 0; tap < 9; ++tap) {
        const i64 k = tap * DEPTH + channel, k_end = k + count;
        float* const words = taps + tap * CHUNK * PANEL;
        {{ pack("read_cols", along_depth, "words", panel, "col", "col_end", "raw", chunk, 1) | indent(8) -}}
    {{ "" }}    }
    float* const packed = {{ name_of(packed) }} + (panel * SPAN * SPAN * DEPTH + channel) * PANEL;
    for (i64 at = 0; at < count * PANEL; at += L)
        transform_square<3, SPAN, transform_weights>(taps + at, 3 * CHUNK * PANEL, CHUNK * PANEL, packed + at, SPAN * DEPTH * PANEL, DEPTH * PANEL);
{% endblock %}
