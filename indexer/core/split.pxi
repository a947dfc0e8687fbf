# Splitting each event of a batch into its blocks and the rest. Anything odd is left for the decoder.

cdef enum:
    MAX_REST = 512

cdef enum Field:
    OTHER, HASHES, PARENT, TOKENS, EXTRAS

cdef struct Rest:
    uint8_t[MAX_REST] text
    Py_ssize_t size

cdef struct Head:
    double timestamp
    Py_ssize_t num_events
    bint has_rank


@cython.final
@cython.no_gc
cdef class Piece:
    """The event that was split last."""
    cdef Rest rest
    cdef array.array hashes, tokens
    cdef object parent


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


cdef inline bint skip_text(Reader* reader, Reader text) noexcept nogil:
    if not is_next(reader, <const char*>text.at, text.end - text.at):
        return False
    reader.at += text.end - text.at
    return True


cdef inline Field field_named(Reader* reader) noexcept nogil:
    if is_next(reader, b"\xacblock_hashes", 13):
        return HASHES
    if is_next(reader, b"\xb1parent_block_hash", 18):
        return PARENT
    if is_next(reader, b"\xa9token_ids", 10):
        return TOKENS
    return EXTRAS if is_next(reader, b"\xaaextra_keys", 11) else OTHER


cdef inline Field field_at(Py_ssize_t place, bint is_store) noexcept nogil:
    if place == 1 or (is_store and place <= 3):
        return <Field>place
    return EXTRAS if is_store and place == 8 else OTHER


cdef inline bint keep(Rest* rest, const uint8_t* text, Py_ssize_t size) noexcept nogil:
    if size > MAX_REST - rest.size:
        return False
    memcpy(rest.text + rest.size, text, size)
    rest.size += size
    return True


cdef inline bint keep_value(Rest* rest, Reader* reader) noexcept nogil:
    cdef const uint8_t* start = reader.at
    return skip_value(reader) and keep(rest, start, reader.at - start)


cdef bint keep_extras(Rest* rest, Reader* reader, Py_ssize_t num_hashes) noexcept nogil:
    """Only nil, or the same entry for each hash, which is then kept once."""
    if is_next(reader, b"\xc0", 1):
        return keep_value(rest, reader)
    if num_hashes < 1 or read_array_length(reader) != num_hashes or not keep(rest, b"\x91", 1):
        return False
    cdef const uint8_t* first = reader.at
    if not keep_value(rest, reader):
        return False
    cdef Py_ssize_t size = (reader.at - first) * (num_hashes - 1)
    if not is_next(reader, <const char*>first, size):  # A text that equals itself shifted by one entry.
        return False
    reader.at += size
    return True


cdef Py_ssize_t join_repeats(Reader* reader, Reader head, Reader tail, array.array hashes,
                             Py_ssize_t most) except -1:
    """Read on through events that are `head`, hashes and `tail`, and append their hashes. Returns how many."""
    cdef Py_ssize_t joined = 0, size = len(hashes), count, i
    cdef Reader inside = reader[0]
    while joined < most and skip_text(&inside, head) and (count := read_array_length(&inside)) >= 0:
        if size + count > len(hashes):
            array.resize(hashes, 4 * size + count + 32)
        i = 0
        while i < count and read_hash(&inside, words(hashes) + size + i):
            i += 1
        if i < count or not skip_text(&inside, tail):
            break
        reader[0], size, joined = inside, size + count, joined + 1
    if size < len(hashes):
        array.resize(hashes, size)
    return joined


cdef Py_ssize_t split_event(Reader* reader, Py_ssize_t most, Piece piece) except -1:
    """Returns how many events the piece stands for, or 0 if the next is out of the ordinary."""
    cdef Reader inside = reader[0], head = inside, tail = inside
    cdef Py_ssize_t count = read_map_length(&inside), place
    cdef bint is_map = count >= 0, is_store = False, has_only_hashes = True, pairs = False
    cdef Rest* rest = &piece.rest
    cdef Field field
    cdef uint64_t word
    piece.hashes = piece.tokens = piece.parent = None
    if not is_map:
        inside = reader[0]
        count = read_array_length(&inside)
        is_store = is_next(&inside, b"\xabBlockStored", 12)
    rest.size = 0
    if count < 0 or not keep(rest, reader.at, inside.at - reader.at):
        return 0
    for place in range(count):
        field = field_named(&inside) if is_map else field_at(place, is_store)
        if is_map and not keep_value(rest, &inside):
            return 0
        has_only_hashes &= field == OTHER or field == HASHES
        if field == HASHES:
            if piece.hashes is not None:
                return 0
            head.end = inside.at
            piece.hashes = read_hash_list(&inside)
            tail.at = inside.at
            if piece.hashes is None:
                return 0
        elif field == PARENT:
            if is_next(&inside, b"\xc0", 1):
                inside.at, piece.parent = inside.at + 1, None
            elif read_hash(&inside, &word):
                piece.parent = word
            else:
                return 0
        elif field == TOKENS:
            piece.tokens = read_ids(&inside, &pairs)
            if piece.tokens is None or not keep(rest, b"\xc3" if pairs else b"\xc2", 1):
                return 0
        elif field == EXTRAS:
            if piece.hashes is None or not keep_extras(rest, &inside, len(piece.hashes)):
                return 0
        elif not keep_value(rest, &inside):
            return 0
    reader[0], tail.end = inside, inside.at
    if has_only_hashes and piece.hashes is not None and len(piece.hashes):
        return 1 + join_repeats(reader, head, tail, piece.hashes, most - 1)
    return 1


cdef bint read_head(Reader* reader, Head* head, Py_ssize_t max_events) noexcept nogil:
    cdef Py_ssize_t size = read_array_length(reader)
    cdef uint64_t word
    if not 2 <= size <= 3 or not is_next(reader, b"\xcb", 1):
        return False
    reader.at += 1
    if not read_big_endian(reader, 8, &word):
        return False
    memcpy(&head.timestamp, &word, 8)
    head.num_events, head.has_rank = read_array_length(reader), size == 3
    return 0 <= head.num_events <= max_events


cdef bint read_end(Reader* reader, Head* head, uint64_t* rank) noexcept nogil:
    if head.has_rank and is_next(reader, b"\xc0", 1):
        reader.at, head.has_rank = reader.at + 1, False
    return (not head.has_rank or read_integer(reader, rank)) and reader.at == reader.end
