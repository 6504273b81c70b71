{# What goes with the functions of backends/cpu/decoding.py. #}
{% set tiles %}{% for x in decoder.parameters %}, parameters.of{{ loop.index0 }}{% endfor %}{% endset %}
constexpr i64 STEP = {{ decoded_step }}, STEP_BYTES = {{ step_bytes }}, CODES = {{ decoder.codes }}, WHOLE_STEPS = {{ decoder.depth.extent.const // decoded_step }};
struct Parameters {
{% for x in decoder.parameters %}
    alignas(64) {{ x.dtype.cpu }} of{{ loop.index0 }}[{{ parameter_pitch }}];
{% endfor %}
};

// Those of one column, for some steps.
INLINE void find_parameters(const u64* arguments, i64 batch, i64 col, i64 step, i64 step_end, Parameters& parameters) {
    const i64 end = min(quotient(step_end * STEP + {{ decoder.block * lanes - 1 }}, {{ decoder.block * lanes }}) * L, {{ -(-decoder.depth.extent.const // decoder.block) }});
    read_parameters(arguments, batch, col, col + 1, quotient(step * STEP, {{ decoder.block * lanes }}) * L, end{{ tiles }});
}

// From the order of the depth to that in which it is decoded, or back.
template <bool IS_BACK> INLINE void reorder(Floats* v) {
#pragma GCC unroll 4
    for (int round = 1; round < CODES; round *= 2) {
        Floats made[CODES];
#pragma GCC unroll 8
        for (int at = 0; at < CODES / 2; ++at) {
            if (IS_BACK) {
{% for half in range(2) %}
                made[2 * at + {{ half }}] = SHUFFLE(v[at], v[CODES / 2 + at], {% for lane in range(lanes) %}{{ half * lanes // 2 + lane // 2 + lane % 2 * lanes }}{{ ", " if not loop.last }}{% endfor %});
{% endfor %}
            } else {
{% for half in range(2) %}
                made[{{ "CODES / 2 + " if half }}at] = SHUFFLE(v[2 * at], v[2 * at + 1], {{ range(half, 2 * lanes, 2) | join(", ") }});
{% endfor %}
            }
        }
#pragma GCC unroll 16
        for (int at = 0; at < CODES; ++at) v[at] = made[at];
    }
}
{% if panel_reader is defined %}

// Fills a tile as a reader does. Meanwhile it prefetches the same depths of the next panel.
static void read_cols(const u64* arguments, i64 batch, i64 col, i64 col_end, i64 k, i64 k_end, float* tile) {
    const i64 first_step = quotient(k, STEP), step_end = quotient(k_end + STEP - 1, STEP);
    for (Parameters parameters; col < col_end; ++col) {
        find_parameters(arguments, batch, col, first_step, step_end, parameters);
        const char* const ahead = find_codes(arguments, batch, min(col + {{ panel_reader }}, {{ index(cols) }} - 1));
        for (i64 at = first_step * STEP_BYTES; at < step_end * STEP_BYTES + 63; at += 64) __builtin_prefetch(ahead + at, 0, 2);
        const auto take = [&](i64 step, auto is_whole) __attribute__((always_inline)) {
            Floats held[CODES];
            const auto use = [&](int vector, int, Floats weights) __attribute__((always_inline)) {
                held[vector % CODES] = weights;
                if (vector % CODES < CODES - 1) return;
                reorder<true>(held);
#pragma GCC unroll 16
                for (int at = 0; at < CODES; ++at) {
                    const i64 own = step * STEP + (vector + 1 - CODES + at) * L;
                    if (is_whole) store(tile + col * {{ depth_pitch }} + own, held[at]);
                    else store(tile + col * {{ depth_pitch }} + own, held[at], first(k_end - own) & ~first(k - own));
                }
            };
{% if decoder.depth.extent.const % decoded_step %}
            if (step == WHOLE_STEPS) return decode_last(arguments, batch, &col, &parameters, step, use);
{% endif %}
            decode(arguments, batch, &col, &parameters, step, use);
        };
        for (i64 step = first_step; step < step_end; ++step) step * STEP >= k && step * STEP + STEP <= k_end ? take(step, true) : take(step, false);
    }
}
{% endif %}
