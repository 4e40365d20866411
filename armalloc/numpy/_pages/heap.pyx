# cython: cdivision=True
"""A best-fit heap of pages. When no hole fits, idle pages move under the new block."""

from libc.stdint cimport SIZE_MAX, int64_t
from libc.string cimport memcpy
from posix.resource cimport RUSAGE_SELF, getrusage, rusage

from armalloc._dropin.bins cimport (
    BIN_SEARCH,
    BINS,
    bin_of,
    first_below,
    first_from,
    good_fit,
    next_larger,
    next_smaller,
)
from armalloc._dropin.block cimport (
    CLAIMED,
    SIZE_BITS,
    TAKEN,
    VACANT,
    bit,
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
    is_movable,
    is_resident,
    move_pages,
    remap_pages,
)
from armalloc.numpy._pages.holdings cimport (
    adopt,
    disown,
    end_huge_pages,
    make_hole,
    owns_hole,
    release,
    release_down_to,
    take_hole,
)
from armalloc.numpy._pages.space cimport (
    GRANULE,
    extend,
    forget,
    join_above,
    make_vacant,
    map_more,
    mappings_to_spare,
    new_chain,
    space,
    split_at,
    stock_nodes,
    take_vacancy,
    unmap_vacancies,
)


cdef enum:
    SEARCH = 32  # blocks to look at, in any search that a large heap would make long
    # The heap grows freely up to 1/32 over its peak, so that a loop settles. Beyond that it moves
    # idle granules, and from 1/20 and a margin over the peak it gives back even single pages.
    MOVE_SHARE = 32
    RELEASE_SHARE = 20
    RELEASE_MARGIN = 2 << 20
    REMAPPED_FROM = 16 << 20  # without moves, so large a block is whole pages, as `remap` needs
    COPIED_BELOW = 1 << 20  # a smaller block that must move is copied, if there is room for both
    CACHE_WAY = 4 << 10  # addresses that are a multiple of this apart share a set of the L1 cache
    STAGGERED_ABOVE = 64 << 10
    RESIDENCE_SAMPLES = 8


cdef void pages_setup(
    PageHeap* heap, uint64_t unit, uint64_t limit, uint64_t max_idle, bint huge
) noexcept nogil:
    heap.unit, heap.limit, heap.max_idle = unit, limit, max_idle
    heap.huge, heap.moves = huge, can_move_pages()


cdef inline uint64_t most_held(PageHeap* heap) noexcept nogil:
    return round_up(heap.limit, space.page)


cdef inline uint64_t used_bytes(PageHeap* heap) noexcept nogil:
    return heap.own.held - heap.own.idle


cdef inline bint is_free(PageHeap* heap, Block* block) noexcept nogil:
    return block != NULL and (block.state == VACANT or owns_hole(&heap.own, block))


cdef inline bint may_move(PageHeap* heap) noexcept nogil:
    # A frugal space keeps each block in one mapping, as `remap` needs.
    return heap.moves and not space.frugal


cdef inline bint is_for_remap(PageHeap* heap, uint64_t size) noexcept nogil:
    return size >= REMAPPED_FROM and not may_move(heap) and round_up(size, space.page) <= heap.limit


cdef inline uint64_t block_size(PageHeap* heap, uint64_t size) noexcept nogil:
    size = round_up(size, heap.unit)
    if is_for_remap(heap, size):
        return round_up(size, space.page)
    # Equal arrays side by side would compete for the same cache sets, so they get a gap. Under a
    # limit they do not, since all of it must be usable.
    if size > STAGGERED_ABOVE and size % CACHE_WAY == 0 and heap.limit == bit(SIZE_BITS):
        return size + heap.unit % CACHE_WAY
    return size


cdef void ask_for_huge_pages(PageHeap* heap, Block* block) noexcept nogil:
    """As NumPy does: from 4 MiB up, and not for the first page, which may be the only one used."""
    cdef uint64_t start = round_down(block.offset, space.page) + space.page
    if heap.huge and block.size >= HUGE_FROM:
        advise_huge_pages(<void*>start, round_down(end_of(block), space.page) - start)
        block.huge = True


# The steady path, which makes no system call

cdef inline Block* carve(PageHeap* heap, uint64_t size, size_t search) noexcept nogil:
    cdef Block* hole = good_fit(&heap.own.holes, size, search)
    if hole == NULL or taken_bytes(heap) + size > heap.limit:
        return NULL
    if space.spare_nodes == NULL and not stock_nodes():
        return NULL
    hole = take_hole(&heap.own, hole, hole.offset, hole.offset + size)
    hole.fresh = False
    heap.peak_used = max(heap.peak_used, used_bytes(heap))
    heap.zeros_start = heap.zeros_end = 0
    return hole


cdef Block* pages_fit(PageHeap* heap, uint64_t size) noexcept nogil:
    return carve(heap, block_size(heap, size), BIN_SEARCH)


cdef void pages_give(PageHeap* heap, Block* block) noexcept nogil:
    # Later arrays would spread over a large hole, and make resident what this one never touched.
    if block.fresh and block.size >= ALWAYS_FRESH and is_mostly_untouched(block):
        heap.discarded_size = block.size
        discard(heap, block)
    else:
        make_hole(&heap.own, block)
    if heap.own.idle > heap.max_idle:
        release_down_to(&heap.own, used_bytes(heap) + heap.max_idle)


# Giving back

cdef bint is_mostly_untouched(Block* block) noexcept nogil:
    cdef uint64_t step = block.size // RESIDENCE_SAMPLES, address = block.offset + step // 2
    cdef int resident = 0
    for _ in range(RESIDENCE_SAMPLES):
        resident += is_resident(<void*>round_down(address, space.page))
        address += step
    return 2 * resident < RESIDENCE_SAMPLES


cdef void discard(PageHeap* heap, Block* block) noexcept nogil:
    """Free a taken block, and release its pages."""
    cdef uint64_t start = round_down(block.offset, space.page)
    cdef uint64_t end = round_up(end_of(block), space.page)
    release(&heap.own, make_hole(&heap.own, block), start, end)


cdef void trim(PageHeap* heap, bint lacks_addresses) noexcept nogil:
    release_down_to(&heap.own, 0)
    unmap_vacancies(lacks_addresses)
    free_nodes(&space.spare_nodes)


cdef void pages_trim(PageHeap* heap) noexcept nogil:
    trim(heap, False)


# Growth

cdef struct Run:  # holes and vacancies side by side
    Block* first
    uint64_t length
    uint64_t vacant  # bytes of `length`
    bint at_frontier  # it is too short, but can be extended


cdef Run run_from(PageHeap* heap, Block* first, uint64_t size) noexcept nogil:
    """Up to `size` bytes. Some of a longer run may be left out."""
    cdef Run run = Run(first, 0, 0, False)
    cdef Block* block = first
    cdef uint64_t part
    cdef int seen = 0
    while run.length < size and is_free(heap, block) and seen < 4 * SEARCH:
        part = min(block.size, size - run.length)
        run.length += part
        run.vacant += part if block.state == VACANT else 0
        run.at_frontier = block == space.top and run.length < size
        block, seen = block.above, seen + 1
    return run


cdef Block* start_of_run(PageHeap* heap, Block* block) noexcept nogil:
    cdef int seen = 0
    while is_free(heap, block.below) and seen < SEARCH:
        block, seen = block.below, seen + 1
    return block


cdef Block* find_run(PageHeap* heap, uint64_t size) noexcept nogil:
    """The first block of the run that lacks the fewest pages, mapping more if need be."""
    cdef Run run, best = Run(NULL, 0, SIZE_MAX, False)
    cdef Block* vacancy = first_below(&space.vacancies, BINS)
    cdef int seen = 0
    while vacancy != NULL and seen < SEARCH:
        run = run_from(heap, vacancy.below if is_free(heap, vacancy.below) else vacancy, size)
        if run.length == size and run.vacant <= best.vacant:
            best = run
        vacancy, seen = next_smaller(&space.vacancies, vacancy), seen + 1
    if is_free(heap, space.top):
        run = run_from(heap, start_of_run(heap, space.top), size)
        if run.at_frontier and run.vacant + size - run.length < best.vacant:
            if extend(size - run.length) != NULL:
                return run.first
    return best.first if best.first != NULL else map_more(size)


cdef uint64_t fill_by_moving(
    PageHeap* heap, uint64_t start, uint64_t end, uint64_t held
) noexcept nogil:
    """Move idle granules to claimed addresses, until the heap holds no more than `held`.

    Returns the address of a granule that was lost, or 0.
    """
    cdef Holdings* own = &heap.own
    cdef uint64_t source, target = round_up(start, GRANULE)
    cdef Block* hole = first_from(&own.holes, bin_of(GRANULE))
    cdef Move outcome
    cdef int seen = 0
    while hole != NULL and own.held > held and target + GRANULE <= end and seen < SEARCH:
        if not (may_move(heap) and mappings_to_spare() and stock_nodes()):
            break
        source = round_down(end_of(hole), GRANULE) - GRANULE
        if source < hole.offset or not is_movable(<void*>source, <void*>target, GRANULE):
            hole, seen = next_larger(&own.holes, hole), seen + 1
            continue
        # One at a time, since older kernels move only within one mapping.
        outcome = move_pages(<void*>source, <void*>target, GRANULE)
        if outcome != MOVED:
            heap.moves = False
            return target if outcome == TARGET_LOST else 0
        make_vacant(disown(own, take_hole(own, hole, source, source + GRANULE)))
        target += GRANULE
        if heap.zeros_start < target <= heap.zeros_end:
            heap.zeros_start = target
        hole, seen = first_from(&own.holes, bin_of(GRANULE)), 0
    return 0


cdef void abandon(PageHeap* heap, Block* block, uint64_t lost) noexcept nogil:
    """Give up a block that was never used, and forget its `lost` granule, if that is not 0."""
    if lost == 0:
        discard(heap, block)
        return
    cdef Block* above = NULL
    cdef Block* below = NULL
    if lost + GRANULE < end_of(block):
        above = split_at(block, lost + GRANULE)
    if lost > block.offset:
        below, block = block, split_at(block, lost)
    forget(disown(&heap.own, block))
    if above != NULL:
        discard(heap, above)
    if below != NULL:
        discard(heap, below)


cdef Block* take_pieces(PageHeap* heap, Block* piece, uint64_t start, uint64_t end) noexcept nogil:
    """Take the holes and claim the vacancies of a run, the latter in whole pages."""
    cdef Block* first = NULL
    cdef uint64_t reached = start
    while end_of(piece) <= start:
        piece = piece.above
    heap.zeros_start = heap.zeros_end = 0
    while reached < end:
        if piece.state == VACANT:
            piece = take_vacancy(piece, round_down(start, space.page), round_up(end, space.page))
            adopt(&heap.own, piece)
            if piece.size > heap.zeros_end - heap.zeros_start:
                heap.zeros_start, heap.zeros_end = piece.offset, end_of(piece)
        else:
            piece = take_hole(&heap.own, piece, start, end)
        if first == NULL:
            first = piece
        reached, piece = end_of(piece), piece.above
    return first


cdef uint64_t at_most_resident(uint64_t size) noexcept nogil:
    """Cap a size at the process's peak of resident bytes, so that untouched arrays do not count."""
    cdef rusage usage
    if size < ALWAYS_FRESH or getrusage(RUSAGE_SELF, &usage):
        return size
    return min(size, <uint64_t>usage.ru_maxrss << 10)


cdef Block* claim(
    PageHeap* heap, Block* run, uint64_t start, uint64_t end, uint64_t incoming
) noexcept nogil:
    """Take the addresses from `start` to `end` of a run, and find pages for them.

    The caller is about to move `incoming` bytes of taken pages to their start.
    """
    if not stock_nodes():
        return NULL
    cdef Holdings* own = &heap.own
    cdef uint64_t before = own.held, lost = 0
    cdef Block* block = take_pieces(heap, run, start, end)
    # An earlier peak counts only as far as its pages are still held.
    cdef uint64_t used = used_bytes(heap) - incoming
    cdef uint64_t peak = max(used, min(heap.peak_used, before))
    cdef uint64_t resident = at_most_resident(peak) if own.idle else 0
    cdef uint64_t moves_from = min(peak + resident // MOVE_SHARE, used + heap.max_idle // 2)
    moves_from = min(moves_from, most_held(heap)) + incoming

    cdef Block* piece = block
    while True:
        if piece.state == CLAIMED and not lost:
            lost = fill_by_moving(
                heap, max(piece.offset, start + incoming), end_of(piece), moves_from
            )
        if piece != block:
            join_above(block)
        if end_of(block) >= end:
            break
        piece = block.above
    block.state = TAKEN
    if lost:
        abandon(heap, block, lost)
        return NULL

    cdef uint64_t most = min(peak + resident // RELEASE_SHARE + RELEASE_MARGIN, most_held(heap))
    release_down_to(own, most + incoming)
    if own.held > most_held(heap) + incoming or not stock_nodes():
        abandon(heap, block, 0)
        return NULL
    heap.refills += own.held > before + incoming
    heap.peak_used = peak
    if start > block.offset:
        block = split_at(block, start)
        make_hole(own, block.below)
    if end < end_of(block):
        make_hole(own, split_at(block, end))
    return block


cdef Block* take_run(PageHeap* heap, uint64_t size) noexcept nogil:
    cdef uint64_t alignment = space.page if is_for_remap(heap, size) else heap.unit
    cdef Block* run = find_run(heap, size + alignment - heap.unit) if stock_nodes() else NULL
    if run == NULL:
        return NULL
    cdef uint64_t start = round_up(run.offset, alignment)
    cdef Block* block = claim(heap, run, start, start + size, 0)
    if block != NULL:
        block.fresh = size != heap.discarded_size  # a size that comes back is a loop's
        ask_for_huge_pages(heap, block)
    if size >= ALWAYS_FRESH:
        unmap_vacancies(False)  # those that its moves have left
    return block


cdef Block* pages_grow(PageHeap* heap, uint64_t size) noexcept nogil:
    size = block_size(heap, size)
    cdef Block* block = carve(heap, size, BIN_SEARCH)
    if block != NULL or taken_bytes(heap) + size > heap.limit:
        return block
    block = take_run(heap, size)
    if block == NULL:
        block = carve(heap, size, SIZE_MAX)
    if block == NULL:
        trim(heap, True)
        block = take_run(heap, size)
    return block


# Resizing

cdef bint grow_in_place(PageHeap* heap, Block* block, uint64_t more) noexcept nogil:
    cdef Run run = run_from(heap, block.above, more)
    if run.length < more:
        if not (run.at_frontier or block == space.top) or extend(more - run.length) == NULL:
            return False
    if claim(heap, block.above, end_of(block), end_of(block) + more, 0) == NULL:
        return False
    join_above(block)
    if run.length - run.vacant < more:
        ask_for_huge_pages(heap, block)
    return True


cdef Block* remap(PageHeap* heap, Block* block, uint64_t size) noexcept nogil:
    """Let the kernel grow a block of whole pages, which never needs the addresses of both sizes."""
    cdef Holdings* own = &heap.own
    cdef uint64_t more = size - block.size
    if (block.offset | block.size | size) % space.page:
        return NULL
    release_down_to(own, own.held - min(more, own.held))
    if own.held + more > most_held(heap) or not stock_nodes():
        return NULL
    end_huge_pages(block)  # which makes it one mapping again
    cdef void* address = remap_pages(<void*>block.offset, block.size, size)
    if address == NULL:
        return NULL
    forget(disown(own, block))
    block = new_chain(<uint64_t>address, size)
    adopt(own, block)
    heap.refills += 1
    heap.peak_used = max(heap.peak_used, used_bytes(heap))
    ask_for_huge_pages(heap, block)
    return block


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
        if length == GRANULE and moving and heap.moves:
            if is_movable(<void*>source, <void*>(target + done), GRANULE):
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
    cdef uint64_t start = block.offset, end = end_of(block)
    cdef bint moving = may_move(heap) and block.size >= GRANULE
    cdef uint64_t needed = size + (GRANULE if moving else 0)
    cdef Block* vacancy = good_fit(&space.vacancies, 2 * needed, BIN_SEARCH)  # it may grow again
    if vacancy == NULL and stock_nodes():
        vacancy = map_more(needed)
    if vacancy == NULL:
        return NULL
    cdef uint64_t target = vacancy.offset + ((start - vacancy.offset) % GRANULE if moving else 0)
    cdef int64_t incoming = round_down(end, space.page) - round_up(start, space.page)
    cdef Block* moved = claim(heap, vacancy, target, target + size, max(incoming, 0))
    if moved == NULL:
        return NULL
    cdef uint64_t lost = transfer(heap, block, target, moving)
    if lost:
        moved.huge = block.huge  # the granules that did move brought their advice along
        abandon(heap, moved, lost)
        return NULL
    ask_for_huge_pages(heap, moved)
    block = make_hole(&heap.own, block)
    release(&heap.own, block, round_up(start, GRANULE), round_down(end, GRANULE))
    release_down_to(&heap.own, min(most_held(heap), used_bytes(heap) + heap.max_idle))
    return moved


cdef Block* pages_reshape(PageHeap* heap, Block* block, uint64_t size) noexcept nogil:
    if not stock_nodes():
        return NULL
    size = round_up(size, space.page if is_for_remap(heap, size) else heap.unit)
    if size <= block.size:
        if size < block.size:
            pages_give(heap, split_at(block, block.offset + size))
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
        trim(heap, True)
    return moved
