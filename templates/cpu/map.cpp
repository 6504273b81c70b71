{% extends "cpu/kernel.cpp" %}
{% block body %}
{% if twins %}
    if ({{ name_of(twins[0]) }} == {{ name_of(twins[1]) }}) return;  // in place
{% endif %}
    const i64 row = quotient(task, {{ index(blocks.col_blocks) }}) * {{ index(blocks.rows) }}, row_end = min(row + {{ index(blocks.rows) }}, {{ index(rows) }});
    const i64 col = modulo(task, {{ index(blocks.col_blocks) }}) * {{ blocks.cols }}, col_end = min(col + {{ blocks.cols }}, {{ index(cols) }});
{% for value in transposed %}
    // This operand is contiguous along the rows.
    const auto read{{ loop.index0 }} = {{ scratch(value.dtype, blocks.cols * blocks.rows.const) }}, transposed{{ loop.index0 }} = {{ scratch(value.dtype, blocks.cols * blocks.rows.const) }};
    read_transposed{{ loop.index0 }}(arguments, 0, col, col_end, row, row_end, read{{ loop.index0 }} - (col * {{ blocks.rows }} + row));
    transpose(transposed{{ loop.index0 }}, {{ blocks.cols }}, read{{ loop.index0 }}, {{ blocks.rows }}, col_end - col, row_end - row);
{% endfor %}
    sweep(arguments, 0, row, row_end, col, col_end{% for value in transposed %}, transposed{{ loop.index0 }} - (row * {{ blocks.cols }} + col){% endfor %});
{% endblock %}
