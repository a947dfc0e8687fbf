# A cell holds a block key and the number of an interned holder set. Set 0 is the empty one.
# Neighbours in a chain nearly always share a set, so each loop remembers its last change of set.

cdef inline bytes set_name(holders):
    # Python hashes integers modulo 2^61 - 1, so sets of many slots would collide as dict keys.
    return holders.to_bytes((holders.bit_length() + 7) // 8, "little")


cdef enum:
    CHANGES = 256

cdef struct Change:  # What a set becomes when a slot joins or leaves it.
    uint64_t era
    Py_ssize_t slot
    uint32_t old
    uint32_t new


@cython.final
cdef class HolderTable:
    cdef Table table
    cdef list sets
    cdef dict numbers
    cdef list unused_numbers
    cdef array.array references
    cdef Change[2 * CHANGES] changes  # Recent ones, so that most calls make no Python integer.
    cdef uint64_t era  # Ends when a number falls out of use.

    def __cinit__(self):
        open_table(&self.table, 10, NARROW)
        self.era = 1
        self.sets = [0]
        self.numbers = {b"": 0}
        self.unused_numbers = []
        self.references = array.array("Q", [0])

    def __dealloc__(self):
        close_table(&self.table)

    def __len__(self):
        return self.table.size

    cdef Py_ssize_t number_of(self, holders) except -1:
        cdef bytes name = set_name(holders)
        number = self.numbers.get(name)
        if number is None:
            if self.unused_numbers:
                number = self.unused_numbers.pop()
                self.sets[number] = holders
            else:
                number = len(self.sets)
                self.references.append(0)
                self.sets.append(holders)
            self.numbers[name] = number
        return number

    cdef inline Py_ssize_t changed(self, uint32_t old, Py_ssize_t slot, bint joins) except -1:
        cdef Change* change = &self.changes[2 * ((<size_t>slot + 37 * old) % CHANGES) + joins]
        if change.era != self.era or change.slot != slot or change.old != old:
            bit = <object>1 << slot
            change.new = self.number_of(self.sets[old] | bit if joins else self.sets[old] & ~bit)
            change.era, change.slot, change.old = self.era, slot, old
        return change.new

    cdef inline int move_reference(self, Py_ssize_t old, Py_ssize_t new) except -1:
        cdef uint64_t* references = <uint64_t*>self.references.data.as_voidptr
        references[new] += 1
        references[old] -= 1
        if old and references[old] == 0:
            del self.numbers[set_name(self.sets[old])]
            self.sets[old] = 0
            self.era += 1
            self.unused_numbers.append(old)
        return 0

    def add(self, Py_ssize_t slot, array.array keys not None):
        cdef Py_ssize_t count = len(keys), old = -1, new = 0, i
        cdef uint64_t* ids = words(keys)
        cdef array.array held = new_keys(0)
        cdef Cell* cell
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            cell = find_or_vacancy(&self.table, ids[i], place)
            if cell.number != old:
                old = cell.number
                new = self.changed(old, slot, True)
            if new == old:
                held.append(ids[i])
                continue
            if old:
                cell.number = new
            else:
                occupy(&self.table, cell, ids[i], place, new)
            self.move_reference(old, new)
        return held

    def remove(self, Py_ssize_t slot, array.array keys not None):
        cdef Py_ssize_t count = len(keys), old = -1, new = 0, i
        cdef uint64_t* ids = words(keys)
        cdef Cell* cell
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            cell = find(&self.table, ids[i], place)
            if cell == NULL:
                continue
            if cell.number != old:
                old = cell.number
                new = self.changed(old, slot, False)
            if new:
                cell.number = new
            else:
                vacate(&self.table, cell, place)
            self.move_reference(old, new)

    def runs(self, array.array keys not None):
        cdef Py_ssize_t count = len(keys), start = 0, i
        cdef uint64_t* ids = words(keys)
        cdef uint32_t current = 0, number
        cdef Cell* cell
        cdef list runs = []
        cdef uint64_t place
        cdef Walk walk
        start_walk(&self.table, &walk, ids, count)
        for i in range(count):
            place = step_to(&self.table, &walk, i)
            cell = find(&self.table, ids[i], place)
            number = cell.number if cell else 0
            if number != current and i:
                runs.append((i - start, self.sets[current]))
                start = i
            current = number
        if count:
            runs.append((count - start, self.sets[current]))
        return runs
