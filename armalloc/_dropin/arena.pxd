# An arena is one block of a heap, inside which a plan places other blocks: its suballocations.
# Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block


cdef struct Arena:
    uint64_t size
    Block* block  # its memory, or NULL while it is unbacked
    Block* active  # two lists of suballocations, which never overlap
    Block* waiting
    uint64_t skipped_in  # the first tick of a pass that may not use this arena


cdef inline Block* sorted_downwards(Block* blocks) noexcept nogil:
    """A merge sort by offset, of a list through `next`. It cannot fail for want of memory."""
    if blocks == NULL or blocks.next == NULL:
        return blocks
    cdef Block* one = NULL
    cdef Block* other = NULL
    cdef Block* block
    while blocks != NULL:
        block, blocks = blocks, blocks.next
        block.next = one
        one, other = other, block
    one, other = sorted_downwards(one), sorted_downwards(other)
    cdef Block** end = &blocks
    while one != NULL and other != NULL:
        if one.offset < other.offset:
            one, other = other, one
        end[0] = one
        end, one = &one.next, one.next
    end[0] = one if one != NULL else other
    return blocks


cdef inline Block* take_suballocations(Arena* arena) noexcept nogil:
    """Empty both lists into one, the highest suballocation first."""
    cdef Block** end = &arena.active
    while end[0] != NULL:
        end = &end[0].next
    end[0] = arena.waiting
    cdef Block* suballocations = sorted_downwards(arena.active)
    arena.active = arena.waiting = NULL
    return suballocations
