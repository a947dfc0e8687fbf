# The loops of a pick over its candidates.

cdef extern from *:
    const uint64_t MIXER "0x5851F42D4C957F2DULL"
    const uint64_t SIGN "0x8000000000000000ULL"


cdef inline const uint64_t* rows_within(array.array rows, size_t size) except? NULL:
    cdef const uint64_t* row = words(rows)
    cdef Py_ssize_t i
    for i in range(len(rows)):
        if row[i] >= size:
            raise IndexError("a row lies outside its table")
    return row


def pass_over(array.array rows not None, array.array passed_over not None, array.array last_used not None,
              uint64_t clock):
    cdef const uint64_t* row = rows_within(rows, min(len(passed_over), len(last_used)))
    cdef uint64_t* passed = words(passed_over)
    cdef uint64_t* used = words(last_used)
    cdef uint64_t most = 0
    cdef Py_ssize_t i
    for i in range(len(rows)):
        passed[row[i]] += used[row[i]] != clock
        used[row[i]] = clock
        most = max(most, passed[row[i]])
    return most


def tokens_with(array.array running_tokens not None, array.array rows not None, double num_tokens,
                list shared not None):
    cdef size_t size = len(running_tokens), i, own
    cdef const uint64_t* row = rows_within(rows, size)
    cdef const double* running = figures(running_tokens, size)
    cdef array.array by_row = array.clone(NO_FIGURES, size, True), totals = array.clone(NO_FIGURES, len(rows), False)
    cdef double length
    cdef dict sharers
    for sharers, length in shared:
        for own in sharers:
            if own >= size:
                raise IndexError("a row lies outside its table")
            by_row.data.as_doubles[own] += length
    for i in range(<size_t>len(rows)):
        totals.data.as_doubles[i] = running[row[i]] + num_tokens - by_row.data.as_doubles[row[i]]
    return totals


cdef double price_of(double saved, list prices) except? -1:
    cdef double start = 0, before = 0, end, total, whole = prices[len(prices) - 1][1] if prices else 0
    for end, total in prices:
        if saved < end:
            return whole - ((total - before) / (end - start) * (saved - start) + before)
        start, before = end, total
    return 0


def find_cheapest(array.array saved not None, array.array queued, array.array requests, array.array running,
                  array.array capacities, list prices not None, tuple weights not None):
    cdef Py_ssize_t count = len(saved), num_tied = 0, i
    cdef const double* saved_of = figures(saved, count)
    cdef const double* queued_of = figures(queued, count)
    cdef const double* requests_of = figures(requests, count)
    cdef const double* running_of = figures(running, count)
    cdef const double* capacity_of = figures(capacities, count)
    cdef double request_tokens, max_imbalance, memory_weight, roomy_weight, full_share
    request_tokens, max_imbalance, memory_weight, roomy_weight, full_share = weights
    cdef array.array tied = new_keys(count)
    cdef uint64_t* out = words(tied)
    cdef double fewest = requests_of[0] if count else 0, priced = -1, price = 0, least = 0, cost
    for i in range(count):
        fewest = min(fewest, requests_of[i])
    for i in range(count):
        if requests_of[i] > fewest + max_imbalance:
            continue
        if saved_of[i] != priced:
            priced, price = saved_of[i], price_of(saved_of[i], prices)
        cost = price + (queued_of[i] + request_tokens * requests_of[i])
        cost += memory_weight * (roomy_weight * running_of[i] + max(0, running_of[i] - full_share * capacity_of[i]))
        if cost < least or not num_tied:
            least, num_tied = cost, 0
        elif cost != least:
            continue
        out[num_tied] = i
        num_tied += 1
    return shortened(tied, num_tied)


def draw(array.array rows not None, array.array name_hashes not None, array.array passed_over not None,
         bytes key not None, uint64_t patience):
    cdef const uint64_t* row = rows_within(rows, min(len(name_hashes), len(passed_over)))
    cdef const uint64_t* hashes = words(name_hashes)
    cdef const uint64_t* passed = words(passed_over)
    cdef bint has_key = len(key) == 8, is_fed, is_best_fed = True
    cdef uint64_t word = swap_word(load64(key)) if has_key else 0, order, best_order = 0
    cdef Py_ssize_t best = 0, i
    for i in range(len(rows)):
        is_fed = passed[row[i]] <= patience
        order = ((hashes[row[i]] ^ word) * MIXER) ^ SIGN if has_key else ~passed[row[i]]
        if i == 0 or is_fed < is_best_fed or (is_fed == is_best_fed and order < best_order):
            best, best_order, is_best_fed = i, order, is_fed
    return best
