# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The compiled core. `plain.py` documents each primitive, and the tests hold the two equal."""

cimport cython
from cpython cimport array
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.errno cimport EAGAIN, EINTR, errno
from libc.math cimport INFINITY
from libc.stdint cimport UINT32_MAX, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcmp, memcpy

import array
import os
import sys

from kvindex.indexer.core import plain

cdef extern from *:
    """
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "the core reads words as little-endian"
    #endif
    /* The empty statement keeps GCC from deleting a loop that does nothing but prefetch. */
    static inline void kv_prefetch(const void* at) { __builtin_prefetch(at); __asm__ volatile(""); }
    """
    void prefetch "kv_prefetch" (const void*) noexcept nogil
    uint32_t swap_bytes "__builtin_bswap32" (uint32_t) noexcept nogil
    uint64_t swap_word "__builtin_bswap64" (uint64_t) noexcept nogil
    int trailing_zeros "__builtin_ctzll" (uint64_t) noexcept nogil

NAME = "compiled"

include "arrays.pxi"
include "chain.pxi"
include "vector_ids.pxi"
include "json_ids.pxi"
include "msgpack_ids.pxi"
include "split.pxi"
include "frames.pxi"
include "table.pxi"
include "copy_table.pxi"
include "holder_table.pxi"
include "columns.pxi"
include "picks.pxi"
include "lookups.pxi"
include "events.pxi"
