# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""Why a search failed, so that it can jump back over the choices that played no part.

Read bounds.pyx first. A *fact* says of one item that it lies at least so high, or that it lies
where it was placed. The *blame* is a set of facts with this invariant:

    All of them hold at the end of the trail, and no lowest plan has them all.

The second half speaks of plans alone, and not of the search, so it stays true wherever the search
goes. Blaming too much only shortens a jump. Blaming too little skips a choice that mattered, and
the planner then "proves" that a plan which exists does not.

- `begin` blames what the rule that failed had relied on.
- `rewind` undoes the trail. Where a blamed fact stops holding, it is replaced by earlier facts that
  imply it in every lowest plan, which keeps both halves.
- If an undone placement is not blamed, the blame holds without it. Nothing else that could have
  been chosen there would help, so the search goes on back.
- If it is blamed, the rest of the blame rules it out. `learn` keeps that rest as a *nogood*, the
  reason for the exclusion, for as long as the exclusion is on the trail.
- If no choice is left, the blame holds from the start, so there is no lowest plan, and so no plan.

The search forgets its choices in an interval of time once all its items are placed. That is safe,
since blame passes only from an item to its neighbours, and no item that still waits had a waiting
neighbour in that interval when it was split off.
"""

cimport cython

from armalloc.planning._solvers.bounds cimport (
    EXCLUDED, NEEDLESS_GAP, OVERFULL_SECTION, PLACED, UNSUPPORTED, Change, Item,
)
from armalloc.planning._solvers.problem cimport align_up


@cython.final
cdef class Conflict:
    def __cinit__(self, Bounds bounds not None):
        self.bounds = bounds
        self.least.resize(bounds.items.size())
        self.place_blamed.resize(bounds.items.size())
        self.listed.resize(bounds.items.size())
        self.joined.resize(bounds.items.size())
        self.blamed.reserve(bounds.items.size())

    cdef int begin(self) except -1 nogil:
        """Blame the facts that the bounds have just failed on."""
        cdef const Item* items = self.bounds.items.data()
        cdef int32_t i, k, culprit = self.bounds.culprit
        for i in self.blamed:
            self.least[i] = self.place_blamed[i] = self.listed[i] = 0
        self.blamed.clear()
        if self.bounds.failure == OVERFULL_SECTION:
            for k in range(
                self.bounds.first_member[culprit], self.bounds.first_member[culprit + 1]
            ):
                i = self.bounds.members[k]
                if self.bounds.overfull_from <= items[i].low < PLACED:
                    self.blame(i, self.bounds.overfull_from)
        elif self.bounds.failure == NEEDLESS_GAP:
            self.blame(culprit, items[culprit].base + 1)
            for k in range(self.bounds.list_neighbours(culprit, True)):
                i = self.bounds.neighbours[k]
                self.blame(
                    i,
                    PLACED if items[i].low == PLACED else items[culprit].base + items[culprit].size,
                )
        else:
            self.blame(culprit, items[culprit].high + 1)
        return 0

    cdef int rewind(self, size_t mark) except -1 nogil:
        """Undo the trail to this length, and blame only what is true there."""
        cdef const Item* items = self.bounds.items.data()
        cdef size_t k, step
        cdef Change change
        cdef int64_t least, alignment
        self.bounds.work += self.bounds.trail.size() - mark
        for step in reversed(range(mark, self.bounds.trail.size())):
            change = self.bounds.trail[step]
            least = self.least[change.item]
            if least <= change.low:  # what is blamed on this item held before the change too
                continue
            self.least[change.item] = 0
            if change.cause == UNSUPPORTED:
                # Any top above the aligned offset before `least` pushes it up to `least`.
                self.bounds.undo(step)
                alignment = items[change.item].alignment
                self.blame_supports(change.item, align_up(least, alignment) - alignment + 1)
            elif change.cause == EXCLUDED:
                while self.nogoods.back().mark > step:
                    self.facts.resize(self.nogoods.back().first)
                    self.nogoods.pop_back()
                for k in range(self.nogoods.back().first, self.facts.size()):
                    self.blame(self.facts[k].item, self.facts[k].least)
                self.bounds.work += self.facts.size() - self.nogoods.back().first
                # The nogood rules out one offset. The item is above that only if it is not below,
                # and a twin with a lower floor has reasons of its own for that.
                self.blame(change.item, change.low)
            else:
                # It is above the placed item because it was too high to go below it.
                self.blame(change.cause, PLACED)
                self.blame(change.item, items[change.cause].base - items[change.item].size + 1)
        self.bounds.undo(mark)
        while not self.nogoods.empty() and self.nogoods.back().mark >= mark:
            self.facts.resize(self.nogoods.back().first)
            self.nogoods.pop_back()
        return 0

    cdef int learn(self, int32_t choice) except -1 nogil:
        """Keep the blame, but for the choice just undone, as the reason to exclude that choice."""
        cdef int32_t i
        self.place_blamed[choice] = False
        # The nogood also excludes twins, by swapping them with the choice. The twin then takes the
        # choice's offset, which must be high enough for the twin's floor and for any fact about it.
        self.blame(choice, self.bounds.items[choice].low)
        self.nogoods.push_back(Nogood(self.bounds.trail.size(), self.facts.size()))
        for i in self.blamed:
            if self.place_blamed[i]:
                self.facts.push_back(Fact(PLACED, i))
            if self.least[i]:
                self.facts.push_back(Fact(self.least[i], i))
        self.bounds.work += self.blamed.size()
        return 0

    cdef void forget(self) noexcept nogil:
        """Drop all nogoods, once no choice is open and so nothing on the trail needs a reason."""
        self.nogoods.clear()
        self.facts.clear()

    cdef inline void blame(self, int32_t i, int64_t least) noexcept nogil:
        if least == PLACED:
            self.place_blamed[i] = True
        elif least > self.least[i]:
            self.least[i] = least
        if not self.listed[i]:
            self.listed[i] = True
            self.blamed.push_back(i)

    cdef int blame_supports(self, int32_t i, int64_t rest) except -1 nogil:
        """Blame what leaves an item nothing to rest on below `rest`.

        A waiting neighbour whose top could be lower than that was loose at the same time, or it
        would have been the support. All such form a group, none of which may lie at its base. The
        lowest of the group rests on a waiting item outside it, and all of those end at `rest` or
        higher.
        """
        cdef const Item* items = self.bounds.items.data()
        cdef int32_t j, k
        cdef size_t done = 0
        self.floating.assign(1, i)
        self.joined[i] = True
        while done < self.floating.size():
            i = self.floating[done]
            done += 1
            self.blame(i, items[i].base + 1)
            for k in range(self.bounds.list_neighbours(i, True)):
                j = self.bounds.neighbours[k]
                if items[j].low == PLACED:
                    self.blame(j, PLACED)
                elif items[j].low + items[j].size >= rest:
                    self.blame(j, rest - items[j].size)
                elif not self.joined[j]:
                    self.floating.push_back(j)
                    self.joined[j] = True
        for j in self.floating:
            self.joined[j] = False
        return 0
