# Reading an event's token ids and hashes straight into buffers. Every read checks the bytes left.

cdef struct Reader:
    const uint8_t* at
    const uint8_t* end


cdef inline bint read_big_endian(Reader* reader, int size, uint64_t* out) noexcept nogil:
    cdef int i
    cdef uint64_t value = 0
    if reader.end - reader.at < size:
        return False
    for i in range(size):
        value = value << 8 | reader.at[i]
    reader.at += size
    out[0] = value
    return True


cdef inline Py_ssize_t read_array_length(Reader* reader) noexcept nogil:
    """-1 unless an array starts here whose items could fit in the bytes left."""
    cdef uint64_t tag, count
    if not read_big_endian(reader, 1, &tag):
        return -1
    if 0x90 <= tag <= 0x9F:
        count = tag & 15
    elif not (tag == 0xDC and read_big_endian(reader, 2, &count)
              or tag == 0xDD and read_big_endian(reader, 4, &count)):
        return -1
    return <Py_ssize_t>count if count <= <uint64_t>(reader.end - reader.at) else -1


cdef inline bint read_integer(Reader* reader, uint64_t* out) noexcept nogil:
    """Any msgpack integer, modulo 2^64."""
    cdef uint64_t tag, sign
    cdef int size
    if not read_big_endian(reader, 1, &tag):
        return False
    if tag == 0xCD:
        return read_big_endian(reader, 2, out)
    if tag == 0xCE:
        return read_big_endian(reader, 4, out)
    if tag == 0xCF or tag == 0xD3:
        return read_big_endian(reader, 8, out)
    if tag == 0xCC:
        return read_big_endian(reader, 1, out)
    if tag < 0x80 or tag >= 0xE0:
        out[0] = tag if tag < 0x80 else tag - 256
        return True
    if not 0xD0 <= tag <= 0xD2:
        return False
    size = 1 << (tag - 0xD0)
    if not read_big_endian(reader, size, out):
        return False
    sign = 1ULL << (8 * size - 1)
    out[0] = (out[0] ^ sign) - sign
    return True


cdef inline bint read_token(Reader* reader, uint32_t* out) noexcept nogil:
    cdef uint64_t value, tag, size
    if reader.end - reader.at > 4:
        # Ids of 1, 2, 3 and 5 bytes follow each other at random, so these four forms share one path.
        tag = reader.at[0]
        if (tag < 0x80) | (tag - 0xCC <= 2):
            size = (tag >> 7) << (tag & 3)
            value = <uint64_t>swap_bytes(load32(reader.at + 1)) >> (32 - 8 * size)
            out[0] = <uint32_t>(value | (tag & ((tag >> 7) - 1)))
            reader.at += 1 + size
            return True
    if not read_integer(reader, &value) or value > UINT32_MAX:
        return False
    out[0] = <uint32_t>value
    return True


cdef const uint8_t* read_tokens(Reader reader, uint32_t* out, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if not read_token(&reader, out + i):
            return NULL
    return reader.at


cdef const uint8_t* read_pairs(Reader reader, uint32_t* out, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t first
    for i in range(count):
        if read_array_length(&reader) != 2 or not read_token(&reader, &first) or (i and first != out[i]):
            return NULL
        out[i] = first
        if not read_token(&reader, out + i + 1):
            return NULL
    return reader.at


cdef array.array read_ids(Reader* reader, bint* are_pairs):
    """The ids, with the reader after them. Or None, with the reader unmoved."""
    cdef Reader items = reader[0]
    cdef Py_ssize_t count = read_array_length(&items)
    if count < 0:
        return None
    cdef Reader first = items
    cdef bint pairs = count > 0 and read_array_length(&first) >= 0
    cdef array.array ids = new_tokens(count + pairs)
    cdef uint32_t* out = <uint32_t*>ids.data.as_voidptr
    cdef const uint8_t* after = read_pairs(items, out, count) if pairs else read_tokens(items, out, count)
    if after == NULL:
        return None
    reader.at, are_pairs[0] = after, pairs
    return ids


cdef inline bint read_hash(Reader* reader, uint64_t* out) noexcept nogil:
    cdef uint64_t size
    if reader.end - reader.at > 8 and reader.at[0] == 0xCF:
        out[0] = swap_word(load64(reader.at + 1))
        reader.at += 9
        return True
    if reader.at == reader.end or not 0xC4 <= reader.at[0] <= 0xC6:
        return read_integer(reader, out)
    cdef int size_bytes = 1 << (reader.at[0] - 0xC4)
    reader.at += 1
    if not read_big_endian(reader, size_bytes, &size) or size > <uint64_t>(reader.end - reader.at):
        return False
    out[0] = xxh64(reader.at, size, 0)
    reader.at += size
    return True


cdef array.array read_hash_list(Reader* reader):
    """None unless an array of hashes starts here."""
    cdef Py_ssize_t count = read_array_length(reader), i
    if count < 0:
        return None
    cdef array.array hashes = new_keys(count)
    cdef uint64_t* out = words(hashes)
    for i in range(count):
        if not read_hash(reader, out + i):
            return None
    return hashes


def parse_msgpack_ids(data):
    cdef bint pairs = False
    cdef Py_buffer view
    cdef Reader reader
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        reader = Reader(<const uint8_t*>view.buf, <const uint8_t*>view.buf + view.len)
        ids = read_ids(&reader, &pairs)
        if ids is None or reader.at != reader.end:
            raise ValueError("token_ids must be integers in [0, 2^32), or overlapping pairs of them")
        return ids, pairs
    finally:
        PyBuffer_Release(&view)


def parse_msgpack_hashes(data):
    cdef Py_buffer view
    cdef Reader reader
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        reader = Reader(<const uint8_t*>view.buf, <const uint8_t*>view.buf + view.len)
        hashes = read_hash_list(&reader)
        if hashes is None or reader.at != reader.end:
            raise ValueError("block_hashes must be integers or bytes")
        return hashes
    finally:
        PyBuffer_Release(&view)
