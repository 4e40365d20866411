"""Whole pages from the operating system, aligned, and huge where that pays."""

from libc.errno cimport ENOMEM, errno
from libc.stdint cimport SIZE_MAX, uintptr_t
from posix.mman cimport (
    MADV_DONTNEED,
    MADV_HUGEPAGE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MS_ASYNC,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    mprotect,
    msync,
    munmap,
)
from posix.unistd cimport _SC_PAGESIZE, sysconf


cdef extern from "<sys/mman.h>" nogil:
    enum: MREMAP_MAYMOVE, MREMAP_FIXED
    void* mremap(void* address, size_t size, size_t new_size, int flags, ...)

cdef enum:
    KEEP_SOURCE = 4  # MREMAP_DONTUNMAP, of Linux 5.7, which older headers lack

cdef int ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS
cdef size_t PAGE = sysconf(_SC_PAGESIZE)
# A huge page spans one page of 8-byte page-table entries. Only a hint: any value is correct.
cdef size_t HUGE_PAGE = PAGE * (PAGE // 8)


cdef size_t page_size() noexcept nogil:
    return PAGE


cdef void* map_addresses(size_t size, size_t alignment, bint usable) noexcept nogil:
    # Map too much, then give back both ends, so that exactly `size` aligned bytes remain.
    alignment = max(alignment, PAGE)
    cdef size_t spare = alignment - PAGE
    cdef int access = PROT_READ | PROT_WRITE if usable else PROT_NONE
    cdef char* mapped = <char*>mmap(NULL, size + spare, access, ANONYMOUS, -1, 0)
    if mapped == MAP_FAILED:
        return NULL
    cdef size_t head = -<uintptr_t>mapped & (alignment - 1)
    if head:
        munmap(mapped, head)
    if spare - head:
        munmap(mapped + head + size, spare - head)
    return mapped + head


cdef void* map_pages(size_t size, size_t alignment) noexcept nogil:
    if size == 0 or size > SIZE_MAX // 4 or alignment > SIZE_MAX // 4:
        return NULL
    size = (size + PAGE - 1) & ~(PAGE - 1)
    if size >= max(<size_t>HUGE_FROM, HUGE_PAGE):
        alignment = max(alignment, HUGE_PAGE)
    cdef void* address = map_addresses(size, alignment, True)
    if address != NULL and size >= HUGE_FROM:
        advise_huge_pages(address, size)
    return address


cdef void advise_huge_pages(void* address, size_t size) noexcept nogil:
    madvise(address, size, MADV_HUGEPAGE)


cdef bint make_usable(void* address, size_t size) noexcept nogil:
    return mprotect(address, size, PROT_READ | PROT_WRITE) == 0


cdef bint unmap_pages(void* address, size_t size) noexcept nogil:
    return munmap(address, size) == 0


cdef bint discard_pages(void* address, size_t size) noexcept nogil:
    return madvise(address, size, MADV_DONTNEED) == 0


cdef void* remap_pages(void* address, size_t size, size_t new_size) noexcept nogil:
    address = mremap(address, size, new_size, MREMAP_MAYMOVE)
    return NULL if address == MAP_FAILED else address


cdef bint replace_pages(void* source, void* target, size_t size) noexcept nogil:
    return mremap(source, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target


cdef bint map_over(void* target, size_t size, bint usable) noexcept nogil:
    cdef int access = PROT_READ | PROT_WRITE if usable else PROT_NONE
    return mmap(target, size, access, ANONYMOUS | MAP_FIXED, -1, 0) == target


cdef bint is_one_mapping(void* address, size_t size) noexcept nogil:
    # Asked to grow a range in place, the kernel first checks just that, and then mostly lacks room.
    if mremap(address, size, size + PAGE, 0) == MAP_FAILED:
        return errno == ENOMEM
    munmap(<char*>address + size, PAGE)
    return True


cdef Move move_pages(void* source, void* target, size_t size) noexcept nogil:
    # A plain move would unmap the source, and another thread's mmap could take its place.
    if mremap(source, size, size, MREMAP_MAYMOVE | MREMAP_FIXED | KEEP_SOURCE, target) == target:
        return MOVED
    # The kernel may have unmapped the target before it gave up. If that is mapped now, there is
    # no telling whose it is.
    cdef void* mapped = mmap(target, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0)
    if mapped == target:
        return STAYED
    if mapped != MAP_FAILED:
        munmap(mapped, size)
    return TARGET_LOST


cdef bint try_a_move() noexcept nogil:
    """Old kernels refuse the flag, and an emulator may ignore it."""
    cdef char* source = <char*>map_addresses(PAGE, 0, True)
    if source == NULL:
        return False
    source[0] = 1
    cdef char* target = <char*>mremap(source, PAGE, PAGE, MREMAP_MAYMOVE | KEEP_SOURCE, NULL)
    cdef bint kept = msync(source, PAGE, MS_ASYNC) == 0
    cdef bint works = target != MAP_FAILED and target != source and kept and target[0] > source[0]
    if target != MAP_FAILED and target != source:
        munmap(target, PAGE)
    if kept:
        munmap(source, PAGE)
    return works


cdef bint MOVES_WORK = try_a_move()


cdef bint can_move_pages() noexcept nogil:
    return MOVES_WORK
