{% extends "cpu/kernel.cpp" %}
{% from "cpu/packing.h" import pack %}
{# With a twin, a task makes all the sums of one operand and then those of the other, and then runs the epilogue. #}
{% macro either(function, side) %}{{ "(is_twin ? %s_twin : %s)" % (function, function) if side.twins else function }}{% endmacro %}
{% macro tiles(last, distance) %}{% if flow.results > 1 %}{{ last }} - {{ distance }}, {% endif %}{{ last }}{% endmacro %}
{% set kept = row_pitch * registers.panel * (blocks.panels if keeps_sums else 1) %}
{% set is_done = "is_twin && k_end == last_k" if flow.results > 1 else "k_end == last_k" %}
{% set is_int8 = registers.element.name == "INT8" %}
{% block helpers %}
{% if is_int8 %}
{% include "cpu/lane_sums.h" %}
{% endif %}

{% include "cpu/multiply.h" %}
{% if decoder %}
{% include "cpu/decoding.h" %}
{% endif %}
{% if flow.rows.segment %}
alignas(64) static const Element PADDING[{{ flow.rows.segment }}] = {};
{% endif %}
{% endblock %}
{% block body %}
{% from "cpu/statistics.h" import start_statistics, merge_statistics, finish_statistics with context %}
{% for name, count in grid %}
    const i64 {{ name }} = modulo(task, {{ index(count) }}); task = quotient(task, {{ index(count) }});
{% endfor %}
    const i64 count = {{ index(group_rows or rows) }}, row = row_block * {{ blocks.rows }}, height = min(count - row, {{ blocks.rows }}), row_end = row + height;
{% if group_rows %}
    if (height <= 0 || count <= {{ above }}) return;
{% endif %}
    const i64 first_col = col_block * {{ blocks.panels }} * PANEL, last_col = min(first_col + {{ blocks.panels }} * PANEL, {{ index(cols) }});
    const i64 first_k = min(split * {{ index(share) }}, {{ index(depth) }}), last_k = min(first_k + {{ index(share) }}, {{ index(depth) }});
    const i64 pace = {{ "min(quotient(PANEL * sizeof(Word) * ROWS + height - 1, height), %d)" % prefetch_step if is_paced else prefetch_step }};
    const auto table = (const Element**){{ scratch(pointer, table_pitch * segments) }};
    const auto sums = {{ scratch(registers.accumulator, kept * flow.results) }};
{% if is_int8 %}
    const auto offsets = {{ scratch(registers.accumulator, row_pitch) }};
{% endif %}
{% if not flow.rows.segment %}
    const auto raw_rows = {{ scratch(registers.element, row_pitch * depth_pitch) }};
{% if not flow.rows.along_depth %}
    const auto row_words = (Word*){{ scratch(registers.element, row_pitch * depth_pitch) if registers.group > 1 else "raw_rows" }};
{% endif %}
{% endif %}
{% if decoder %}
{% set room = registers.panel * (depth_pitch + 2 * decoded_step) %}
    const auto raw_cols = {{ scratch(registers.element, room) }}, decoded = {{ scratch(registers.element, room) }};
{% elif not packed %}
    const auto raw_cols = {{ scratch(registers.element, registers.panel * depth_pitch) }};
    const auto panel = (Word*){{ scratch(registers.element, registers.panel * depth_pitch) }};
{% endif %}
{% if blocks.splits > 1 %}
    if (first_k == last_k) {
        __builtin_memset(sums, 0, height * PANEL * sizeof(Sum));
        for (i64 col = first_col; col < last_col; col += PANEL)
            write(arguments, {{ write_batch }}, row, row_end, col, min(col + PANEL, last_col), {{ (["sums - (row * PANEL + col)"] * flow.results) | join(", ") }});
    }
{% endif %}

{% if flow.results > 1 %}
    for (int is_twin = 0; is_twin < 2; ++is_twin)
{% endif %}
    for (i64 k = first_k; k < last_k; k += {{ blocks.depth }}) {
        const i64 k_end = min(k + {{ blocks.depth }}, last_k);
{% if flow.rows.segment %}
        const i64 segments = quotient(k_end - k, {{ flow.rows.segment }}), words = {{ flow.rows.segment }} / GROUP;
        for (i64 m = 0; m < height + ROWS; ++m)
#pragma GCC unroll {{ segments if segments <= 9 else 1 }}
            for (i64 at = 0; at < segments; ++at)
                table[at * {{ table_pitch }} + m] = {{ either("find_row", flow.rows) }}(arguments, batch, min(row + m, {{ index(rows) }} - 1), quotient(k, {{ flow.rows.segment }}) + at, PADDING);
{% else %}
        const i64 segments = 1, words = quotient(k_end - k + GROUP - 1, GROUP);
{% if flow.rows.along_depth %}
        if (modulo(k_end - k, GROUP)) __builtin_memset(raw_rows, 0, height * {{ depth_pitch }} * sizeof(Element));
        {{ either("read_rows", flow.rows) }}(arguments, batch, row, row_end, k, {{ read_depth or "k_end" }}, raw_rows - (row * {{ depth_pitch }} + k));
        for (i64 m = 0; m < height + ROWS - 1; ++m) table[m] = raw_rows + min(m, height - 1) * {{ depth_pitch }};
{% else %}
        {{ pack(either("read_rows", flow.rows), false, "row_words", row_pitch, "row", "row_end", "raw_rows", depth_pitch, registers.group) | indent(8) -}}
        {{ "" }}        for (i64 m = 0; m < height + ROWS - 1; ++m) table[m] = (const Element*)(row_words + min(m, height - 1));
{% endif %}
{% endif %}
{% if is_int8 %}
        find_offsets(table, height, segments, words, offsets);
{% endif %}
        for (i64 col = first_col; col < last_col; col += PANEL) {
            const i64 col_end = min(col + PANEL, last_col);
{% if packed %}
            const auto panel_at = [&](i64 col, i64 k) { return {{ "(is_twin ? %s : %s)" % (name_of(packed[1]), name_of(packed[0])) if flow.cols.twins else name_of(packed[0]) }} + ((batch * {{ panels }} + quotient(col, PANEL)) * {{ panel_words }} + quotient(k, GROUP)) * PANEL; };
            const Word* const panel = panel_at(col, k);
            auto ahead = (const char*)(col_end < last_col ? panel_at(col_end, k) : panel_at(first_col, k_end < last_k ? k_end : first_k));
{% elif decoder %}
            const Word* const panel = decode_panel(arguments, batch, col, col_end, k, k_end, raw_cols, decoded);
            auto ahead = (const char*)panel;
{% else %}
            if (col_end - col < PANEL) __builtin_memset(panel, 0, segments * words * PANEL * sizeof(Word));
            {{ pack(either("read_cols", flow.cols), flow.cols.along_depth, "panel", registers.panel, "col", "col_end", "raw_cols", depth_pitch, registers.group, is_int8) | indent(12) -}}
            {{ "" }}            auto ahead = (const char*)panel;
{% endif %}
            Sum* const block = sums{{ " + (col - first_col) * " ~ row_pitch if keeps_sums }}{{ " + is_twin * %d" % kept if flow.results > 1 }};
{% if is_int8 %}
            for (i64 at = 0; at < height * PANEL && k != first_k; at += L) store(block + at, load(block + at) + offsets[quotient(at, PANEL)]);
{% endif %}
            for (i64 m = 0, taken; m < height; m += taken, ahead += segments * words * pace) {
                Sum* const results = block{{ " + m * PANEL" if keeps_sums or writes_transposed }};
                const Sum* const start = k != first_k ? results : {{ "offsets + m" if is_int8 else "NO_SUMS" }};
                taken = rows_to_take(height - m);
                const char *wanted[ROWS * {{ streams + row_prefetches }} + 1], **last = wanted;
{% if streams %}
                for (i64 at = m; at < m + taken && {{ is_done }}; ++at) last = find_results(arguments, {{ write_batch }}, row + at, col, last);
{% endif %}
{% if row_prefetches %}
                for (i64 at = 0; at < ROWS * {{ row_prefetches }} && col == first_col; ++at) *last++ = (const char*)table[m + taken + at % ROWS] + at / ROWS * {{ prefetch_bytes }};
{% endif %}
                *last = nullptr;
                multiply_some(height - m, table + m, segments, words, panel, start, k != first_k ? PANEL : 0, results, ahead, wanted, pace);
{% if not writes_transposed %}
                if ({{ is_done }}) write(arguments, {{ write_batch }}, row + m, row + m + taken, col, col_end, {{ tiles("results - ((row + m) * PANEL + col)", kept) }});
{% endif %}
            }
{% if writes_transposed %}
            if ({{ is_done }}) {
                const auto transposed = {{ scratch(registers.accumulator, row_pitch * registers.panel * flow.results) }}{{ " + %d * PANEL" % row_pitch if flow.results > 1 }};
{% if flow.results > 1 %}
                transpose(transposed - {{ row_pitch }} * PANEL, {{ row_pitch }}, block - {{ kept }}, PANEL, height, col_end - col);
{% endif %}
                transpose(transposed, {{ row_pitch }}, block, PANEL, height, col_end - col);
                write(arguments, batch, col, col_end, row, row_end, {{ tiles("transposed - (col * %d + row)" % row_pitch, "%d * PANEL" % row_pitch) }});
            }
{% elif states %}
            if (k_end == last_k) {
                {{ start_statistics() }}
                {{ merge_statistics("row", "row_end") }}
                {{ finish_statistics("row_block") }}
            }
{% endif %}
        }
    }
{% endblock %}
