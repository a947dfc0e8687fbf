# An open-addressed table of 64-bit ids, in segments that each grow and shrink alone, so that no
# resize is a long pause. Probing is linear, and a removal closes its hole, so there are no tombstones.

cdef enum:
    NARROW = 12  # The width of a cell whose value is its `number`. A wide one has 64 bits in that place.
    WIDE = 16
    STAGGERED = 256
    AHEAD = 16  # How many ids ahead of a loop its cells are prefetched.

cdef packed struct Cell:  # A value of 0 marks an empty one, since an id may be anything.
    uint64_t id
    uint32_t number

cdef struct Segment:
    char* cells
    size_t capacity
    size_t used

cdef struct Table:
    Segment* segments
    size_t segment_count
    size_t width
    size_t size
    int shift

cdef struct Walk:  # A loop over ids.
    const uint64_t* ids
    Py_ssize_t count
    uint64_t[AHEAD] places

# Publishers choose the ids. With a secret in the mix they cannot aim them all at one cell.
cdef uint64_t SECRET = int.from_bytes(os.urandom(8), "little")


cdef inline uint64_t scatter(uint64_t id) noexcept nogil:
    id = (id ^ SECRET) * PRIME1
    id = (id ^ (id >> 32)) * PRIME2
    return id ^ (id >> 32)


cdef inline Segment* segment_of(Table* table, uint64_t place) noexcept nogil:
    """A place is a scattered id."""
    return table.segments + (place >> table.shift)


cdef inline size_t home_of(Segment* segment, uint64_t place) noexcept nogil:
    return (<uint64_t><uint32_t>place * segment.capacity) >> 32


cdef inline Cell* cell_at(Table* table, Segment* segment, size_t index) noexcept nogil:
    return <Cell*>(segment.cells + index * table.width)


cdef inline uint64_t value_of(Table* table, Cell* cell) noexcept nogil:
    return load64(<uint8_t*>cell + 8) if table.width == WIDE else cell.number


cdef inline void set_value(Table* table, Cell* cell, uint64_t value) noexcept nogil:
    if table.width == WIDE:
        memcpy(<char*>cell + 8, &value, 8)
    else:
        cell.number = <uint32_t>value


cdef inline void copy_cell(Table* table, Cell* target, Cell* source) noexcept nogil:
    target.id = source.id
    set_value(table, target, value_of(table, source))


cdef int open_table(Table* table, int segment_bits, size_t width) except -1:
    table.segments = <Segment*>calloc(1 << segment_bits, sizeof(Segment))
    if table.segments == NULL:
        raise MemoryError()
    table.segment_count = 1 << segment_bits
    table.shift = 64 - segment_bits
    table.width = width
    return 0


cdef void empty_segment(Table* table, Segment* segment) noexcept:
    free(segment.cells)
    table.size -= segment.used
    segment[0] = Segment(NULL, 0, 0)


cdef void close_table(Table* table) noexcept:
    cdef size_t i
    for i in range(table.segment_count):
        free(table.segments[i].cells)
    free(table.segments)


cdef inline uint64_t warm(Table* table, uint64_t id) noexcept nogil:
    cdef uint64_t place = scatter(id)
    cdef Segment* segment = segment_of(table, place)
    cdef size_t cell = <size_t>segment.cells + home_of(segment, place) * table.width
    prefetch(<char*>cell)
    prefetch(<char*>(cell + 3 * table.width))
    return place


cdef inline void start_walk(Table* table, Walk* walk, const uint64_t* ids, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    walk.ids, walk.count = ids, count
    for i in range(min(count, <Py_ssize_t>AHEAD)):
        walk.places[i] = warm(table, ids[i])


cdef inline uint64_t step_to(Table* table, Walk* walk, Py_ssize_t i) noexcept nogil:
    """Call once for each `i` in turn. Returns the place of `ids[i]`."""
    cdef uint64_t place = walk.places[i & (AHEAD - 1)]
    if i + AHEAD < walk.count:
        walk.places[i & (AHEAD - 1)] = warm(table, walk.ids[i + AHEAD])
    return place


cdef inline Cell* probe(Table* table, Segment* segment, uint64_t id, uint64_t place) noexcept nogil:
    """The id's cell, or the empty one where it belongs. The segment must have an empty cell."""
    cdef size_t width = table.width
    cdef char* cell = segment.cells + home_of(segment, place) * width
    cdef char* end = segment.cells + segment.capacity * width
    while value_of(table, <Cell*>cell) and (<Cell*>cell).id != id:
        cell = cell + width if cell + width < end else segment.cells
    return <Cell*>cell


cdef inline Cell* find(Table* table, uint64_t id, uint64_t place) noexcept nogil:
    cdef Segment* segment = segment_of(table, place)
    if segment.used == 0:
        return NULL
    cdef Cell* cell = probe(table, segment, id, place)
    return cell if value_of(table, cell) else NULL


cdef bint resize(Table* table, Segment* segment, size_t capacity) noexcept:
    if capacity > UINT32_MAX:
        return False
    cdef Segment fresh = Segment(<char*>calloc(capacity, table.width), capacity, segment.used)
    cdef Cell* cell
    cdef size_t i
    if fresh.cells == NULL:
        return False
    for i in range(segment.capacity):
        cell = cell_at(table, segment, i)
        if value_of(table, cell):
            copy_cell(table, probe(table, &fresh, cell.id, scatter(cell.id)), cell)
    free(segment.cells)
    segment[0] = fresh
    return True


cdef inline Cell* find_or_vacancy(Table* table, uint64_t id, uint64_t place) except NULL:
    """The id's cell, or an empty one that `occupy` may take before anything else changes the table."""
    cdef Segment* segment = segment_of(table, place)
    cdef size_t capacity = segment.capacity
    if 4 * (segment.used + 1) > 3 * capacity:
        capacity += capacity // (2 if capacity < STAGGERED else 3)
        capacity = capacity or 8 + (segment - table.segments) % 4
        if segment.capacity < STAGGERED <= capacity:
            # From here on each segment has a size of its own, so that no two grow at the same moment.
            capacity = STAGGERED + STAGGERED // 3 * (segment - table.segments) // table.segment_count
            capacity = max(capacity, 4 * segment.used // 3 + 2)
        if not resize(table, segment, capacity):
            raise MemoryError()
    return probe(table, segment, id, place)


cdef inline void occupy(Table* table, Cell* cell, uint64_t id, uint64_t place, uint64_t value) noexcept nogil:
    cell.id = id
    set_value(table, cell, value)
    segment_of(table, place).used += 1
    table.size += 1


cdef inline void vacate(Table* table, Cell* cell, uint64_t place) noexcept:
    cdef Segment* segment = segment_of(table, place)
    cdef size_t offset = <char*>cell - segment.cells
    cdef size_t hole = offset // WIDE if table.width == WIDE else offset // NARROW
    cdef size_t index = hole, home
    cdef Cell* later
    while True:
        index = index + 1 if index + 1 < segment.capacity else 0
        later = cell_at(table, segment, index)
        if value_of(table, later) == 0:
            break
        home = home_of(segment, scatter(later.id))
        # A cell may move back unless its home lies after the hole. Unsigned wrap-around keeps the order.
        if index - home >= index - hole:
            copy_cell(table, cell, later)
            cell, hole = later, index
    set_value(table, cell, 0)
    segment.used -= 1
    table.size -= 1
    if segment.used == 0:
        empty_segment(table, segment)
    elif 4 * segment.used < segment.capacity and segment.capacity > 32:
        resize(table, segment, 2 * segment.used + 8)  # Failing to shrink is harmless.
