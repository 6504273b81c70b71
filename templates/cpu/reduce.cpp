{% extends "cpu/kernel.cpp" %}
{% block body %}
    const i64 split = quotient(task, {{ index(blocks) }});
    const i64 kept = modulo(task, {{ index(blocks) }}) * {{ block }}, kept_end = min(kept + {{ block }}, {{ index(kept) }});
    const i64 over = min(split * {{ index(share) }}, {{ index(over) }}), over_end = min(over + {{ index(share) }}, {{ index(over) }});
{% for state in states %}
    const auto state{{ loop.index0 }} = {{ scratch(state.dtype, block * width) }} - kept * {{ width }};
{% endfor %}
{% set tiles %}{% for state in states %}, state{{ loop.index0 }}{% endfor %}{% endset %}
    start(arguments, 0, 0, 1, kept * {{ width }}, kept_end * {{ width }}{{ tiles }});
    merge(arguments, 0, {{ "kept, kept_end, over, over_end" if width > 1 else "over, over_end, kept, kept_end" }}{{ tiles }});
    finish(arguments, split, 0, 1, kept, kept_end{{ tiles }});
{% endblock %}
