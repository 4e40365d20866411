# The addresses that the NumPy pools have mapped. All pools share them, so that the arrays of many
# pools lie side by side in few mappings. Needs no GIL; the caller holds `space.mutex`.
#
# Chains of blocks tile what is mapped. A block is a pool's, or VACANT: it has no pages, and reads
# as zeros. Chains, vacancies and each pool's ranges start and end on pages, and no two vacancies
# touch. Nothing is reserved ahead: the chain of `top` grows at the frontier while that is unmapped.

from libc.stdint cimport uint64_t

from armalloc._dropin.bins cimport Bins
from armalloc._dropin.block cimport Block


cdef enum:
    GRANULE = 2 << 20  # a huge page on most machines; pages move in whole granules

cdef struct Space:
    int* mutex  # also guards every pool's heap
    Bins vacancies
    uint64_t chains
    uint64_t mapped  # bytes of all chains
    uint64_t page
    Block* spare_nodes
    Block* top  # the block that ends at the frontier, if one does
    uint64_t frontier
    bint frugal  # addresses count against a limit, so few are kept without pages
    bint strict  # the system never overcommits, so the space is always frugal

cdef Space space

# Whether the process can afford the mappings that page moves leave.
cdef bint mappings_to_spare() noexcept nogil

# The calls below take their nodes from a stock. False where that cannot be had.
cdef bint stock_nodes() noexcept nogil
# Split a block that is in no bin at `address`, and return the part from there up.
cdef Block* split_at(Block* block, uint64_t address) noexcept nogil
# Join two neighbours that are in no bin.
cdef void join_above(Block* block) noexcept nogil
# Take the part of a vacancy from `start` to `end` out of the bins, as CLAIMED.
cdef Block* take_vacancy(Block* block, uint64_t start, uint64_t end) noexcept nogil
# Make a block that is in no bin vacant, and return it merged with its neighbours.
cdef Block* make_vacant(Block* block) noexcept nogil
# Forget the addresses of a block that is in no bin.
cdef void forget(Block* block) noexcept nogil
# A taken block that is a chain by itself, for memory that was mapped otherwise.
cdef Block* new_chain(uint64_t address, uint64_t size) noexcept nogil

# Each of these maps addresses, and gives a vacancy or NULL. The first ends the chain of `top`.
cdef Block* extend(uint64_t size) noexcept nogil
cdef Block* map_more(uint64_t size) noexcept nogil

cdef void unmap_if_worthwhile(Block* vacancy) noexcept nogil
# Unmap the vacancies that are worth it or, if `urgent`, all that can be.
cdef void unmap_vacancies(bint urgent) noexcept nogil
