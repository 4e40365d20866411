# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""One greedy pass: fill each valley of the skyline with the best buffer that lies within it."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcmp
from libcpp.algorithm cimport nth_element, reverse, sort
from libcpp.queue cimport priority_queue
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from armalloc.planning._solvers.priorities cimport prioritise
from armalloc.planning._solvers.problem cimport Buffer, Problem, align_up, random_below


cdef struct Node:
    # The waiting buffers under a node of the tree: their best rank, and their bounding box.
    int32_t rank, min_lo, max_lo, min_hi, max_hi


cdef struct Segment:
    int64_t height
    int32_t lo, hi


cdef Node EMPTY = Node(INT32_MAX, INT32_MAX, 0, INT32_MAX, 0)
cdef int32_t SIGNAL_INTERVAL = 1 << 15  # buffers placed between two looks for Ctrl-C

ctypedef pair[int64_t, int32_t] Point  # both coordinates in one key, and the buffer


cdef void arrange(vector[Point]& points, size_t first, size_t width) noexcept nogil:
    """Put the points under one node in k-d order: halve them by lo and by hi in turn."""
    cdef size_t i, end = min(first + width, points.size())
    if first + 2 >= end:
        return
    width //= 2
    if first + width < end:
        nth_element(points.begin() + first, points.begin() + first + width, points.begin() + end)
        for i in range(first, end):
            points[i].first = (points[i].first & INT32_MAX) << 32 | points[i].first >> 32
    arrange(points, first, width)
    arrange(points, first + width, width)


cdef inline bint join(Node* tree, size_t parent) noexcept nogil:
    """Bring a node up to date with its children, and return whether that changed it."""
    cdef Node old = tree[parent]
    cdef Node* a = &tree[2 * parent]
    cdef Node* b = a + 1
    tree[parent] = Node(
        min(a.rank, b.rank),
        min(a.min_lo, b.min_lo), max(a.max_lo, b.max_lo),
        min(a.min_hi, b.min_hi), max(a.max_hi, b.max_hi),
    )
    return memcmp(&old, &tree[parent], sizeof(Node)) != 0


cdef int32_t best_within(
    const Node* tree, size_t node, int32_t lo, int32_t hi, int32_t best
) noexcept nogil:
    """The best rank that lives within [lo, hi), if it beats `best`."""
    if tree[node].rank >= best or tree[node].max_lo < lo or tree[node].min_hi > hi:
        return best
    if tree[node].min_lo >= lo and tree[node].max_hi <= hi:
        return tree[node].rank
    node = 2 * node + (tree[2 * node + 1].rank < tree[2 * node].rank)
    return best_within(tree, node ^ 1, lo, hi, best_within(tree, node, lo, hi, best))


cdef int lay_ground(Problem problem, vector[Segment]& ground) except -1 nogil:
    """Start the skyline at the tops of the fixed buffers, whatever room lies below them."""
    cdef priority_queue[pair[int64_t, int32_t]] tops
    cdef const Buffer* buffer = problem.buffers.data()
    cdef const Buffer* end = buffer + problem.buffers.size()
    cdef int64_t floor = INT64_MAX
    cdef int32_t section, sections = problem.load.size()
    cdef size_t i
    for i in range(problem.buffers.size()):
        floor = min(floor, buffer[i].floor)
    tops.push(pair[int64_t, int32_t](floor, sections))
    for section in range(sections):
        while buffer < end and buffer.lo == section:
            if buffer.fixed:
                tops.push(pair[int64_t, int32_t](buffer.floor + buffer.size, buffer.hi))
            buffer += 1
        while tops.top().second <= section:
            tops.pop()
        if ground.empty() or ground.back().height != tops.top().first:
            ground.push_back(Segment(tops.top().first, section, section))
        ground[ground.size() - 1].hi += 1
    reverse(ground.begin(), ground.end())
    return 0


@cython.final
cdef class Skyline:
    """Greedy passes over one problem, each near n log n. One thread at a time may use it."""

    cdef Problem problem
    # A k-d tree over (lo, hi). Node k has the children 2k and 2k + 1; the second half are leaves.
    cdef vector[Node] tree
    cdef vector[int32_t] leaf_of
    cdef vector[Segment] ground  # the skyline of the fixed buffers, from right to left
    cdef vector[int32_t] order   # of the last pass
    cdef vector[int64_t] offsets

    def __cinit__(self, Problem problem not None):
        self.problem = problem
        cdef size_t i, leaves = 1, count = problem.buffers.size()
        cdef vector[Point] points
        with nogil:
            while leaves < count:
                leaves *= 2
            points.reserve(count)
            for i in range(count):
                points.push_back(
                    Point(<int64_t>problem.buffers[i].lo << 32 | problem.buffers[i].hi, i)
                )
            arrange(points, 0, leaves)
            self.leaf_of.resize(count)
            for i in range(count):
                self.leaf_of[points[i].second] = leaves + i
            self.tree.assign(2 * leaves, EMPTY)
            self.offsets.resize(count)
            lay_ground(problem, self.ground)

    def run(self, int rule):
        """Make a pass by one of the priority rules, and offer its plan to the problem."""
        with nogil:
            prioritise(self.problem, 0, self.offsets.size(), rule, NULL, self.order)
            self.fill()

    def promote(self, bint by_section, uint64_t percent, uint64_t seed):
        """Make another pass, with the buffers that the last one served worst further ahead.

        These are the ones that ended high above the bound, or all those in the fullest section
        of the highest. Each moves up the order by up to this percentage.
        """
        cdef int64_t bound = self.problem.bound, highest = bound
        cdef const Buffer* buffers = self.problem.buffers.data()
        cdef int32_t i, rank, worst = 0, section
        cdef int64_t ahead
        cdef vector[pair[int64_t, int32_t]] ranked
        with nogil:
            for i in self.order:
                if self.top(i) > highest:
                    highest, worst = self.top(i), i
            section = buffers[worst].lo
            for i in range(buffers[worst].lo, buffers[worst].hi):
                if self.problem.load[i] > self.problem.load[section]:
                    section = i
            for rank in range(<int32_t>self.order.size()):
                i = self.order[rank]
                if by_section:
                    ahead = percent // 2 if buffers[i].lo <= section < buffers[i].hi else 0
                elif self.top(i) - bound > (highest - bound) // 2:
                    ahead = random_below(&seed, percent + 1)
                else:
                    ahead = 0
                ranked.push_back(pair[int64_t, int32_t](rank * (100 - ahead), i))
            sort(ranked.begin(), ranked.end())
            for rank in range(<int32_t>ranked.size()):
                self.order[rank] = ranked[rank].second
            self.fill()

    cdef inline int64_t top(self, int32_t i) noexcept nogil:
        return self.offsets[i] + self.problem.buffers[i].size + self.problem.buffers[i].tail

    cdef int fill(self) except -1 nogil:
        """Place every buffer, preferring those that come early in the order."""
        if self.order.empty():
            return 0
        cdef const int32_t* order = self.order.data()
        cdef Node* tree = self.tree.data()
        cdef const Buffer* buffer
        cdef int32_t rank, waiting = 0
        cdef size_t node
        for rank in range(<int32_t>self.order.size()):
            buffer = &self.problem.buffers[order[rank]]
            self.offsets[order[rank]] = buffer.floor
            if not buffer.fixed:
                node = self.leaf_of[order[rank]]
                tree[node] = Node(rank, buffer.lo, buffer.lo, buffer.hi, buffer.hi)
                waiting += 1
        for node in reversed(range(1, self.tree.size() // 2)):
            join(tree, node)

        # Valleys do not affect each other, so the leftmost will do as well as the lowest. The
        # skyline is `left`, `here` and `right` reversed, between two walls; `left` only descends.
        cdef vector[Segment] left, right
        left.push_back(Segment(INT64_MAX, 0, 0))
        right.push_back(Segment(INT64_MAX, 0, 0))
        right.insert(right.end(), self.ground.begin(), self.ground.end())
        cdef Segment here = pop(right)
        cdef int64_t offset
        while waiting:
            if left.back().height == here.height:
                here.lo = pop(left).lo
            elif left.back().height < here.height:
                right.push_back(here)
                here = pop(left)
            elif right.back().height == here.height:
                here.hi = pop(right).hi
            elif right.back().height < here.height:
                left.push_back(here)
                here = pop(right)
            else:
                rank = best_within(tree, 1, here.lo, here.hi, INT32_MAX)
                if rank == INT32_MAX:
                    here.height = min(left.back().height, right.back().height)
                    continue
                buffer = &self.problem.buffers[order[rank]]
                offset = align_up(max(here.height, buffer.floor), buffer.alignment)
                self.offsets[order[rank]] = offset
                if here.lo < buffer.lo:
                    left.push_back(Segment(here.height, here.lo, buffer.lo))
                if buffer.hi < here.hi:
                    right.push_back(Segment(here.height, buffer.hi, here.hi))
                here = Segment(offset + buffer.size, buffer.lo, buffer.hi)
                node = self.leaf_of[order[rank]]
                tree[node] = EMPTY
                while node > 1 and join(tree, node // 2):
                    node //= 2
                waiting -= 1
                if waiting % SIGNAL_INTERVAL == SIGNAL_INTERVAL - 1:
                    with gil:
                        PyErr_CheckSignals()
        return self.problem.offer(self.offsets)


cdef inline Segment pop(vector[Segment]& segments) noexcept nogil:
    cdef Segment last = segments.back()
    segments.pop_back()
    return last
