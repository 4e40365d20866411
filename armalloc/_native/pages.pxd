# Whole pages from the operating system. Needs no GIL.

cdef size_t page_size() noexcept nogil
# Zeroed, untouched memory, or NULL. `alignment` is 0 or a power of two.
cdef void* map_pages(size_t size, size_t alignment) noexcept nogil
# `size` is the one that was mapped.
cdef void unmap_pages(void* address, size_t size) noexcept nogil
