# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""Turns a trace into problems that can be solved apart, without losing any optimum."""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t
from libcpp.vector cimport vector

from armalloc.planning._solvers.problem cimport Buffer, Problem, align_up, gcd, sort_by_time

import numpy as np


cdef struct Interval:
    # A buffer, and the run of those sorted after it that a chain of overlapping lives links to it.
    int32_t end      # the index after its last buffer
    int32_t hi
    int64_t period   # shifting it by a multiple of this keeps it valid; NEVER if nothing does


cdef struct Shelf:
    # The top of a buffer that spans its interval, and so was put below the rest of that interval.
    int32_t end      # the buffers before this index lie on it
    int64_t top


cdef int64_t NEVER = INT64_MAX


cdef int64_t common_period(int64_t a, int64_t b) noexcept nogil:
    if a == b:
        return a
    if a == NEVER or b == NEVER:
        return NEVER
    a //= gcd(a, b)
    return NEVER if a > NEVER // b else a * b


cdef int read_buffers(trace, vector[Buffer]& buffers) except -1:
    """Collect the buffers that have a size, with times replaced by their ranks."""
    cdef const int64_t[::1] size = trace.size, alignment = trace.alignment, fixed = trace.fixed
    times = np.concatenate((trace.upper, trace.lower))
    cdef const int64_t[::1] time = times
    cdef const Py_ssize_t[::1] order = times.argsort()
    cdef Py_ssize_t row, event, count = size.shape[0]
    cdef vector[int32_t] rank
    cdef int64_t grain = 0
    cdef Buffer buffer
    with nogil:
        rank.resize(2 * count)
        for event in range(1, 2 * count):
            rank[order[event]] = (
                rank[order[event - 1]] + (time[order[event]] != time[order[event - 1]])
            )
        for row in range(count):
            if size[row] and alignment[row] != grain:
                grain = gcd(alignment[row], grain)
        buffers.reserve(count)
        for row in range(count):
            if size[row]:
                buffer.size = align_up(size[row], grain)
                buffer.alignment = alignment[row]
                buffer.floor = max(fixed[row], 0)
                buffer.tail = size[row] - buffer.size
                buffer.duration = time[row] - time[count + row]
                buffer.lo, buffer.hi = rank[count + row], rank[row]
                buffer.row = row
                buffer.fixed = fixed[row] >= 0
                buffers.push_back(buffer)
        if not buffers.empty():
            sort_by_time(buffers)
    return 0


cdef int find_stretches(const vector[Buffer]& buffers, vector[Interval]& intervals) except -1 nogil:
    cdef int32_t i, count = buffers.size()
    cdef Interval own
    intervals.resize(count)
    for i in reversed(range(count)):
        own.end, own.hi = i + 1, buffers[i].hi
        own.period = NEVER if buffers[i].fixed else buffers[i].alignment
        while own.end < count and buffers[own.end].lo < own.hi:
            own.hi = max(own.hi, intervals[own.end].hi)
            own.period = common_period(own.period, intervals[own.end].period)
            own.end = intervals[own.end].end
        intervals[i] = own
    return 0


def split(trace, int64_t[::1] offsets):
    """Write the offsets that need no solver; return their size and the problems that remain.

    Intervals of time that no buffer crosses are separate. A buffer that spans its whole interval
    can go to the bottom of any plan, lifting what was below it, and the rest may then fall apart.
    The lift must keep every alignment and move no fixed buffer, which is what `period` says.
    """
    cdef vector[Buffer] buffers
    cdef vector[Interval] intervals
    cdef vector[Shelf] shelves
    cdef int32_t i = 0, j
    cdef int64_t floor, size = 0
    cdef Problem problem
    if offsets.shape[0] != len(trace):
        raise ValueError("offsets needs one value for each buffer")
    read_buffers(trace, buffers)
    find_stretches(buffers, intervals)
    shelves.push_back(Shelf(buffers.size(), 0))
    problems = []
    while i < <int32_t>buffers.size():
        while shelves.back().end <= i:
            shelves.pop_back()
        floor = shelves.back().top
        if intervals[i].end == i + 1 or (
            intervals[i].hi == buffers[i].hi
            and (buffers[i].size + buffers[i].tail) % intervals[i].period == 0
        ):
            floor = max(floor, buffers[i].floor)
            offsets[buffers[i].row] = floor
            size = max(size, floor + buffers[i].size + buffers[i].tail)
            shelves.push_back(Shelf(intervals[i].end, floor + buffers[i].size))
            i += 1
            continue
        problem = Problem.__new__(Problem)
        problems.append(problem)
        with nogil:
            problem.buffers.assign(buffers.begin() + i, buffers.begin() + intervals[i].end)
            for j in range(intervals[i].end - i):
                problem.buffers[j].floor = max(floor, problem.buffers[j].floor)
            problem.prepare()
        i = intervals[i].end
    return size, problems


def gather(problems, int64_t[::1] offsets):
    """Write the problems' plans to their rows of the trace that they were split from."""
    cdef Problem problem
    cdef vector[int64_t] plan
    cdef size_t i
    for problem in problems:
        problem.copy_plan(plan)
        for i in range(plan.size()):
            with cython.boundscheck(True):
                offsets[problem.buffers[i].row] = plan[i]
