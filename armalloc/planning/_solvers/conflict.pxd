cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from armalloc.planning._solvers.bounds cimport Bounds


cdef struct Fact:
    int64_t least  # the item lies at least this high; or PLACED: it lies where it was placed
    int32_t item


cdef struct Nogood:
    size_t mark   # the length of the trail before the exclusion that it justifies
    size_t first  # its facts run from here to the next nogood's


@cython.final
cdef class Conflict:
    cdef Bounds bounds
    # The blame.
    cdef vector[int64_t] least      # for each item, a height that it lies at or above; 0 if none
    cdef vector[char] place_blamed  # for each item, whether it lies where it was placed
    cdef vector[int32_t] blamed     # every item with either, once
    cdef vector[char] listed        # for each item, whether it is in `blamed`

    cdef vector[Nogood] nogoods  # one for each exclusion on the trail
    cdef vector[Fact] facts
    cdef vector[int32_t] floating  # the group in `blame_supports`
    cdef vector[char] joined       # for each item, whether it is in that group

    cdef int begin(self) except -1 nogil
    cdef int rewind(self, size_t mark) except -1 nogil
    cdef int learn(self, int32_t choice) except -1 nogil
    cdef void forget(self) noexcept nogil

    cdef void blame(self, int32_t i, int64_t least) noexcept nogil
    cdef int blame_supports(self, int32_t i, int64_t rest) except -1 nogil
