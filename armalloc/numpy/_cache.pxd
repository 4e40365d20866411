# Small blocks that pass from a free to the next allocation with no search. The heap counts them as
# taken, and the table of addresses lists them, whether they are live or idle. The caller locks.

from libc.stdint cimport uintptr_t

from armalloc._dropin.heap cimport Block


cdef enum:
    ALIGNMENT = 128  # of OpenCL's largest vector type
    STACKS = 8
    CACHED_BELOW = STACKS * ALIGNMENT  # as in NumPy's own cache
    CELLS = 256

cdef struct Cell:
    void* address  # NULL where vacant
    void* live  # the address again, or NULL while the block is idle
    Block* block
    Cell** stack  # of the idle cells of its size
    Cell* next

# All zeros is an empty cache.
cdef struct Cache:
    Cell* stacks[STACKS]
    Cell cells[CELLS]


cdef inline Cell* cell_of(Cache* cache, void* address) noexcept nogil:
    return &cache.cells[<uintptr_t>address // ALIGNMENT % CELLS]


cdef inline Cell** stack_of(Cache* cache, size_t size) noexcept nogil:
    return &cache.stacks[(size - 1) // ALIGNMENT]


cdef inline bint cell_is_idle(Cell* cell) noexcept nogil:
    return cell.live != cell.address


cdef inline Cell* cache_take(Cache* cache, size_t size) noexcept nogil:
    cdef Cell* cell = stack_of(cache, size)[0]
    if cell != NULL:
        stack_of(cache, size)[0], cell.live = cell.next, cell.address
    return cell


cdef inline Cell* cache_give(Cache* cache, void* address) noexcept nogil:
    """The cell of a block that was live here and is now idle; or NULL."""
    cdef Cell* cell = cell_of(cache, address)
    if cell.live != address:
        return NULL
    cell.live, cell.next = NULL, cell.stack[0]
    cell.stack[0] = cell
    return cell


cdef inline void cache_adopt(Cache* cache, void* address, Block* block) noexcept nogil:
    """A new block replaces a live one, so that lasting arrays do not crowd out temporaries."""
    cdef Cell* cell = cell_of(cache, address)
    if not cell_is_idle(cell):
        cell[0] = Cell(address, address, block, stack_of(cache, block.size), NULL)


cdef inline bint cache_forget(Cache* cache, void* address) noexcept nogil:
    """Leave a block to the table alone. False, with nothing changed, if it is idle here."""
    cdef Cell* cell = cell_of(cache, address)
    if cell.address != address:
        return True
    if cell_is_idle(cell):
        return False
    cell.address = cell.live = NULL
    return True
