{% extends "cpu/kernel.cpp" %}
{% block helpers %}

using Key = {{ keys.dtype.cpu }};

// The least `kept` keys, in order. Once that many are known, most others cost one comparison.
static void insert_all(const Key* keys, i64 length, i64 kept, Key* sorted, i32* origins) {
    for (i64 at = 0; at < length; ++at) {
        const Key key = keys[at];
        if (at >= kept && key >= sorted[kept - 1]) continue;
        i64 place = min(at, kept - 1);
        for (; place > 0 && sorted[place - 1] > key; --place) sorted[place] = sorted[place - 1], origins[place] = origins[place - 1];
        sorted[place] = key, origins[place] = at;
    }
}
{% if spare %}

// Sorts `count` keys that begin at `from`, a byte at a time, between the two halves of the spare memory.
// It gives the offset of the half with the result.
static i64 sort_digits(i64 from, i64 count, i64 half, Key* sorted, i32* origins) {
    Key least = sorted[from], greatest = least;
    for (i64 at = 0; at < count; ++at) least = min(least, sorted[from + at]), greatest = max(greatest, sorted[from + at]);
    for (int shift = 0; shift < 64 && (u64(greatest) - u64(least)) >> shift; shift += 8, from = half - from) {
        const auto digit = [&](i64 at) { return (u64(sorted[from + at]) - u64(least)) >> shift & 255; };
        i32 next[257] = {};
        for (i64 at = 0; at < count; ++at) ++next[digit(at) + 1];
        for (int each = 1; each < 256; ++each) next[each] += next[each - 1];
        for (i64 at = 0; at < count; ++at) {
            const i64 to = half - from + next[digit(at)]++;
            sorted[to] = sorted[from + at], origins[to] = origins[from + at];
        }
    }
    return from;
}

// Whenever enough keys have gathered, the least `kept` of them rule out most of those that follow.
static i64 sort_least(const Key* keys, i64 length, i64 kept, Key* sorted, i32* origins) {
    i64 from = 0;
    for (i64 at = 0, count = 0; at < length; count = kept) {
        const bool takes_all = count == 0;
        const Key limit = takes_all ? 0 : sorted[from + kept - 1];
        for (; at < length && count < 3 * kept; ++at) {
            if (takes_all || keys[at] < limit) sorted[from + count] = keys[at], origins[from + count++] = at;
        }
        from = sort_digits(from, count, length, sorted, origins);
    }
    return from;
}
{% endif %}
{% endblock %}
{% block body %}
    const i64 length = {{ index(length) }}, kept = {{ index(kept) }};
    for (i64 row = task * {{ share }}; row < min((task + 1) * {{ share }}, {{ index(rows) }}); ++row) {
        const Key* keys = {{ name_of(keys) }} + row * length;
        Key* sorted = {{ scratch(keys.dtype, inserted) }};
        i32* origins = {{ scratch(origins.dtype, inserted) }};
{% if spare %}
        if (kept > {{ inserted }}) {
            sorted = {{ name_of(spare[0]) }} + row * 2 * length, origins = {{ name_of(spare[1]) }} + row * 2 * length;
            const i64 half = sort_least(keys, length, kept, sorted, origins);
            sorted += half, origins += half;
        } else {
            insert_all(keys, length, kept, sorted, origins);
        }
{% else %}
        insert_all(keys, length, kept, sorted, origins);
{% endif %}
        for (i64 place = 0; place < kept; ++place) {{ name_of(origins) }}[row * kept + place] = origins[place];
{% if ties %}
        for (i64 place = 0, start = 0; place < kept; ++place) {
            const bool is_last = place + 1 == kept || sorted[place + 1] != sorted[place];
            {{ name_of(ties) }}[row * kept + place] = is_last ? place + 1 - start : 0;
            if (is_last) start = place + 1;
        }
{% endif %}
    }
{% endblock %}
