# cython: cdivision=True
"""A best-fit heap in regions that cannot move, and the rule by which it takes more of them.

Within its budget, the heap just adds a region. Beyond it, the new region takes the place of all the
empty ones:

- While the program *changes*, the budget is a sixth over its peak. The new region *replaces* the
  empty ones, and is only as large as the request.
- Once it *repeats* itself, the budget is 5/16 over its peak. The new region *merges* the empty
  ones, and is as large as they were together. So regions only become fewer and larger, and a loop
  soon stops asking for any.

A program repeats itself once it has needed three replacements with no new pair of successive sizes.

With no region empty, the heap must pass its budget. If it then holds more than the larger budget,
it *shrinks* as soon as half of it is empty: one region that fills that budget takes the place of
the empty ones. It tries that only twice, since some loops do need more.
"""

from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from armalloc._dropin.block cimport (
    HOLE,
    LARGE_ALIGNMENT,
    TAKEN,
    absorb_above,
    drop_node,
    end_of,
    free_nodes,
    new_node,
    round_down,
    split_block,
    unchain,
)
from armalloc._dropin.hole_tree cimport best_fit, tree_add, tree_remove


cdef enum:
    LARGE_FROM = 32 << 10
    SMALL_REGION = 1 << 20  # the largest region for small blocks, and too small to mind pinning
    STEP_SHARE = 32  # a region is made for up to this share of the heap,
    STEP_BLOCKS = 8  # and for up to so many large blocks
    BUDGET_SHARE = 6
    LEAST_SLACK = 64 << 10  # the budget is at least so much over the peak
    # Granted by each new pair of sizes. Every one may cost a loop another pass.
    REPLACEMENTS = 3
    SHRINKS = 2
    MOST_PAIRS = 8 << FILTER_BITS  # the filter is then cleared, before 4% of new pairs look old
    OVERSIZED = 3  # an empty region of so many times a request's size is worth leaving whole


# Sizes

cdef inline int kind_of(uint64_t size) noexcept nogil:
    return SMALL if size < LARGE_FROM else LARGE


cdef inline uint64_t unit_of(Heap* heap, int kind) noexcept nogil:
    return heap.granule if kind == SMALL else max(heap.granule, <uint64_t>LARGE_ALIGNMENT)


cdef uint64_t heap_tight_size(Heap* heap, uint64_t size) noexcept nogil:
    """The smallest region that can serve a request."""
    return round_up(size, unit_of(heap, kind_of(class_size(heap, size))))


cdef inline uint64_t budget_for(Heap* heap, uint64_t size, bint repeats) noexcept nogil:
    """The most that the heap tries to hold, once it has served this request."""
    cdef uint64_t peak = max(heap.most_taken, heap.taken + size)
    return peak + max(peak // 16 * 5 if repeats else peak // BUDGET_SHARE, <uint64_t>LEAST_SLACK)


cdef inline bint is_within_budget(Heap* heap, uint64_t size) noexcept nogil:
    return heap.held + size <= budget_for(heap, size, heap.replacements == 0)


cdef inline void note_request(Heap* heap, uint64_t size) noexcept nogil:
    """Note a new pair of successive sizes. Single sizes recur even when shapes vary."""
    if size == heap.last_size:  # perhaps the same request, tried again
        return
    cdef uint64_t mixed = (heap.last_size * 0xC2B2AE3D27D4EB4FULL + size) * 0x9E3779B97F4A7C15ULL
    cdef uint64_t* word = &heap.pairs_seen[mixed >> (64 - FILTER_BITS)]
    cdef uint64_t mask = bit(mixed >> 48 & 63) | bit(mixed >> 42 & 63) | bit(mixed >> 36 & 63)
    heap.last_size = size
    if word[0] & mask == mask:
        return
    heap.replacements, heap.shrinks = REPLACEMENTS, SHRINKS
    heap.pair_count += 1
    if heap.pair_count % MOST_PAIRS == 0:
        memset(heap.pairs_seen, 0, sizeof(heap.pairs_seen))
    word[0] |= mask


cdef inline void file_hole(Heap* heap, Block* block) noexcept nogil:
    block.state = HOLE
    tree_add(&heap.holes[block.region.kind], block)


cdef inline void unfile_hole(Heap* heap, Block* block) noexcept nogil:
    tree_remove(&heap.holes[block.region.kind], block)


# Blocks

cdef inline Block* occupy(Heap* heap, Block* block) noexcept nogil:
    cdef HeapRegion* region = block.region
    if region.users == 0:
        move_region(region, &heap.busy)
        heap.empty_bytes -= region.size
    region.users += 1
    block.state = TAKEN
    heap.taken += block.size
    heap.most_taken = max(heap.most_taken, heap.taken)
    return block


cdef inline Block* carve(Heap* heap, Block* hole, uint64_t size) noexcept nogil:
    """Take part of a hole; or all of it, if there is no memory to record the rest."""
    unfile_hole(heap, hole)
    # A block at the end of a region leaves one hole, not two, when the block before it is freed.
    # So more loops fit in a merged region.
    cdef bint at_end = heap.replacements == 0 and hole.above == NULL and hole.below != NULL
    cdef uint64_t boundary = end_of(hole) - size if at_end else hole.offset + size
    cdef Block* upper = NULL
    if hole.size > size:
        upper = new_node(&heap.spare_nodes, hole.region, boundary)
    if upper == NULL:
        return occupy(heap, hole)
    split_block(hole, upper)
    file_hole(heap, hole if at_end else upper)
    return occupy(heap, upper if at_end else hole)


cdef inline bint is_better_spared(Heap* heap, Block* hole, uint64_t size) noexcept nogil:
    """Whether to leave an empty region whole, and make one for the request.

    A block that pins a much larger region makes the heap grow at its next peak. But a program that
    repeats itself must make do with what it has, once the budget is spent.
    """
    if hole.region.users or hole.size <= max(OVERSIZED * size, <uint64_t>SMALL_REGION):
        return False
    cdef uint64_t pinned_idle = heap.held - heap.empty_bytes - heap.taken + hole.size - size
    if pinned_idle * BUDGET_SHARE <= heap.most_taken:
        return False
    return heap.replacements > 0 or is_within_budget(heap, size)


cdef Block* heap_fit(Heap* heap, uint64_t size) noexcept nogil:
    size = class_size(heap, size)
    note_request(heap, size)
    cdef Block* hole = best_fit(&heap.holes[kind_of(size)], size)
    if hole != NULL:
        return NULL if is_better_spared(heap, hole, size) else carve(heap, hole, size)
    if kind_of(size) == LARGE or heap.replacements or is_within_budget(heap, size):
        return NULL
    # A loop that has spent its budget cannot keep its small and its large blocks apart.
    size = round_up(size, unit_of(heap, LARGE))
    hole = best_fit(&heap.holes[<int>LARGE], size)
    return NULL if hole == NULL else carve(heap, hole, size)


cdef Block* heap_fit_tightly(Heap* heap, uint64_t size, bint anywhere) noexcept nogil:
    """A fit without rounding to a size class; with `anywhere`, even one that pins a region."""
    cdef int kind, own = kind_of(class_size(heap, size))
    cdef uint64_t needed
    cdef Block* hole
    for kind in range(own, DRAINING if anywhere else own + 1):
        needed = round_up(size, unit_of(heap, kind))
        hole = best_fit(&heap.holes[kind], needed)
        if hole != NULL and (anywhere or not is_better_spared(heap, hole, class_size(heap, size))):
            return carve(heap, hole, needed)
    return NULL


cdef void heap_divide(Heap* heap, Block* lower, Block* upper) noexcept nogil:
    """As `Core.divide`."""
    cdef HeapRegion* region = lower.region
    if region.kind == DRAINING:
        upper.size = end_of(lower) - upper.offset
        upper.state, lower.size = TAKEN, lower.size - upper.size
        lower.below = lower.above = NULL
    else:
        split_block(lower, upper)
    if lower.size:
        region.users += 1
        return
    if region.first == lower:
        region.first = upper
    unchain(&heap.spare_nodes, lower)


cdef void heap_give(Heap* heap, Block* block) noexcept nogil:
    cdef HeapRegion* region = block.region
    heap.taken -= block.size
    if region.kind == DRAINING:
        drop_node(&heap.spare_nodes, block)
    else:
        if block.above != NULL and block.above.state == HOLE:
            unfile_hole(heap, block.above)
            absorb_above(&heap.spare_nodes, block)
        if block.below != NULL and block.below.state == HOLE:
            block = block.below
            unfile_hole(heap, block)
            absorb_above(&heap.spare_nodes, block)
        file_hole(heap, block)
    heap_leave(heap, region)


# Regions

cdef inline void unlink_region(HeapRegion* region) noexcept nogil:
    region.previous.next = region.next
    region.next.previous = region.previous


cdef inline void append_region(HeapRegion* region, HeapRegion* ring) noexcept nogil:
    region.previous, region.next = ring.previous, ring
    ring.previous.next = region
    ring.previous = region


cdef inline void move_region(HeapRegion* region, HeapRegion* ring) noexcept nogil:
    unlink_region(region)
    append_region(region, ring)


cdef inline void set_kind(Heap* heap, HeapRegion* region, int kind) noexcept nogil:
    heap.held_by_kind[region.kind] -= region.size
    heap.held_by_kind[kind] += region.size
    region.kind = kind


cdef Block* heap_grow(Heap* heap, HeapRegion* region, uint64_t size) noexcept nogil:
    """Add a region of at least `heap_tight_size` and serve the request from it, or return it."""
    region.kind, region.users, region.serial = DRAINING, 1, heap.regions_made
    heap.regions_made += 1
    append_region(region, &heap.busy)
    heap.held += region.size
    heap.held_by_kind[region.kind] += region.size
    cdef Block* hole = new_node(&heap.spare_nodes, region, 0)
    if hole == NULL:
        heap_return(heap, region)
        return NULL
    size = class_size(heap, size)
    set_kind(heap, region, LARGE if region.size > SMALL_REGION else kind_of(size))
    region.first, hole.size = hole, region.size
    file_hole(heap, hole)
    carve(heap, hole, min(round_up(size, unit_of(heap, region.kind)), region.size))
    region.users = 1
    return hole


cdef void heap_drain(Heap* heap, HeapRegion* region) noexcept nogil:
    """Stop allocating from a region that has a taken block."""
    if region.kind == DRAINING:
        return
    cdef Block* block = region.first
    while block != NULL:
        if block.state == HOLE:
            unfile_hole(heap, block)
            drop_node(&heap.spare_nodes, block)
        block = block.above
    set_kind(heap, region, DRAINING)
    region.first = NULL


cdef void heap_leave(Heap* heap, HeapRegion* region) noexcept nogil:
    """Count one user less."""
    region.users -= 1
    if region.users:
        return
    if region.kind == DRAINING:
        heap_return(heap, region)
        return
    move_region(region, &heap.empty)
    heap.empty_bytes += region.size
    if region.retired or region.size > heap.max_empty_bytes:
        heap_return(heap, region)
    while heap.empty_bytes > heap.max_empty_bytes:
        heap_return(heap, heap.empty.next)
    if heap.shrinks and 2 * heap.empty_bytes >= heap.held > budget_for(heap, 0, True):
        heap.shrinks, heap.is_shrinking = heap.shrinks - 1, True
        return_empty_regions(heap, UINT64_MAX)


cdef void heap_return(Heap* heap, HeapRegion* region) noexcept nogil:
    """Queue a region for the core to close. Unless the heap is ending, it has no users."""
    cdef Block* block = region.first
    while block != NULL:
        if block.state == HOLE:
            unfile_hole(heap, block)
        drop_node(&heap.spare_nodes, block)
        block = block.above
    if region.kind != DRAINING and region.users == 0:
        heap.empty_bytes -= region.size
    heap.held_by_kind[region.kind] -= region.size
    heap.held -= region.size
    unlink_region(region)
    region.next = heap.returned
    heap.returned = region


cdef uint64_t return_empty_regions(Heap* heap, uint64_t at_most) noexcept nogil:
    """Return as many as come to `at_most` bytes together, and give their bytes."""
    cdef uint64_t returned = 0
    cdef HeapRegion* region = heap.empty.next
    while region != &heap.empty:
        region = region.next
        if region.previous.size <= at_most - returned:
            returned += region.previous.size
            heap_return(heap, region.previous)
    return returned


cdef void heap_trim(Heap* heap) noexcept nogil:
    return_empty_regions(heap, UINT64_MAX)
    heap.is_shrinking = False
    free_nodes(&heap.spare_nodes)


cdef uint64_t size_for_several(Heap* heap, uint64_t size) noexcept nogil:
    """A large heap grows in larger steps. A multiple of the request leaves no stub behind."""
    cdef uint64_t step = max(heap.held_by_kind[kind_of(size)] // STEP_SHARE, <uint64_t>LARGE_FROM)
    step = min(step, <uint64_t>SMALL_REGION if kind_of(size) == SMALL else STEP_BLOCKS * size)
    return size * max(step // size, <uint64_t>1)


cdef uint64_t heap_prepare_growth(
    Heap* heap, uint64_t size, uint64_t limit, uint64_t largest
) noexcept nogil:
    """Return the empty regions whose place a new one takes, and choose its size."""
    size = class_size(heap, size)
    largest = min(largest, heap.max_empty_bytes)  # a larger region would not be kept
    cdef uint64_t budget = min(budget_for(heap, size, heap.replacements == 0), limit)
    cdef uint64_t total = 0  # that the heap should hold with the new region
    cdef uint64_t least = size_for_several(heap, size)
    if heap.is_shrinking and kind_of(size) == LARGE:
        heap.is_shrinking = False
        total = min(budget_for(heap, size, True), limit)
    elif heap.held + size <= budget or heap.empty_bytes == 0:
        return least
    elif heap.replacements:
        heap.replacements -= 1
        return_empty_regions(heap, UINT64_MAX)
    else:
        total = max(heap.held, budget)
        return_empty_regions(heap, largest)
    total = min(total - min(heap.held, total), largest)
    return max(least, round_down(total, unit_of(heap, LARGE)))


# The whole

cdef Heap* heap_new(uint64_t granule, uint64_t max_empty_bytes) noexcept nogil:
    cdef Heap* heap = <Heap*>calloc(1, sizeof(Heap))
    if heap != NULL:
        heap.granule = max(granule, bit(CLASS_BITS))
        heap.max_empty_bytes = max_empty_bytes
        heap.busy.previous = heap.busy.next = &heap.busy
        heap.empty.previous = heap.empty.next = &heap.empty
    return heap


cdef void heap_delete(Heap* heap) noexcept nogil:
    free_nodes(&heap.spare_nodes)
    free(heap)
