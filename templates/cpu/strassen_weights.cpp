{% extends "cpu/kernel.cpp" %}
{% from "cpu/packing.h" import pack %}
{% block body %}
    constexpr i64 PANEL = {{ panel }}, DEPTH = {{ depth }}, QUARTER = DEPTH / 2 * PANEL, batch = 0;
    const auto panels = {{ scratch(packed.dtype, 2 * depth * panel) }}, raw = {{ scratch(packed.dtype, panel * depth_pitch) }};
    float* const scales = {{ name_of(packed) }} + task * (2 * PANEL + 7 * QUARTER), * const sums = scales + 2 * PANEL;
    if ((2 * task + 2) * PANEL > {{ cols }}) __builtin_memset(panels, 0, 4 * QUARTER * sizeof(float));
    for (i64 side = 0; side < 2; ++side) {
        const i64 col = (2 * task + side) * PANEL, col_end = min(col + PANEL, {{ cols }});
        float* const own = panels + side * 2 * QUARTER;
        for (i64 k = 0; k < DEPTH && col < col_end; k += {{ chunk }}) {
            const i64 k_end = min(k + {{ chunk }}, DEPTH);
            const auto words = own + k * PANEL;
            {{ pack("read_cols", along_depth, "words", panel, "col", "col_end", "raw", depth_pitch, 1) | indent(12) -}}
            {{ "" }}        }
        for (i64 n = 0; n < PANEL; n += L) {
            Ints sizes = {};
            for (i64 k = 0; k < DEPTH; ++k) sizes = greater_size(sizes, load(own + k * PANEL + n));
            store(scales + side * PANEL + n, restoring(sizes));
            const Floats factor = shrinking(sizes);
            for (i64 k = 0; k < DEPTH; ++k) store(own + k * PANEL + n, select(sizes < INFINITE, load(own + k * PANEL + n) * factor, Floats{}));
        }
    }
    for (i64 at = 0; at < QUARTER; at += L) {
        const Floats b11 = load(panels + at), b21 = load(panels + QUARTER + at), b12 = load(panels + 2 * QUARTER + at), b22 = load(panels + 3 * QUARTER + at);
        const Floats each[] = {b11, b12 - b22, b11 + b22, b21 + b22, b11 + b12, b21 - b11, b22};  // in the order of the product's steps
#pragma GCC unroll 7
        for (int step = 0; step < 7; ++step) store(sums + step * QUARTER + at, each[step]);
    }
{% endblock %}
