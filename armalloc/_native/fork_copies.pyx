"""Gives a forked child a private copy of memory that belongs to a driver.

A child finds such memory absent, or still shared with its parent, and cannot call the driver.
"""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, strlen
from posix.mman cimport MS_ASYNC, msync
from posix.unistd cimport write

from armalloc._native.pages cimport map_addresses, map_over, page_size, replace_pages, unmap_pages
from armalloc._native.spinlock cimport lock, unlock


cdef extern from "<pthread.h>" nogil:
    ctypedef void (*ForkHandler)() noexcept nogil
    int pthread_atfork(ForkHandler before, ForkHandler in_parent, ForkHandler in_child)

cdef Range ranges  # the head of a ring of this process's own
ranges.previous = ranges.next = &ranges
cdef int ranges_lock = 0
cdef unsigned forks = 0  # between the first process and this one


@cython.no_gc
cdef class ForkCopy:
    """While it lives, each fork copies `size` bytes at `address`, which `owner` keeps valid.

    A child never drops `owner`, since that would call the driver.
    """

    def __cinit__(self, uintptr_t address, size_t size, owner):
        self.range.address, self.range.size, self.owner = <char*>address, size, owner
        lock(&ranges_lock)
        self.range.previous, self.range.next = &ranges, ranges.next
        ranges.next.previous = &self.range
        ranges.next = &self.range
        unlock(&ranges_lock)

    def __dealloc__(self):
        if self.is_inherited():
            Py_INCREF(self.owner)
            return
        lock(&ranges_lock)
        self.range.previous.next, self.range.next.previous = self.range.next, self.range.previous
        unlock(&ranges_lock)

    cdef bint is_inherited(self) noexcept nogil:
        return self.range.next == NULL


cdef unsigned count_forks() noexcept nogil:
    return forks


cdef inline size_t lead_of(Range* each) noexcept nogil:
    """The bytes before it in its first page."""
    return <uintptr_t>each.address % page_size()


cdef inline size_t pages_of(Range* each) noexcept nogil:
    return (lead_of(each) + each.size + page_size() - 1) // page_size() * page_size()


cdef inline bint is_in_use(Range* each) noexcept nogil:
    return each.users == NULL or each.users[0]


# These are the C library's hooks, since other threads may run between Python's and the fork.

cdef void make_copies() noexcept nogil:
    lock(&ranges_lock)
    cdef Range* each = ranges.next
    while each != &ranges:
        each.copy = <char*>map_addresses(pages_of(each), 0, True)
        if each.copy != NULL and is_in_use(each):
            memcpy(each.copy + lead_of(each), each.address, each.size)
        each = each.next


cdef void drop_copies() noexcept nogil:
    cdef Range* each = ranges.next
    while each != &ranges:
        if each.copy != NULL:
            unmap_pages(each.copy, pages_of(each))
        each = each.next
    unlock(&ranges_lock)


cdef bint adopt_copy(Range* each) noexcept nogil:
    """Put it in the range's place. What shares the first and last page stays as it is now."""
    cdef size_t lead = lead_of(each), end = lead + each.size, size = pages_of(each)
    cdef char* pages = each.address - lead
    if each.copy != NULL:
        if msync(pages, page_size(), MS_ASYNC) == 0:  # which fails where no page is mapped
            memcpy(each.copy, pages, lead)
        if msync(pages + size - page_size(), page_size(), MS_ASYNC) == 0:
            memcpy(each.copy + end, pages + end, size - end)
        if replace_pages(each.copy, pages, size):
            return True
    # A crash is better than wrong contents, or than a write to the parent's arrays.
    return map_over(pages, size, not is_in_use(each)) and not is_in_use(each)


cdef void adopt_copies() noexcept nogil:
    global forks
    cdef Range* each = ranges.next
    cdef const char* warning = NULL
    while each != &ranges:
        if not adopt_copy(each):
            warning = (
                "armalloc: there was no memory to copy the arrays that are shared with a device "
                "for this forked process, which will crash if it uses them or their pool\n"
            )
        each = each.next
        each.previous.next = NULL
    ranges.previous = ranges.next = &ranges
    forks += 1
    unlock(&ranges_lock)
    if warning != NULL and write(2, warning, strlen(warning)) < 0:
        pass  # there is nowhere else to say it


if pthread_atfork(make_copies, drop_copies, adopt_copies):
    raise MemoryError
