{# Weights, once, as the panels that a product reads. #}
{% extends "cpu/kernel.cpp" %}
{% from "cpu/packing.h" import pack %}
{% block body %}
    const i64 chunk = modulo(task, {{ chunks }}), panel = quotient(task, {{ chunks }}), batch = quotient(panel, {{ panels }});
    const i64 col = modulo(panel, {{ panels }}) * {{ registers.panel }}, col_end = min(col + {{ registers.panel }}, {{ cols }});
    const i64 k = chunk * {{ chunk }}, k_end = min(k + {{ chunk }}, {{ depth }});
    const auto words = {{ name_of(packed) }} + (panel * {{ panel_words }} + k / {{ registers.group }}) * {{ registers.panel }};
    const auto raw = {{ scratch(registers.element, registers.panel * depth_pitch) }};
    if (col_end - col < {{ registers.panel }}) __builtin_memset(words, 0, quotient(k_end - k, {{ registers.group }}) * {{ registers.panel }} * sizeof *words);
    {{ pack("read_cols", along_depth, "words", registers.panel, "col", "col_end", "raw", depth_pitch, registers.group, registers.element.name == "INT8") | indent(4) -}}
{% endblock %}
