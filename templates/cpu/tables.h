{# Of 16 floats, those that the low four bits of each lane name. With 16 lanes, `low` has them all. #}
INLINE Floats permute(Floats low, Floats high, Ints at) {
    Floats first, second;
    asm("vpermps %2, %1, %0" : "=v"(first) : "v"(at), "v"(low));
    if (L == 16) return first;
    asm("vpermps %2, %1, %0" : "=v"(second) : "v"(at), "v"(high));
    return at << 28 < 0 ? second : first;
}
