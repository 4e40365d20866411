# cython: cdivision=True
"""A two-level segregated-fit heap that keeps its books outside the memory."""

from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport calloc, free

from armalloc._dropin.block cimport (
    HOLE,
    LARGE_ALIGNMENT,
    absorb_above,
    drop_node,
    end_of,
    free_nodes,
    lowest_bit,
    new_node,
    push_block,
    split_block,
    unchain,
)


cdef enum:
    SMALL_BITS = 15  # tier 0 serves requests under 32 KiB
    TIER_BITS = 3  # each later tier spans a factor of eight
    SHARED_REGION = 1 << 20  # the largest region that is made to hold several blocks
    # Of the most that was ever taken, the share that the heap tries to hold at most beyond that,
    # and to leave unused at most in its busy regions.
    BUDGET_SHARE = 6
    OVERSIZED = 3  # times a block's size
    SWAPS_PER_SIZE = 2
    MAX_SWAPS = 16


# Sizes

cdef inline int tier_of(uint64_t size) noexcept nogil:
    if size < bit(SMALL_BITS):
        return 0
    return min(1 + (level_of(size) - SMALL_BITS) // TIER_BITS, TIERS - 1)


cdef inline uint64_t unit_of(Heap* heap, int tier) noexcept nogil:
    return max(heap.granule, <uint64_t>LARGE_ALIGNMENT) if tier else heap.granule


cdef uint64_t heap_tight_size(Heap* heap, uint64_t size) noexcept nogil:
    """The smallest region that can serve a request."""
    return round_up(size, unit_of(heap, tier_of(class_size(heap, size))))


# Bins

cdef inline void file_hole(Heap* heap, Block* block) noexcept nogil:
    cdef Tier* tier = &heap.tiers[block.region.tier]
    cdef int index = bin_of(block.size)
    block.state = HOLE
    push_block(&tier.bins[index], block)
    tier.step_bits[index >> STEP_BITS] |= bit(index & STEP_MASK)
    tier.level_bits |= bit(index >> STEP_BITS)


cdef inline void unfile_hole(Heap* heap, Block* block) noexcept nogil:
    if block.next != NULL:
        block.next.previous = block.previous
    if block.previous != NULL:
        block.previous.next = block.next
        return
    cdef Tier* tier = &heap.tiers[block.region.tier]
    cdef int index = bin_of(block.size)
    tier.bins[index] = block.next
    if block.next == NULL:
        tier.step_bits[index >> STEP_BITS] &= ~bit(index & STEP_MASK)
        if tier.step_bits[index >> STEP_BITS] == 0:
            tier.level_bits &= ~bit(index >> STEP_BITS)


cdef inline Block* first_hole(Tier* tier, int index) noexcept nogil:
    """A hole of the first bin, from `index` up, that has one."""
    cdef int level = index >> STEP_BITS
    cdef uint64_t levels, steps = tier.step_bits[level] & -bit(index & STEP_MASK)
    if steps == 0:
        levels = tier.level_bits & -bit(level + 1)
        if levels == 0:
            return NULL
        level = lowest_bit(levels)
        steps = tier.step_bits[level]
    return tier.bins[level << STEP_BITS | lowest_bit(steps)]


# Blocks

cdef inline Block* occupy(Heap* heap, Block* block) noexcept nogil:
    cdef HeapRegion* region = block.region
    if region.users == 0:
        move_region(region, &heap.busy)
        heap.empty_bytes -= region.size
        heap.tiers[region.tier].empty -= region.size
    region.users += 1
    block.state = TAKEN
    heap.taken += block.size
    heap.most_taken = max(heap.most_taken, heap.taken)
    return block


cdef inline Block* carve(Heap* heap, Block* hole, uint64_t size) noexcept nogil:
    """Take the start of a hole; or all of it, if there is no memory to record the rest."""
    unfile_hole(heap, hole)
    cdef Block* rest = NULL
    if hole.size > size:
        rest = new_node(&heap.spare_nodes, hole.region, hole.offset + size)
    if rest != NULL:
        split_block(hole, rest)
        file_hole(heap, rest)
    return occupy(heap, hole)


cdef inline Block* good_hole(Heap* heap, uint64_t size) noexcept nogil:
    cdef int tier = tier_of(size), index = bin_of(size)
    cdef Block* hole = first_hole(&heap.tiers[tier], index)
    if hole == NULL and 0 < tier < TIERS - 1:
        hole = first_hole(&heap.tiers[tier + 1], index)
    return hole


cdef inline bint is_within_budget(Heap* heap, uint64_t size) noexcept nogil:
    """Whether a new region for this request may lie beside all the others."""
    cdef uint64_t peak = max(heap.most_taken, heap.taken + size)
    return heap.held + size <= peak + max(peak // BUDGET_SHARE, <uint64_t>(2 * SHARED_REGION))


cdef inline bint is_better_spared(Heap* heap, Block* hole, uint64_t size) noexcept nogil:
    """A block that pins a much larger region is what makes the heap grow at its next peak."""
    return (
        hole.size > max(OVERSIZED * size, <uint64_t>SHARED_REGION)
        and hole.region.users == 0
        and hole.size < heap.held  # a lone region is simply split
        and (heap.held - heap.empty_bytes - heap.taken + hole.size - size) * BUDGET_SHARE
        > heap.most_taken
        and (heap.swaps > 0 or is_within_budget(heap, size))
    )


cdef Block* heap_fit(Heap* heap, uint64_t size) noexcept nogil:
    """A good fit, in constant time."""
    size = class_size(heap, size)
    cdef Block* hole = good_hole(heap, size)
    return NULL if hole == NULL or is_better_spared(heap, hole, size) else carve(heap, hole, size)


cdef Block* heap_fit_tightly(Heap* heap, uint64_t size, bint any_tier) noexcept nogil:
    """A fit without rounding to a class, by a search through one bin of each tier."""
    cdef int tier, own = tier_of(class_size(heap, size))
    cdef uint64_t needed
    cdef Block* hole
    for tier in range(min(own, 1) if any_tier else own, TIERS if any_tier else own + 1):
        needed = round_up(size, unit_of(heap, tier))
        hole = heap.tiers[tier].bins[bin_of(needed)]
        while hole != NULL and hole.size < needed:
            hole = hole.next
        if hole == NULL:
            hole = first_hole(&heap.tiers[tier], bin_of(needed) + 1)
        if hole != NULL and (any_tier or not is_better_spared(heap, hole, class_size(heap, size))):
            return carve(heap, hole, needed)
    return NULL


cdef void heap_divide(Heap* heap, Block* lower, Block* upper) noexcept nogil:
    """As `Core.divide`."""
    cdef HeapRegion* region = lower.region
    if region.tier == SEALED:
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


cdef bint heap_merge(Heap* heap, Block* block) noexcept nogil:
    if block.state != TAKEN:
        return False
    cdef HeapRegion* region = block.region
    heap.taken -= block.size
    if region.tier == SEALED:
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
    return True


cdef void heap_flush(Heap* heap) noexcept nogil:
    """Merge the blocks of the quick lists."""
    cdef int granules
    for granules in range(QUICK_CLASSES):
        while heap.quick[granules] != NULL:
            heap_merge(heap, heap_take(heap, granules * heap.granule))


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


cdef Block* heap_grow(Heap* heap, HeapRegion* region, uint64_t size) noexcept nogil:
    """Add a region of at least `heap_tight_size` and serve the request from it, or return it."""
    region.tier, region.users = SEALED, 1
    append_region(region, &heap.busy)
    heap.held += region.size
    cdef Block* hole = new_node(&heap.spare_nodes, region, 0)
    if hole == NULL:
        heap_return(heap, region)
        return NULL
    size = class_size(heap, size)
    region.tier, region.first, hole.size = tier_of(size), hole, region.size
    heap.tiers[region.tier].held += region.size
    file_hole(heap, hole)
    carve(heap, hole, min(size, region.size))
    region.users = 1
    return hole


cdef void heap_seal(Heap* heap, HeapRegion* region) noexcept nogil:
    """Give up the holes of a region that has a taken block, now and to come."""
    if region.tier == SEALED:
        return
    heap_flush(heap)
    cdef Block* block = region.first
    while block != NULL:
        if block.state == HOLE:
            unfile_hole(heap, block)
            drop_node(&heap.spare_nodes, block)
        block = block.above
    heap.tiers[region.tier].held -= region.size
    region.tier, region.first = SEALED, NULL


cdef void heap_leave(Heap* heap, HeapRegion* region) noexcept nogil:
    """Count one user less."""
    region.users -= 1
    if region.users:
        return
    if region.tier == SEALED:
        heap_return(heap, region)
        return
    move_region(region, &heap.empty)
    heap.empty_bytes += region.size
    heap.tiers[region.tier].empty += region.size
    if region.worn or region.size > heap.max_empty_bytes:
        heap_return(heap, region)
    while heap.empty_bytes > heap.max_empty_bytes:
        heap_return(heap, heap.empty.next)


cdef void heap_return(Heap* heap, HeapRegion* region) noexcept nogil:
    """Hand a region back to the supplier. Unless the heap is ending, it has no users."""
    cdef Block* block = region.first
    while block != NULL:
        if block.state == HOLE:
            unfile_hole(heap, block)
        drop_node(&heap.spare_nodes, block)
        block = block.above
    if region.tier != SEALED:
        heap.tiers[region.tier].held -= region.size
        if region.users == 0:
            heap.empty_bytes -= region.size
            heap.tiers[region.tier].empty -= region.size
    heap.held -= region.size
    unlink_region(region)
    region.next = heap.returned
    heap.returned = region


cdef void heap_trim(Heap* heap) noexcept nogil:
    heap_flush(heap)
    while heap.empty_bytes:
        heap_return(heap, heap.empty.next)
    free_nodes(&heap.spare_nodes)


cdef void return_to_budget(Heap* heap, uint64_t size, uint64_t below) noexcept nogil:
    """Return empty regions of under `below` bytes, the longest empty first."""
    cdef HeapRegion* region = heap.empty.next
    while region != &heap.empty and not is_within_budget(heap, size):
        region = region.next
        if region.previous.size < below:
            heap_return(heap, region.previous)


cdef void return_replaced(Heap* heap, uint64_t size) noexcept nogil:
    """Within a tier a larger region replaces smaller ones, so a loop settles. Between tiers it need
    not, so a tier that is seen to recur keeps a modest share.
    """
    cdef uint64_t peak = max(heap.most_taken, heap.taken + size)
    cdef Tier* own = &heap.tiers[tier_of(size)]
    cdef Tier* other
    cdef bint replaced[TIERS]
    cdef int tier
    own.recurs |= own.evicted
    for tier in range(TIERS):
        other = &heap.tiers[tier]
        replaced[tier] = other == own or not (
            other.empty == 0
            or other.empty // 8 > own.held + size  # a little growth costs no large regions
            or other.recurs and other.empty <= max(peak // 5 * 2, <uint64_t>SHARED_REGION)
        )
        other.evicted |= replaced[tier] and other != own

    cdef HeapRegion* region = heap.empty.next
    while region != &heap.empty:
        region = region.next
        if replaced[region.previous.tier]:
            heap_return(heap, region.previous)


cdef void earn_swaps(Heap* heap, uint64_t size) noexcept nogil:
    """A loop grows for the same sizes again and again, so it earns no more, and settles."""
    cdef uint64_t recent
    for recent in heap.recent_growths[:RECENT_GROWTHS]:
        if recent == size:
            return
    heap.recent_growths[heap.oldest_growth] = size
    heap.oldest_growth = (heap.oldest_growth + 1) % RECENT_GROWTHS
    heap.swaps = min(heap.swaps + SWAPS_PER_SIZE, <int>MAX_SWAPS)


cdef uint64_t heap_prepare_growth(Heap* heap, uint64_t size) noexcept nogil:
    """Return the empty regions that a new one replaces, and choose its size."""
    earn_swaps(heap, size)
    size = class_size(heap, size)
    if good_hole(heap, size) == NULL:  # or else one is being spared
        return_replaced(heap, size)
    if heap.swaps > 0 and heap.empty_bytes and not is_within_budget(heap, size):
        heap.swaps -= 1
        return_to_budget(heap, size, size)
        return_to_budget(heap, size, UINT64_MAX)

    # A multiple of the request, which leaves no stub when sizes repeat.
    cdef uint64_t share = max(heap.tiers[tier_of(size)].held // 16, bit(SMALL_BITS))
    return size * max(min(share, <uint64_t>SHARED_REGION) // size, <uint64_t>1)


# The whole

cdef Heap* heap_new(uint64_t granule, uint64_t max_empty_bytes) noexcept nogil:
    cdef Heap* heap = <Heap*>calloc(1, sizeof(Heap))
    if heap != NULL:
        heap.granule = max(granule, bit(STEP_BITS))
        heap.granule_bits = level_of(heap.granule)
        heap_keep_at_most(heap, max_empty_bytes)
        heap.busy.previous = heap.busy.next = &heap.busy
        heap.empty.previous = heap.empty.next = &heap.empty
    return heap


cdef void heap_keep_at_most(Heap* heap, uint64_t max_empty_bytes) noexcept nogil:
    heap.max_empty_bytes = max_empty_bytes
    heap.quick_depth = QUICK_DEPTH if max_empty_bytes else 0


cdef void heap_delete(Heap* heap) noexcept nogil:
    free_nodes(&heap.spare_nodes)
    free(heap)
