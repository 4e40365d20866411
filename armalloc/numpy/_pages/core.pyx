# cython: cdivision=True
"""The core of a pool whose memory is the process's own pages, and the check of its books."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

from armalloc._dropin.block cimport (
    HOLE,
    TAKEN,
    VACANT,
    Block,
    State,
    end_of,
    round_down,
    round_up,
    split_block,
    unchain,
)
from armalloc._dropin.core cimport Census, Core, Zeros, require
from armalloc._native.pages cimport discard_pages
from armalloc._native.spinlock cimport lock, unlock
from armalloc.numpy._pages.bins cimport BINS, Bins, bin_of, first_from
from armalloc.numpy._pages.heap cimport (
    PageHeap,
    pages_fit,
    pages_give,
    pages_grow,
    pages_keep_at_most,
    pages_reshape,
    pages_setup,
    pages_trim,
    taken_bytes,
)
from armalloc.numpy._pages.space cimport Space


cdef enum:
    # From here up, zeros come from fresh pages, which cost nothing until they are touched.
    LAZY_ZEROS = 32 << 20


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
        pages_setup(&self.heap, self.alignment, limit, max_idle, huge, strict)
        self.spare_nodes = &self.heap.space.spare_nodes

    def __dealloc__(self):
        if self.spare_nodes != NULL:
            lock(self.mutex)
            self.forget_plan()
            pages_trim(&self.heap)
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

    cdef void divide(self, Block* lower, Block* upper) noexcept nogil:
        split_block(lower, upper)
        if self.heap.space.top == lower:
            self.heap.space.top = upper
        if lower.size:
            self.taken_blocks += 1
        else:
            unchain(self.spare_nodes, lower)

    cdef Zeros known_zeros(self, Block* block) noexcept nogil:
        if block.arena != NULL:
            return Zeros(0, 0)
        return Zeros(self.heap.zeros_start, self.heap.zeros_end)

    cdef void clear(self, Block* block, Zeros zeros) noexcept nogil:
        cdef uint64_t start = block.offset, end = start + block.requested
        cdef uint64_t page = self.heap.space.page
        cdef Zeros pages = Zeros(round_up(start, page), round_down(end, page))
        if end - start >= LAZY_ZEROS and discard_pages(<void*>pages.start, pages.end - pages.start):
            zeros = pages
        zeros.start = min(max(zeros.start, start), end)
        zeros.end = min(max(zeros.end, zeros.start), end)
        memset(<void*>start, 0, zeros.start - start)
        memset(<void*>zeros.end, 0, end - zeros.end)

    cdef void shrink(self) noexcept nogil:
        pages_keep_at_most(&self.heap, self.max_idle)
        pages_trim(&self.heap)

    cdef uint64_t held_bytes(self) noexcept nogil:
        return min(self.heap.space.held, self.limit)  # which may end within the last page

    cdef uint64_t pinned_bytes(self) noexcept nogil:
        return taken_bytes(&self.heap)

    cdef void walk(self, Census* census) noexcept nogil:
        cdef Space* space = &self.heap.space
        census.taken_blocks = self.taken_blocks
        walk_bins(&self.heap, &space.holes, HOLE, census)
        walk_bins(&self.heap, &space.vacancies, VACANT, census)
        require(census, space.held + space.vacancies.bytes == space.mapped, "addresses are lost")
        require(census, taken_bytes(&self.heap) <= self.limit, "the limit is passed")
        require(census, space.held % space.page == 0, "part of a page is held")
        if space.top != NULL:
            require(census, end_of(space.top) == space.frontier, "the frontier is detached")
        census.regions = space.chains


cdef void walk_bins(PageHeap* heap, Bins* bins, State state, Census* census) noexcept nogil:
    """Check each free block, and the taken ones from there to the next."""
    cdef uint64_t total = 0, unit = heap.unit if state == HOLE else heap.space.page
    cdef Block* block
    cdef int index
    for index in range(BINS):
        block = bins.lists[index]
        require(census, block == NULL or first_from(bins, index) == block, "a wrong bit")
        while block != NULL:
            require(census, block.state == state, "a bin lists a block of another kind")
            require(census, bin_of(block.size) == index, "a block in the wrong bin")
            require(census, block.next == NULL or block.next.previous == block, "a broken bin")
            require(census, (block.offset | block.size) % unit == 0, "a misaligned block")
            require(census, block.above == NULL or block.above.state != state, "two holes touch")
            require(census, block.below == NULL or block.below.above == block, "a broken chain")
            walk_upwards(block, census)
            if state == HOLE:
                census.idle_blocks += 1
                census.largest_hole = max(census.largest_hole, block.size)
            total += block.size
            block = block.next
    require(census, total == bins.bytes, "free bytes are miscounted")


cdef void walk_upwards(Block* block, Census* census) noexcept nogil:
    while block.above != NULL and census.fault == NULL:
        require(census, block.above.below == block, "a broken chain")
        require(census, block.size and end_of(block) == block.above.offset, "blocks overlap")
        block = block.above
        if block.state != TAKEN:
            require(census, block.state == HOLE or block.state == VACANT, "a claim was left")
            return
