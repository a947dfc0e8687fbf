# Columns with an item for each candidate of a request: sorting the candidates, and moving their figures.

cdef array.array NO_FIGURES = array.array("d")

cdef struct Trail:  # The edges that a slot has been in so far. Slots with the same edges share one.
    Py_ssize_t before
    Py_ssize_t edge
    Py_ssize_t next_edge  # The last edge that lengthened it, and the trail that this made.
    Py_ssize_t after


cdef inline double* figures(array.array items, Py_ssize_t count) except? NULL:
    if items is None or items.ob_descr != NO_FIGURES.ob_descr:
        raise TypeError("expected an array of typecode d")
    if len(items) != count:
        raise ValueError("the columns differ in length")
    return items.data.as_doubles


def take(array.array values not None, array.array places not None):
    if values.ob_descr != NO_FIGURES.ob_descr and values.ob_descr != NO_KEYS.ob_descr:
        raise TypeError("expected an array of typecode Q or d")
    cdef size_t size = len(values), count = len(places), i
    cdef array.array taken = array.clone(values, count, False)
    cdef const uint64_t* source = <uint64_t*>values.data.as_voidptr
    cdef const uint64_t* at = words(places)
    cdef uint64_t* out = <uint64_t*>taken.data.as_voidptr
    for i in range(count):
        out[i] = source[at[i]] if at[i] < size else 0
    return taken


def bounds(array.array values not None):
    cdef Py_ssize_t count = len(values), i
    cdef const double* items = figures(values, count)
    cdef double least = items[0] if count else 0, most = least
    for i in range(count):
        least, most = min(least, items[i]), max(most, items[i])
    return least, most


cdef array.array follow_edges(list edges, uint64_t* trail_of, size_t num_slots):
    """Give each slot its trail. Returns the trails, of which the first is empty."""
    cdef Py_ssize_t width = sizeof(Trail) // 8, count = 1, edge, old
    cdef array.array room = new_keys(8 * width)
    cdef Trail* trails = <Trail*>room.data.as_voidptr
    cdef bytes bits
    cdef const uint8_t* octets
    cdef size_t i, slot
    cdef uint64_t some
    trails[0] = Trail(0, -1, -1, 0)
    for edge in range(len(edges)):
        _, holders = edges[edge]
        octets = bits = set_name(holders)
        for i in range(<size_t>len(bits)):
            some = octets[i]
            while some:
                slot = 8 * i + trailing_zeros(some)
                some &= some - 1
                if slot >= num_slots:
                    break
                old = trail_of[slot]
                if trails[old].next_edge != edge:
                    if count * width == len(room):
                        array.resize(room, 2 * len(room))
                        trails = <Trail*>room.data.as_voidptr
                    trails[count] = Trail(old, edge, -1, 0)
                    trails[old].next_edge, trails[old].after = edge, count
                    count += 1
                trail_of[slot] = trails[old].after
    return room


cdef inline bint are_alike(const uint64_t* form, const uint64_t* other, const uint64_t* trail_of) noexcept:
    cdef size_t i
    if form[0] != other[0] or form[1] != other[1]:
        return False
    for i in range(2, 2 + form[1]):
        if trail_of[form[i]] != trail_of[other[i]]:
            return False
    return True


cdef dict spans_of_form(const uint64_t* form, const uint64_t* trail_of, const Trail* trails, list edges):
    cdef dict spans = {}
    cdef list held
    cdef size_t i, trail
    for i in range(2, 2 + form[1]):
        trail = trail_of[form[i]]
        if trail:
            spans[form[i]] = held = []
            while trail:
                held.append(edges[trails[trail].edge][0])
                trail = trails[trail].before
            held.reverse()
    return spans


def sort_alike(array.array forms not None, list edges not None):
    cdef const uint64_t* form = words(forms)
    cdef size_t size = len(forms), count = 0, num_slots = 0, num_cells = 2, at = 0, place, i
    while at < size:
        if size - at < 2 or form[at + 1] > size - at - 2:
            raise ValueError("a form is cut short")
        for i in range(at + 2, at + 2 + form[at + 1]):
            if form[i] >= UINT32_MAX:
                raise ValueError("a slot is out of range")
            num_slots = max(num_slots, form[i] + 1)
        at, count = at + 2 + form[at + 1], count + 1
    while num_cells < 2 * count:
        num_cells *= 2
    # A cell has a label, and `firsts` has where the first form with each label starts.
    cdef array.array scratch = array.clone(NO_KEYS, num_slots + num_cells + count + 1, True)
    cdef uint64_t* trail_of = words(scratch)
    cdef uint64_t* cells = trail_of + num_slots
    cdef uint64_t* firsts = cells + num_cells
    cdef array.array trails = follow_edges(edges, trail_of, num_slots), labels = new_keys(count)
    cdef uint64_t* out = words(labels)
    cdef uint64_t cell
    cdef const uint64_t* start = form
    cdef list cases = []
    for place in range(count):
        cell = form[0]
        for i in range(2, 2 + form[1]):
            cell = cell * PRIME1 + trail_of[form[i]]
        cell = (cell * PRIME2 >> 32) & (num_cells - 1)
        while cells[cell] and not are_alike(form, start + firsts[cells[cell]], trail_of):
            cell = (cell + 1) & (num_cells - 1)
        if not cells[cell]:
            cases.append((place, spans_of_form(form, trail_of, <Trail*>trails.data.as_voidptr, edges)))
            cells[cell] = len(cases)
            firsts[len(cases)] = form - start
        out[place] = cells[cell]
        form += 2 + form[1]
    return labels, cases
