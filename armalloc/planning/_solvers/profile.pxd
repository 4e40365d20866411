"""A height for each section, which can be raised and read over a range in logarithmic time."""

from libc.stdint cimport INT64_MIN, int64_t
from libcpp.vector cimport vector


cdef struct Level:
    # A node of a binary tree over the sections. Node k has the children 2k and 2k + 1.
    int64_t everywhere  # all its sections are at least this high
    int64_t somewhere   # and one of them this high


ctypedef vector[Level] Profile


cdef inline int flatten(Profile& profile, size_t sections) except -1 nogil:
    cdef size_t leaves = 1
    while leaves < sections:
        leaves *= 2
    profile.assign(2 * leaves, Level(INT64_MIN, INT64_MIN))
    return 0


cdef inline int64_t highest(const Profile& profile, size_t lo, size_t hi) noexcept nogil:
    cdef int64_t height = INT64_MIN
    lo += profile.size() // 2
    hi += profile.size() // 2
    cdef size_t first = lo, last = hi - 1
    while first:
        height = max(height, profile[first].everywhere, profile[last].everywhere)
        if lo < hi:
            height = max(height, profile[lo].somewhere, profile[hi - 1].somewhere)
        first, last, lo, hi = first // 2, last // 2, (lo + 1) // 2, hi // 2
    return height


cdef inline void raise_to(Profile& profile, size_t lo, size_t hi, int64_t height) noexcept nogil:
    """`height` is at least the highest in the range."""
    lo += profile.size() // 2
    hi += profile.size() // 2
    cdef size_t first = lo, last = hi - 1
    while first:
        profile[first].somewhere = max(profile[first].somewhere, height)
        profile[last].somewhere = max(profile[last].somewhere, height)
        if lo < hi:
            profile[lo] = profile[hi - 1] = Level(height, height)
        first, last, lo, hi = first // 2, last // 2, (lo + 1) // 2, hi // 2
