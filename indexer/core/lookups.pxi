# The lookup of a prompt: making its keys a window at a time, and turning their runs into edges.

cdef inline Py_ssize_t capped(tokens) except? -1:
    """Publishers choose block sizes, whose common multiple may have any size. All past any prompt act alike."""
    cdef int is_huge
    cdef long long value = PyLong_AsLongLongAndOverflow(tokens, &is_huge)
    return 1LL << 40 if is_huge else min(value, 1LL << 40)


@cython.final
cdef class Search:
    cdef readonly list edges, keys
    cdef array.array tokens
    cdef dict by_size
    cdef object wanted, held, unbroken, unbounded, make_keys
    cdef uint64_t seed
    cdef Py_ssize_t step, lookahead, common_size, window, growth, widest, start, stop, end

    def __cinit__(self, array.array tokens not None, uint64_t root, group, wanted, windows, make_keys):
        self.tokens, self.seed, self.wanted, self.make_keys = tokens, root, wanted, make_keys
        scheme = group.style[0]
        self.step, self.lookahead = capped(scheme[0]), capped(scheme[1])
        self.by_size, self.common_size = group.holders_by_size, capped(group.common_size)
        self.unbroken, self.unbounded = group.unbroken, group.unbounded
        self.window, self.growth, self.widest = capped(windows[0]), windows[1], capped(windows[2])
        if self.step < 1 or self.common_size < 1 or self.by_size is None:
            raise ValueError("the key group has no size")
        self.end = max(0, len(tokens) - self.lookahead) // self.step * self.step
        self.edges, self.keys, self.held = [], [], 0

    def go_on(self, list answers not None):
        cdef Py_ssize_t size, stride
        if self.keys:
            self.note(answers)
            self.start, self.window = self.stop, self.window * self.growth
            if self.start >= self.end or not (self.held & self.unbroken or self.wanted & self.unbounded):
                for given, holders in self.by_size.items():
                    size, holders = capped(given), holders & self.held
                    if holders:
                        self.edges.append((self.start - self.start % size, holders))
                return []
        elif not self.end:
            return []
        self.window = min(self.window, self.widest)
        size = (self.window + self.common_size - 1) // self.common_size * self.common_size
        self.stop = min(self.start + size, self.end)
        cdef array.array keys
        if self.make_keys is None:
            size = (self.stop - self.start) // self.step
            keys = chain_keys(self.tokens, self.start, size, self.seed, self.step, self.lookahead)
        else:
            keys = self.make_keys(self.start, self.stop, self.seed)
        if keys is None or not len(keys):
            raise ValueError("a window has no keys")
        self.keys.append(keys)
        self.seed = words(keys)[len(keys) - 1]
        cdef list asked = []
        for given in self.by_size:
            stride = capped(given) // self.step
            asked.append(keys if stride == 1 else (<object>keys)[stride - 1::stride])
        return asked

    cdef int note(self, list answers) except -1:
        cdef Py_ssize_t size, position, count, number = 0
        if len(answers) != len(self.by_size):
            raise ValueError("there must be runs for each size")
        for given, holders in self.by_size.items():
            size, position, holders = capped(given), self.start, holders & self.wanted
            for count, now in answers[number]:
                changed = (self.held ^ now) & holders
                if changed:
                    self.edges.append((position, changed))
                    self.held = self.held ^ changed
                position += count * size
            number += 1
        return 0


def make_rows(row_type, list heads not None, array.array labels not None, list worths not None, bint wants_zeros):
    cdef const uint64_t* label = rows_within(labels, len(worths))
    cdef list rows = []
    cdef double last = INFINITY
    cdef bint is_in_order = True
    cdef Py_ssize_t place
    if len(heads) != len(labels):
        raise ValueError("the columns differ in length")
    for place in range(len(heads)):
        score, cached, tiers, _ = worths[label[place]]
        if wants_zeros or cached:
            name, rank, state, is_exact = heads[place]
            rows.append(row_type(name, rank, score, cached, (<dict?>tiers).copy(), state, is_exact))
            is_in_order &= <double>score <= last
            last = score
    if not is_in_order:
        rows.sort(key=plain.BY_SCORE, reverse=True)
    return rows
