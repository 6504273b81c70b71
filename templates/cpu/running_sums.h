{# Sums along the lanes of a vector. #}
template <class V> INLINE V last(V v) { return splat(v[L - 1]); }
template <class V> INLINE V running_sums(V v) {
{% for distance in (1, 2, 4, 8) if distance < lanes %}
    v += V{ {%- for lane in range(lanes) %}{{ "v[%d]" % (lane - distance) if lane >= distance else 0 }}, {% endfor -%} };
{% endfor %}
    return v;
}
