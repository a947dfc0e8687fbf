# Making a batch's events from templates, and gathering those that can be applied together.

cdef enum:
    GATHERED_BLOCKS = 64
    GATHERED_REMOVALS = 1024


cdef event_of(Piece piece, tuple template, stored, removed):
    size, spare, first, second = template
    if piece.hashes is None or not len(piece.hashes):
        return None
    if not <Py_ssize_t>size:
        return removed(first, second, piece.hashes)
    if piece.tokens is not None and len(piece.tokens) - <Py_ssize_t>spare == len(piece.hashes) * <Py_ssize_t>size:
        return stored(first, piece.hashes, piece.parent, piece.tokens, True, second, None, ())
    return None


def read_batch(bytes payload not None, uint64_t rank, Py_ssize_t max_events, dict templates not None,
               decode, batch, stored, removed, list places):
    cdef const uint8_t* start = payload
    cdef Reader reader = Reader(start, start + len(payload))
    cdef Head head
    cdef Piece piece = Piece.__new__(Piece)
    cdef Py_ssize_t place = 0, count
    cdef list events = []
    cdef bytes rest = None, other_rest = None
    cdef tuple template = None, other_template = None
    if not read_head(&reader, &head, max_events):
        return None
    while place < head.num_events:
        start, event = reader.at, None
        if count := split_event(&reader, head.num_events - place, piece):
            if not is_text(rest, piece.rest.text, piece.rest.size):  # Removals and stores take turns.
                rest, other_rest, template, other_template = other_rest, rest, other_template, template
            if not is_text(rest, piece.rest.text, piece.rest.size):
                rest, template = (<char*>piece.rest.text)[:piece.rest.size], None
            if template is None:
                template = templates.get(rest)
            if template is not None:
                event = event_of(piece, template, stored, removed)
        if event is None:
            reader.at = start
            if not skip_value(&reader):
                return None
            event = decode((<char*>start)[:reader.at - start], rest if count else None)
            # The rest of a run is split again. Without a template for it, that would be quadratic.
            if event is None or count > 1 and (type(event) is not removed or rest not in templates):
                return None
            count = 1
        events.append(event)
        if places is not None:
            places.append(place)
        place += count
    return batch(head.timestamp, rank, events, []) if read_end(&reader, &head, &rank) else None


cdef struct Gathered:  # So few that a search is quicker than a table.
    uint64_t[GATHERED_BLOCKS] hashes
    uint64_t[GATHERED_BLOCKS] keys
    Py_ssize_t count


cdef inline Py_ssize_t place_among(Gathered* blocks, uint64_t engine_hash) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(blocks.count):
        if blocks.hashes[i] == engine_hash:
            return i
    return -1


cdef inline bint has_any(Gathered* blocks, array.array hashes) except -1:
    cdef uint64_t* ids = words(hashes)
    cdef Py_ssize_t i
    for i in range(len(hashes) if blocks.count else 0):
        if place_among(blocks, ids[i]) >= 0:
            return True
    return False


cdef inline bint is_among(dict removals, uint64_t engine_hash) except -1:
    cdef array.array hashes
    cdef uint64_t* ids
    cdef Py_ssize_t i
    for hashes in removals.values():
        ids = words(hashes)
        for i in range(len(hashes)):
            if ids[i] == engine_hash:
                return True
    return False


cdef inline bint has_other_key(Gathered* blocks, array.array hashes, array.array keys) except -1:
    cdef Py_ssize_t count = common_length(hashes, keys), place, i
    for i in range(count if blocks.count else 0):
        if (place := place_among(blocks, words(hashes)[i])) >= 0 and blocks.keys[place] != words(keys)[i]:
            return True
    return False


cdef inline int gather(Gathered* blocks, array.array hashes, array.array keys) except -1:
    """Keep them if they fit. If not, they are the last to be gathered."""
    cdef Py_ssize_t count = common_length(hashes, keys)
    if 0 < count <= GATHERED_BLOCKS - blocks.count:
        memcpy(blocks.hashes + blocks.count, words(hashes), 8 * count)
        memcpy(blocks.keys + blocks.count, words(keys), 8 * count)
        blocks.count += count
    return 0


cdef uint64_t seed_of(uint64_t parent, list tables, Gathered* come) except? 0:
    cdef uint64_t key
    cdef CopyTable blocks
    cdef Py_ssize_t place = place_among(come, parent)
    for blocks in tables:
        if key := blocks.key_at(find(&blocks.table, parent, scatter(parent))):
            return key if place < 0 or come.keys[place] == key else 0
    return come.keys[place] if place >= 0 else 0


cdef bint is_new(uint64_t engine_hash, list tables, Gathered* come) except -1:
    cdef CopyTable blocks
    for blocks in tables:
        if find(&blocks.table, engine_hash, scatter(engine_hash)):
            return False
    return place_among(come, engine_hash) < 0


def gather_events(list events not None, Py_ssize_t start, dict usual not None, holders, Py_ssize_t room,
                  uint64_t root, stored, removed):
    cdef Py_ssize_t stop = max(start, 0), num_stored = 0, num_removed = 0, step = 0, lookahead = 0, stride = 0
    cdef dict removals = {}, stores = {}
    cdef list placed = [], tables = [<CopyTable?>holder.blocks for holder in holders]
    cdef array.array hashes, keys
    cdef tuple so_far
    cdef uint64_t seed
    cdef Gathered come
    come.count = 0
    last_form = last_adapter = store_group = None
    while stop < len(events) and num_stored < GATHERED_BLOCKS and num_removed < GATHERED_REMOVALS:
        event = events[stop]
        if type(event) is removed and event.medium == "GPU":
            hashes, group = <array.array?>event.hashes, event.group
            if has_any(&come, hashes):
                break
            num_removed += len(hashes)
            if (keys := removals.get(group)) is None:
                keys = removals[group] = new_keys(0)
            array.extend(keys, hashes)
        elif type(event) is stored and (parent := event.parent) != 0:
            if parent is not None and is_among(removals, parent):
                break
            hashes, form, adapter = <array.array?>event.hashes, event.form, event.adapter
            if form is not last_form or adapter is not last_adapter:
                if (known := usual.get((store_group := form.group, adapter))) is None:
                    break
                usual_form, step, lookahead, stride = known
                if form is not usual_form and form != usual_form:
                    break
                last_form, last_adapter = form, adapter
            if not event.dense or len(event.marks) or event.salt:
                break
            if parent is not None:
                seed = seed_of(parent, tables, &come)
            elif adapter is None and len(hashes) > 1:
                seed = root if is_new(words(hashes)[0], tables, &come) else 0
            else:
                break
            if num_stored + len(hashes) > room or not seed:
                break
            keys = chain_keys(event.tokens, 0, len(hashes) * stride, seed, step, lookahead)
            keys = keys if stride == 1 else keys[stride - 1 :: stride]
            if has_other_key(&come, hashes, keys):
                break
            gather(&come, hashes, keys)
            num_stored += len(hashes)
            placed.append((event, seed))
            if (so_far := stores.get(store_group)) is None:
                so_far = stores[store_group] = new_keys(0), new_keys(0)
            array.extend(so_far[0], hashes)
            array.extend(so_far[1], keys)
        else:
            break
        stop += 1
    return stop, removals, stores, placed
