# Small arrays lie in cells of one size, side by side in a slab. A slab is one block of the heap, so
# its cells need no records of their own. Needs no GIL; the caller locks.

from libc.stdint cimport uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport malloc

from armalloc._dropin.block cimport Block, address_of, bit
from armalloc._native.address_map cimport AddressMap, address_map_get


cdef enum:
    CELL_BITS = 7  # 128 bytes is the alignment of OpenCL's largest vector type
    CLASSES = 32
    SLAB_BITS = 15
    FREE = 0x8000  # in a cell's entry, with the number of the next free cell
    NO_CELL = 0x7FFF

cdef struct Slab:
    uintptr_t start
    uint32_t cell_size
    uint32_t reciprocal  # 2**32 over the cell's size, rounded up
    uint32_t used_bytes  # by all its cells
    uint32_t first_free
    uint32_t size_class
    uint32_t live
    Block* block
    Slab* previous  # in the list of its class, while it has a free cell
    Slab* next
    uint16_t entries[1]  # for each cell: its requested bytes, or FREE

# All zeros is empty.
cdef struct Slabs:
    Slab* open[CLASSES]
    Slab* spare[CLASSES]  # the one slab of its class that may stay while it is empty
    int slab_bits  # no two slabs start in one window of this size, which is theirs too
    AddressMap by_window


cdef inline void* window_key(Slabs* slabs, uintptr_t address) noexcept nogil:
    return <void*>(address >> slabs.slab_bits)


cdef inline void open_slab(Slabs* slabs, Slab* slab) noexcept nogil:
    slab.previous, slab.next = NULL, slabs.open[slab.size_class]
    if slab.next != NULL:
        slab.next.previous = slab
    slabs.open[slab.size_class] = slab


cdef inline void close_slab(Slabs* slabs, Slab* slab) noexcept nogil:
    if slab.next != NULL:
        slab.next.previous = slab.previous
    if slab.previous != NULL:
        slab.previous.next = slab.next
    else:
        slabs.open[slab.size_class] = slab.next


cdef inline Slab* new_slab(Slabs* slabs, Block* block, uint32_t size_class) noexcept nogil:
    cdef uint32_t index, cell_size = (size_class + 1) << CELL_BITS
    cdef uint32_t count = <uint32_t>bit(slabs.slab_bits) // cell_size
    cdef Slab* slab = <Slab*>malloc(sizeof(Slab) + count * sizeof(uint16_t))
    if slab == NULL:
        return NULL
    slab.start, slab.block, slab.size_class = <uintptr_t>address_of(block), block, size_class
    slab.cell_size, slab.used_bytes = cell_size, count * cell_size
    slab.reciprocal = (bit(32) + cell_size - 1) // cell_size
    slab.first_free = slab.live = 0
    for index in range(count):
        entries_of(slab)[index] = FREE | (index + 1)
    entries_of(slab)[count - 1] = FREE | NO_CELL
    return slab


cdef inline uint16_t* entries_of(Slab* slab) noexcept nogil:
    return slab.entries


cdef inline void* take_cell(Slabs* slabs, Slab* slab, size_t size) noexcept nogil:
    cdef uint32_t index = slab.first_free
    slab.first_free = entries_of(slab)[index] & NO_CELL
    entries_of(slab)[index] = size
    slab.live += 1
    if slab.first_free == NO_CELL:
        close_slab(slabs, slab)
    return <void*>(slab.start + index * slab.cell_size)


cdef inline bint holds(Slab* slab, void* address) noexcept nogil:
    return slab != NULL and <uintptr_t>address - slab.start < slab.used_bytes


cdef inline Slab* slab_of(Slabs* slabs, void* address) noexcept nogil:
    """A slab starts in the window of its cell, or in the one before."""
    cdef char* key = <char*>window_key(slabs, <uintptr_t>address)
    cdef Slab* slab = <Slab*>address_map_get(&slabs.by_window, key)
    if not holds(slab, address):
        slab = <Slab*>address_map_get(&slabs.by_window, key - 1)
    return slab if holds(slab, address) else NULL


cdef inline uint16_t* live_entry(Slab* slab, void* address) noexcept nogil:
    """The entry of the cell that starts at an address in this slab; or NULL, if none is live."""
    cdef uint64_t offset = <uintptr_t>address - slab.start, index = offset * slab.reciprocal >> 32
    cdef uint16_t* entry = entries_of(slab) + index
    return NULL if index * slab.cell_size != offset or entry[0] & FREE else entry


cdef inline void give_cell(Slab* slab, uint16_t* entry) noexcept nogil:
    """The slab is open."""
    entry[0] = FREE | slab.first_free
    slab.first_free = entry - entries_of(slab)
    slab.live -= 1
