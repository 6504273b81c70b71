{# A panel's running statistics, if the product gathers any. Import it with context. #}
{% macro tiles() %}{% for state in states %}, state{{ loop.index0 }} - col{% endfor %}{% endmacro %}

{% macro start_statistics() %}
{% for state in states %}const auto state{{ loop.index0 }} = {{ scratch(state.dtype, registers.panel) }}; {% endfor %}start(arguments, 0, 0, 1, col, col_end{{ tiles() }});
{%- endmacro %}

{% macro merge_statistics(begin, end) %}
merge(arguments, batch, {{ begin }}, {{ end }}, col, col_end{{ tiles() }});
{%- endmacro %}

{% macro finish_statistics(row_block) %}
finish(arguments, {{ row_block }} * {{ index(dict(grid).batch) }} + batch, 0, 1, col, col_end{{ tiles() }});
{%- endmacro %}
