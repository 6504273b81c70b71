{% extends "cpu/kernel.cpp" %}
{% set positions = anchor.rows[-1].extent %}
{% block helpers %}

constexpr int TILE = {{ plan.tile }}, TILES = {{ plan.tiles }}, KEYS = {{ plan.keys }}, COLS = {{ cols }}, PLANE = {{ pairs.plane }};
constexpr int SUMS = {{ values | length }} * TILE * COLS;
{% if anchor.is_softmax %}
// The score's scale is applied after the greatest is taken away, where no rounding can make an exponent positive.
constexpr float SCALE = {{ pairs.scale }}, TO_BINARY = {{ pairs.scale * log2e }};
INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats rescaled(Floats sum, Floats factor) { return factor == 0 ? Floats{} : sum * factor; }
{% endif %}

{% include "cpu/attend_wide.h" if plan.is_wide else "cpu/attend_narrow.h" %}
{% if pairs.has("see") %}

// Most blocks that have a pair to see have one in their first line.
static bool is_seen(const u64* arguments, i64 batch, Range lines, Range cols) {
    alignas(64) float seen[{{ [plan.keys, plan.tile] | max }} + L] = {};
    for (i64 line = lines.begin, end = line + 1; line < lines.end; line = end, end = lines.end) {
        see(arguments, batch, line, end, cols.begin, cols.end, seen - cols.begin);
        for (i64 col = 0; col < cols.size(); col += L)
            if (any_nonzero(load(seen + col))) return true;
    }
    return false;
}
{% endif %}
{% endblock %}

{% macro sweep(name) %}
{% set call %}(arguments, head, lines.begin, lines.end, cols.begin, cols.end, pairs - (lines.begin * {{ pairs.pitch }} + cols.begin));{% endset %}
{% if pairs.has(name + "_at_edge") %}
                if (is_edge) {{ name }}_at_edge{{ call }}
{% endif %}
{% if pairs.has(name) %}
                {{ "else " * pairs.has(name + "_at_edge") }}{{ name }}{{ call }}
{% endif %}
{% endmacro %}

{% block body %}
    const i64 row_blocks = {{ index(plan.row_blocks) }}, split = modulo(task, {{ plan.splits }}), batch = quotient(task, row_blocks * {{ plan.splits }});
    const i64 row_block = row_blocks - 1 - modulo(quotient(task, {{ plan.splits }}), row_blocks);  // under a causal mask, the longest first
    const Range all_rows = {row_block * TILES * TILE, min((row_block + 1) * TILES * TILE, {{ index(rows) }})};
    const i64 tiles = quotient(all_rows.size() + TILE - 1, TILE);
    const auto rows_of = [&](i64 tile) { return all_rows & Range{all_rows.begin + tile * TILE, all_rows.begin + (tile + 1) * TILE}; };
    const auto keys_for = [&](auto find, Range rows) __attribute__((always_inline)) {
{% if rows == positions %}
        return find(arguments, batch, rows.begin, rows.end - 1);
{% else %}
        const i64 length = {{ index(positions) }}, row = modulo(rows.begin, length);
        return row + rows.size() <= length ? find(arguments, batch, row, row + rows.size() - 1) : find(arguments, batch, 0, length - 1);
{% endif %}
    };
    const auto reached = [](auto... at) { return keys_reached(at...); };
    const auto whole = [](auto... at) { return keys_whole(at...); };

    float* const staging = {{ scratch(float32, staging) }};
    float* const pairs = {{ scratch(float32, pairs.planes * pairs.plane) }};
    float* const sums = {{ scratch(float32, plan.tiles * plan.tile * cols * values | length) }};
    float* const greatest = {{ scratch(float32, plan.tiles * plan.tile) }};
    float* const totals = {{ scratch(float32, plan.tiles * plan.tile) }};
    fill(sums, tiles * SUMS, 0);
    fill(greatest, tiles * TILE, LEAST);
    fill(totals, tiles * TILE, 0);
{% if plan.is_wide %}
    if (modulo(all_rows.size(), L)) fill(pairs, {{ pairs.planes }} * PLANE, 0);  // for the lanes that hold no row
{% endif %}
{% for matrix in own %}
{% set features = "{0, %d}" % anchor.depths[loop.index0].extent.const %}
    float* const {{ matrix.name }} = {{ scratch(float32, plan.tiles * matrix.size(lanes)) }};
    for (i64 tile = 0; tile < tiles; ++tile) read_{{ matrix.name }}(arguments, batch, {{ features + ", rows_of(tile)" if plan.is_wide else "rows_of(tile), " + features }}, {{ matrix.name }} + tile * {{ matrix.size(lanes) }}, staging);
{% endfor %}

    Range all_keys = keys_for(reached, all_rows);
{% if plan.splits > 1 %}
    const i64 start = all_keys.begin / KEYS, count = max((all_keys.end + KEYS - 1) / KEYS - start, 0);
    all_keys = all_keys & Range{(start + count * split / {{ plan.splits }}) * KEYS, (start + count * (split + 1) / {{ plan.splits }}) * KEYS};
{% endif %}
    for (i64 head = batch * {{ index(heads) }}; head < (batch + 1) * {{ index(heads) }}; ++head)
        for (i64 key = all_keys.begin / KEYS * KEYS; key < all_keys.end; key += KEYS) {
            const Range block = all_keys & Range{key, key + KEYS};
{% for block in blocks %}
            const auto {{ block.matrix.name }} = {{ block.address or scratch(float32, block.matrix.size(lanes)) }};
{% endfor %}
            bool is_read = false;
            for (i64 tile = 0; tile < tiles; ++tile) {
                const Range rows = rows_of(tile), keys = block & keys_for(reached, rows);
                const Range lines = {{ "keys, cols = rows" if plan.is_wide else "rows, cols = keys" }};  // of the planes
                if (keys.size() <= 0{% if pairs.has("see") %} || !is_seen(arguments, head, {{ "cols, lines" if pairs.sees_across else "lines, cols" }}){% endif %}) continue;
                if (!is_read) {
{% for block in blocks if not block.address %}
                    read_{{ block.matrix.name }}(arguments, head, block, {0, {{ block.matrix.width }}}, {{ block.matrix.name }}, staging);
{% endfor %}
                    is_read = true;
                }
                const i64 skipped = keys.begin - block.begin;
                const bool is_edge = !keys_for(whole, rows).holds(keys);
{% for block in others %}
{% set matrix = block.matrix %}
                multiply<{{ matrix.width }}, {{ matrix.pitch }}>(own{{ loop.index0 }} + tile * {{ own[loop.index0].size(lanes) }}, {{ matrix.name }} + skipped * {{ matrix.pitch }}, pairs + {{ loop.index0 }} * PLANE, rows.size(), keys.size());
{% endfor %}
{% for plane, matrix in pairs.staged.items() %}
                read_{{ matrix.name }}(arguments, head, lines, cols, pairs + {{ plane }} * PLANE, staging);
{% endfor %}
{% if anchor.is_softmax %}
{{ sweep("score") }}                exponentiate(pairs + {{ pairs.exponentials }} * PLANE, greatest + tile * TILE, totals + tile * TILE, sums + tile * SUMS, rows.size(), keys.size());
{% endif %}
{{ sweep("weigh") -}}
{% for block in values %}
{% set matrix = block.matrix %}
                add_weighted<{{ matrix.pitch }}>(pairs + {{ loop.index0 }} * PLANE, {{ matrix.name }} + skipped * {{ matrix.pitch }}, sums + tile * SUMS + {{ loop.index0 }} * TILE * COLS, rows.size(), keys.size());
{% endfor %}
            }
        }

{% if anchor.is_softmax %}
    for (i64 row = 0; row < tiles * TILE; row += L) store(greatest + row, load(totals + row) == 0 ? splat(LEAST) : load(greatest + row) * SCALE);
{% endif %}
    const i64 part = split * {{ index(batches) }} + batch;
    for (i64 tile = 0; tile < tiles; ++tile) {
        const Range rows = rows_of(tile);
        float* const results = by_rows(sums + tile * SUMS, staging, rows.size()) - rows.begin * COLS;
        write(arguments, part, rows.begin, rows.end, 0, {{ anchor.col.extent.const }}, results, greatest - all_rows.begin, totals - all_rows.begin);
        write_rows(arguments, part, 0, 1, rows.begin, rows.end, results, greatest - all_rows.begin, totals - all_rows.begin);
    }
{% endblock %}
