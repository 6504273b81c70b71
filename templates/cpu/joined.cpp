{% extends "cpu/kernel.cpp" %}
{% block helpers %}
{% for kind in kinds %}

namespace kind{{ loop.index0 }} {
{{ kind[0].part.text() | trim }}
}
{% endfor %}

// Of `count` entries of so many slots, the last whose first task is not past this one.
INLINE const u64* find_entry(const u64* entries, i64 count, i64 slots, i64 task) {
    while (count > 1) {
        const i64 half = count / 2;
        if (i64(entries[half * slots]) <= task) entries += half * slots;
        count -= half;
    }
    return entries;
}
{% endblock %}
{% block body %}
{% for kind in kinds | reverse %}
    {{ "if (task >= i64(arguments[%d])) " % starts[loop.revindex0] if not loop.last }}{
        const u64* const entry = find_entry(arguments + {{ starts[loop.revindex0] }}, {{ kind | length }}, {{ kind[0].arguments | length + 1 }}, task);
        return kind{{ loop.revindex0 }}::run(entry + 1, task - *entry, scratch);
    }
{% endfor %}
{% endblock %}
