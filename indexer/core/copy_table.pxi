# A cell holds an engine hash, its number of copies and its key.

cdef class CopyTable:
    cdef Table table
    cdef readonly Py_ssize_t unnamed

    def __cinit__(self):
        open_table(&self.table, 8, WIDE)

    def __dealloc__(self):
        close_table(&self.table)

    def __len__(self):
        return self.table.size

    def __contains__(self, uint64_t engine_hash):
        return find(&self.table, engine_hash, scatter(engine_hash)) != NULL

    def get(self, uint64_t engine_hash):
        cdef Cell* cell = find(&self.table, engine_hash, scatter(engine_hash))
        return cell.key if cell else 0

    def fill(self, array.array hashes not None, array.array keys not None):
        cdef Py_ssize_t count = common_length(hashes, keys), unknown = 0, i
        cdef uint64_t* ids = words(hashes)
        cdef uint64_t* out = words(keys)
        cdef Cell* cell
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            if out[i] == 0:
                cell = find(&self.table, ids[i], place)
                out[i] = cell.key if cell else 0
                unknown += out[i] == 0
        return unknown

    def add(self, array.array hashes not None, array.array keys not None):
        return self.learn(hashes, keys, True)

    def name(self, array.array hashes not None, array.array keys not None):
        return self.learn(hashes, keys, False)

    cdef array.array learn(self, array.array hashes, array.array keys, bint new_copies):
        cdef Py_ssize_t count = common_length(hashes, keys), found = 0, i
        cdef array.array gained = new_keys(count)
        cdef uint64_t* out = words(gained)
        cdef uint64_t* ids = words(hashes)
        cdef uint64_t* names = words(keys)
        cdef Cell* cell
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            if new_copies:
                cell = find_or_vacancy(&self.table, ids[i], place)
                if cell.value == 0:
                    occupy(&self.table, cell, ids[i], place, 1)
                    cell.key = 0
                    self.unnamed += 1
                elif cell.value < UINT32_MAX:
                    cell.value += 1
            else:
                cell = find(&self.table, ids[i], place)
            if cell != NULL and cell.key == 0 and names[i]:
                cell.key = names[i]
                self.unnamed -= 1
                out[found] = names[i]
                found += 1
        return shortened(gained, found)

    def remove(self, array.array hashes not None):
        cdef Py_ssize_t count = len(hashes), found = 0, i
        cdef array.array lost = new_keys(count)
        cdef uint64_t* out = words(lost)
        cdef uint64_t* ids = words(hashes)
        cdef Cell* cell
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            cell = find(&self.table, ids[i], place)
            if cell != NULL and cell.value > 1:
                cell.value -= 1
            elif cell:
                found += self.give_up(cell, out + found)
                vacate(&self.table, cell, place)
        return shortened(lost, found)

    def dump(self):
        # One item more than is needed, so that the loop can write each cell without asking if it is empty.
        cdef array.array hashes = new_keys(self.table.size + 1), keys = new_keys(self.table.size + 1)
        cdef array.array repeated = new_keys(0), counts = new_keys(0)
        cdef uint64_t* ids = words(hashes)
        cdef uint64_t* names = words(keys)
        cdef Py_ssize_t found = 0
        cdef size_t number, i
        cdef Cell* cell
        for number in range(self.table.segment_count):
            for i in range(self.table.segments[number].capacity):
                cell = cell_at(&self.table, self.table.segments + number, i)
                ids[found] = cell.id
                names[found] = cell.key
                found += cell.value != 0
                if cell.value > 1:
                    repeated.append(cell.id)
                    counts.append(cell.value - 1)
        return shortened(hashes, found), shortened(keys, found), repeated, counts

    def add_copies(self, array.array hashes not None, array.array counts not None):
        cdef uint64_t* ids = words(hashes)
        cdef uint64_t* more = words(counts)
        cdef Cell* cell
        cdef Py_ssize_t i
        for i in range(common_length(hashes, counts)):
            cell = find(&self.table, ids[i], scatter(ids[i]))
            if cell != NULL:
                cell.value += min(more[i], <uint64_t>(UINT32_MAX - cell.value))

    def pop_keys(self):
        if self.table.size == 0:
            return new_keys(0)
        cdef Segment* segment = self.table.segments
        while segment.used == 0:
            segment += 1
        cdef array.array lost = new_keys(segment.used)
        cdef uint64_t* out = words(lost)
        cdef Py_ssize_t found = 0
        cdef size_t i
        cdef Cell* cell
        for i in range(segment.capacity):
            cell = cell_at(&self.table, segment, i)
            if cell.value:
                found += self.give_up(cell, out + found)
        empty_segment(&self.table, segment)
        return shortened(lost, found)

    cdef inline int give_up(self, Cell* cell, uint64_t* out) noexcept:
        """Account for a block that is going. Returns 1 if it had a key, which is then in `out`."""
        out[0] = cell.key
        self.unnamed -= cell.key == 0
        return cell.key != 0
