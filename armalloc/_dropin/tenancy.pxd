# How a core's arenas get their memory, serve their tenants and give way to the heap.
# Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.arena cimport Arena, sorted_downwards, take_tenants
from armalloc._dropin.block cimport TAKEN, Block, end_of, new_node, push_block, round_up
from armalloc._dropin.core cimport Census, Core, require
from armalloc._dropin.tape cimport TapeStep, tape_listens, tape_next_step, tapes_that_expect


cdef enum:
    MAX_OBSTACLES = 256  # past so many waiting blocks, assume that one is in the way
    TRIFLE = 64 << 10  # bytes that are not worth giving up an arena for


cdef inline Arena* next_arena(Core core, uint64_t size) noexcept nogil:
    """The arena in which the plan places this request, if it does."""
    cdef TapeStep* step = tape_next_step(&core.tape, size)
    if step == NULL or step.arena < 0:
        return NULL
    cdef Arena* arena = &core.arenas[step.arena]
    return NULL if arena.shunned == core.tape.start else arena


cdef inline bint is_obstructed(Core core, uint64_t size) noexcept nogil:
    """Whether a block that was freed on time still waits in this request's planned place."""
    cdef Arena* arena = next_arena(core, size)
    if arena == NULL or arena.waiting == NULL:
        return False
    cdef uint64_t start = arena.block.offset + tape_next_step(&core.tape, size).offset
    cdef Block* block = arena.waiting
    cdef int seen = 0
    while block != NULL and seen < MAX_OBSTACLES:
        if block.offset < start + size + core.guard and start < end_of(block):
            return True
        block = block.next
        seen += 1
    return block != NULL


cdef inline Block* admit(Core core, Arena* arena, uint64_t size) noexcept nogil:
    """A tenant at this request's planned place in a furnished arena, or NULL."""
    if is_obstructed(core, size):
        return NULL
    cdef uint64_t offset = arena.block.offset + tape_next_step(&core.tape, size).offset
    cdef Block* block = new_node(core.spare_nodes, arena.block.region, offset)
    if block != NULL:
        block.size = round_up(size + core.guard, core.alignment)
        block.state, block.arena = TAKEN, arena
        push_block(&arena.active, block)
        core.tenants += 1
    return block


cdef inline bint can_afford(Core core, uint64_t size) noexcept nogil:
    """Whether so many more bytes fit beside the arenas, in what a plain pool would hold."""
    cdef uint64_t live = core.counters.peak_active_bytes
    cdef uint64_t most = max(live + (live >> 5), core.expected_peak) + TRIFLE
    # Cap the budget at 1.25 times the peak live bytes; otherwise each growth justifies the next.
    most = max(most, min(core.counters.peak_managed_bytes, live + (live >> 2)))
    return core.pinned_bytes() + size <= most


cdef inline int furnish_arena(Core core, uint64_t size) except -1 nogil:
    """Give the arena of this request its memory, or else do without it in this pass."""
    cdef Arena* arena = next_arena(core, size)
    if arena == NULL or arena.block != NULL:
        return 0
    cdef uint64_t needed = arena.size
    cdef Block* block = NULL
    # The heap would have to find the bytes of the request itself.
    cdef bint worth_it = needed <= size + (size >> 3) + TRIFLE or can_afford(core, needed)
    block = core.fit(needed, True)
    if worth_it and block == NULL:
        block = core.grow(needed, True)
        arena = next_arena(core, size)  # a finalizer may have used the pool meanwhile
    if arena != NULL and arena.block == NULL:
        if block != NULL and arena.size == needed:
            arena.block = block
            core.arenas_held += 1
            return 0
        arena.shunned = core.tape.start
    if block != NULL:
        core.put_back(block)
    return 0


cdef inline void dissolve(Core core, Arena* arena) noexcept nogil:
    """Make an arena's tenants ordinary blocks of the heap, and the rest of it holes."""
    cdef Block* rest = arena.block
    cdef Block* following = take_tenants(arena)
    cdef Block* tenant
    cdef Block* gap
    cdef bint is_last
    if following != NULL and core.tape.recording:
        arena.shunned = core.tape.start
    while following != NULL:
        tenant, following = following, following.next
        if end_of(tenant) < end_of(rest):
            gap = new_node(core.spare_nodes, rest.region, end_of(tenant))
            if gap != NULL:  # or else the tenant keeps those bytes
                core.divide(rest, gap)
                core.put_back(gap)
        is_last = tenant.offset == rest.offset
        core.divide(rest, tenant)
        tenant.arena = NULL
        core.tenants -= 1
        if is_last:
            rest = NULL
    if rest != NULL:
        core.put_back(rest)
    arena.block = NULL
    core.arenas_held -= 1


cdef inline void dissolve_arenas(Core core) noexcept nogil:
    cdef size_t index
    for index in range(core.arena_count):
        if core.arenas[index].block != NULL:
            dissolve(core, &core.arenas[index])


cdef inline void dissolve_if_astray(Core core, uint64_t size) noexcept nogil:
    """From the request with which a pass leaves the plan, the heap has all the memory."""
    if core.arenas_held and tape_listens(&core.tape) and not tapes_that_expect(&core.tape, size):
        dissolve_arenas(core)


cdef inline void make_way(Core core, uint64_t size) noexcept nogil:
    """Give the heap the arenas that it can use, rather than let it outgrow a plain pool."""
    if core.arenas_held == 0 or can_afford(core, size):
        return
    cdef bint on_plan = core.tape.matching != 0
    cdef Arena* arena
    cdef size_t index
    for index in range(core.arena_count if on_plan else 0):
        arena = &core.arenas[index]
        if arena.block != NULL and arena.active == NULL and arena.waiting == NULL:
            # The block may last, so it is kept out of a larger region.
            if arena.size <= size + (size >> 2):
                dissolve(core, arena)
    if not on_plan:
        dissolve_arenas(core)


cdef inline void check_arena(Arena* arena, Census* census) noexcept nogil:
    if arena.block == NULL:
        require(census, arena.active == NULL and arena.waiting == NULL, "a tenant has no arena")
        return
    cdef uint64_t ceiling = end_of(arena.block)
    cdef Block* previous = NULL
    cdef Block* block = sorted_downwards(arena.active)
    arena.active = block
    while block != NULL:
        require(census, end_of(block) <= ceiling, "tenants overlap")
        require(census, block.offset >= arena.block.offset, "a tenant is outside its arena")
        ceiling, block.previous = block.offset, previous
        previous, block = block, block.next
