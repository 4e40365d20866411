# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""First fit: quadratic, but unlike the skyline it finds the room below fixed buffers."""

from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport sort, upper_bound
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from armalloc.planning._priorities cimport prioritise
from armalloc.planning._problem cimport Buffer, Problem, align_up

ctypedef pair[int64_t, int32_t] Placed  # offset and buffer


def first_fit(Problem problem not None, int rule, int64_t work):
    """Offer the problem a plan, if it has fixed buffers and that takes no more than `work`."""
    cdef const Buffer* buffers = problem.buffers.data()
    cdef const Buffer* other
    cdef int32_t i, count = problem.buffers.size()
    cdef vector[Placed] placed
    cdef vector[int64_t] offsets
    cdef vector[int32_t] order
    cdef Placed entry
    for i in range(count):
        offsets.push_back(buffers[i].floor)
        if buffers[i].fixed:
            placed.push_back(Placed(offsets[i], i))
    if placed.empty() or (count - <int64_t>placed.size()) * count > work:
        return
    with nogil:
        sort(placed.begin(), placed.end())
        prioritise(problem, 0, count, rule, NULL, order)
        for i in order:
            if buffers[i].fixed:
                continue
            for entry in placed:
                if entry.first >= offsets[i] + buffers[i].size:
                    break
                other = &buffers[entry.second]
                if other.lo < buffers[i].hi and buffers[i].lo < other.hi:
                    offsets[i] = max(
                        offsets[i], align_up(entry.first + other.size, buffers[i].alignment)
                    )
            entry = Placed(offsets[i], i)
            placed.insert(upper_bound(placed.begin(), placed.end(), entry), entry)
        problem.offer(offsets)
