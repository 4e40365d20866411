# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""The state of a search: how low each waiting buffer can still go, with a trail to undo it.

When the search runs out of choices, the planner says that no plan exists. That is true only if
nothing here loses the last plan, and this is why it does not.

Of the plans that fit the capacity, call those with the least sum of offsets *lowest*. If any plan
fits, a lowest one does, so all others may be ignored. In a lowest plan each buffer *rests*: it lies
at the first aligned offset above its floor and the buffers beneath it, or else it could be moved
down (Moffitt, "MiniMalloc", ASPLOS 2023). Two buffers are *neighbours* if they are ever live
together. An *item* is a buffer with its state in the search.

The invariant: in every lowest plan that has the placed items where they are, each waiting item
lies above all its placed neighbours, and between its `low` and its `high`. Five rules keep it.

1. `place`. The search places only an item with the least `low` of those that it is linked to. No
   waiting neighbour can then fit below it, so each is lifted above it.
2. `exclude`. Once no lowest plan has the item at its `low`, it lies at least one alignment higher.
   So does each *twin*, an item with the same life, size, alignment and bounds: a plan with the twin
   there would stay valid and as low with the two swapped.
3. Supports. An item that is kept above its `base` cannot rest on its floor or on a placed item. So
   it rests on a waiting neighbour, and lies no lower than the lowest top that one can have.
4. Needless gaps. If such an item would fit at its `base` below all its waiting neighbours, any plan
   could be lowered by moving it there. So none is lowest.
5. Full sections. The items of a section that cannot go below some height must fit between that
   height and the section's ceiling.

Skipping rule 3, 4 or 5 somewhere loses no plan. But rule 3 also ensures that the item with the
least `low` is at its `base`, which is where `place` puts it. conflict.pyx gives the reason for each
rule's result, so a new rule needs its reason there.

The methods that narrow the bounds return false when no plan is left. Then only `undo` and `reset`
may follow.
"""

cimport cython
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair

from armalloc.planning._solvers.problem cimport Buffer, align_up


cdef extern from "<algorithm>" namespace "std" nogil:
    void inplace_merge[Iterator](Iterator first, Iterator middle, Iterator last)


# A section's check gives up after this many passes, which only costs pruning, to keep steps short.
cdef enum:
    MAX_PASSES = 8


cdef inline bint meet(const Item* a, const Item* b) noexcept nogil:
    return a.lo < b.hi and b.lo < a.hi


@cython.final
cdef class Bounds:
    def __cinit__(self, Problem problem not None):
        self.problem = problem
        cdef int32_t i = 0, section, count = problem.buffers.size()
        cdef const Buffer* buffers = problem.buffers.data()
        cdef vector[pair[int64_t, int32_t]] live  # negated size and item, sorted
        cdef size_t k, kept
        with nogil:
            self.items.resize(count)
            self.neighbours.resize(count + 1)
            self.members.reserve(problem.cells)
            self.trail.reserve(problem.pairs + 2 * count)  # growing would delay a stop
            for section in range(<int32_t>problem.load.size() + 1):
                self.first_item.push_back(i)
                self.first_member.push_back(self.members.size())
                kept = live.size()
                while i < count and buffers[i].lo == section:
                    live.push_back(pair[int64_t, int32_t](-buffers[i].size, i))
                    i += 1
                sort(live.begin() + kept, live.end())
                inplace_merge(live.begin(), live.begin() + kept, live.end())
                kept = 0
                for k in range(live.size()):
                    if buffers[live[k].second].hi > section:
                        self.members.push_back(live[k].second)
                        live[kept] = live[k]
                        kept += 1
                live.resize(kept)

    cdef int reset(self, int64_t capacity) except -1 nogil:
        """Start again with nothing placed."""
        cdef int32_t i, section, sections = self.problem.load.size()
        cdef const Buffer* buffer
        cdef int64_t high
        self.trail.clear()
        self.ceiling.assign(sections, 0)
        self.headroom.resize(sections)
        self.work += self.problem.cells
        self.dirty_lo, self.dirty_hi, self.dirty_height = 0, sections, PLACED
        for i in range(<int32_t>self.items.size()):
            buffer = &self.problem.buffers[i]
            high = capacity - buffer.tail - buffer.size
            if high < buffer.floor:
                return False
            if buffer.fixed:
                high = buffer.floor
            high -= high % max(buffer.alignment, self.problem.grain)
            self.items[i] = Item(
                buffer.floor, buffer.size, buffer.floor, high, buffer.alignment,
                buffer.lo, buffer.hi, i, False,
            )
            for section in range(buffer.lo, buffer.hi):
                self.ceiling[section] = max(self.ceiling[section], high + buffer.size)
        for section in range(sections):
            self.headroom[section] = self.ceiling[section] - self.problem.load[section]
        return True

    cdef int place(self, int32_t i) except -1 nogil:
        """Put an item at its base, which no waiting neighbour's bound is below."""
        cdef Item* item = &self.items[i]
        cdef Item* other
        cdef int64_t top = item.base + item.size
        cdef int32_t k, section
        self.trail.push_back(Change(item.low, item.base, i, i))
        item.low = PLACED
        for section in range(item.lo, item.hi):
            self.headroom[section] += item.size
        for k in range(self.list_neighbours(i, False)):
            other = &self.items[self.neighbours[k]]
            if other.base < top:
                if not self.lift(self.neighbours[k], align_up(top, other.alignment), i):
                    return False
        return True

    cdef int exclude(self, int32_t i) except -1 nogil:
        """Rule out the offset at which `place` failed, for the item and for its identical twins."""
        cdef Item item = self.items[i]
        cdef Item* twin
        cdef int32_t j
        for j in range(self.first_item[item.lo], self.first_item[item.lo + 1]):
            twin = &self.items[j]
            if (
                twin.hi == item.hi and twin.size == item.size and twin.high == item.high
                and twin.alignment == item.alignment
                and twin.low == item.low and twin.base == item.base
                and not self.lift(j, item.low + item.alignment, EXCLUDED)
            ):
                return False
        return True

    cdef int propagate(self, int32_t first, int32_t end) except -1 nogil:
        """Draw the consequences of the last change, which was among the items [first, end)."""
        if not self.find_supports(first, end):
            return False
        cdef int32_t section
        for section in range(self.dirty_lo, self.dirty_hi):
            if self.headroom[section] < self.dirty_height and not self.section_fits(section):
                return False
        self.undo(self.trail.size())  # undoes nothing, but marks all sections as checked
        return True

    cdef void undo(self, size_t mark) noexcept nogil:
        """Go back to when the trail had this length, which was just after `propagate`."""
        cdef Change change
        cdef Item* item
        cdef int32_t section
        while self.trail.size() > mark:
            change = self.trail.back()
            self.trail.pop_back()
            item = &self.items[change.item]
            if item.low == PLACED:
                for section in range(item.lo, item.hi):
                    self.headroom[section] -= item.size
            item.low, item.base = change.low, change.base
        self.dirty_lo, self.dirty_hi, self.dirty_height = self.ceiling.size(), 0, 0

    cdef inline int lift(self, int32_t i, int64_t height, int32_t cause) except -1 nogil:
        """Record that an item lies at least this high. A placed cause also raises its base."""
        cdef Item* item = &self.items[i]
        self.trail.push_back(Change(item.low, item.base, i, cause))
        if cause >= 0:
            item.base = height
        if height > item.low:
            item.low = height
            self.dirty_lo = min(self.dirty_lo, item.lo)
            self.dirty_hi = max(self.dirty_hi, item.hi)
            self.dirty_height = max(self.dirty_height, height)
        if height > item.high:
            self.failure, self.culprit = TOO_HIGH, i
        return height <= item.high

    cdef int32_t list_neighbours(self, int32_t i, bint placed_too) noexcept nogil:
        """Write the waiting items that meet this one to `neighbours`, and count them."""
        cdef const Item* items = self.items.data()
        cdef int32_t* found = self.neighbours.data()
        cdef int32_t j, k, count = 0, lo = items[i].lo, hi = items[i].hi
        # Those live at its start, then those that start later. Each is written and only then
        # counted or not, which spares a branch that the processor could not predict.
        for k in range(self.first_member[lo], self.first_member[lo + 1]):
            j = found[count] = self.members[k]
            count += (placed_too | (items[j].low != PLACED)) & (j != i)
        for j in range(self.first_item[lo + 1], self.first_item[hi]):
            found[count] = j
            count += placed_too | (items[j].low != PLACED)
        self.work += self.first_member[lo + 1] - self.first_member[lo]
        self.work += self.first_item[hi] - self.first_item[lo + 1]
        return count

    cdef int find_supports(self, int32_t first, int32_t end) except -1 nogil:
        """Lift each item that cannot lie at its base to the lowest top of a waiting neighbour.

        Supports lead downwards, to an item at its base. Items that have lost theirs are *loose*.
        The lowest loose item in any plan rests on one that is not, so they are settled lowest
        first, as in Dijkstra's algorithm, and cannot climb on each other for ever.
        """
        cdef Item* items = self.items.data()
        cdef Item* item
        cdef Item* other
        cdef int32_t i, k
        cdef int64_t lowest_neighbour, rest
        cdef Loose* entry
        cdef Loose settled
        self.list_loose(first, end)
        for k in range(<int32_t>self.loose.size()):
            entry = &self.loose[k]
            lowest_neighbour = PLACED
            for i in range(self.list_neighbours(entry.item, False)):
                other = &items[self.neighbours[i]]
                lowest_neighbour = min(lowest_neighbour, other.low)
                if other.low + other.size < entry.rest and not other.loose:
                    entry.rest, entry.support = other.low + other.size, self.neighbours[i]
            if lowest_neighbour >= items[entry.item].base + items[entry.item].size:  # rule 4
                self.failure, self.culprit = NEEDLESS_GAP, entry.item
                return False

        while not self.loose.empty():
            self.work += self.loose.size()
            entry = &self.loose[0]
            for k in range(1, <int32_t>self.loose.size()):
                if self.loose[k].rest < entry.rest:
                    entry = &self.loose[k]
            settled = entry[0]
            item = &items[settled.item]
            rest = align_up(min(settled.rest, item.high + 1), item.alignment)
            if rest > item.low and not self.lift(settled.item, rest, UNSUPPORTED):
                return False
            item.support, item.loose = settled.support, False
            entry[0] = self.loose.back()
            self.loose.pop_back()
            for k in range(<int32_t>self.loose.size()):
                entry = &self.loose[k]
                if item.low + item.size < entry.rest and meet(item, &items[entry.item]):
                    entry.rest, entry.support = item.low + item.size, settled.item
        return True

    cdef int list_loose(self, int32_t first, int32_t end) except -1 nogil:
        """Collect the items whose support is placed, too high, or loose itself."""
        cdef Item* items = self.items.data()
        cdef Item* support
        cdef int32_t* floating = self.neighbours.data()
        cdef int32_t i, k, count = 0
        cdef size_t known
        for k in range(<int32_t>self.loose.size()):  # left by a failure
            items[self.loose[k].item].loose = False
        self.loose.clear()
        for i in range(first, end):
            floating[count] = i
            count += (items[i].low > items[i].base) & (items[i].low != PLACED)
        self.work += end - first
        while True:
            known = self.loose.size()
            self.work += count
            for k in range(count):
                i = floating[k]
                support = &items[items[i].support]
                if not items[i].loose and (
                    support.loose or support.low > items[i].low - support.size
                ):
                    self.loose.push_back(Loose(PLACED, i, i))
                    items[i].loose = True
            if self.loose.size() == known:
                return 0

    cdef bint section_fits(self, int32_t section) noexcept nogil:
        """Whether, for each height, the items that cannot go below it fit above it.

        Stacked against the ceiling, the lowest would start at the headroom. Any item that can go
        that low may be that one, and then the next starts higher by its size. If that comes to a
        halt at some height, the other items all lie above it and take all the room from it up: one
        byte too much. Heights above `dirty_height` are as they were at the last check.
        """
        cdef const Item* items = self.items.data()
        cdef const int32_t* first = &self.members[self.first_member[section]]
        cdef const int32_t* end = self.members.data() + self.first_member[section + 1]
        cdef const int32_t* member
        cdef int64_t goal = min(self.dirty_height, self.ceiling[section])
        cdef int64_t reach = self.headroom[section], before, stacked
        cdef int _
        for _ in range(MAX_PASSES):
            if reach >= goal:
                break
            before, stacked, member = reach, self.headroom[section], first
            while member < end and stacked < goal:
                stacked += items[member[0]].size & -<int64_t>(items[member[0]].low <= before)
                member += 1
            self.work += member - first
            if stacked == before:
                self.failure, self.culprit = OVERFULL_SECTION, section
                self.overfull_from = before + 1
                return False
            reach = stacked
        return True
