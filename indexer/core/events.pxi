# Making a batch's events from templates, and gathering those that can be applied together.

cdef enum:
    GATHERED_BLOCKS = 64


def fill_templates(list pieces not None, dict templates not None, stored, removed):
    cdef list events = []
    cdef tuple template
    cdef array.array hashes, tokens
    for rest, hashes, parent, tokens, _ in pieces:
        if not hashes or (template := templates.get(rest)) is None:
            return None
        size, spare, first, second = template
        if not size:
            events.append(removed(first, second, hashes))
        elif tokens is not None and len(tokens) - <Py_ssize_t>spare == len(hashes) * <Py_ssize_t>size:
            events.append(stored(first, hashes, parent, tokens, True, second, None, ()))
        else:
            return None
    return events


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


cdef uint64_t seed_of(uint64_t parent, holders, Gathered* come) except? 0:
    cdef uint64_t key
    cdef CopyTable blocks
    cdef Py_ssize_t place = place_among(come, parent)
    for holder in holders:
        blocks = <CopyTable?>holder.blocks
        if key := blocks.key_at(find(&blocks.table, parent, scatter(parent))):
            return key if place < 0 or come.keys[place] == key else 0
    return come.keys[place] if place >= 0 else 0


cdef bint is_new(uint64_t engine_hash, holders, Gathered* come) except -1:
    for holder in holders:
        if find(&(<CopyTable?>holder.blocks).table, engine_hash, scatter(engine_hash)):
            return False
    return place_among(come, engine_hash) < 0


def gather_events(list events not None, Py_ssize_t start, dict usual not None, holders, Py_ssize_t room,
                  uint64_t root, stored, removed):
    cdef Py_ssize_t stop = max(start, 0), size = 0, stride
    cdef dict removals = {}, stores = {}
    cdef list placed = []
    cdef array.array hashes, keys
    cdef uint64_t seed
    cdef Gathered gone, come
    gone.count = come.count = 0
    while stop < len(events) and size < GATHERED_BLOCKS:
        event = events[stop]
        if type(event) is removed and event.medium == "GPU":
            hashes, group = <array.array?>event.hashes, event.group
            if has_any(&come, hashes):
                break
            gather(&gone, hashes, hashes)
            removals[group] = removals[group] + hashes if group in removals else hashes
        elif type(event) is stored and (parent := event.parent) != 0:
            if parent is not None and place_among(&gone, parent) >= 0:
                break
            hashes, form = <array.array?>event.hashes, event.form
            if (known := usual.get((group := form.group, event.adapter))) is None:
                break
            usual_form, step, lookahead, stride = known
            if (form is not usual_form and form != usual_form) or not event.dense or event.marks or event.salt:
                break
            if parent is not None:
                seed = seed_of(parent, holders, &come)
            elif event.adapter is None and len(hashes) > 1:
                seed = root if is_new(words(hashes)[0], holders, &come) else 0
            else:
                break
            if size + len(hashes) > room or not seed:
                break
            keys = chain_keys(event.tokens, 0, len(hashes) * stride, seed, step, lookahead)
            keys = keys if stride == 1 else keys[stride - 1 :: stride]
            if has_other_key(&come, hashes, keys):
                break
            gather(&come, hashes, keys)
            placed.append((event, seed))
            so_far = stores.get(group)
            stores[group] = (so_far[0] + hashes, so_far[1] + keys) if so_far else (hashes, keys)
        else:
            break
        size += len(hashes)
        stop += 1
    return stop, removals, stores, placed
