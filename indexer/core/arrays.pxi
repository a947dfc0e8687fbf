# Making `array.array`s, and getting at their items only after checking how wide they are.

cdef array.array NO_TOKENS = array.array("I")
cdef array.array NO_KEYS = array.array("Q")


cdef inline array.array new_tokens(Py_ssize_t count):
    return array.clone(NO_TOKENS, count, False)


cdef inline array.array new_keys(Py_ssize_t count):
    return array.clone(NO_KEYS, count, False)


cdef inline array.array shortened(array.array items, Py_ssize_t count):
    if count == len(items):
        return items
    if count == 0:
        return new_keys(0)
    array.resize(items, count)
    return items


cdef inline uint64_t* words(array.array items) except? NULL:
    if items.ob_descr != NO_KEYS.ob_descr:
        raise TypeError("expected an array of typecode Q")
    return <uint64_t*>items.data.as_voidptr


cdef inline Py_ssize_t common_length(array.array first, array.array second) except -1:
    if len(first) != len(second):
        raise ValueError("hashes and keys differ in number")
    return len(first)


cdef inline uint64_t load64(const uint8_t* at) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, at, 8)
    return word


cdef inline uint32_t load32(const uint8_t* at) noexcept nogil:
    cdef uint32_t word
    memcpy(&word, at, 4)
    return word


cdef inline bint is_text(bytes text, const void* at, size_t size) except -1:
    return text is not None and <size_t>len(text) == size and (not size or memcmp(<char*>text, at, size) == 0)
