# Reading JSON token ids eight at a time, on a processor that has AVX2.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    #define KV_VECTOR __attribute__((target("avx2,bmi,popcnt")))
    #define KV_STRETCH 2048

    /* Writes the place after each comma in `size` bytes, a multiple of 64. Returns how many there are. */
    KV_VECTOR static inline int kv_find_commas(const uint8_t* text, int size, int32_t* places) {
        const __m256i comma = _mm256_set1_epi8(',');
        int count = 0;
        for (int start = 0; start < size; start += 64) {
            const __m256i* half = (const __m256i*)(text + start);
            uint64_t found = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(half), comma));
            found |= (uint64_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(half + 1), comma)) << 32;
            int32_t* out = places + count;
            count += __builtin_popcountll(found);
            do {  /* Twelve at a time, needed or not, so that the branch is foreseen. */
                _Pragma("GCC unroll 12")
                for (int i = 0; i < 12; i++, found = _blsr_u64(found)) out[i] = start + 1 + _tzcnt_u64(found);
                out += 12;
            } while (found);
        }
        return count;
    }

    /* Reads the four ids that start at `places`, each as two halves of four digits. `gap` is 1 if a space
       comes before each. Any bit that it sets in `faults` means that they are not plain ids of that form. */
    KV_VECTOR static inline __m256i kv_read_four(const uint8_t* text, const int32_t* places, int gap, __m256i* faults) {
        const __m256i zero = _mm256_setzero_si256(), low_byte = _mm256_set1_epi64x(0xFF);
        int64_t words[4];
        for (int i = 0; i < 4; i++) memcpy(words + i, text + places[i], 8);
        __m256i digits = _mm256_xor_si256(_mm256_setr_epi64x(words[0], words[1], words[2], words[3]), _mm256_set1_epi8('0'));
        __m128i steps = _mm_sub_epi32(_mm_loadu_si128((const __m128i*)(places + 1)), _mm_loadu_si128((const __m128i*)places));
        __m256i padding = _mm256_sub_epi64(_mm256_set1_epi64x(9 + gap), _mm256_cvtepi32_epi64(steps));
        __m256i wrong = _mm256_or_si256(_mm256_cmpgt_epi64(_mm256_set1_epi64x(gap), padding),
                                        _mm256_cmpgt_epi64(padding, _mm256_set1_epi64x(7)));
        if (gap) {
            wrong = _mm256_or_si256(wrong, _mm256_xor_si256(_mm256_and_si256(digits, low_byte), _mm256_set1_epi64x(' ' ^ '0')));
            digits = _mm256_srli_epi64(digits, 8);
        }
        __m256i starts_with_zero = _mm256_cmpeq_epi64(_mm256_and_si256(digits, low_byte), zero);
        wrong = _mm256_or_si256(wrong, _mm256_andnot_si256(_mm256_cmpeq_epi64(padding, _mm256_set1_epi64x(7)), starts_with_zero));
        digits = _mm256_sllv_epi64(digits, _mm256_slli_epi64(padding, 3));
        *faults = _mm256_or_si256(*faults, _mm256_or_si256(wrong, _mm256_subs_epu8(digits, _mm256_set1_epi8(9))));
        return _mm256_madd_epi16(_mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10)), _mm256_set1_epi32(1 << 16 | 100));
    }

    KV_VECTOR static Py_ssize_t kv_read_vectors(const uint8_t** at, const uint8_t* end, uint32_t* out) {
        int32_t places[KV_STRETCH + 16];
        places[0] = 0;
        const int gap = **at == ' ';
        Py_ssize_t total = 0;
        while (end - *at >= 72) {
            int size = end - *at - 8 > KV_STRETCH ? KV_STRETCH : (int)(end - *at - 8) & ~63;
            int count = kv_find_commas(*at, size, places + 1) & ~7;
            __m256i faults = _mm256_setzero_si256();
            for (int i = 0; i < count; i += 8) {
                __m256i first = kv_read_four(*at, places + i, gap, &faults);
                __m256i halves = _mm256_packus_epi32(first, kv_read_four(*at, places + i + 4, gap, &faults));
                __m256i ids = _mm256_madd_epi16(halves, _mm256_set1_epi32(1 << 16 | 10000));
                _mm256_storeu_si256((__m256i*)(out + total + i), _mm256_permute4x64_epi64(ids, 0xD8));
            }
            if (!count || !_mm256_testz_si256(faults, faults)) break;
            *at += places[count];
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
    # the comma after the last, and returns how many it has read. `out` needs room for one for each comma.
    Py_ssize_t read_many "kv_read_many" (const uint8_t** at, const uint8_t* end, uint32_t* out) noexcept nogil
