# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""Brings a plan within a capacity by moving only the buffers that are in the way.

The buffers that end too high are taken out. Each, the largest first, goes into the tightest hole
that holds it. If there is none, it goes where it evicts the cheapest buffers, which join the queue.
A buffer's price rises whenever it finds no hole, so buffers that are hard to place end up staying
where they are. A fixed buffer's price is too high for it ever to be evicted.

This mends what a pass from the bottom up does badly, which is to share out the room between fixed
buffers. It proves nothing, and may never finish.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t
from libcpp.algorithm cimport sort
from libcpp.queue cimport priority_queue
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from armalloc.planning._solvers.problem cimport Buffer, Problem, align_up, random_below


cdef enum:
    EVICTED = -1          # in place of an offset
    BLOCK = 16            # buffers under a leaf of `last_end`
    WORK_PER_NEIGHBOUR = 20

# Far above any sum of other prices, yet 2**24 of them, more than a trace has buffers, fit in int64.
cdef int64_t UNAFFORDABLE = 1LL << 38

ctypedef pair[int64_t, int32_t] Keyed  # a buffer after its size, its bottom or its top


cdef struct Place:
    int64_t offset
    int64_t leeway  # it could lie this much higher for the same cost
    int64_t cost    # the prices of those that it would evict


@cython.final
cdef class Eviction:
    """One thread's attempts on a problem that has a plan. Prices last from one to the next."""

    cdef Problem problem
    cdef uint64_t random
    cdef int64_t capacity
    cdef vector[int64_t] offsets  # the buffers that have one never collide
    cdef vector[int64_t] prices
    cdef priority_queue[Keyed] evicted
    # A binary tree over blocks of buffers, with the greatest `hi` under each node.
    cdef vector[int32_t] last_end
    cdef vector[Keyed] bottoms, tops  # of the neighbours of the buffer in hand, sorted

    def __cinit__(self, Problem problem not None, uint64_t seed):
        self.problem, self.random = problem, seed
        cdef size_t i, node, leaves = 1, count = problem.buffers.size()
        with nogil:
            while leaves * BLOCK < count:
                leaves *= 2
            self.last_end.resize(2 * leaves)
            self.prices.resize(count)
            for i in range(count):
                self.prices[i] = UNAFFORDABLE if problem.buffers[i].fixed else 1
                node = leaves + i // BLOCK
                self.last_end[node] = max(self.last_end[node], problem.buffers[i].hi)
            for node in reversed(range(1, leaves)):
                self.last_end[node] = max(self.last_end[2 * node], self.last_end[2 * node + 1])

    def aim(self, int64_t capacity):
        """Start from the problem's best plan, for a capacity that is at least its bound."""
        cdef const Buffer* buffer
        cdef size_t i
        with nogil:
            self.capacity = capacity
            self.problem.copy_plan(self.offsets)
            self.give_up()
            for i in range(self.offsets.size()):
                buffer = &self.problem.buffers[i]
                if self.offsets[i] + buffer.size + buffer.tail > capacity and not buffer.fixed:
                    self.evict(i)

    def advance(self, int64_t work):
        """Go on for about this much work and return the work done, which is 0 after the end.

        It ends with a plan, which is offered, or when the fixed buffers leave some buffer no room.
        """
        cdef int64_t done = 0
        cdef int32_t i
        with nogil:
            while done < work and not self.evicted.empty():
                i = self.evicted.top().second
                self.evicted.pop()
                if not self.place(i):
                    self.give_up()
                elif self.evicted.empty():
                    self.problem.offer(self.offsets)
                done += WORK_PER_NEIGHBOUR * (self.tops.size() + 4)
        return done

    cdef void give_up(self) noexcept nogil:
        while not self.evicted.empty():
            self.evicted.pop()

    cdef int evict(self, int32_t i) except -1 nogil:
        self.offsets[i] = EVICTED
        self.evicted.push(Keyed(self.problem.buffers[i].size, i))
        return 0

    cdef int place(self, int32_t i) except -1 nogil:
        """Give a buffer an offset and evict what lies there. Return false if it can have none."""
        cdef const Buffer* buffer = &self.problem.buffers[i]
        self.bottoms.clear()
        self.tops.clear()
        self.list_neighbours(buffer, 1, 0, self.last_end.size() // 2 * BLOCK)
        sort(self.bottoms.begin(), self.bottoms.end())
        sort(self.tops.begin(), self.tops.end())

        cdef Place place = self.cheapest_place(buffer, 0)
        if place.cost >= UNAFFORDABLE:
            return False
        if place.cost:
            self.prices[i] += 1
            # Two costly buffers may fit only if one lies flush against a third. To spare a cheap
            # neighbour, they would otherwise miss that place and evict each other for ever.
            place = self.cheapest_place(buffer, place.cost >> random_below(&self.random, 10))
        if random_below(&self.random, 2):
            place.offset += place.leeway - place.leeway % buffer.alignment

        cdef Keyed bottom
        for bottom in self.bottoms:
            if bottom.first >= place.offset + buffer.size:
                break
            if bottom.first + self.problem.buffers[bottom.second].size > place.offset:
                self.evict(bottom.second)
        self.offsets[i] = place.offset
        return True

    cdef int list_neighbours(
        self, const Buffer* buffer, size_t node, size_t first, size_t width
    ) except -1 nogil:
        """Add those that meet a buffer and have an offset, from the `width` under one node."""
        cdef const Buffer* buffers = self.problem.buffers.data()
        cdef size_t j
        # A node past the last buffer has a `last_end` of 0, so `first` is read only if it exists.
        if self.last_end[node] <= buffer.lo or buffers[first].lo >= buffer.hi:
            return 0
        if width > BLOCK:
            self.list_neighbours(buffer, 2 * node, first, width // 2)
            return self.list_neighbours(buffer, 2 * node + 1, first + width // 2, width // 2)
        for j in range(first, min(first + width, self.offsets.size())):
            if buffers[j].hi > buffer.lo and buffers[j].lo < buffer.hi:
                if self.offsets[j] != EVICTED:
                    self.bottoms.push_back(Keyed(self.offsets[j], j))
                    self.tops.push_back(Keyed(self.offsets[j] + buffers[j].size, j))
        return 0

    cdef Place cheapest_place(self, const Buffer* buffer, int64_t min_price) noexcept nogil:
        """Slide a buffer up past its neighbours, ignoring those cheaper than `min_price`.

        The cost falls only where it clears a neighbour's top, so only those offsets are tried.
        """
        cdef Place best = Place(0, 0, INT64_MAX), here = Place(buffer.floor, 0, 0)
        cdef int64_t price, highest = self.capacity - buffer.size - buffer.tail
        cdef size_t touched = 0, cleared = 0, count = self.tops.size()
        while here.offset <= highest:
            here.leeway = highest - here.offset
            while touched < count:
                price = self.prices[self.bottoms[touched].second]
                if price >= min_price:
                    if self.bottoms[touched].first >= here.offset + buffer.size:
                        here.leeway = min(
                            here.leeway, self.bottoms[touched].first - buffer.size - here.offset
                        )
                        break
                    here.cost += price
                touched += 1
            while cleared < count:
                price = self.prices[self.tops[cleared].second]
                if price >= min_price:
                    if self.tops[cleared].first > here.offset:
                        break
                    here.cost -= price
                cleared += 1
            if here.cost < best.cost or here.cost == best.cost and here.leeway < best.leeway:
                best = here
            if cleared == count:
                break
            here.offset = align_up(self.tops[cleared].first, buffer.alignment)
        return best
