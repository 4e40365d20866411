# cython: cdivision=True
"""A best-fit heap that owns its addresses. When no hole fits, idle pages move to the new block."""

from libc.stdint cimport SIZE_MAX, int64_t
from libc.string cimport memcpy

from armalloc._dropin.block cimport (
    CLAIMED,
    HOLE,
    TAKEN,
    VACANT,
    end_of,
    free_nodes,
    round_down,
    round_up,
)
from armalloc._native.pages cimport (
    HUGE_FROM,
    MOVED,
    STAYED,
    TARGET_LOST,
    Move,
    advise_huge_pages,
    can_move_pages,
    discard_pages,
    is_one_mapping,
    move_pages,
    page_size,
    remap_pages,
)
from armalloc.numpy._pages.bins cimport (
    BIN_SEARCH,
    BINS,
    bin_of,
    first_below,
    first_from,
    good_fit,
    next_larger,
    next_smaller,
)
from armalloc.numpy._pages.space cimport (
    GRANULE,
    cut_out,
    drop_frontier,
    extend,
    isolate,
    join_above,
    map_more,
    mappings_to_spare,
    new_chain,
    release,
    settle,
    split_at,
    stock_nodes,
    unmap_vacancies,
)


cdef enum:
    SEARCH = 32  # blocks to look at, in any search that a large heap would make long
    # The heap grows freely up to 1/32 over the most that was taken, so that a loop settles. Then
    # it moves granules. From 1/10 over, it gives back even single pages, which breaks up huge ones.
    MOVE_SHARE = 32
    RELEASE_SHARE = 10
    RELEASE_MARGIN = 3 << 20
    WHOLE_PAGES_FROM = 16 << 20  # so large a block ends on a page, so that it can be remapped
    COPIED_BELOW = 1 << 20  # a smaller block that must move is copied, if there is room for both
    ROOMY = 16 << 20  # a lower limit, on the bytes held or idle, is too fine for granules


cdef void pages_setup(
    PageHeap* heap, uint64_t unit, uint64_t limit, uint64_t max_idle, bint huge, bint strict
) noexcept nogil:
    heap.space.page, heap.space.strict = page_size(), strict
    # With larger pages a huge one is 32 MiB or more, which would be resident but not counted.
    heap.space.huge = huge and page_size() * (page_size() // 8) == GRANULE
    heap.unit, heap.limit, heap.moves = unit, limit, can_move_pages()
    pages_keep_at_most(heap, max_idle)


cdef void pages_keep_at_most(PageHeap* heap, uint64_t max_idle) noexcept nogil:
    heap.max_idle = max_idle
    heap.space.reserves = min(heap.limit, max_idle) >= ROOMY


cdef inline uint64_t most_held(PageHeap* heap) noexcept nogil:
    return round_up(heap.limit, heap.space.page)


cdef inline uint64_t rounded(PageHeap* heap, uint64_t size) noexcept nogil:
    size = round_up(size, heap.unit)
    if size >= WHOLE_PAGES_FROM and round_up(size, heap.space.page) <= heap.limit:
        return round_up(size, heap.space.page)
    return size


cdef inline bint is_free(Block* block) noexcept nogil:
    return block != NULL and (block.state == HOLE or block.state == VACANT)


cdef inline bint may_move(PageHeap* heap) noexcept nogil:
    # A frugal heap keeps each block in one mapping, as `remap` needs.
    return heap.moves and not heap.space.frugal


# The steady path

cdef inline Block* carve(PageHeap* heap, uint64_t size, size_t search) noexcept nogil:
    cdef Block* hole = good_fit(&heap.space.holes, size, search)
    if hole == NULL or taken_bytes(heap) + size > heap.limit:
        return NULL
    if heap.space.spare_nodes == NULL and not stock_nodes(&heap.space):
        return NULL
    hole = isolate(&heap.space, hole, hole.offset, hole.offset + size)
    heap.peak_taken = max(heap.peak_taken, taken_bytes(heap))
    heap.zeros_start = heap.zeros_end = 0
    return hole


cdef Block* pages_fit(PageHeap* heap, uint64_t size) noexcept nogil:
    return carve(heap, rounded(heap, size), BIN_SEARCH)


cdef void pages_give(PageHeap* heap, Block* block) noexcept nogil:
    block = settle(&heap.space, block, HOLE)
    if heap.space.holes.bytes <= heap.max_idle:
        return
    # The heap kept to its bound until now, so this hole can pay for the excess.
    cdef uint64_t excess = min(heap.space.holes.bytes - heap.max_idle, block.size)
    cdef uint64_t start = round_down(end_of(block) - excess - heap.space.page, GRANULE)
    release(&heap.space, block, max(start, block.offset), end_of(block), True)


# Giving back

cdef void release_down_to(PageHeap* heap, uint64_t held, size_t search) noexcept nogil:
    """Release the ends of the largest holes."""
    cdef Space* space = &heap.space
    cdef Block* following = first_below(&space.holes, BINS)
    cdef Block* hole
    cdef uint64_t start, before
    while space.held > held and following != NULL and following.size >= space.page and search:
        hole, following = following, next_smaller(&space.holes, following)
        before, start = space.held, hole.offset
        if space.held - held + GRANULE < hole.size:
            start = end_of(hole) - (space.held - held) - space.page
            start = max(round_down(start, GRANULE), hole.offset)
        release(space, hole, start, end_of(hole), False)
        search -= space.held == before


cdef void pages_trim(PageHeap* heap) noexcept nogil:
    release_down_to(heap, 0, SIZE_MAX)
    drop_frontier(&heap.space)
    unmap_vacancies(&heap.space)
    free_nodes(&heap.space.spare_nodes)
    heap.peak_taken = taken_bytes(heap)


# Growth

cdef struct Run:  # free blocks side by side
    Block* first
    uint64_t length
    uint64_t vacant  # bytes of `length`
    bint at_frontier  # it is too short, but can be extended


cdef Run run_from(Space* space, Block* first, uint64_t size) noexcept nogil:
    """Up to `size` bytes. Some of a longer run may be left out."""
    cdef Run run = Run(first, 0, 0, False)
    cdef Block* block = first
    cdef uint64_t part
    cdef int seen = 0
    while run.length < size and is_free(block) and seen < 4 * SEARCH:
        part = min(block.size, size - run.length)
        run.length += part
        run.vacant += part if block.state == VACANT else 0
        run.at_frontier = block == space.top and run.length < size
        block, seen = block.above, seen + 1
    return run


cdef Block* start_of_run(Block* block) noexcept nogil:
    cdef int seen = 0
    while is_free(block.below) and seen < SEARCH:
        block, seen = block.below, seen + 1
    return block


cdef Block* find_run(PageHeap* heap, uint64_t size) noexcept nogil:
    """The first block of the run that lacks the fewest pages, mapping more if need be."""
    cdef Space* space = &heap.space
    cdef Run run, best = Run(NULL, 0, SIZE_MAX, False)
    cdef Block* vacancy = first_below(&space.vacancies, BINS)
    cdef Block* first
    cdef int seen = 0
    while vacancy != NULL and seen < SEARCH:
        first = vacancy.below if is_free(vacancy.below) else vacancy
        run = run_from(space, first, size)
        if run.length == size and run.vacant <= best.vacant:
            best = run
        vacancy, seen = next_smaller(&space.vacancies, vacancy), seen + 1
    if is_free(space.top):
        run = run_from(space, start_of_run(space.top), size)
        if run.at_frontier and run.vacant + size - run.length < best.vacant:
            if extend(space, size - run.length) != NULL:
                return run.first
    return best.first if best.first != NULL else map_more(space, size)


cdef uint64_t fill_by_moving(
    PageHeap* heap, uint64_t start, uint64_t end, uint64_t held
) noexcept nogil:
    """Move idle granules to claimed addresses, until the heap holds no more than `held`.

    Returns the address of a granule that was lost, or 0.
    """
    cdef Space* space = &heap.space
    cdef uint64_t source, target = round_up(start, GRANULE)
    cdef Block* hole = first_from(&space.holes, bin_of(GRANULE))
    cdef Move outcome
    cdef int seen = 0
    while hole != NULL and space.held > held and target + GRANULE <= end and seen < SEARCH:
        source = round_down(end_of(hole), GRANULE) - GRANULE
        if source < hole.offset or hole.borrowed:
            hole, seen = next_larger(&space.holes, hole), seen + 1
            continue
        if not (may_move(heap) and mappings_to_spare() and stock_nodes(space)):
            break
        # One at a time, since older kernels move only within one mapping.
        outcome = move_pages(<void*>source, <void*>target, GRANULE)
        if outcome != MOVED:
            heap.moves = False
            return target if outcome == TARGET_LOST else 0
        settle(space, isolate(space, hole, source, source + GRANULE), VACANT)
        space.held -= GRANULE
        target += GRANULE
        if heap.zeros_start < target <= heap.zeros_end:
            heap.zeros_start = target
        hole, seen = first_from(&space.holes, bin_of(GRANULE)), 0
    return 0


cdef void discard(Space* space, Block* block) noexcept nogil:
    cdef uint64_t start = block.offset, end = end_of(block)
    block = settle(space, block, HOLE)
    start = max(round_down(start, space.page), block.offset)
    release(space, block, start, min(round_up(end, space.page), end_of(block)), False)


cdef void abandon(Space* space, Block* block, uint64_t lost) noexcept nogil:
    """Give up a block that was never used, and forget its `lost` granule, if that is not 0."""
    if lost == 0:
        discard(space, block)
        return
    cdef Block* above = NULL
    cdef Block* below = NULL
    if lost + GRANULE < end_of(block):
        above = split_at(space, block, lost + GRANULE)
    if lost > block.offset:
        below, block = block, split_at(space, block, lost)
    space.held -= GRANULE
    cut_out(space, block)
    if above != NULL:
        discard(space, above)
    if below != NULL:
        discard(space, below)


cdef Block* isolate_run(
    PageHeap* heap, Block* piece, uint64_t start, uint64_t end, uint64_t edge
) noexcept nogil:
    """Take the pieces of a run, and count them as held. Vacant ends are rounded out to `edge`."""
    cdef Block* first = NULL
    cdef uint64_t reached = start
    while end_of(piece) <= start:
        piece = piece.above
    if piece.state == VACANT:
        start = round_down(start, edge)
    heap.zeros_start = heap.zeros_end = 0
    while reached < end:
        reached = end if piece.state == HOLE else round_up(end, edge)
        piece = isolate(&heap.space, piece, start, reached)
        if first == NULL:
            first = piece
        if piece.state == CLAIMED:
            heap.space.held += piece.size
            if piece.size > heap.zeros_end - heap.zeros_start:
                heap.zeros_start, heap.zeros_end = piece.offset, end_of(piece)
        reached, piece = end_of(piece), piece.above
    return first


cdef Block* claim(
    PageHeap* heap, Block* run, uint64_t start, uint64_t end, uint64_t incoming
) noexcept nogil:
    """Take the addresses from `start` to `end` of a run, and find pages for them.

    The caller is about to move `incoming` bytes of taken pages to their start.
    """
    cdef Space* space = &heap.space
    if not stock_nodes(space):
        return NULL
    cdef uint64_t before = space.held, edge = space.page, lost = 0
    cdef uint64_t taken = taken_bytes(heap) + (end - start) - incoming
    cdef uint64_t peak = max(taken, heap.peak_taken)
    # Touching any of a granule may bring a huge page, so the heap counts all of it.
    if space.huge and space.frontier_end and taken + 2 * GRANULE <= heap.limit:
        edge = GRANULE

    cdef uint64_t comfortable = min(peak + peak // MOVE_SHARE, taken + heap.max_idle // 2)
    comfortable = min(comfortable, most_held(heap)) + incoming
    cdef Block* block = isolate_run(heap, run, start, end, edge)
    cdef Block* piece = block
    while True:
        if piece.state == CLAIMED and not (lost or piece.borrowed):
            lost = fill_by_moving(
                heap, max(piece.offset, start + incoming), end_of(piece), comfortable
            )
        if piece != block:
            join_above(space, block)
        if end_of(block) >= end:
            break
        piece = block.above
    block.state = TAKEN
    if lost:
        abandon(space, block, lost)
        return NULL

    release_down_to(heap, peak + peak // RELEASE_SHARE + RELEASE_MARGIN + incoming, SEARCH)
    release_down_to(heap, most_held(heap) + incoming, SIZE_MAX)
    if space.held > most_held(heap) + incoming or not stock_nodes(space):
        abandon(space, block, 0)
        return NULL
    heap.refills += space.held > before + incoming
    heap.peak_taken = peak
    if start > block.offset:
        block = split_at(space, block, start)
        settle(space, block.below, HOLE)
    if end < end_of(block):
        pages_give(heap, split_at(space, block, end))
    return block


cdef Block* pages_grow(PageHeap* heap, uint64_t size) noexcept nogil:
    size = rounded(heap, size)
    cdef Block* block = carve(heap, size, BIN_SEARCH)
    if block != NULL or taken_bytes(heap) + size > heap.limit:
        return block
    block = take_run(heap, size)
    if block == NULL:
        block = carve(heap, size, SIZE_MAX)
    if block == NULL:
        # Idle addresses may be what stands in the way, under a limit of the system's.
        pages_trim(heap)
        block = take_run(heap, size)
    return block


cdef Block* take_run(PageHeap* heap, uint64_t size) noexcept nogil:
    cdef Block* run = find_run(heap, size) if stock_nodes(&heap.space) else NULL
    return NULL if run == NULL else claim(heap, run, run.offset, run.offset + size, 0)


# Resizing

cdef bint grow_in_place(PageHeap* heap, Block* block, uint64_t more) noexcept nogil:
    cdef Space* space = &heap.space
    cdef Run run = run_from(space, block.above, more)
    if run.length < more:
        if not (run.at_frontier or block == space.top) or extend(space, more - run.length) == NULL:
            return False
    if claim(heap, block.above, end_of(block), end_of(block) + more, 0) == NULL:
        return False
    join_above(space, block)
    return True


cdef Block* remap(PageHeap* heap, Block* block, uint64_t size) noexcept nogil:
    """Let the kernel grow a block of whole pages, which never needs the addresses of both sizes."""
    cdef Space* space = &heap.space
    cdef uint64_t more = size - block.size
    if (block.offset | block.size | size) % space.page or block.borrowed:
        return NULL
    release_down_to(heap, space.held - min(more, space.held), SEARCH)
    if space.held + more > most_held(heap) or not stock_nodes(space):
        return NULL
    cdef void* address = remap_pages(<void*>block.offset, block.size, size)
    if address == NULL:
        return NULL
    if space.huge and size >= HUGE_FROM:
        advise_huge_pages(address, size)
    cut_out(space, block)
    space.held += more
    heap.refills += 1
    heap.peak_taken = max(heap.peak_taken, taken_bytes(heap))
    return new_chain(space, <uint64_t>address, size)


cdef uint64_t transfer(PageHeap* heap, Block* block, uint64_t target, bint moving) noexcept nogil:
    """Take a block's bytes elsewhere, so that they are never resident twice.

    Returns 0; or, with the bytes back in the block, the address of a granule that was lost.
    """
    cdef uint64_t source, length, done = 0
    cdef Move outcome
    while done < block.size:
        source = block.offset + done
        length = min(round_down(source, GRANULE) + GRANULE, end_of(block)) - source
        outcome = STAYED
        # The program's own mlock or madvise may have split a granule.
        if length == GRANULE and moving and heap.moves and is_one_mapping(<void*>source, GRANULE):
            outcome = move_pages(<void*>source, <void*>(target + done), GRANULE)
            heap.moves = outcome == MOVED
        if outcome == TARGET_LOST:
            memcpy(<void*>block.offset, <void*>target, done)
            return target + done
        if outcome == STAYED:
            memcpy(<void*>(target + done), <void*>source, length)
            if length == GRANULE:
                discard_pages(<void*>source, GRANULE)
        done += length
    return 0


cdef Block* relocate(PageHeap* heap, Block* block, uint64_t size) noexcept nogil:
    """Take a block to vacant addresses, where it lies in its granules as it does now."""
    cdef Space* space = &heap.space
    cdef uint64_t start = block.offset, end = end_of(block)
    cdef bint moving = may_move(heap) and block.size >= GRANULE and not block.borrowed
    cdef uint64_t needed = size + (GRANULE if moving else 0)
    cdef Block* vacancy = good_fit(&space.vacancies, 2 * needed, BIN_SEARCH)  # it may grow again
    if vacancy == NULL and stock_nodes(space):
        vacancy = map_more(space, needed)
    if vacancy == NULL:
        return NULL
    moving = moving and not vacancy.borrowed
    cdef uint64_t target = vacancy.offset + ((start - vacancy.offset) % GRANULE if moving else 0)
    cdef int64_t incoming = round_down(end, space.page) - round_up(start, space.page)
    cdef Block* moved = claim(heap, vacancy, target, target + size, max(incoming, 0))
    if moved == NULL:
        return NULL
    cdef uint64_t lost = transfer(heap, block, target, moving)
    if lost:
        abandon(space, moved, lost)
        return NULL
    block = settle(space, block, HOLE)
    release(space, block, round_up(start, GRANULE), round_down(end, GRANULE), False)
    release_down_to(heap, min(most_held(heap), taken_bytes(heap) + heap.max_idle), SIZE_MAX)
    return moved


cdef Block* pages_reshape(PageHeap* heap, Block* block, uint64_t size) noexcept nogil:
    cdef Space* space = &heap.space
    if not stock_nodes(space):
        return NULL
    size = rounded(heap, size)
    if size <= block.size:
        if size < block.size:
            pages_give(heap, split_at(space, block, block.offset + size))
        return block
    cdef uint64_t others = taken_bytes(heap) - block.size
    if size >= COPIED_BELOW and others + round_up(size, space.page) <= heap.limit:
        size = round_up(size, space.page)
    if others + size > heap.limit:
        return NULL
    if grow_in_place(heap, block, size - block.size):
        return block
    if size < COPIED_BELOW and taken_bytes(heap) + size + 4 * space.page <= heap.limit:
        return NULL
    cdef Block* moved = NULL
    for _ in range(2):
        if not may_move(heap):
            moved = remap(heap, block, size)
        if moved == NULL:
            moved = relocate(heap, block, size)
        if moved != NULL:
            break
        pages_trim(heap)
    return moved
