{% extends "cpu/kernel.cpp" %}
{% block body %}
    const i64 last = min((task + 1) * {{ index(share) }}, {{ index(count) }}), block = {{ block }};
{% if has_columns %}
    clear_columns(arguments, task, 0, 1, 0, {{ index(length) }});
{% endif %}
    for (i64 begin = task * {{ index(share) }}; begin < last; begin += block) {
        const i64 end = min(begin + block, last);
{% for form in forms %}
{% if not loop.last %}
        if ({{ index(length) }} <= {{ cached_length }}) {
{% endif %}
{{ (form.declarations + form.calls) | join("\n") | indent(8 if loop.last else 12, first=true) }}
{% if not loop.last %}
            continue;
        }
{% endif %}
{% endfor %}
    }
{% if streams %}
    end_streams();
{% endif %}
{% endblock %}
