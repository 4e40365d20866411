# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""A planning problem as the solvers see it, with its best plan so far."""

cimport cython
from libc.stdint cimport INT64_MAX
from libcpp.algorithm cimport sort
from libcpp.queue cimport priority_queue
from libcpp.utility cimport pair


cdef bint earlier(const Buffer& a, const Buffer& b) noexcept nogil:
    if a.lo != b.lo:
        return a.lo < b.lo
    if a.hi != b.hi:
        return a.hi > b.hi
    if a.size != b.size:
        return a.size > b.size
    return a.row < b.row


cdef int sort_by_time(vector[Buffer]& buffers) except -1 nogil:
    """Sort, and renumber time in sections: the moments at which a start is followed by an end.

    Two buffers meet in a section exactly if they met before.
    """
    cdef int32_t first = buffers[0].lo, last = 0, sections = 0, moment
    cdef size_t i
    for i in range(buffers.size()):
        first = min(first, buffers[i].lo)
        last = max(last, buffers[i].hi)
    cdef vector[char] starts, ends
    cdef vector[int32_t] section
    starts.resize(last - first + 1)
    ends.resize(last - first + 1)
    section.resize(last - first + 1)
    for i in range(buffers.size()):
        starts[buffers[i].lo - first] = ends[buffers[i].hi - first] = True
    cdef bint rising = False
    for moment in range(last - first + 1):
        if rising and ends[moment]:
            sections += 1
            rising = False
        rising = rising or starts[moment]
        section[moment] = sections
    for i in range(buffers.size()):
        buffers[i].lo = section[buffers[i].lo - first]
        buffers[i].hi = section[buffers[i].hi - first]
    sort(buffers.begin(), buffers.end(), &earlier)
    return 0


cdef int64_t grain_of(const vector[Buffer]& buffers) noexcept nogil:
    """A number that divides every offset, if each buffer lies on its floor or on another."""
    cdef int64_t grain = 0, padding_grain = 0
    cdef bint needs_padding = False
    cdef size_t i
    for i in range(buffers.size()):
        if grain == 1:
            return 1
        grain = gcd(buffers[i].floor, gcd(buffers[i].size, grain))
    for i in range(buffers.size()):
        needs_padding = needs_padding or grain % buffers[i].alignment
        padding_grain = gcd(buffers[i].alignment, padding_grain)
    return gcd(grain, padding_grain) if needs_padding else grain


cdef int64_t bound_of(const vector[Buffer]& buffers, const vector[int64_t]& load) except -1 nogil:
    """No plan is smaller than a section's lowest floor, plus its load, plus its least tail."""
    cdef priority_queue[pair[int64_t, int32_t]] floors, tails  # negated, each with its hi
    cdef int64_t bound = 0
    cdef int32_t section
    cdef size_t i = 0
    for section in range(<int32_t>load.size()):
        while i < buffers.size() and buffers[i].lo == section:
            bound = max(bound, buffers[i].floor + buffers[i].size + buffers[i].tail)
            keep_least(floors, buffers[i].floor, buffers[i].hi)
            keep_least(tails, buffers[i].tail, buffers[i].hi)
            i += 1
        bound = max(bound, load[section] + least(floors, section) + least(tails, section))
    return bound


@cython.final
cdef class Problem:
    """Buffers that are planned together. Solvers on any thread share their results through it."""

    def __len__(self):
        return self.buffers.size()

    @property
    def size(self):
        cdef int64_t size
        with self.lock:
            size = self.best_size
        return size

    @property
    def bound(self):
        cdef int64_t bound
        with self.lock:
            bound = self.best_bound
        return bound

    cdef int prepare(self) except -1 nogil:
        """Derive everything else from `buffers`, which is not empty."""
        sort_by_time(self.buffers)
        cdef int32_t i, section, sections = self.buffers.back().lo + 1
        cdef vector[int32_t] ended
        cdef const Buffer* buffer
        self.load.resize(sections + 1)
        ended.resize(sections + 1)
        for i in range(<int32_t>self.buffers.size()):
            buffer = &self.buffers[i]
            self.load[buffer.lo] += buffer.size
            self.load[buffer.hi] -= buffer.size
            self.cells += buffer.hi - buffer.lo
            self.fixed += buffer.fixed
            ended[buffer.hi] += 1
        self.load.pop_back()
        for section in range(1, sections):
            self.load[section] += self.load[section - 1]
            ended[section] += ended[section - 1]
        for i in range(<int32_t>self.buffers.size()):
            self.pairs += i - ended[self.buffers[i].lo]
        self.grain = grain_of(self.buffers)
        self.best_size = INT64_MAX
        self.best_bound = bound_of(self.buffers, self.load)
        return 0

    cdef int offer(self, const vector[int64_t]& offsets) except -1 nogil:
        """Keep a plan unless it is larger than the best. An equal one may lead further."""
        cdef vector[int64_t] copy = offsets
        cdef int64_t size = 0
        cdef size_t i
        for i in range(offsets.size()):
            size = max(size, offsets[i] + self.buffers[i].size + self.buffers[i].tail)
        with self.lock:
            if size <= self.best_size:
                self.offsets.swap(copy)
                self.best_size = size
        return 0

    cdef int copy_plan(self, vector[int64_t]& offsets) except -1 nogil:
        offsets.reserve(self.buffers.size())
        with self.lock:
            offsets.assign(self.offsets.begin(), self.offsets.end())
        return 0

    cdef void rule_out(self, int64_t capacity) noexcept nogil:
        """Record the proof that no plan fits in this capacity."""
        cdef int64_t above = INT64_MAX, room
        cdef size_t i
        # No plan fits either until the capacity lets some buffer go one grain higher.
        for i in range(self.buffers.size()):
            room = capacity - self.buffers[i].tail
            above = min(above, align_up(room + 1, self.grain) + self.buffers[i].tail)
        with self.lock:
            self.best_bound = max(self.best_bound, above)


cdef int keep_least(
    priority_queue[pair[int64_t, int32_t]]& live, int64_t value, int32_t hi
) except -1 nogil:
    """Note a value that counts until section `hi`, unless a lesser one outlasts it."""
    if live.empty() or -value > live.top().first or hi > live.top().second:
        live.push(pair[int64_t, int32_t](-value, hi))
    return 0


cdef int64_t least(priority_queue[pair[int64_t, int32_t]]& live, int32_t section) noexcept nogil:
    while live.top().second <= section:
        live.pop()
    return -live.top().first
