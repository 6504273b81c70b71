{% extends "cpu/kernel.cpp" %}
{% set positions = anchor.rows[-1].extent %}
{% block helpers %}

constexpr int TILE = {{ plan.tile }}, TILES = {{ plan.tiles }}, KEYS = {{ plan.keys }}, COLS = {{ cols }}, PLANE = {{ pairs.plane }};
constexpr int SUMS = {{ values | length }} * TILE * COLS, SPLITS = {{ plan.splits }}, PACE = {{ pace }};
struct Work {
    i64 batch, part;  // the second counts through the splits too
    Range rows, keys;
};
INLINE Range block_at(i64 key) { return {key / KEYS * KEYS, key / KEYS * KEYS + KEYS}; }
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

{% macro sides(product, rows) %}
{% set features = "{0, %d}" % anchor.depths[product].extent.const %}
{{ ([features, rows] if plan.is_wide else [rows, features]) | join(", ") }}
{%- endmacro %}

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
    const auto keys_for = [&](auto find, i64 batch, Range rows) __attribute__((always_inline)) {
{% if rows == positions %}
        return find(arguments, batch, rows.begin, rows.end - 1);
{% else %}
        const i64 length = {{ index(positions) }}, row = modulo(rows.begin, length);
        return row + rows.size() <= length ? find(arguments, batch, row, row + rows.size() - 1) : find(arguments, batch, 0, length - 1);
{% endif %}
    };
    const auto reached = [](auto... at) { return keys_reached(at...); };
    const auto whole = [](auto... at) { return keys_whole(at...); };
    const i64 row_blocks = {{ index(plan.row_blocks) }}, batches = {{ index(batches) }}, heads = {{ index(heads) }};
    const auto work_of = [&](i64 task) {
        const i64 split = modulo(task, SPLITS), batch = quotient(task, row_blocks * SPLITS);
        const i64 row_block = row_blocks - 1 - modulo(quotient(task, SPLITS), row_blocks);  // under a causal mask, the longest first
        const Range rows = {row_block * TILES * TILE, min((row_block + 1) * TILES * TILE, {{ index(rows) }})}, keys = keys_for(reached, batch, rows);
        const i64 start = keys.begin / KEYS, count = max((keys.end + KEYS - 1) / KEYS - start, 0);
        const Range share = {(start + count * split / SPLITS) * KEYS, (start + count * (split + 1) / SPLITS) * KEYS};
        return Work{batch, split * batches + batch, rows, keys & share};
    };
{% if across %}
    // The task's share of a head's blocks of rows, in turn.
    constexpr int STEP = {{ plan.shares }}, ACROSS = {{ across.pitch }};
    const i64 length = {{ index(anchor.over[-1].extent) }}, owner = quotient(task, STEP), last = (owner + 1) * row_blocks;
    float* const partials = {{ name_of(across.partials) }} + task * heads * length * COLS;
    fill(partials, heads * length * COLS, 0);
    for (task = owner * row_blocks + modulo(task, STEP); task < last; task += STEP) {
{% else %}
    constexpr int STEP = 1;
{% endif %}
    const Work work = work_of(task);
    const i64 batch = work.batch, tiles = quotient(work.rows.size() + TILE - 1, TILE);
    const auto rows_of = [&](i64 tile) { return work.rows & Range{work.rows.begin + tile * TILE, work.rows.begin + (tile + 1) * TILE}; };

    float* const staging = {{ scratch(float32, staging) }};
    float* const pairs = {{ scratch(float32, pairs.planes * pairs.plane) }};
    float* const sums = {{ scratch(float32, plan.tiles * plan.tile * cols * values | length) }};
    float* const greatest = {{ scratch(float32, plan.tiles * plan.tile) }};
    float* const totals = {{ scratch(float32, plan.tiles * plan.tile) }};
    fill(sums, tiles * SUMS, 0);
    fill(greatest, tiles * TILE, LEAST);
    fill(totals, tiles * TILE, 0);
{% if plan.is_wide %}
    if (modulo(work.rows.size(), L)) fill(pairs, {{ pairs.planes }} * PLANE, 0);  // for the lanes that hold no row
{% endif %}
{% for matrix in own %}
    float* const {{ matrix.name }} = {{ scratch(float32, plan.tiles * matrix.size(lanes)) }};
    for (i64 tile = 0; tile < tiles; ++tile) read_{{ matrix.name }}(arguments, batch, {{ sides(loop.index0, "rows_of(tile)") }}, {{ matrix.name }} + tile * {{ matrix.size(lanes) }}, staging);
{% endfor %}
{% if across %}
    float* const across = {{ scratch(float32, across.values.size(lanes)) }};
    float* const across_weights = {{ scratch(float32, plan.keys * across.pitch) }};
    read_across(arguments, batch, work.rows, {0, {{ across.values.width }}}, across, staging);
{% endif %}

    Wanted wanted{(Wanted::Span*){{ scratch(word, 2 * spans) }}};
    const auto want_block = [&](i64 head, Range block) {
{% for matrix in wanted | reverse %}
        want_{{ matrix.name }}(arguments, head, block, {0, {{ matrix.width }}}, wanted);
{% endfor %}
    };
    if (task + STEP < batches * row_blocks * SPLITS) {  // A thread most often takes the next task too.
        const Work next = work_of(task + STEP);
        want_block(next.batch * heads, next.keys & block_at(next.keys.begin));
{% for matrix in own %}
        want_{{ matrix.name }}(arguments, next.batch, {{ sides(loop.index0, "next.rows") }}, wanted);
{% endfor %}
    }
    want_results(arguments, work.part, work.rows, {0, {{ anchor.col.extent.const }}}, wanted);
    auto* wanted_later = wanted.top;

    for (i64 head = batch * heads; head < (batch + 1) * heads; ++head)
        for (Range block = work.keys & block_at(work.keys.begin), next; block.size() > 0; block = next) {
            next = work.keys & block_at(block_at(block.begin).end);
            wanted.drop_above(wanted_later);
            wanted_later = wanted.top;
            want_block(head, next);
{% for block in blocks %}
            const auto {{ block.matrix.name }} = {{ block.address or scratch(float32, block.matrix.size(lanes)) }};
{% endfor %}
            bool is_read = false;
{% if across %}
            Range weighed{};  // the tiles whose weights have been kept
{% endif %}
            for (i64 tile = 0; tile < tiles; ++tile) {
                const Range rows = rows_of(tile), keys = block & keys_for(reached, batch, rows);
                const Range lines = {{ "keys, cols = rows" if plan.is_wide else "rows, cols = keys" }};  // of the planes
                if (keys.size() <= 0{% if pairs.has("see") %} || !is_seen(arguments, head, {{ "cols, lines" if pairs.sees_across else "lines, cols" }}){% endif %}) continue;
                if (!is_read) {
{% for block in blocks if not block.address %}
                    read_{{ block.matrix.name }}(arguments, head, block, {0, {{ block.matrix.width }}}, {{ block.matrix.name }}, staging);
{% endfor %}
                    is_read = true;
                }
                const i64 skipped = keys.begin - block.begin;
                const bool is_edge = !keys_for(whole, batch, rows).holds(keys);
{% if pairs.staged %}
                auto* const wanted_soon = wanted.top;
{% for matrix in pairs.staged.values() %}
                want_{{ matrix.name }}(arguments, head, lines, cols, wanted);
{% endfor %}
{% endif %}
{% for block in others %}
{% set matrix = block.matrix %}
                multiply<{{ matrix.width }}, {{ block.pitch.value or 0 }}>(own{{ loop.index0 }} + tile * {{ own[loop.index0].size(lanes) }}, {{ matrix.name }} + skipped * {{ index(block.pitch) }}, {{ index(block.pitch) }}, pairs + {{ loop.index0 }} * PLANE, rows.size(), keys.size(), wanted);
{% endfor %}
{% if pairs.staged %}
                wanted.drop_above(wanted_soon);
{% endif %}
{% for plane, matrix in pairs.staged.items() %}
                read_{{ matrix.name }}(arguments, head, lines, cols, pairs + {{ plane }} * PLANE, staging);
{% endfor %}
{% if anchor.is_softmax %}
{{ sweep("score") }}                exponentiate(pairs + {{ pairs.exponentials }} * PLANE, greatest + tile * TILE, totals + tile * TILE, sums + tile * SUMS, rows.size(), keys.size());
{% endif %}
{{ sweep("weigh") -}}
{% for block in values %}
{% set matrix = block.matrix %}
                add_weighted<{{ block.pitch.value or 0 }}>(pairs + {{ loop.index0 }} * PLANE, {{ matrix.name }} + skipped * {{ index(block.pitch) }}, {{ index(block.pitch) }}, sums + tile * SUMS + {{ loop.index0 }} * TILE * COLS, rows.size(), keys.size(), wanted);
{% endfor %}
{% if across %}
                if (!weighed.size()) weighed = {tile, tile};
                for (; weighed.end <= tile; ++weighed.end)
                    keep_weights<ACROSS>(across_weights + weighed.end * TILE, pairs, block, weighed.end == tile ? keys : Range{});
{% endif %}
            }
{% if across %}
            const i64 first = weighed.begin * TILE, depth = min(weighed.end * TILE, work.rows.size()) - first;
            if (depth > 0)
                Product<IN_A, ACROSS, 1, COLS, PACE>::template run<6, {{ vectors }}>(across_weights + first, across + first * {{ across.values.pitch }}, {{ across.values.pitch }}, partials + ((head - batch * heads) * length + block.begin) * COLS, block.size(), COLS / L, depth, wanted);
{% endif %}
        }

{% if anchor.is_softmax %}
    for (i64 row = 0; row < tiles * TILE; row += L) store(greatest + row, load(totals + row) == 0 ? splat(LEAST) : load(greatest + row) * SCALE);
{% endif %}
    for (i64 tile = 0; tile < tiles; ++tile) {
        const Range rows = rows_of(tile);
        float* const results = by_rows(sums + tile * SUMS, staging, rows.size()) - rows.begin * COLS;
        write(arguments, work.part, rows.begin, rows.end, 0, {{ anchor.col.extent.const }}, results, greatest - work.rows.begin, totals - work.rows.begin);
        write_rows(arguments, work.part, 0, 1, rows.begin, rows.end, results, greatest - work.rows.begin, totals - work.rows.begin);
    }
{% if across %}
    }
{% endif %}
{% endblock %}
