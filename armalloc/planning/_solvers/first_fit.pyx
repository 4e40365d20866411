# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""First fit: quadratic, but unlike the skyline it finds the room below fixed buffers."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport sort, upper_bound
from libcpp.vector cimport vector

from armalloc.planning._solvers.priorities cimport prioritise
from armalloc.planning._solvers.problem cimport Buffer, Problem, align_up


cdef struct Placed:
    int64_t offset, top
    int32_t lo, hi


cdef bint lower(const Placed& a, const Placed& b) noexcept nogil:
    return a.offset < b.offset


@cython.final
cdef class FirstFit:
    """One pass over a problem, by one priority rule, which can pause. For one thread."""

    cdef Problem problem
    cdef vector[int32_t] waiting  # the next is last
    cdef vector[Placed] placed    # by offset
    cdef vector[int64_t] offsets

    def __cinit__(self, Problem problem not None, int rule):
        self.problem = problem
        cdef vector[int32_t] order
        cdef const Buffer* buffer
        cdef size_t k
        with nogil:
            prioritise(problem, 0, problem.buffers.size(), rule, NULL, order)
            self.offsets.resize(order.size())
            for k in reversed(range(order.size())):
                buffer = &problem.buffers[order[k]]
                self.offsets[order[k]] = buffer.floor
                if buffer.fixed:
                    self.placed.push_back(
                        Placed(buffer.floor, buffer.floor + buffer.size, buffer.lo, buffer.hi)
                    )
                else:
                    self.waiting.push_back(order[k])
            sort(self.placed.begin(), self.placed.end(), &lower)

    def advance(self, int64_t work):
        """Go on for about this much work and return the work done. At the end, offer the plan."""
        cdef int64_t done = 0
        with nogil:
            while done < work and not self.waiting.empty():
                self.place(self.waiting.back())
                self.waiting.pop_back()
                done += self.placed.size() // 2 + 1
                if self.waiting.empty():
                    self.problem.offer(self.offsets)
        return done

    cdef int place(self, int32_t i) except -1 nogil:
        cdef Buffer buffer = self.problem.buffers[i]
        cdef int64_t offset = buffer.floor
        cdef Placed other
        for other in self.placed:
            if other.offset >= offset + buffer.size:
                break
            if (other.top > offset) & (other.lo < buffer.hi) & (buffer.lo < other.hi):
                offset = align_up(other.top, buffer.alignment)
        self.offsets[i] = offset
        other = Placed(offset, offset + buffer.size, buffer.lo, buffer.hi)
        after = upper_bound(self.placed.begin(), self.placed.end(), other, &lower)
        self.placed.insert(after, other)
        return 0
