# The addresses that a pool has mapped, and which have pages. Needs no GIL; the caller locks.
#
# Chains of blocks tile what is mapped. A block is TAKEN, a HOLE, or VACANT; the first two are the
# bytes held. Vacant blocks read as zeros. They and the chains start and end on pages, and no two
# neighbours are both holes or both vacant. The frontier is reserved, not yet usable, and not in
# any chain: the chain of `top` grows into it.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block, State
from armalloc.numpy._pages.bins cimport Bins


cdef enum:
    GRANULE = 2 << 20  # a huge page on most machines; pages move in whole granules

cdef struct Space:
    Bins holes
    Bins vacancies
    uint64_t held
    uint64_t chains
    uint64_t mapped  # bytes of all chains
    uint64_t page
    Block* spare_nodes
    Block* top  # the block that ends at the frontier, if one does
    uint64_t frontier
    uint64_t frontier_end  # 0 while there is none
    bint huge  # ask for huge pages
    bint reserves  # a large pool may have a frontier
    bint frugal  # addresses count against a limit, so few are kept without pages
    bint strict  # the system never overcommits, so it is always frugal

# Whether the process can afford the mappings that moves and cuts leave.
cdef bint mappings_to_spare() noexcept nogil

# The calls below take their nodes from a stock. False where that cannot be had.
cdef bint stock_nodes(Space* space) noexcept nogil
# Cut a block that is in no bin at `address`, and return the part from there up.
cdef Block* split_at(Space* space, Block* block, uint64_t address) noexcept nogil
# Join two neighbours that are in no bin.
cdef void join_above(Space* space, Block* block) noexcept nogil
# Take a hole or vacant block, from `start` to `end`, out of the bins, as TAKEN or CLAIMED.
cdef Block* isolate(Space* space, Block* block, uint64_t start, uint64_t end) noexcept nogil
# Make a block that is in no bin a hole or vacant, and return it merged with its like.
cdef Block* settle(Space* space, Block* block, State state) noexcept nogil
# Forget the addresses of a block that is in no bin.
cdef void cut_out(Space* space, Block* block) noexcept nogil
# A taken block that is a chain by itself, for memory that was mapped otherwise.
cdef Block* new_chain(Space* space, uint64_t address, uint64_t size) noexcept nogil

# Each of these gives a vacant block, or NULL. The first ends the chain of `top`.
cdef Block* extend(Space* space, uint64_t size) noexcept nogil
cdef Block* map_more(Space* space, uint64_t size) noexcept nogil

# Give the system the whole pages of a hole from `start` to `end`, and with `unmap` their addresses.
cdef void release(
    Space* space, Block* hole, uint64_t start, uint64_t end, bint unmap
) noexcept nogil
cdef void unmap_vacancies(Space* space) noexcept nogil
cdef void drop_frontier(Space* space) noexcept nogil
