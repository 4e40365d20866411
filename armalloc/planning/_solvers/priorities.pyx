# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""The orders in which the solvers prefer buffers. No one of them wins on every trace."""

from libc.stdint cimport int64_t
from libcpp.algorithm cimport sort

from armalloc.planning._solvers.problem cimport Buffer, random_below


cdef enum Measure:
    NOTHING
    PRESSURE  # the load of the fullest section that the buffer crosses
    SIZE
    DURATION
    SECTIONS
    AREA          # size times duration
    SECTION_AREA  # size times sections
    EARLY_START
    LATE_END


# Each rule compares by three measures in turn, the greater first. The most useful come first.
cdef Measure[RULES][3] MEASURES = [
    [PRESSURE, DURATION, SIZE],
    [SECTION_AREA, DURATION, NOTHING],
    [PRESSURE, EARLY_START, LATE_END],
    [PRESSURE, LATE_END, EARLY_START],
    [PRESSURE, AREA, NOTHING],
    [AREA, NOTHING, NOTHING],
    [SECTIONS, SIZE, NOTHING],
    [EARLY_START, LATE_END, SIZE],
    [LATE_END, EARLY_START, SIZE],
    [DURATION, SIZE, NOTHING],
    [PRESSURE, SECTIONS, SIZE],
    [SIZE, DURATION, NOTHING],
]
RULE_COUNT = RULES


cdef struct Entry:
    int64_t[3] keys
    int32_t buffer


cdef bint precedes(const Entry& a, const Entry& b) noexcept nogil:
    cdef int k
    for k in range(3):
        if a.keys[k] != b.keys[k]:
            return a.keys[k] > b.keys[k]
    return a.buffer < b.buffer


cdef int64_t product_key(int64_t a, int64_t b) noexcept nogil:
    """A key that sorts as a * b does, to 24 bits or so, for positive a and b.

    It is a floating-point product made of integers: it cannot overflow, and rounds alike anywhere.
    """
    cdef int64_t exponent = 0
    while a >> 28:
        a, exponent = a >> 1, exponent + 1
    while b >> 28:
        b, exponent = b >> 1, exponent + 1
    a *= b
    while not a >> 55:
        a, exponent = a << 1, exponent - 1
    return (exponent + 55) << 54 | (a >> 1) & ((1LL << 54) - 1)


cdef int64_t fullest(const vector[int64_t]& maxima, size_t lo, size_t hi) noexcept nogil:
    """The greatest of the leaves [lo, hi) of a binary tree of maxima."""
    cdef int64_t most = 0
    lo += maxima.size() // 2
    hi += maxima.size() // 2
    while lo < hi:
        most = max(most, maxima[lo], maxima[hi - 1])
        lo, hi = (lo + 1) // 2, hi // 2
    return most


cdef int prioritise(
    Problem problem, int32_t first, int32_t end, int rule, uint64_t* noise, vector[int32_t]& order
) except -1 nogil:
    """Sort the buffers [first, end) by a rule. With a random state, blur sizes and lengths."""
    rule = <unsigned int>rule % RULES
    cdef int32_t i, lo = problem.buffers[first].lo, hi = 0
    cdef vector[int64_t] maxima  # a binary tree over the loads of the sections [lo, hi)
    if MEASURES[rule][0] == PRESSURE:
        for i in range(first, end):
            hi = max(hi, problem.buffers[i].hi)
        maxima.resize(hi - lo)
        maxima.insert(maxima.end(), problem.load.begin() + lo, problem.load.begin() + hi)
        for i in reversed(range(1, hi - lo)):
            maxima[i] = max(maxima[2 * i], maxima[2 * i + 1])

    cdef vector[Entry] entries
    entries.resize(end - first)
    cdef const Buffer* buffer
    cdef Measure measure
    cdef int64_t key, blur = 256
    cdef int k
    for i in range(end - first):
        buffer = &problem.buffers[first + i]
        entries[i].buffer = first + i
        if noise:
            blur = 256 + random_below(noise, 256)
        for k in range(3):
            measure = MEASURES[rule][k]
            if measure == PRESSURE:
                key = fullest(maxima, buffer.lo - lo, buffer.hi - lo)
            elif measure == SIZE:
                key = product_key(buffer.size, blur)
            elif measure == DURATION:
                key = product_key(buffer.duration, blur)
            elif measure == SECTIONS:
                key = (buffer.hi - buffer.lo) * blur
            elif measure == AREA:
                key = product_key(buffer.size, min(buffer.duration, 1LL << 52) * blur)
            elif measure == SECTION_AREA:
                key = product_key(buffer.size, (buffer.hi - buffer.lo) * blur)
            elif measure == EARLY_START:
                key = -buffer.lo
            elif measure == LATE_END:
                key = buffer.hi
            else:
                key = 0
            entries[i].keys[k] = key
    sort(entries.begin(), entries.end(), &precedes)
    order.resize(entries.size())
    for i in range(end - first):
        order[i] = entries[i].buffer
    return 0
