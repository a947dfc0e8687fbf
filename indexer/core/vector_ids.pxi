# Reading JSON token ids eight at a time, on a processor that has AVX2.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    #define KV_VECTOR __attribute__((target("avx2,bmi,popcnt")))
    #define KV_STRETCH 2048

    /* Copies the eight bytes before each comma in `size` bytes, a multiple of 64. Returns how many there are. */
    KV_VECTOR static inline int kv_take_words(const uint8_t* text, int size, uint64_t* words) {
        const __m256i comma = _mm256_set1_epi8(',');
        int count = 0;
        for (const uint8_t* at = text; at < text + size; at += 64) {
            const __m256i* half = (const __m256i*)at;
            uint64_t found = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(half), comma));
            found |= (uint64_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(half + 1), comma)) << 32;
            uint64_t* out = words + count;
            count += __builtin_popcountll(found);
            do {  /* Twelve at a time, needed or not, so that the branch is foreseen. */
                _Pragma("GCC unroll 12")
                for (int i = 0; i < 12; i++, found = _blsr_u64(found)) {
                    memcpy(out + i, at - 8 + _tzcnt_u64(found), 8);
                    __asm__ volatile("" ::: "memory");  /* Or GCC would gather them into vectors, which is slower. */
                }
                out += 12;
            } while (found);
        }
        return count;
    }

    /* Reads the ids that end four words, each as two halves of four digits. Before an id must come a comma, and
       then a space if `gap` is 1. Any bit that it sets in `faults` means that they are not plain ids of that form. */
    KV_VECTOR static inline __m256i kv_read_four(const uint64_t* words, int gap, __m256i* faults) {
        const __m256i text = _mm256_loadu_si256((const __m256i*)words), last = _mm256_set1_epi64x(0xFFULL << 56);
        __m256i before = _mm256_cmpeq_epi8(text, _mm256_set1_epi8(','));  /* It comes to mark all before the id. */
        if (gap) before = _mm256_and_si256(_mm256_slli_epi64(before, 8), _mm256_cmpeq_epi8(text, _mm256_set1_epi8(' ')));
        before = _mm256_or_si256(before, _mm256_srli_epi64(before, 8));
        before = _mm256_or_si256(before, _mm256_srli_epi64(before, 16));
        before = _mm256_or_si256(before, _mm256_srli_epi64(before, 32));
        __m256i digits = _mm256_andnot_si256(before, _mm256_xor_si256(text, _mm256_set1_epi8('0')));
        __m256i zeros = _mm256_andnot_si256(last, _mm256_cmpeq_epi8(text, _mm256_set1_epi8('0')));
        __m256i leading_zero = _mm256_and_si256(_mm256_andnot_si256(before, _mm256_slli_epi64(before, 8)), zeros);
        __m256i too_long = _mm256_cmpeq_epi64(before, _mm256_setzero_si256()), empty = _mm256_and_si256(before, last);
        __m256i wrong = _mm256_or_si256(_mm256_or_si256(too_long, empty), leading_zero);
        *faults = _mm256_or_si256(*faults, _mm256_or_si256(wrong, _mm256_subs_epu8(digits, _mm256_set1_epi8(9))));
        return _mm256_madd_epi16(_mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10)), _mm256_set1_epi32(1 << 16 | 100));
    }

    KV_VECTOR static Py_ssize_t kv_read_vectors(const uint8_t** at, const uint8_t* end, uint32_t* out) {
        uint64_t words[KV_STRETCH + 12];
        const int gap = **at == ' ';
        Py_ssize_t total = 0;
        while (end - *at >= 64) {
            int size = end - *at > KV_STRETCH ? KV_STRETCH : (int)(end - *at) & ~63;
            int count = kv_take_words(*at, size, words);
            if (count < 8) break;
            __m256i faults = _mm256_setzero_si256();
            for (int next = 0; next < count; next += 8) {
                int i = next < count - 8 ? next : count - 8;  /* The last eight may overlap those before. */
                __m256i first = kv_read_four(words + i, gap, &faults);
                __m256i halves = _mm256_packus_epi32(first, kv_read_four(words + i + 4, gap, &faults));
                __m256i ids = _mm256_madd_epi16(halves, _mm256_set1_epi32(1 << 16 | 10000));
                _mm256_storeu_si256((__m256i*)(out + total + i), _mm256_permute4x64_epi64(ids, 0xD8));
            }
            if (!_mm256_testz_si256(faults, faults)) break;
            for (*at += size; (*at)[-1] != ','; --*at) {}
            total += count;
        }
        return total;
    }

    static Py_ssize_t kv_read_many(const uint8_t** at, const uint8_t* end, uint32_t* out) {
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") ? kv_read_vectors(at, end, out) : 0;
    }
    #else
    #define kv_read_many(at, end, out) 0
    #endif
    """
    # Reads ids from just after a comma, for as long as they are short and evenly spaced. It moves `at` past
    # the comma after the last, and returns how many it has read. It looks at the eight bytes before `at`.
    # `out` needs room for an id for each comma, sound or not.
    Py_ssize_t read_many "kv_read_many" (const uint8_t** at, const uint8_t* end, uint32_t* out) noexcept nogil
