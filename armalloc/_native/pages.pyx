"""Whole pages from the operating system, aligned, and huge where that pays."""

from libc.errno cimport ENOMEM, errno
from libc.stdint cimport SIZE_MAX, uintptr_t
from posix.mman cimport (
    MADV_DONTNEED,
    MADV_HUGEPAGE,
    MADV_NOHUGEPAGE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_NORESERVE,
    MAP_PRIVATE,
    MS_ASYNC,
    MS_INVALIDATE,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mincore,
    mmap,
    msync,
    munmap,
)
from posix.unistd cimport _SC_PAGESIZE, sysconf


cdef extern from "<sys/mman.h>" nogil:
    enum: MREMAP_MAYMOVE, MREMAP_FIXED

cdef extern from "<sys/syscall.h>":
    enum: SYS_mremap

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)

cdef enum:
    KEEP_SOURCE = 4  # MREMAP_DONTUNMAP, of Linux 5.7, which older headers lack
    CHECKED_FROM = 64 << 20  # any machine could provide less

cdef int ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS
cdef size_t PAGE = sysconf(_SC_PAGESIZE)
# A huge page spans one page of 8-byte page-table entries. Only a hint: any value is correct.
cdef size_t HUGE_PAGE = PAGE * (PAGE // 8)


cdef void* mremap(
    void* address, size_t size, size_t new_size, long flags, void* target
) noexcept nogil:
    # Not the C library's: UCX before 1.15, which MPI loads, hooks that one and drops the target.
    return <void*>syscall(SYS_mremap, address, size, new_size, flags, target)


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


cdef void advise_small_pages(void* address, size_t size) noexcept nogil:
    madvise(address, size, MADV_NOHUGEPAGE)


cdef bint is_resident(void* page) noexcept nogil:
    cdef unsigned char state = 0
    return mincore(page, PAGE, &state) != 0 or state & 1


cdef bint could_be_provided(size_t size) noexcept nogil:
    """The kernel's own verdict, which it gives only on mappings without MAP_NORESERVE."""
    cdef void* trial = map_addresses(size, 0, True)
    if trial != NULL:
        munmap(trial, size)
    return trial != NULL


cdef void* map_heap(void* address, size_t size) noexcept nogil:
    if size >= CHECKED_FROM and not could_be_provided(size):
        return NULL
    # Without MAP_NORESERVE, `fork` fails once a heap's one mapping is larger than RAM and swap.
    cdef char* mapped = <char*>mmap(
        address, size, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_NORESERVE, -1, 0
    )
    if mapped == MAP_FAILED:
        return NULL
    if address != NULL and mapped != address:
        munmap(mapped, size)
        return NULL
    advise_small_pages(mapped, size)
    # Parts of a mapping that are first written while their advice differs never merge again.
    mapped[0] = 0
    discard_pages(mapped, PAGE)
    return mapped


cdef bint unmap_pages(void* address, size_t size) noexcept nogil:
    return munmap(address, size) == 0


cdef bint discard_pages(void* address, size_t size) noexcept nogil:
    return DISCARDS_WORK and madvise(address, size, MADV_DONTNEED) == 0


cdef void* remap_pages(void* address, size_t size, size_t new_size) noexcept nogil:
    address = mremap(address, size, new_size, MREMAP_MAYMOVE, NULL)
    return NULL if address == MAP_FAILED else address


cdef bint replace_pages(void* source, void* target, size_t size) noexcept nogil:
    return mremap(source, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target


cdef bint map_over(void* target, size_t size, bint usable) noexcept nogil:
    cdef int access = PROT_READ | PROT_WRITE if usable else PROT_NONE
    return mmap(target, size, access, ANONYMOUS | MAP_FIXED, -1, 0) == target


cdef bint is_one_mapping(void* address, size_t size) noexcept nogil:
    # Asked to grow a range in place, the kernel first checks just that, and then mostly lacks room.
    if mremap(address, size, size + PAGE, 0, NULL) == MAP_FAILED:
        return errno == ENOMEM
    munmap(<char*>address + size, PAGE)
    return True


cdef bint is_unlocked(void* address, size_t size) noexcept nogil:
    return msync(address, size, MS_INVALIDATE) == 0  # which does nothing but refuse locked pages


cdef bint is_movable(void* source, void* target, size_t size) noexcept nogil:
    # A move unlocks the source's whole mapping, and replaces the target's.
    return is_unlocked(source, size) and is_unlocked(target, size) and is_one_mapping(source, size)


cdef Move move_pages(void* source, void* target, size_t size) noexcept nogil:
    # A plain move would unmap the source, and another thread's mmap could take its place.
    if mremap(source, size, size, MREMAP_MAYMOVE | MREMAP_FIXED | KEEP_SOURCE, target) == target:
        return MOVED
    # The kernel may have unmapped the target before it gave up. If that is mapped now, there is
    # no telling whose it is.
    return STAYED if map_heap(target, size) != NULL else TARGET_LOST


cdef bint discard_clears(char* page) noexcept nogil:
    """False only where a discard claims to work and does not, as under qemu's user mode."""
    page[0] = 1
    return madvise(page, PAGE, MADV_DONTNEED) != 0 or page[0] == 0


cdef bint try_a_discard() noexcept nogil:
    cdef char* page = <char*>map_addresses(PAGE, 0, True)
    if page == NULL:
        return False
    cdef bint works = discard_clears(page)
    munmap(page, PAGE)
    return works


cdef bint try_a_move() noexcept nogil:
    """Old kernels refuse the flag. An emulator may ignore it, or then ignore discards there."""
    cdef char* source = <char*>map_addresses(PAGE, 0, True)
    if source == NULL:
        return False
    source[0] = 1
    cdef char* target = <char*>mremap(source, PAGE, PAGE, MREMAP_MAYMOVE | KEEP_SOURCE, NULL)
    cdef bint kept = msync(source, PAGE, MS_ASYNC) == 0
    cdef bint works = target != MAP_FAILED and target != source and kept and target[0] > source[0]
    works = works and discard_clears(source) and discard_clears(target)
    if target != MAP_FAILED and target != source:
        munmap(target, PAGE)
    if kept:
        munmap(source, PAGE)
    return works


cdef bint DISCARDS_WORK = try_a_discard()
cdef bint MOVES_WORK = DISCARDS_WORK and try_a_move()


cdef bint can_move_pages() noexcept nogil:
    return MOVES_WORK
