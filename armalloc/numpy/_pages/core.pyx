# cython: cdivision=True
"""The core of a pool whose memory is the process's own pages, and the check of its metadata."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memset

from armalloc._dropin.bins cimport check_bins, first_from, next_larger
from armalloc._dropin.block cimport CLAIMED, HOLE, VACANT, Block, end_of, round_down, round_up
from armalloc._dropin.core cimport HeapWalk, Core, Zeros, require
from armalloc._native.pages cimport discard_pages
from armalloc._native.spinlock cimport lock, unlock
from armalloc.numpy._pages.heap cimport (
    ALWAYS_FRESH,
    PageHeap,
    ask_for_huge_pages,
    pages_fit,
    pages_give,
    pages_grow,
    pages_reshape,
    pages_setup,
    pages_trim,
    taken_bytes,
)
from armalloc.numpy._pages.holdings cimport Holdings, owns, owns_hole, whole_page_bytes
from armalloc.numpy._pages.space cimport space


@cython.final
@cython.no_gc_clear
cdef class PageCore(Core):
    cdef PageHeap heap
    cdef uint64_t taken_blocks

    def __cinit__(
        self,
        uint64_t limit,
        uint64_t max_idle,
        bint debug,
        uint64_t alignment,  # up to a page
        bint huge,
        bint strict,
    ):
        self.setup(limit, max_idle, debug)
        self.alignment = max(self.alignment, alignment)
        self.mutex, space.strict = space.mutex, strict
        pages_setup(&self.heap, self.alignment, limit, max_idle, huge)

    def __dealloc__(self):
        if self.heap.unit:
            lock(self.mutex)
            self.forget_plan()
            pages_trim(&self.heap)
            disown_holes(&self.heap.own)
            unlock(self.mutex)

    cdef Block* fit(self, uint64_t size, bint exact) noexcept nogil:
        cdef Block* block = pages_fit(&self.heap, size)
        self.taken_blocks += block != NULL
        return block

    cdef Block* grow(self, uint64_t size, bint exact) except? NULL nogil:
        cdef Block* block = pages_grow(&self.heap, size)
        self.taken_blocks += block != NULL
        self.count_growth(block)
        return block

    cdef Block* reshape(self, Block* block, uint64_t size) noexcept nogil:
        block = pages_reshape(&self.heap, block, size)
        self.count_growth(block)
        return block

    cdef void count_growth(self, Block* block) noexcept nogil:
        self.counters.growths += block != NULL and self.heap.refills > self.counters.driver_calls
        self.counters.driver_calls = self.heap.refills
        self.counters.peak_managed_bytes = max(self.counters.peak_managed_bytes, self.held_bytes())

    cdef void put_back(self, Block* block) noexcept nogil:
        self.taken_blocks -= 1
        pages_give(&self.heap, block)

    cdef Zeros known_zeros(self, Block* block) noexcept nogil:
        return Zeros(self.heap.zeros_start, self.heap.zeros_end)

    cdef void clear(self, Block* block, Zeros zeros) noexcept nogil:
        cdef uint64_t start = block.offset, end = start + block.requested
        cdef Zeros pages = Zeros(round_up(start, space.page), round_down(end, space.page))
        if end - start >= ALWAYS_FRESH:
            if discard_pages(<void*>pages.start, pages.end - pages.start):
                zeros = pages
                ask_for_huge_pages(&self.heap, block)
        zeros.start = min(max(zeros.start, start), end)
        zeros.end = min(max(zeros.end, zeros.start), end)
        clear_dirty_pages(start, zeros.start)
        clear_dirty_pages(zeros.end, end)

    cdef void shrink(self) noexcept nogil:
        self.heap.max_idle = self.max_idle
        pages_trim(&self.heap)

    cdef uint64_t held_bytes(self) noexcept nogil:
        return min(self.heap.own.held, self.limit)  # which may end within the last page

    cdef void walk(self, HeapWalk* found) noexcept nogil:
        cdef Holdings* own = &self.heap.own
        found.taken_blocks, found.regions = self.taken_blocks, own.ranges
        require(found, taken_bytes(&self.heap) <= self.limit, "the limit is passed")
        require(found, own.held % space.page == 0, "part of a page is held")
        require(found, (own.held == 0) == (own.ranges == 0), "ranges are miscounted")
        require(found, check_bins(&own.holes, HOLE), "the bins of holes are broken")
        require(found, check_bins(&space.vacancies, VACANT), "the bins of vacancies are broken")
        if space.top != NULL:
            require(found, end_of(space.top) == space.frontier, "the frontier is detached")
        if found.fault == NULL:
            walk_holes(&self.heap, found)


cdef void clear_dirty_pages(uint64_t start, uint64_t end) noexcept nogil:
    """Write zeros only where there are none, since a read makes no untouched page resident."""
    cdef uint64_t stop, dirty_from = start
    while start < end:
        stop = min(round_down(start, space.page) + space.page, end)
        if (<char*>start)[0] == 0 and memcmp(<char*>start, <char*>start + 1, stop - start - 1) == 0:
            memset(<void*>dirty_from, 0, start - dirty_from)
            dirty_from = stop
        start = stop
    memset(<void*>dirty_from, 0, end - dirty_from)


cdef void disown_holes(Holdings* own) noexcept nogil:
    """Holes that the system refused to take back must not pass for those of a later pool."""
    cdef Block* hole = first_from(&own.holes, 0)
    while hole != NULL:
        hole.owner, hole = NULL, next_larger(&own.holes, hole)


cdef void walk_holes(PageHeap* heap, HeapWalk* found) noexcept nogil:
    """Check each hole, and the pool's taken blocks from there to the next."""
    cdef Holdings* own = &heap.own
    cdef uint64_t idle = 0, listed = 0
    cdef Block* hole = first_from(&own.holes, 0)
    while hole != NULL:
        require(found, owns(own, hole) and not hole.huge, "a hole is marked wrongly")
        require(found, (hole.offset | hole.size) % heap.unit == 0, "a misaligned block")
        require(found, not owns_hole(own, hole.above), "two holes touch")
        require(found, hole.below == NULL or hole.below.above == hole, "a broken chain")
        walk_upwards(own, hole, found)
        found.idle_blocks += 1
        found.largest_hole = max(found.largest_hole, hole.size)
        idle += whole_page_bytes(hole)
        hole = next_larger(&own.holes, hole)
    hole = own.oldest
    while hole != NULL and listed <= idle:
        listed, hole = listed + whole_page_bytes(hole), hole.newer
    require(found, idle == own.idle == listed, "idle pages are miscounted")


cdef void walk_upwards(Holdings* own, Block* block, HeapWalk* found) noexcept nogil:
    while block.above != NULL and found.fault == NULL:
        require(found, block.above.below == block, "a broken chain")
        require(found, block.size and end_of(block) == block.above.offset, "blocks overlap")
        block = block.above
        require(found, block.state != CLAIMED, "a claim was left")
        if not owns(own, block):
            require(found, block.offset % space.page == 0, "a page has two owners")
            return
        if block.state == HOLE:
            return
