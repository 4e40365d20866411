# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""Cuts a large plan into windows that are small enough to search, and puts it together again.

The buffers are taken in order of offset. Those before a band of them sink, and those after it rise
to a target size, which gathers all the slack in the band. The band is then cut in time.

Windows only suggest an order. `finish` drops every buffer on those before it, so its plan is valid
whatever they did, and what a search proves about a window is never taken for the whole problem.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from armalloc.planning._solvers.problem cimport Buffer, Problem, align_up
from armalloc.planning._solvers.profile cimport Profile, flatten, highest, raise_to


@cython.final
cdef class Band:
    """The buffers [first, end), by offset, of a problem's best plan. For one thread."""

    cdef Problem problem
    cdef int64_t target
    cdef size_t first, end
    cdef vector[pair[int64_t, int32_t]] order  # all buffers, each after its offset
    cdef vector[int64_t] offsets
    # In order of time, with the floor and the tail that the other buffers leave to each.
    # A member's `row` is its index in the problem.
    cdef vector[Buffer] members
    cdef size_t next_member
    cdef vector[Buffer] crossing  # earlier members that may reach into the next window

    def __cinit__(self, Problem problem not None, int64_t target, size_t first, size_t end):
        self.problem, self.target = problem, target
        cdef size_t i
        cdef vector[int32_t] rows
        with nogil:
            problem.copy_plan(self.offsets)
            self.end = min(end, self.offsets.size())
            self.first = min(first, self.end)
            self.order.resize(self.offsets.size())
            for i in range(self.order.size()):
                self.order[i].second = i
            self.sort_by_offset(0, self.order.size())
            for i in range(self.first, self.end):
                rows.push_back(self.order[i].second)
            sort(rows.begin(), rows.end())
            for i in range(rows.size()):
                self.members.push_back(problem.buffers[rows[i]])
                self.members[i].row = rows[i]

    def squeeze(self):
        """Find the members' floors and tails."""
        cdef Profile profile
        cdef Buffer* buffer
        cdef int64_t depth
        cdef size_t k
        with nogil:
            flatten(profile, self.problem.load.size())
            self.sink(profile, 0, self.first)
            for k in range(self.members.size()):
                buffer = &self.members[k]
                buffer.floor = landing(profile, buffer)
            self.sink(profile, self.first, self.end)

            # Rising is sinking with the offsets negated.
            flatten(profile, self.problem.load.size())
            for k in reversed(range(self.end, self.order.size())):
                buffer = &self.problem.buffers[self.order[k].second]
                depth = max(highest(profile, buffer.lo, buffer.hi), buffer.tail - self.target)
                depth = align_up(depth + buffer.size, buffer.alignment)
                if buffer.fixed:
                    depth = max(depth, -buffer.floor)
                raise_to(profile, buffer.lo, buffer.hi, depth)
            for k in range(self.members.size()):
                buffer = &self.members[k]
                depth = max(highest(profile, buffer.lo, buffer.hi), buffer.tail - self.target)
                buffer.tail = self.target + depth

    def next_window(self, size_t width):
        """Return the next window that reaches above the target, or None after the last.

        About `width` buffers start in a window. Those that cross its edges are fixed in it, so
        that the windows do not depend on each other.
        """
        cdef Problem window = Problem.__new__(Problem)
        cdef vector[int64_t] offsets
        cdef size_t i
        with nogil:
            while window.buffers.empty() and self.next_member < self.members.size():
                self.cut(width or 1, window.buffers)
            if not window.buffers.empty():
                window.prepare()
                for i in range(window.buffers.size()):
                    offsets.push_back(self.offsets[window.buffers[i].row])
                window.offer(offsets)
        return None if window.buffers.empty() else window

    def paste(self, Problem window not None):
        """Take over the best plan of a window of this band."""
        cdef vector[int64_t] offsets
        cdef size_t i
        window.copy_plan(offsets)
        for i in range(offsets.size()):
            self.offsets[window.buffers[i].row] = offsets[i]

    def finish(self):
        """Let everything sink in its new order, and offer that plan to the problem."""
        cdef Profile profile
        with nogil:
            self.sort_by_offset(self.first, self.end)
            flatten(profile, self.problem.load.size())
            if self.sink(profile, 0, self.order.size()):
                self.problem.offer(self.offsets)

    cdef void sort_by_offset(self, size_t first, size_t end) noexcept nogil:
        cdef size_t k
        for k in range(first, end):
            self.order[k].first = self.offsets[self.order[k].second]
        sort(self.order.begin() + first, self.order.begin() + end)

    cdef bint sink(self, Profile& profile, size_t first, size_t end) noexcept nogil:
        """Drop buffers on the profile in order. Return false if a fixed one lands too high."""
        cdef const Buffer* buffer
        cdef int64_t offset
        cdef size_t k
        for k in range(first, end):
            buffer = &self.problem.buffers[self.order[k].second]
            offset = self.offsets[self.order[k].second] = landing(profile, buffer)
            if buffer.fixed and offset > buffer.floor:
                return False
            raise_to(profile, buffer.lo, buffer.hi, offset + buffer.size)
        return True

    cdef int cut(self, size_t width, vector[Buffer]& window) except -1 nogil:
        """Move past one window, and collect its buffers if it is worth a search."""
        cdef size_t k, kept = 0, count = self.members.size()
        cdef int32_t lo = self.members[self.next_member].lo, hi = self.problem.load.size()
        # Each cut reads all of `crossing`, so it must pass about as many members to stay linear.
        cdef size_t stride = max(width, self.crossing.size() // 4)
        if self.next_member + stride < count:
            hi = max(self.members[self.next_member + stride].lo, lo + 1)
        while self.next_member < count and self.members[self.next_member].lo < hi:
            self.crossing.push_back(self.members[self.next_member])
            self.next_member += 1

        cdef Buffer buffer
        cdef bint too_high = False
        for k in range(self.crossing.size()):
            buffer = self.crossing[k]
            if buffer.hi > hi:
                self.crossing[kept] = buffer
                kept += 1
            if buffer.hi <= lo:
                continue
            if buffer.fixed or buffer.lo < lo or buffer.hi > hi:
                buffer.fixed, buffer.floor = True, self.offsets[buffer.row]
                buffer.lo, buffer.hi = max(buffer.lo, lo), min(buffer.hi, hi)
                buffer.tail = min(buffer.tail, self.target - buffer.floor - buffer.size)
            too_high |= self.offsets[buffer.row] + buffer.size + buffer.tail > self.target
            window.push_back(buffer)
        self.crossing.resize(kept)
        if not too_high or window.size() > 3 * width:
            window.clear()
        return 0


cdef inline int64_t landing(const Profile& profile, const Buffer* buffer) noexcept nogil:
    return align_up(max(highest(profile, buffer.lo, buffer.hi), buffer.floor), buffer.alignment)
