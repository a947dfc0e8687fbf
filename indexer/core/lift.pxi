# Walking a batch to take its token ids out. Anything odd is left as it is, for the decoder to report.

cdef inline Py_ssize_t read_map_length(Reader* reader) noexcept nogil:
    cdef uint64_t tag, count
    if not read_big_endian(reader, 1, &tag):
        return -1
    if 0x80 <= tag <= 0x8F:
        return tag & 15
    if tag == 0xDE and read_big_endian(reader, 2, &count) or tag == 0xDF and read_big_endian(reader, 4, &count):
        return count
    return -1


cdef bint skip_value(Reader* reader) noexcept nogil:
    cdef uint64_t values = 1, tag, size
    while values:
        values -= 1
        size = 0
        if values > <uint64_t>(reader.end - reader.at) or not read_big_endian(reader, 1, &tag) or tag == 0xC1:
            return False
        if 0x80 <= tag <= 0x9F:  # short map, short array
            values += (tag & 15) << (tag < 0x90)
        elif 0xA0 <= tag <= 0xBF:  # short string
            size = tag & 31
        elif 0xCA <= tag <= 0xD3:  # float, integer
            size = 1 << (tag & 3)
        elif 0xD4 <= tag <= 0xD8:  # fixed extension
            size = 1 + (1 << (tag - 0xD4))
        elif 0xC4 <= tag <= 0xC9:  # bytes, extension
            if not read_big_endian(reader, 1 << ((tag - 0xC4) % 3), &size):
                return False
            size += tag >= 0xC7
        elif 0xD9 <= tag <= 0xDB:  # string
            if not read_big_endian(reader, 1 << (tag - 0xD9), &size):
                return False
        elif 0xDC <= tag <= 0xDF:  # array, map
            if not read_big_endian(reader, 2 << (tag & 1), &size):
                return False
            values += size << (tag >= 0xDE)
            size = 0
        if size > <uint64_t>(reader.end - reader.at):
            return False
        reader.at += size
    return True


cdef inline bint is_next(Reader* reader, const char* text, Py_ssize_t size) noexcept nogil:
    return reader.end - reader.at >= size and memcmp(reader.at, text, size) == 0


cdef bint find_token_ids(Reader* reader, Py_ssize_t* values_after) noexcept nogil:
    """Move to an event's token ids and count the values after them, or to its end and set -1."""
    cdef Reader inside = reader[0]
    cdef Py_ssize_t count = read_map_length(&inside)
    values_after[0] = -1
    while count > 0:
        count -= 1
        if is_next(&inside, b"\xa9token_ids", 10):
            reader.at = inside.at + 10
            values_after[0] = 2 * count
            return True
        if not (skip_value(&inside) and skip_value(&inside)):
            return False
    if count == 0:
        reader[0] = inside
        return True
    inside = reader[0]
    count = read_array_length(&inside)
    if count < 4 or not is_next(&inside, b"\xabBlockStored", 12):
        return skip_value(reader)
    reader[0] = inside
    values_after[0] = count - 4
    return skip_value(reader) and skip_value(reader) and skip_value(reader)


def lift_token_ids(bytes payload not None, Py_ssize_t max_events):
    cdef const uint8_t* start = payload
    cdef Reader reader = Reader(start, start + len(payload))
    cdef Py_ssize_t kept_from = 0, number, ids_at, values_after, _
    cdef dict lifted = {}
    cdef list pieces = []
    if read_array_length(&reader) < 2 or not skip_value(&reader):
        return payload, lifted
    cdef Py_ssize_t count = read_array_length(&reader)
    for number in range(count if count <= max_events else 0):
        if not find_token_ids(&reader, &values_after):
            return payload, {}
        if values_after < 0:
            continue
        ids_at = reader.at - start
        ids = read_ids(&reader)
        if ids is None:
            values_after += 1
        else:
            lifted[number] = ids
            pieces.append(payload[kept_from:ids_at])
            kept_from = reader.at - start
        for _ in range(values_after):
            if not skip_value(&reader):
                return payload, {}
    pieces.append(payload[kept_from:])
    return b"\xc0".join(pieces), lifted
