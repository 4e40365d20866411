cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from armalloc.planning._solvers.bounds cimport Bounds


cdef struct Fact:
    int64_t least  # the item lies at least this high; or PLACED: it lies where it was placed
    int32_t item


cdef struct Lesson:
    size_t mark   # the length of the trail before the exclusion that it justifies
    size_t first  # its facts run from here to the next lesson's


@cython.final
cdef class Conflict:
    cdef Bounds bounds
    # The facts to blame, all true at the end of the trail. No plan worth trying has them all.
    cdef vector[int64_t] least   # for each item, 0 if it is not to blame
    cdef vector[char] pinned     # for each item, whether its place is to blame
    cdef vector[int32_t] blamed  # every item with either, once
    cdef vector[char] listed     # for each item, whether it is in `blamed`
    cdef vector[Lesson] lessons  # one for each exclusion on the trail
    cdef vector[Fact] facts
    cdef vector[int32_t] floating  # scratch, with a flag for each item that is in it
    cdef vector[char] joined

    cdef int begin(self) except -1 nogil
    cdef int rewind(self, size_t mark) except -1 nogil
    cdef int learn(self, int32_t choice) except -1 nogil
    cdef void forget(self) noexcept nogil

    cdef void blame(self, int32_t i, int64_t least) noexcept nogil
    cdef int blame_supports(self, int32_t i, int64_t rest) except -1 nogil
