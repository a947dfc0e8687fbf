# A cell holds an engine hash and its key. Few blocks have several copies, so those are counted apart.

# A key is kept under this mask, so that an unnamed block's cell is not empty. That a key equals the mask is
# as unlikely as that two blocks collide.
cdef uint64_t MASK = int.from_bytes(os.urandom(8), "little")


@cython.final
cdef class CopyTable:
    cdef Table table
    cdef Table spare  # Engine hash → its copies after the first.
    cdef readonly Py_ssize_t unnamed

    def __cinit__(self):
        open_table(&self.table, 8, WIDE)
        open_table(&self.spare, 6, NARROW)

    def __dealloc__(self):
        close_table(&self.table)
        close_table(&self.spare)

    def __len__(self):
        return self.table.size

    def __contains__(self, uint64_t engine_hash):
        return find(&self.table, engine_hash, scatter(engine_hash)) != NULL

    def get(self, uint64_t engine_hash):
        return self.key_at(find(&self.table, engine_hash, scatter(engine_hash)))

    cdef inline uint64_t key_at(self, Cell* cell) noexcept:
        return value_of(&self.table, cell) ^ MASK if cell else 0

    def fill(self, array.array hashes not None, array.array keys not None):
        cdef Py_ssize_t count = common_length(hashes, keys), unknown = 0, i
        cdef uint64_t* ids = words(hashes)
        cdef uint64_t* out = words(keys)
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            if out[i] == 0:
                out[i] = self.key_at(find(&self.table, ids[i], place))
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
                if value_of(&self.table, cell):
                    self.add_spare(ids[i], place, 1)
                else:
                    occupy(&self.table, cell, ids[i], place, MASK)
                    self.unnamed += 1
            else:
                cell = find(&self.table, ids[i], place)
            if cell != NULL and self.key_at(cell) == 0 and names[i] and names[i] != MASK:
                set_value(&self.table, cell, names[i] ^ MASK)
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
            if cell != NULL and not (self.spare.size and self.take_spare(ids[i], place, 1)):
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
                names[found] = self.key_at(cell)
                found += value_of(&self.table, cell) != 0
        for number in range(self.spare.segment_count):
            for i in range(self.spare.segments[number].capacity):
                cell = cell_at(&self.spare, self.spare.segments + number, i)
                if cell.number:
                    repeated.append(cell.id)
                    counts.append(cell.number)
        return shortened(hashes, found), shortened(keys, found), repeated, counts

    def add_copies(self, array.array hashes not None, array.array counts not None):
        cdef uint64_t* ids = words(hashes)
        cdef uint64_t* more = words(counts)
        cdef Py_ssize_t i
        for i in range(common_length(hashes, counts)):
            if more[i] and find(&self.table, ids[i], scatter(ids[i])) != NULL:
                self.add_spare(ids[i], scatter(ids[i]), more[i])

    cdef int add_spare(self, uint64_t id, uint64_t place, uint64_t count) except -1:
        cdef Cell* cell = find_or_vacancy(&self.spare, id, place)
        count = min(count, <uint64_t>(UINT32_MAX - 1 - cell.number))
        if cell.number:
            cell.number += count
        else:
            occupy(&self.spare, cell, id, place, count)
        return 0

    cdef bint take_spare(self, uint64_t id, uint64_t place, uint32_t most) noexcept:
        """Returns whether there was any."""
        cdef Cell* cell = find(&self.spare, id, place)
        if cell == NULL:
            return False
        if cell.number > most:
            cell.number -= most
        else:
            vacate(&self.spare, cell, place)
        return True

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
            if value_of(&self.table, cell):
                self.take_spare(cell.id, scatter(cell.id), UINT32_MAX)
                found += self.give_up(cell, out + found)
        empty_segment(&self.table, segment)
        return shortened(lost, found)

    cdef inline int give_up(self, Cell* cell, uint64_t* out) noexcept:
        """Account for a block that is going. Returns 1 if it had a key, which is then in `out`."""
        out[0] = self.key_at(cell)
        self.unnamed -= out[0] == 0
        return out[0] != 0
