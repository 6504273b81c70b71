{# The frame of every CPU kernel. #}
// {{ schedule }}
{% include "cpu/vectors.h" %}
{% for header in headers %}

{% include "cpu/" + header %}
{% endfor %}
{% for function in functions %}

{{ function }}
{%- endfor %}
{% block helpers %}{% endblock %}

extern "C" void {{ name }}(const u64* arguments, i64 task, char* scratch) {
{% block body %}{% endblock %}
}
