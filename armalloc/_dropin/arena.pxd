# An arena is one block of a heap, inside which a plan places other blocks: its tenants.
# Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block


cdef struct Arena:
    uint64_t size
    Block* block  # NULL until a tenant needs it, and whenever the heap has it back
    Block* active  # two lists of tenants, which never overlap
    Block* waiting
    uint64_t shunned  # the first tick of a pass that must do without it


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


cdef inline Block* take_tenants(Arena* arena) noexcept nogil:
    """Empty both lists into one, the highest tenant first."""
    cdef Block** end = &arena.active
    while end[0] != NULL:
        end = &end[0].next
    end[0] = arena.waiting
    cdef Block* tenants = sorted_downwards(arena.active)
    arena.active = arena.waiting = NULL
    return tenants
