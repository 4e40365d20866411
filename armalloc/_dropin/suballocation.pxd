# How a core backs its arenas with memory, suballocates from them, and releases them to the heap.
# Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.arena cimport Arena, sorted_downwards, take_suballocations
from armalloc._dropin.block cimport TAKEN, Block, end_of, new_node, push_block, round_up
from armalloc._dropin.core cimport HeapWalk, Core, require
from armalloc._dropin.pass_log cimport PlanStep, is_logging, next_planned_step, logs_that_expect


cdef enum:
    MAX_OBSTACLES = 256  # past so many waiting blocks, assume that one is in the way
    SLACK = 64 << 10  # bytes over the budget that are not worth releasing an arena for


cdef inline Arena* next_arena(Core core, uint64_t size) noexcept nogil:
    """The arena in which the plan places this request, if it does."""
    cdef PlanStep* step = next_planned_step(&core.log, size)
    if step == NULL or step.arena < 0:
        return NULL
    cdef Arena* arena = &core.arenas[step.arena]
    return NULL if arena.skipped_in == core.log.start else arena


cdef inline bint is_obstructed(Core core, uint64_t size) noexcept nogil:
    """Whether a block that was freed on time still waits in this request's planned place."""
    cdef Arena* arena = next_arena(core, size)
    if arena == NULL or arena.waiting == NULL:
        return False
    cdef uint64_t start = arena.block.offset + next_planned_step(&core.log, size).offset
    cdef Block* block = arena.waiting
    cdef int seen = 0
    while block != NULL and seen < MAX_OBSTACLES:
        if block.offset < start + size + core.guard and start < end_of(block):
            return True
        block = block.next
        seen += 1
    return block != NULL


cdef inline Block* suballocate(Core core, Arena* arena, uint64_t size) noexcept nogil:
    """A block at this request's planned place in a backed arena, or NULL."""
    if is_obstructed(core, size):
        return NULL
    cdef uint64_t offset = arena.block.offset + next_planned_step(&core.log, size).offset
    cdef Block* block = new_node(core.spare_nodes, arena.block.region, offset)
    if block != NULL:
        block.size = round_up(size + core.guard, core.alignment)
        block.state, block.arena = TAKEN, arena
        push_block(&arena.active, block)
        core.suballocations += 1
    return block


cdef inline bint can_afford(Core core, uint64_t size) noexcept nogil:
    """Whether so many more bytes fit beside the arenas, in what a plain pool would hold."""
    cdef uint64_t live = core.counters.peak_active_bytes
    cdef uint64_t most = max(live + (live >> 5), core.expected_peak) + SLACK
    # Cap the budget at 1.25 times the peak live bytes; otherwise each growth justifies the next.
    most = max(most, min(core.counters.peak_managed_bytes, live + (live >> 2)))
    return core.pinned_bytes() + size <= most


cdef inline int back_arena(Core core, uint64_t size) except -1 nogil:
    """Back this request's arena with memory, or else skip the arena for this pass."""
    cdef Arena* arena = next_arena(core, size)
    if arena == NULL or arena.block != NULL:
        return 0
    cdef uint64_t needed = arena.size
    cdef Block* block = NULL
    # An arena that is hardly larger than the request costs no more than the request alone would.
    cdef bint worth_it = needed <= size + (size >> 3) + SLACK or can_afford(core, needed)
    block = core.fit(needed, True)
    if worth_it and block == NULL:
        block = core.grow(needed, True)
        arena = next_arena(core, size)  # a finalizer may have used the pool meanwhile
    if arena != NULL and arena.block == NULL:
        if block != NULL and arena.size == needed:
            arena.block = block
            core.arenas_held += 1
            return 0
        arena.skipped_in = core.log.start
    if block != NULL:
        core.put_back(block)
    return 0


cdef inline void release_arena(Core core, Arena* arena) noexcept nogil:
    """Turn an arena's suballocations into ordinary blocks, and the rest of it into holes."""
    cdef Block* rest = arena.block
    cdef Block* following = take_suballocations(arena)
    cdef Block* block
    cdef Block* gap
    cdef bint is_last
    if following != NULL and core.log.recording:
        arena.skipped_in = core.log.start
    while following != NULL:
        block, following = following, following.next
        if end_of(block) < end_of(rest):
            gap = new_node(core.spare_nodes, rest.region, end_of(block))
            if gap != NULL:  # or else the block keeps those bytes
                core.divide(rest, gap)
                core.put_back(gap)
        is_last = block.offset == rest.offset
        core.divide(rest, block)
        block.arena = NULL
        core.suballocations -= 1
        if is_last:
            rest = NULL
    if rest != NULL:
        core.put_back(rest)
    arena.block = NULL
    core.arenas_held -= 1


cdef inline void release_arenas(Core core) noexcept nogil:
    cdef size_t index
    for index in range(core.arena_count):
        if core.arenas[index].block != NULL:
            release_arena(core, &core.arenas[index])


cdef inline void release_if_off_plan(Core core, uint64_t size) noexcept nogil:
    """Once a pass leaves the plan, the heap needs the arenas' memory."""
    if core.arenas_held and is_logging(&core.log) and not logs_that_expect(&core.log, size):
        release_arenas(core)


cdef inline void make_way(Core core, uint64_t size) noexcept nogil:
    """Release arenas to the heap, if the pool would otherwise hold more than a plain pool."""
    if core.arenas_held == 0 or can_afford(core, size):
        return
    cdef bint on_plan = core.log.matching != 0
    cdef Arena* arena
    cdef size_t index
    for index in range(core.arena_count if on_plan else 0):
        arena = &core.arenas[index]
        if arena.block != NULL and arena.active == NULL and arena.waiting == NULL:
            # The new block may live long, so do not let it pin a much larger region.
            if arena.size <= size + (size >> 2):
                release_arena(core, arena)
    if not on_plan:
        release_arenas(core)


cdef inline void check_arena(Arena* arena, HeapWalk* found) noexcept nogil:
    if arena.block == NULL:
        require(found, arena.active == NULL and arena.waiting == NULL, "an arena is unbacked")
        return
    cdef uint64_t ceiling = end_of(arena.block)
    cdef Block* previous = NULL
    cdef Block* block = sorted_downwards(arena.active)
    arena.active = block
    while block != NULL:
        require(found, end_of(block) <= ceiling, "suballocations overlap")
        require(found, block.offset >= arena.block.offset, "a block is outside its arena")
        ceiling, block.previous = block.offset, previous
        previous, block = block, block.next
