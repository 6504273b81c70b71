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

{% if flow is defined %}
// Decodes whole steps into `raw`, and from there into `panel`, and gives the place of k in that. Meanwhile it prefetches
// the same depths of the next panel.
static const float* decode_panel(const u64* arguments, i64 batch, i64 first_col, i64 col_end, i64 k, i64 k_end, float* raw, float* panel) {
    constexpr i64 PITCH = {{ depth_pitch }} + 2 * STEP;
    const i64 first_step = quotient(k, STEP), step_end = quotient(k_end + STEP - 1, STEP);
    Parameters parameters;
    for (i64 col = first_col; col < col_end; ++col) {
        find_parameters(arguments, batch, col, first_step, step_end, parameters);
        const char* const ahead = find_codes(arguments, batch, min(col + PANEL, {{ index(cols) }} - 1));
        for (i64 at = first_step * STEP_BYTES; at < step_end * STEP_BYTES + 63; at += 64) __builtin_prefetch(ahead + at, 0, 2);
        float* line = raw + (col - first_col) * PITCH;
        const auto use = [&](int vector, int, Floats weights) __attribute__((always_inline)) { store(line + vector * L, weights); };
        for (i64 step = first_step; step < min(step_end, WHOLE_STEPS); ++step, line += STEP) decode(arguments, batch, &col, &parameters, step, use);
{% if decoder.depth.extent.const % decoded_step %}
        if (step_end > WHOLE_STEPS) decode_last(arguments, batch, &col, &parameters, WHOLE_STEPS, use);
{% endif %}
    }
    __builtin_memset(raw + (col_end - first_col) * PITCH, 0, (first_col + PANEL - col_end) * PITCH * sizeof(float));
    transpose<CODES>(panel, PANEL, raw, PITCH, PANEL, (step_end - first_step) * STEP);
    return panel + modulo(k, STEP) * PANEL;
}
{% else %}
// From the order of the depth to that in which it is decoded.
INLINE void reorder(Floats* v) {
#pragma GCC unroll 4
    for (int round = 1; round < CODES; round *= 2) {
        Floats made[CODES];
#pragma GCC unroll 8
        for (int at = 0; at < CODES / 2; ++at) {
{% for half in range(2) %}
            made[{{ "CODES / 2 + " if half }}at] = SHUFFLE(v[2 * at], v[2 * at + 1], {{ range(half, 2 * lanes, 2) | join(", ") }});
{% endfor %}
        }
#pragma GCC unroll 16
        for (int at = 0; at < CODES; ++at) v[at] = made[at];
    }
}
{% endif %}
