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
{% for name, count in grid %}
    const i64 {{ name }} = modulo(task, {{ index(count) }}); task = quotient(task, {{ index(count) }});
{% endfor %}
    const i64 first_tile = tile_block * TILES, tiles = min({{ index(all_tiles) }} - first_tile, TILES);
    const i64 first_col = col_block * {{ plan.panels }} * PANEL, last_col = min(first_col + {{ plan.panels }} * PANEL, {{ cols }});
    const auto patch = {{ scratch(float32, (side + 2) * strip * chunk) }}, transposed = {{ scratch(float32, strip * chunk) }};
    const auto image = {{ scratch(float32, (side + 2) ** 2 * image_plane) }}, sums = {{ scratch(float32, (side + 2) ** 2 * sums_plane) }};

    const auto for_each_strip = [&](auto work) {
        for (i64 at = 0, count; at < tiles; at += count) {
            const i64 band = quotient(first_tile + at, tiles_across), across = modulo(first_tile + at, tiles_across);
            count = min(min(tiles - at, tiles_across - across), (STRIP - 2) / SIDE);
            work(at, count, quotient(band, tiles_down), modulo(band, tiles_down) * SIDE, across * SIDE);
        }
    };

    const auto read_strip = [&](float* to, i64 count, i64 picture, i64 y, i64 x, i64 k, i64 k_end) __attribute__((noinline)) {
        for (i64 down = 0; down < SPAN; ++down) {
            float* const line = to + down * STRIP * CHUNK;
            const i64 begin = (picture * (height + 2) + y + down) * (width + 2) + x;
            const i64 known = y + down < height + 2 ? min(count * SIDE + 2, width + 2 - x) : 0;
            if (DEPTH % L && k_end == DEPTH) __builtin_memset({{ "transposed" if plan.reads_transposed else "line" }}, 0, STRIP * CHUNK * sizeof(float));
{% if plan.reads_transposed %}
            if (known) read_image(arguments, batch, k, k_end, begin, begin + known, transposed - (k * STRIP + begin));
            transpose(line, CHUNK, transposed, STRIP, k_end - k, known);
{% else %}
            if (known) read_image(arguments, batch, begin, begin + known, k, k_end, line - (begin * CHUNK + k));
{% endif %}
            for (i64 past = known * CHUNK; past < (count * SIDE + 2) * CHUNK; past += L) store(line + past, Floats{});
        }
    };

    // The transforms spread an infinity or a NaN over its tile, and can overflow. Such a strip is summed directly.
    const auto sum_directly = [&](i64 count, i64 picture, i64 y, i64 x, i64 col, i64 col_end) __attribute__((noinline)) {
        const auto pixels = {{ scratch(float32, (side + 2) * strip * chunk) }}, weights = {{ scratch(float32, chunk * registers.panel) }};
        __builtin_memset(patch, 0, SIDE * STRIP * PANEL * sizeof(float));
        __builtin_memset(weights, 0, CHUNK * PANEL * sizeof(float));
        for (i64 k = 0; k < DEPTH; k += CHUNK) {
            const i64 channels = min(DEPTH - k, CHUNK);
            read_strip(pixels, count, picture, y, x, k, k + channels);
            for (i64 tap = 0; tap < 9; ++tap) {
                const i64 first = tap * DEPTH + k;
                read_weights(arguments, batch, first, first + channels, col, col_end, weights - (first * PANEL + col));
                for (i64 down = 0; down < SIDE; ++down)
                    for (i64 across = 0; across < count * SIDE; ++across) {
                        const float* const pixel = pixels + ((down + tap / 3) * STRIP + across + tap % 3) * CHUNK;
                        float* const result = patch + (down * STRIP + across) * PANEL;
                        for (i64 c = 0; c < PANEL; c += L) {
                            Floats sum = load(result + c);
                            for (i64 at = 0; at < channels; ++at) sum += pixel[at] * load(weights + at * PANEL + c);
                            store(result + c, sum);
                        }
                    }
            }
        }
    };

    for_each_strip([&](i64 at, i64 count, i64 picture, i64 y, i64 x) {
        for (i64 k = 0; k < DEPTH; k += CHUNK) {
            const i64 k_end = min(k + CHUNK, DEPTH);
            read_strip(patch, count, picture, y, x, k, k_end);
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
            for (i64 m = 0; m < tiles; m += rows_to_take(tiles - m), ahead += DEPTH * {{ prefetch_step }})
                multiply_some(tiles - m, table + m, 1, DEPTH, panel, NO_SUMS, 0, sums + point * SUMS_PLANE + m * PANEL, ahead, nullptr);
        }
{% if states %}
        {{ start_statistics() }}
{% endif %}
        for_each_strip([&](i64 at, i64 count, i64 picture, i64 y, i64 x) {
            Floats total{};
            for (i64 tile = 0; tile < count; ++tile)
                for (i64 c = 0; c < col_end - col; c += L)
                    total += transform_square<SPAN, SIDE, transform_results>(sums + (at + tile) * PANEL + c, SPAN * SUMS_PLANE, SUMS_PLANE, patch + tile * SIDE * PANEL + c, STRIP * PANEL, PANEL);
            const Ints is_lost = total - total != 0;
            if (__builtin_expect(lanes_where([&](int lane) { return is_lost[lane] != 0; }), 0)) sum_directly(count, picture, y, x, col, col_end);
            for (i64 down = 0; down < min(SIDE, height - y); ++down) {
                float* const line = patch + down * STRIP * PANEL;
                const i64 begin = (picture * height + y + down) * width + x, end = begin + min(count * SIDE, width - x);
{% if plan.writes_transposed %}
                transpose(transposed, STRIP, line, PANEL, end - begin, col_end - col);
                write(arguments, batch, col, col_end, begin, end, transposed - (col * STRIP + begin));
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
