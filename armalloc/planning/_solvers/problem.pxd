cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector


cdef struct Buffer:
    int64_t size       # above 0, and rounded up to the greatest common divisor of all alignments
    int64_t alignment
    int64_t floor      # the lowest offset that it may take; aligned
    # A plan's size is the greatest offset + size + tail. A negative tail takes back the rounding of
    # the size.
    int64_t tail
    int64_t duration   # in the trace's own time
    int32_t lo, hi     # it lives in the sections [lo, hi)
    int32_t row        # in the trace
    bint fixed         # it must lie at its floor


@cython.final
cdef class Problem:
    # These never change after `prepare`.
    # Sorted by lo, and then longest first, so that an interval of time is a range of indices.
    cdef vector[Buffer] buffers
    cdef vector[int64_t] load    # for each section, the sizes that live in it
    cdef int64_t grain           # divides every offset worth trying
    cdef int64_t cells           # the sum of hi - lo
    cdef readonly int64_t pairs  # how many pairs of buffers are ever live together
    cdef readonly int64_t fixed  # how many buffers are fixed

    # The lock guards these. No Python code runs under it.
    cdef cython.pymutex lock
    cdef vector[int64_t] offsets  # the smallest plan so far; empty before the first
    cdef int64_t best_size        # of that plan
    cdef int64_t best_bound       # no plan is smaller

    cdef int prepare(self) except -1 nogil
    cdef int offer(self, const vector[int64_t]& offsets) except -1 nogil
    cdef int copy_plan(self, vector[int64_t]& offsets) except -1 nogil
    cdef void rule_out(self, int64_t capacity) noexcept nogil


cdef int sort_by_time(vector[Buffer]& buffers) except -1 nogil


cdef inline int64_t align_up(int64_t offset, int64_t alignment) noexcept nogil:
    if alignment & (alignment - 1):
        return offset + cython.cmod(alignment - cython.cmod(offset, alignment), alignment)
    return (offset + alignment - 1) & -alignment


cdef inline int64_t gcd(int64_t a, int64_t b) noexcept nogil:
    while b:
        a, b = b, cython.cmod(a, b)
    return a


cdef inline uint64_t random_below(uint64_t* state, uint64_t limit) noexcept nogil:
    """SplitMix64: the same numbers on every machine."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = state[0]
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return cython.cmod(bits ^ (bits >> 31), limit)
