# Reading a request: its token ids straight into a buffer, its size in values, and a head that is known.

cdef enum:
    # Giving up the GIL can cost a wait to get it back, so only long texts do.
    LONG_TEXT = 1 << 20


cdef inline const uint8_t* skip_blanks(const uint8_t* at) noexcept nogil:
    while at[0] <= 32 and (at[0] == 32 or at[0] == 10 or at[0] == 13 or at[0] == 9):
        at += 1
    return at


cdef inline const uint8_t* read_decimal(const uint8_t* at, const uint8_t* end, uint32_t* out) noexcept nogil:
    """Returns where the number ends, or NULL. `end[0]` is the closing bracket, which stops every loop."""
    cdef const uint8_t* first = at
    cdef uint64_t value = 0, digits, others = 0
    cdef int count
    if end - at >= 8:
        digits = load64(at) ^ 0x3030303030303030ULL
        others = ((digits + 0x7676767676767676ULL) | digits) & 0x8080808080808080ULL
    if others:
        # Up to seven digits at once: pad with leading zeros, then join neighbours in twos and fours.
        count = trailing_zeros(others) >> 3
        if count == 0:
            return NULL
        digits <<= 64 - 8 * count
        digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FFULL
        digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFFULL
        value = (digits * 10000 + (digits >> 32)) & 0xFFFFFFFFULL
        at += count
    else:
        while 48 <= at[0] <= 57 and value <= UINT32_MAX:
            value = value * 10 + (at[0] - 48)
            at += 1
        if at == first or value > UINT32_MAX:
            return NULL
    if first[0] == 48 and at - first > 1:
        return NULL
    out[0] = <uint32_t>value
    return at


cdef bint read_decimals(const uint8_t* at, const uint8_t* end, uint32_t* out, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i < count:
        at = read_decimal(skip_blanks(at), end, out + i)
        if at == NULL:
            return False
        if at[0] != 44:
            at = skip_blanks(at)
            if at[0] != 44:
                return at == end and i == count - 1
        at += 1
        i += 1
        if i == 4:  # So at least eight bytes have been passed.
            i += read_many(&at, end, out + i)
    return False


cdef Py_ssize_t count_commas(const uint8_t* at, const uint8_t* end) noexcept nogil:
    cdef Py_ssize_t total = 0, i
    cdef uint8_t some
    while end - at >= 128:  # A one-byte sum lets the compiler use whole vectors.
        some = 0
        for i in range(128):
            some += at[i] == 44
        total += some
        at += 128
    for i in range(end - at):
        total += at[i] == 44
    return total


def parse_json_ids(bytes data not None, Py_ssize_t start, Py_ssize_t limit):
    cdef const uint8_t* text = data
    cdef const uint8_t* end = NULL
    if 0 <= start < len(data) and text[start] == 91:
        end = <const uint8_t*>memchr(text + start, 93, len(data) - start)
    if end == NULL:
        raise ValueError("not an array of token ids")
    cdef const uint8_t* at = skip_blanks(text + start + 1)
    cdef Py_ssize_t count = count_commas(at, end) + 1
    if count > limit:
        raise OverflowError("too many token ids")
    if at == end:
        return new_tokens(0), end + 1 - text
    cdef array.array ids = new_tokens(count)
    cdef uint32_t* out = <uint32_t*>ids.data.as_voidptr
    cdef bint valid
    if end - at < LONG_TEXT:
        valid = read_decimals(at, end, out, count)
    else:
        with nogil:
            valid = read_decimals(at, end, out, count)
    if not valid:
        raise ValueError("not an array of token ids")
    return ids, end + 1 - text


cdef inline Py_ssize_t closing_quote(const uint8_t* text, Py_ssize_t i, Py_ssize_t size) noexcept nogil:
    """For the string that opens at `i`: the next quote after an even number of backslashes, or `size`."""
    cdef const uint8_t* quote
    cdef Py_ssize_t before
    while True:
        quote = <const uint8_t*>memchr(text + i + 1, 34, size - i - 1)
        if quote == NULL:
            return size
        i = before = quote - text
        while text[before - 1] == 92:  # The opening quote stops this.
            before -= 1
        if (i - before) % 2 == 0:
            return i


cdef Py_ssize_t deepest(const uint8_t* text, Py_ssize_t size, Py_ssize_t* values) noexcept nogil:
    cdef Py_ssize_t i = 0, depth = 0, most = 0
    while i < size:
        if text[i] == 34:
            values[0] += 1
            i = closing_quote(text, i, size)
        elif text[i] == 91 or text[i] == 123:
            values[0] += 1
            depth += 1
            most = max(most, depth)
        elif text[i] == 93 or text[i] == 125:
            depth -= 1
        i += 1
    return most


def measure_json(bytes data not None):
    cdef const uint8_t* text = data
    cdef Py_ssize_t size = len(data), values = 0, depth
    if size < LONG_TEXT:
        depth = deepest(text, size, &values)
    else:
        with nogil:
            depth = deepest(text, size, &values)
    return depth, values


def match_head(bytes data not None, bytes before not None, bytes after not None):
    cdef const uint8_t* text = data
    cdef Py_ssize_t size = len(data), first = len(before), at = first
    cdef uint64_t number = 0
    if size < first or memcmp(text, <const char*>before, first):
        return 0, 0
    while at < size and at - first < 18 and 48 <= text[at] <= 57:
        number = number * 10 + (text[at] - 48)
        at += 1
    if at == first or size - at < len(after) or memcmp(text + at, <const char*>after, len(after)):
        return 0, 0
    return at + len(after), number
