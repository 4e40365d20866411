# Whole pages from the operating system. Needs no GIL. Addresses and sizes are multiples of a page,
# but for the size of `map_pages` and `unmap_pages`.

cdef enum:
    HUGE_FROM = 4 << 20  # as in NumPy's own allocator

cdef enum Move:
    MOVED
    STAYED  # the source is as it was, and the target is empty
    TARGET_LOST  # the source is as it was; the target may now be somebody else's

cdef size_t page_size() noexcept nogil
# Zeroed, untouched memory, or NULL. `alignment` is 0 or a power of two.
cdef void* map_pages(size_t size, size_t alignment) noexcept nogil
# The same with no advice. Unless `usable`, only addresses, which no limit on memory counts.
cdef void* map_addresses(size_t size, size_t alignment, bint usable) noexcept nogil
# Memory for a heap, at exactly `address` unless that is NULL; or NULL. It gets no huge pages
# unasked, and `fork` does not refuse it however large the heap grows.
cdef void* map_heap(void* address, size_t size) noexcept nogil
cdef void advise_huge_pages(void* address, size_t size) noexcept nogil
cdef void advise_small_pages(void* address, size_t size) noexcept nogil
cdef bint is_resident(void* page) noexcept nogil

# Each of these changes nothing if it fails, as it may at the kernel's limit on mappings.
cdef bint unmap_pages(void* address, size_t size) noexcept nogil
cdef bint discard_pages(void* address, size_t size) noexcept nogil  # they then read as zeros
cdef void* remap_pages(void* address, size_t size, size_t new_size) noexcept nogil

# Unmaps the source, and whatever was at the target.
cdef bint replace_pages(void* source, void* target, size_t size) noexcept nogil
# The same, with new pages in the source's place. Unless `usable`, a touch crashes.
cdef bint map_over(void* target, size_t size, bint usable) noexcept nogil
cdef bint can_move_pages() noexcept nogil
# Whether a move would be all or nothing, and would undo no `mlock`.
cdef bint is_movable(void* source, void* target, size_t size) noexcept nogil
# The source stays mapped, and reads as zeros.
cdef Move move_pages(void* source, void* target, size_t size) noexcept nogil
