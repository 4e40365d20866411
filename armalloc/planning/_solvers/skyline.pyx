# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""One greedy pass: fill each valley of the skyline with the best buffer that lies within it.

The skyline is the height, in each section, of what has been placed. A valley is a level piece of
it between two higher ones; one that no buffer fits is raised to the lower of those.

Fixed buffers hang overhead until the skyline reaches them, and it never passes one. A free buffer
that would run into one has to lie above it, so it is set aside until that one has been reached.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcmp
from libcpp.algorithm cimport nth_element, sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from armalloc.planning._solvers.priorities cimport prioritise
from armalloc.planning._solvers.problem cimport Buffer, Problem, align_up, random_below


cdef struct Node:
    # The points under a node of a tree: their best (least) rank, and their bounding box.
    int32_t rank, min_lo, max_lo, min_hi, max_hi


cdef struct Tree:
    # A k-d tree over points (lo, hi), each of which is either absent or has a rank.
    vector[Node] nodes  # node k has the children 2k and 2k + 1; the second half are leaves
    vector[int32_t] leaf_of


cdef struct Segment:
    int64_t height
    int32_t lo, hi


cdef enum:
    NO_RANK = 0x7FFFFFFF
    # How often, for each buffer placed, one may be set aside. Without a limit, every large buffer
    # could be tried below every fixed one, which is quadratic.
    TRIES = 8

cdef Node EMPTY = Node(NO_RANK, INT32_MAX, 0, INT32_MAX, 0)
cdef int32_t SIGNAL_INTERVAL = 1 << 15  # buffers placed between two looks for Ctrl-C

ctypedef pair[int64_t, int32_t] Point  # both coordinates in one key, and the point's index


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


cdef int plant(Tree& tree, vector[Point]& points) except -1 nogil:
    """Make a tree in which all these points are absent."""
    cdef size_t i, leaves = 1
    while leaves < points.size():
        leaves *= 2
    arrange(points, 0, leaves)
    tree.leaf_of.resize(points.size())
    for i in range(points.size()):
        tree.leaf_of[points[i].second] = leaves + i
    tree.nodes.assign(2 * leaves, EMPTY)
    return 0


cdef inline void set_leaf(Tree& tree, int32_t point, Node leaf) noexcept nogil:
    cdef size_t node = tree.leaf_of[point]
    cdef Node* nodes = tree.nodes.data()
    nodes[node] = leaf
    while node > 1 and join(nodes, node // 2):
        node //= 2


cdef inline Node ranked(int32_t rank, int32_t lo, int32_t hi) noexcept nogil:
    return Node(rank, lo, lo, hi, hi)


@cython.final
cdef class Skyline:
    """Greedy passes over one problem, each near n log n. One thread at a time may use it."""

    cdef Problem problem
    cdef vector[int32_t] order  # of the last pass; a buffer's rank is its place in this
    cdef vector[int64_t] offsets
    cdef Tree waiting           # the free buffers that are neither placed nor set aside

    cdef vector[pair[int64_t, int32_t]] fixed  # the fixed buffers, each after its offset, sorted
    cdef Tree overhead  # those not yet reached; both point and rank are the index in `fixed`
    # For each fixed buffer, a linked list of the ranks that were set aside for it.
    cdef vector[int32_t] first_aside, next_aside

    def __cinit__(self, Problem problem not None):
        self.problem = problem
        cdef size_t i, count = problem.buffers.size()
        cdef const Buffer* buffer
        cdef vector[Point] points
        with nogil:
            self.offsets.resize(count)
            points.reserve(count)
            for i in range(count):
                buffer = &problem.buffers[i]
                points.push_back(Point(<int64_t>buffer.lo << 32 | buffer.hi, i))
                if buffer.fixed:
                    self.fixed.push_back(pair[int64_t, int32_t](buffer.floor, i))
            plant(self.waiting, points)

            sort(self.fixed.begin(), self.fixed.end())
            points.clear()
            for i in range(self.fixed.size()):
                buffer = &problem.buffers[self.fixed[i].second]
                points.push_back(Point(<int64_t>buffer.hi << 32 | buffer.lo, i))
            plant(self.overhead, points)
            self.next_aside.resize(count if problem.fixed else 0)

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
        cdef vector[pair[int64_t, int32_t]] places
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
                places.push_back(pair[int64_t, int32_t](rank * (100 - ahead), i))
            sort(places.begin(), places.end())
            for rank in range(<int32_t>places.size()):
                self.order[rank] = places[rank].second
            self.fill()

    cdef inline int64_t top(self, int32_t i) noexcept nogil:
        return self.offsets[i] + self.problem.buffers[i].size + self.problem.buffers[i].tail

    cdef int64_t start_pass(self) except -1 nogil:
        """Put every buffer in its tree, and return the lowest floor."""
        cdef const Buffer* buffer
        cdef int64_t floor = INT64_MAX
        cdef int32_t rank
        cdef size_t node
        for rank in range(<int32_t>self.order.size()):
            buffer = &self.problem.buffers[self.order[rank]]
            floor = min(floor, buffer.floor)
            if not buffer.fixed:
                node = self.waiting.leaf_of[self.order[rank]]
                self.waiting.nodes[node] = ranked(rank, buffer.lo, buffer.hi)
        for node in reversed(range(1, self.waiting.nodes.size() // 2)):
            join(self.waiting.nodes.data(), node)
        for rank in range(<int32_t>self.fixed.size()):
            buffer = &self.problem.buffers[self.fixed[rank].second]
            set_leaf(self.overhead, rank, ranked(rank, buffer.hi, buffer.lo))
        self.first_aside.assign(self.fixed.size(), NO_RANK)
        return floor

    cdef inline int32_t lowest_overhead(self, int32_t lo, int32_t hi) noexcept nogil:
        """The rank of the lowest fixed buffer that meets [lo, hi) and is not yet reached.

        Its point is (hi, lo), so that "ends after lo and starts before hi" reads as "within".
        """
        if self.fixed.empty():
            return NO_RANK
        return best_within(self.overhead.nodes.data(), 1, lo + 1, hi - 1, NO_RANK)

    cdef inline int64_t underside(self, int32_t overhead) noexcept nogil:
        return INT64_MAX if overhead == NO_RANK else self.fixed[overhead].first

    cdef int32_t reach(self, int32_t overhead) noexcept nogil:
        """Take a fixed buffer from overhead, and bring back those that were set aside for it."""
        cdef const Buffer* buffer
        cdef int32_t rank = self.first_aside[overhead]
        set_leaf(self.overhead, overhead, EMPTY)
        while rank != NO_RANK:
            buffer = &self.problem.buffers[self.order[rank]]
            set_leaf(self.waiting, self.order[rank], ranked(rank, buffer.lo, buffer.hi))
            rank = self.next_aside[rank]
        return self.fixed[overhead].second

    cdef inline int32_t take_best(
        self, Segment valley, int64_t ceiling, int64_t* tries
    ) noexcept nogil:
        """Take the best free buffer that fits a valley, or return -1.

        `ceiling` is the underside of the lowest fixed buffer over the valley.
        """
        cdef const Buffer* buffer
        cdef int64_t top
        cdef int32_t rank, overhead
        while tries[0] or ceiling == INT64_MAX:
            rank = best_within(self.waiting.nodes.data(), 1, valley.lo, valley.hi, NO_RANK)
            if rank == NO_RANK:
                break
            set_leaf(self.waiting, self.order[rank], EMPTY)
            buffer = &self.problem.buffers[self.order[rank]]
            top = landing(buffer, valley.height) + buffer.size
            overhead = NO_RANK if top <= ceiling else self.lowest_overhead(buffer.lo, buffer.hi)
            if top <= self.underside(overhead):
                return self.order[rank]
            self.next_aside[rank], self.first_aside[overhead] = self.first_aside[overhead], rank
            tries[0] -= 1
        return -1

    cdef int fill(self) except -1 nogil:
        """Place every buffer, preferring those that come early in the order."""
        if self.order.empty():
            return 0
        # Valleys do not affect each other, so the leftmost will do as well as the lowest. The
        # skyline is `left`, `here` and `right` reversed, between two walls; `left` only descends.
        cdef vector[Segment] left, right
        left.push_back(Segment(INT64_MAX, 0, 0))
        right.push_back(Segment(INT64_MAX, 0, 0))
        cdef Segment here = Segment(self.start_pass(), 0, self.problem.load.size())
        cdef const Buffer* buffer
        cdef int32_t i, overhead, unplaced = self.order.size()
        cdef int64_t ceiling, tries = TRIES
        while unplaced:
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
                overhead = self.lowest_overhead(here.lo, here.hi)
                ceiling = self.underside(overhead)
                if ceiling == here.height:  # it lies within the valley, whose sides are higher
                    i = self.reach(overhead)
                else:
                    i = self.take_best(here, ceiling, &tries)
                if i < 0:
                    here.height = min(left.back().height, right.back().height, ceiling)
                    continue
                buffer = &self.problem.buffers[i]
                self.offsets[i] = landing(buffer, here.height)
                if here.lo < buffer.lo:
                    left.push_back(Segment(here.height, here.lo, buffer.lo))
                if buffer.hi < here.hi:
                    right.push_back(Segment(here.height, buffer.hi, here.hi))
                here = Segment(self.offsets[i] + buffer.size, buffer.lo, buffer.hi)
                tries += TRIES
                unplaced -= 1
                if unplaced % SIGNAL_INTERVAL == SIGNAL_INTERVAL - 1:
                    with gil:
                        PyErr_CheckSignals()
        return self.problem.offer(self.offsets)


cdef inline int64_t landing(const Buffer* buffer, int64_t height) noexcept nogil:
    return align_up(max(height, buffer.floor), buffer.alignment)


cdef inline Segment pop(vector[Segment]& segments) noexcept nogil:
    cdef Segment last = segments.back()
    segments.pop_back()
    return last
