# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""A complete search for a plan within a capacity, which can pause after any step.

Each step takes one of the lowest waiting buffers: either it goes there, or it does not. Intervals
of time that the waiting buffers no longer link are solved one after the other. The stack is a
vector, so no trace can overflow a thread's own.

This file only picks what to try, which cannot lose a plan. bounds.pyx and conflict.pyx hold all
that a proof rests on.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from armalloc.planning._solvers.bounds cimport PLACED, TOO_HIGH, Bounds, Change, Item
from armalloc.planning._solvers.conflict cimport Conflict
from armalloc.planning._solvers.priorities cimport RULES, prioritise
from armalloc.planning._solvers.problem cimport Problem, random_below


cdef enum:
    LATER = -1           # in place of a frame's choice
    MAX_FACTS = 1 << 21  # in all nogoods together; more force a restart, which frees them


cdef enum Focus:
    # Which section to fill first, among those where buffers can lie lowest.
    FEWEST_ROUGHLY_TIGHT  # the fewest items to choose from, plus one if it has room to spare
    FEWEST_THEN_TIGHTEST  # the fewest items, and then the least room to spare
    FULL_THEN_FEWEST      # one with no room to spare, and then the fewest items
    OUTERMOST             # the first or the last in time


cdef struct Frame:
    int32_t first, end  # a range of items
    int32_t choice      # the item of that range that was placed, or LATER: the range is yet to do
    size_t mark         # the length of the trail before that


cdef int64_t luby(int64_t term) noexcept nogil:
    """Luby's sequence, 1, 1, 2, 1, 1, 2, 4, ...: runs of every length get an equal share."""
    cdef int64_t power = 1
    while term != 2 * power - 1:
        if term > 2 * power - 1:
            power *= 2
        else:
            term, power = term - power + 1, 1
    return power


def footprint(Problem problem not None):
    """About the most bytes that a search of this problem takes for its tables."""
    return (
        problem.cells * sizeof(int32_t) + problem.pairs * sizeof(Change)
        + problem.buffers.size() * 4 * sizeof(Item)
    )


@cython.final
cdef class Search:
    """One thread's search of a problem, to which it reports each plan and each proof."""

    cdef Problem problem
    cdef Bounds bounds
    cdef Conflict conflict
    cdef int64_t capacity
    cdef bint running
    cdef bint consistent     # false if the last step failed
    cdef vector[Frame] stack
    cdef int32_t first, end  # the items now being placed; no other waiting item meets them
    cdef vector[int64_t] offsets
    cdef readonly int64_t failures
    cdef int64_t settled_at  # `failures` when the attempt began, or last finished a range for good

    # Drawn again at each restart.
    cdef uint64_t random
    cdef int64_t restarts, next_restart
    cdef vector[int32_t] rank
    cdef Focus focus
    cdef bint from_right

    cdef vector[int32_t] lowest    # the waiting items with the lowest bound, which is their base
    cdef vector[int32_t] crossing  # scratch for each section; all 0 between steps

    def __cinit__(self, Problem problem not None, uint64_t seed):
        self.problem = problem
        self.bounds = Bounds(problem)
        self.conflict = Conflict(self.bounds)
        self.random = seed
        self.rank.resize(problem.buffers.size())
        self.offsets.resize(problem.buffers.size())
        self.crossing.resize(problem.load.size() + 1)

    @property
    def stalled(self):
        """The failures since this attempt last gained anything that a restart would keep."""
        return self.failures - self.settled_at

    def aim(self, int64_t capacity):
        """Start to look for a plan within a capacity, which is at least the problem's bound."""
        with nogil:
            self.capacity = capacity
            self.stack.clear()
            self.first, self.end = 0, self.problem.buffers.size()
            self.consistent = self.bounds.reset(capacity) and self.bounds.propagate(0, self.end)
            self.next_restart = self.settled_at = self.failures
            self.running = True

    def advance(self, int64_t work):
        """Search for about this much work, or to a plan or a proof, and return the work done.

        Work is a clock that is the same on every machine; a unit takes a few nanoseconds.
        """
        with nogil:
            while self.running and self.bounds.work < work:
                self.step()
        done, self.bounds.work = self.bounds.work, 0
        return done

    cdef int step(self) except -1 nogil:
        cdef int32_t choice
        if not self.consistent:
            if not self.backjump():
                self.problem.rule_out(self.capacity)
                self.running = False
        elif self.failures >= self.next_restart or self.conflict.facts.size() > MAX_FACTS:
            self.restart()
        elif self.narrow():
            choice = self.choose()
            self.stack.push_back(Frame(self.first, self.end, choice, self.bounds.trail.size()))
            self.offsets[choice] = self.bounds.items[choice].base
            self.consistent = (
                self.bounds.place(choice) and self.bounds.propagate(self.first, self.end)
            )
        else:
            self.close_range()
        return 0

    cdef int close_range(self) except -1 nogil:
        """No other range depends on how this one was done, so its choices are no longer open."""
        while not self.stack.empty() and self.stack.back().choice != LATER:
            self.stack.pop_back()
        if self.stack.empty():
            self.running = False
            return self.problem.offer(self.offsets)
        self.first, self.end = self.stack.back().first, self.stack.back().end
        self.stack.pop_back()
        if self.stack.empty():  # it is done for good, and what is left is a new problem
            self.settled_at = self.failures
            self.restarts = min(self.restarts, 1)  # back to short runs
        return 0

    cdef int backjump(self) except -1 nogil:
        """Take back the last choice that is to blame, and rule it out. Return false if none is."""
        cdef Frame frame
        # Running into a fixed buffer is routine, and no sign that a restart would help.
        cdef bint routine = (
            self.bounds.failure == TOO_HIGH and self.problem.buffers[self.bounds.culprit].fixed
        )
        if not self.stack.empty():
            self.conflict.begin()
        while not self.stack.empty():
            frame = self.stack.back()
            self.stack.pop_back()
            if frame.choice == LATER:
                continue
            self.conflict.rewind(frame.mark)
            if self.conflict.place_blamed[frame.choice]:
                self.conflict.learn(frame.choice)
                self.failures += not routine
                self.first, self.end = frame.first, frame.end
                self.consistent = (
                    self.bounds.exclude(frame.choice)
                    and self.bounds.propagate(self.first, self.end)
                )
                return True
        return False

    cdef int restart(self) except -1 nogil:
        """Take back every open choice and change the priorities. What is proven or done stays."""
        cdef size_t i, depth = 0
        while depth < self.stack.size() and self.stack[depth].choice == LATER:
            depth += 1
        if depth < self.stack.size():
            self.first, self.end = self.stack[depth].first, self.stack[depth].end
            self.bounds.undo(self.stack[depth].mark)
            self.stack.resize(depth)
        self.conflict.forget()

        self.restarts += 1
        cdef int64_t unit = 25 + (self.end - self.first) // 8
        self.next_restart = self.failures + luby(self.restarts) * unit
        self.from_right = random_below(&self.random, 2)
        self.focus = <Focus>random_below(&self.random, OUTERMOST + 1)
        cdef int rule = random_below(&self.random, RULES)
        cdef uint64_t* noise = &self.random
        if self.restarts == 1:  # a large problem may get no second try, so use what mostly wins
            self.focus, rule = FEWEST_ROUGHLY_TIGHT, rule % 4
            noise = NULL
        cdef vector[int32_t] order
        prioritise(self.problem, self.first, self.end, rule, noise, order)
        for i in range(order.size()):
            self.rank[order[i]] = i
        self.bounds.work += 50 * order.size()
        return 0

    cdef int narrow(self) except -1 nogil:
        """Keep one interval of waiting items and list its lowest. Return false if none wait."""
        cdef const Item* items = self.bounds.items.data()
        while self.first < self.end and items[self.first].low == PLACED:
            self.first += 1
        while self.first < self.end and items[self.end - 1].low == PLACED:
            self.end -= 1
        if self.first == self.end:
            return False
        cdef int32_t i, hi = items[self.first].hi
        cdef int64_t height = PLACED
        for i in range(self.first, self.end):
            if items[i].low == PLACED:
                continue
            if items[i].lo >= hi:
                self.stack.push_back(Frame(i, self.end, LATER, 0))
                self.end = i
                break
            hi = max(hi, items[i].hi)
            if items[i].low < height:
                height = items[i].low
                self.lowest.clear()
            if items[i].low == height:
                self.lowest.push_back(i)
        self.bounds.work += self.end - self.first
        return True

    cdef int32_t choose(self) noexcept nogil:
        """Take the section in focus, and the lowest item of highest priority that crosses it."""
        cdef const Item* items = self.bounds.items.data()
        cdef int32_t i, section, lo = items[self.lowest[0]].lo, hi = 0, choices = 0
        for i in self.lowest:
            self.crossing[items[i].lo] += 1
            self.crossing[items[i].hi] -= 1
            hi = max(hi, items[i].hi)
        self.bounds.work += hi - lo + self.lowest.size()

        cdef int32_t chosen = lo
        cdef int64_t cost, tie, slack, least_cost = INT64_MAX, least_tie = 0
        for section in range(lo, hi + 1):
            choices += self.crossing[section]
            self.crossing[section] = 0
            if not choices:
                continue
            slack = self.bounds.headroom[section] - items[self.lowest[0]].low
            if self.focus == FEWEST_ROUGHLY_TIGHT:
                cost, tie = choices + (slack > 0), 0
            elif self.focus == FEWEST_THEN_TIGHTEST:
                cost, tie = choices, slack
            elif self.focus == FULL_THEN_FEWEST:
                cost, tie = slack > 0, choices
            else:
                cost, tie = 0, 0
            if cost < least_cost or cost == least_cost and tie < least_tie + self.from_right:
                least_cost, least_tie, chosen = cost, tie, section

        cdef int32_t best = -1
        for i in self.lowest:
            if items[i].lo <= chosen < items[i].hi and (best < 0 or self.rank[i] < self.rank[best]):
                best = i
        return best
