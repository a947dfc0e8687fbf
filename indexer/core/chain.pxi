# XXH64, from its specification, and the chain of keys. Inlining it is what makes a step cheap.

cdef extern from *:
    const uint64_t PRIME1 "0x9E3779B185EBCA87ULL"
    const uint64_t PRIME2 "0xC2B2AE3D27D4EB4FULL"
    const uint64_t PRIME3 "0x165667B19E3779F9ULL"
    const uint64_t PRIME4 "0x85EBCA77C2B2AE63ULL"
    const uint64_t PRIME5 "0x27D4EB2F165667C5ULL"


cdef inline uint64_t rotate(uint64_t word, int bits) noexcept nogil:
    return (word << bits) | (word >> (64 - bits))


cdef inline uint64_t absorb(uint64_t lane, uint64_t word) noexcept nogil:
    return rotate(lane + word * PRIME2, 31) * PRIME1


cdef inline uint64_t merge(uint64_t state, uint64_t lane) noexcept nogil:
    return (state ^ absorb(0, lane)) * PRIME1 + PRIME4


cdef inline uint64_t xxh64(const uint8_t* at, size_t size, uint64_t seed) noexcept nogil:
    cdef const uint8_t* end = at + size
    cdef uint64_t a = seed + PRIME1 + PRIME2, b = seed + PRIME2, c = seed, d = seed - PRIME1
    cdef uint64_t state = seed + PRIME5
    if size >= 32:
        while end - at >= 32:
            a = absorb(a, load64(at))
            b = absorb(b, load64(at + 8))
            c = absorb(c, load64(at + 16))
            d = absorb(d, load64(at + 24))
            at += 32
        state = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18)
        state = merge(merge(merge(merge(state, a), b), c), d)
    state += size
    while end - at >= 8:
        state = rotate(state ^ absorb(0, load64(at)), 27) * PRIME1 + PRIME4
        at += 8
    if end - at >= 4:
        state = rotate(state ^ (load32(at) * PRIME1), 23) * PRIME2 + PRIME3
        at += 4
    while at < end:
        state = rotate(state ^ (at[0] * PRIME5), 11) * PRIME1
        at += 1
    state = (state ^ (state >> 33)) * PRIME2
    state = (state ^ (state >> 29)) * PRIME3
    return state ^ (state >> 32)


cpdef array.array chain_keys(array.array tokens, Py_ssize_t start, Py_ssize_t count, uint64_t seed,
                             Py_ssize_t step, Py_ssize_t lookahead):
    if tokens is None or tokens.ob_descr != NO_TOKENS.ob_descr:
        raise TypeError("expected an array of typecode I")
    cdef Py_ssize_t size = len(tokens), i
    if (start < 0 or count < 0 or step < 1 or lookahead < 0 or start > size or lookahead > size - start
            or count > (size - start - lookahead) // step):
        raise ValueError("the steps lie outside the tokens")
    cdef array.array keys = new_keys(count)
    cdef uint64_t* out = words(keys)
    cdef const uint32_t* ids = <const uint32_t*>tokens.data.as_voidptr
    for i in range(count):
        seed = xxh64(<const uint8_t*>(ids + start + i * step), 4 * (step + lookahead), seed)
        out[i] = seed
    return keys
