{# A task transforms a block of tiles, multiplies it with each panel of weights, and transforms the results back,
   all within its own cache. It reads and writes in strips of neighbouring tiles. #}
{% extends "cpu/kernel.cpp" %}
{% block helpers %}

{% include "cpu/multiply.h" %}

{% include "cpu/winograd.h" %}
{% endblock %}
{% block body %}
{% from "cpu/statistics.h" import start_statistics, merge_statistics, finish_statistics with context %}
    constexpr i64 TILES = {{ plan.tiles }}, DEPTH = {{ depth }}, DEPTH_PITCH = {{ depth_pitch }}, CHUNK = {{ chunk }}, STRIP = {{ strip }};
    constexpr i64 IMAGE_PLANE = {{ image_plane }}, SUMS_PLANE = {{ sums_plane }};
    const i64 height = {{ index(plan.pixels[0].extent) }}, width = {{ index(plan.pixels[1].extent) }};
    const i64 tiles_down = {{ index(plan.tile_counts[0]) }}, tiles_across = {{ index(plan.tile_counts[1]) }};
{% for name, count in digits %}
    const i64 {{ name }} = rest(task, {{ index(count) }}); task = quotient(task, {{ index(count) }});
{% endfor %}
    const i64 first_tile = tile_block * TILES, tiles = min({{ index(all_tiles) }} - first_tile, TILES);
    const i64 first_col = col_block * {{ plan.panels }} * PANEL, last_col = min(first_col + {{ plan.panels }} * PANEL, {{ cols }});
    const auto patch = {{ scratch(float32, (side + 2) * strip * chunk) }}, turned = {{ scratch(float32, strip * chunk) }};
    const auto image = {{ scratch(float32, (side + 2) ** 2 * image_plane) }}, sums = {{ scratch(float32, (side + 2) ** 2 * sums_plane) }};

    const auto for_each_strip = [&](auto work) {
        for (i64 at = 0, count; at < tiles; at += count) {
            const i64 band = quotient(first_tile + at, tiles_across), across = rest(first_tile + at, tiles_across);
            count = min(min(tiles - at, tiles_across - across), (STRIP - 2) / SIDE);
            work(at, count, quotient(band, tiles_down), rest(band, tiles_down) * SIDE, across * SIDE);
        }
    };

    for_each_strip([&](i64 at, i64 count, i64 picture, i64 y, i64 x) {
        for (i64 k = 0; k < DEPTH; k += CHUNK) {
            const i64 k_end = min(k + CHUNK, DEPTH);
            for (i64 down = 0; down < SPAN; ++down) {
                float* const line = patch + down * STRIP * CHUNK;
                const i64 begin = (picture * (height + 2) + y + down) * (width + 2) + x;
                const i64 known = y + down < height + 2 ? min(count * SIDE + 2, width + 2 - x) : 0;
                if (DEPTH % L && k_end == DEPTH) __builtin_memset({{ "turned" if plan.reads_across else "line" }}, 0, STRIP * CHUNK * sizeof(float));
{% if plan.reads_across %}
                if (known) read_image(arguments, batch, k, k_end, begin, begin + known, turned - (k * STRIP + begin));
                transpose(line, CHUNK, turned, STRIP, k_end - k, known);
{% else %}
                if (known) read_image(arguments, batch, begin, begin + known, k, k_end, line - (begin * CHUNK + k));
{% endif %}
                for (i64 past = known * CHUNK; past < (count * SIDE + 2) * CHUNK; past += L) store(line + past, Floats{});
            }
            for (i64 tile = 0; tile < count; ++tile)
                for (i64 c = 0; c < k_end - k; c += L)
                    transform_square<SPAN, SPAN, transform_image>(patch + tile * SIDE * CHUNK + c, STRIP * CHUNK, CHUNK, image + (at + tile) * DEPTH_PITCH + k + c, SPAN * IMAGE_PLANE, IMAGE_PLANE);
        }
    });

    for (i64 col = first_col; col < last_col; col += PANEL) {
        const i64 col_end = min(col + PANEL, last_col);
        const float* panel = {{ name_of(packed) }} + (batch * {{ panels }} + quotient(col, PANEL)) * SPAN * SPAN * DEPTH * PANEL;
        for (i64 point = 0; point < SPAN * SPAN; ++point, panel += DEPTH * PANEL) {
            const float* table[TILES + ROWS];
            for (i64 m = 0; m < TILES + ROWS; ++m) table[m] = image + point * IMAGE_PLANE + min(m, tiles - 1) * DEPTH_PITCH;
            auto ahead = (const char*)(panel + DEPTH * PANEL);
            for (i64 m = 0; m < tiles; m += rows_to_take(tiles - m), ahead += DEPTH * {{ ahead_step }})
                multiply_some(tiles - m, table + m, 1, DEPTH, panel, NO_SUMS, 0, sums + point * SUMS_PLANE + m * PANEL, ahead, nullptr);
        }
{% if states %}
        {{ start_statistics() }}
{% endif %}
        for_each_strip([&](i64 at, i64 count, i64 picture, i64 y, i64 x) {
            for (i64 tile = 0; tile < count; ++tile)
                for (i64 c = 0; c < col_end - col; c += L)
                    transform_square<SPAN, SIDE, transform_results>(sums + (at + tile) * PANEL + c, SPAN * SUMS_PLANE, SUMS_PLANE, patch + tile * SIDE * PANEL + c, STRIP * PANEL, PANEL);
            for (i64 down = 0; down < min(SIDE, height - y); ++down) {
                float* const line = patch + down * STRIP * PANEL;
                const i64 begin = (picture * height + y + down) * width + x, end = begin + min(count * SIDE, width - x);
{% if plan.writes_across %}
                transpose(turned, STRIP, line, PANEL, end - begin, col_end - col);
                write(arguments, batch, col, col_end, begin, end, turned - (col * STRIP + begin));
{% else %}
                write(arguments, batch, begin, end, col, col_end, line - (begin * PANEL + col));
{% endif %}
{% if states %}
                {{ merge_statistics("begin", "end") }}
{% endif %}
            }
        });
{% if states %}
        {{ finish_statistics("tile_block") }}
{% endif %}
    }
{% endblock %}
