cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from armalloc.planning._solvers.problem cimport Problem


cdef extern from "<stdint.h>":
    const int64_t PLACED "INT64_MAX"


cdef struct Item:
    int64_t low       # no plan from here puts it lower; PLACED once it has its offset
    int64_t size
    int64_t base      # where it would lie if dropped on what is placed; base <= low
    int64_t high      # the highest offset that the capacity allows
    int64_t alignment
    int32_t lo, hi
    int32_t support   # if low > base: a waiting neighbour whose top can be as low as `low`
    bint loose        # it is looking for another support


cdef enum:
    # Why an item was lifted, if not by one that was placed.
    EXCLUDED = -1     # its offset was tried and failed
    UNSUPPORTED = -2  # it had nothing to rest on


cdef struct Change:
    # An entry of the trail: an item was placed or lifted.
    int64_t low, base  # before the change
    int32_t item
    int32_t cause      # the item that was placed, or one of the above


cdef enum Failure:
    TOO_HIGH          # the culprit is above its `high`
    NEEDLESS_GAP      # the culprit is kept from its base, where it is in nobody's way
    OVERFULL_SECTION  # the culprit is a section, and overflows from a height up


cdef struct Loose:
    int64_t rest  # the lowest top of a neighbour that is not loose
    int32_t item, support


@cython.final
cdef class Bounds:
    cdef Problem problem
    cdef vector[Item] items  # in the order of the problem's buffers
    # The items of section s, largest first, are members[first_member[s]:first_member[s + 1]].
    cdef vector[int32_t] members, first_member
    cdef vector[int32_t] first_item  # for each section, the first item that starts in or after it
    cdef vector[int64_t] ceiling     # for each section, the highest top
    cdef vector[int64_t] headroom    # and the ceiling less the sizes that still wait
    cdef vector[Change] trail
    cdef int64_t work                # items visited since the search last counted them
    # Since the last check, bounds have risen only in these sections, and to at most this height.
    cdef int32_t dirty_lo, dirty_hi
    cdef int64_t dirty_height
    cdef vector[int32_t] neighbours  # scratch
    cdef vector[Loose] loose
    cdef Failure failure
    cdef int32_t culprit
    cdef int64_t overfull_from

    cdef int reset(self, int64_t capacity) except -1 nogil
    cdef int place(self, int32_t i) except -1 nogil
    cdef int exclude(self, int32_t i) except -1 nogil
    cdef int propagate(self, int32_t first, int32_t end) except -1 nogil
    cdef void undo(self, size_t mark) noexcept nogil

    cdef int lift(self, int32_t i, int64_t low, int32_t cause) except -1 nogil
    cdef int32_t list_neighbours(self, int32_t i, bint placed_too) noexcept nogil
    cdef int find_supports(self, int32_t first, int32_t end) except -1 nogil
    cdef int list_loose(self, int32_t first, int32_t end) except -1 nogil
    cdef bint section_fits(self, int32_t section) noexcept nogil
