{# Indices from memory, one for each lane. #}
struct Subscripts {
    i64 of[L];  // `count` where it is not wanted, or out of range
    Mask valid;
};

template <bool FROM_END, class T, class F>
INLINE Subscripts look_up_lanes(const T* table, F offset, Mask wanted, i64 count, i32* flag) {
    Subscripts found;
    found.valid = ALL;
    bool are_valid = wanted == ALL;
    if (are_valid) {
#pragma GCC unroll 16
        for (int lane = 0; lane < L; ++lane) {
            const i64 given = table[offset(lane)];
            found.of[lane] = given + (FROM_END ? given >> 63 & count : 0);
            are_valid &= u64(found.of[lane]) < u64(count);
        }
    }
    for (int lane = 0; !are_valid && lane < L; ++lane) {
        found.of[lane] = look_up<1, FROM_END>(table, offset(lane), wanted >> lane & 1, count, flag);
        found.valid &= ~(Mask(found.of[lane] == count) << lane);
    }
    return found;
}

template <class T, class F> INLINE Vec<T> pick(const T* p, Mask mask, F offset) {
    if (mask == ALL) return Vec<T>{ {%- for lane in range(lanes) %}p[offset({{ lane }})], {% endfor -%} };
    return by_lane<T>([&](i64 lane) { return mask >> lane & 1 ? p[offset(lane)] : 0; });
}
