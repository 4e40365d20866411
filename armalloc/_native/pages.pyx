"""Whole pages from the operating system, aligned, and huge where that pays."""

from libc.stdint cimport SIZE_MAX, uintptr_t
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport _SC_PAGESIZE, sysconf


cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define advise_huge_pages(address, size) ((void)madvise(address, size, MADV_HUGEPAGE))
    #else
    #define advise_huge_pages(address, size) ((void)0)
    #endif
    """
    void advise_huge_pages(void* address, size_t size) nogil

cdef size_t PAGE = sysconf(_SC_PAGESIZE)
# A huge page spans one page of 8-byte page-table entries. Only a hint: any value is correct.
cdef size_t HUGE_PAGE = PAGE * (PAGE // 8)
cdef size_t HUGE_FROM = 4 << 20  # as NumPy's own allocator


cdef size_t page_size() noexcept nogil:
    return PAGE


cdef void* map_pages(size_t size, size_t alignment) noexcept nogil:
    if size == 0 or size > SIZE_MAX // 4 or alignment > SIZE_MAX // 4:
        return NULL
    size = (size + PAGE - 1) & ~(PAGE - 1)
    alignment = max(alignment, HUGE_PAGE if size >= max(HUGE_FROM, HUGE_PAGE) else PAGE)

    # Map too much, then give back both ends, so that exactly `size` aligned bytes remain.
    cdef size_t spare = alignment - PAGE
    cdef char* mapped = <char*>mmap(
        NULL, size + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
    )
    if mapped == MAP_FAILED:
        return NULL
    cdef size_t head = (alignment - (<uintptr_t>mapped & (alignment - 1))) & (alignment - 1)
    if head:
        munmap(mapped, head)
    if spare - head:
        munmap(mapped + head + size, spare - head)
    if size >= HUGE_FROM:
        advise_huge_pages(mapped + head, size)
    return mapped + head


cdef void unmap_pages(void* address, size_t size) noexcept nogil:
    munmap(address, size)
