"""The core of a pool whose arrays are born in a driver's memory.

A forked child finds such memory absent, or still shared with its parent, and cannot call the
driver. So each fork puts a private copy in its place, and the child goes on with ordinary pages.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, strlen
from posix.unistd cimport write

from armalloc._dropin.block cimport HeapRegion, round_up
from armalloc._dropin.region_core cimport RegionCore
from armalloc._native.pages cimport (
    HUGE_FROM,
    advise_huge_pages,
    discard_pages,
    map_addresses,
    map_over,
    page_size,
    replace_pages,
    unmap_pages,
)
from armalloc._native.spinlock cimport lock, unlock

from contextvars import Context

from armalloc.errors import ArmallocError


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void*) except -1, void* argument)

cdef extern from "<pthread.h>" nogil:
    ctypedef void (*ForkHandler)() noexcept nogil
    int pthread_atfork(ForkHandler before, ForkHandler in_parent, ForkHandler in_child)

# The whole pages that a driver has lent to a region. A region of ordinary pages has none.
cdef struct Loan:
    HeapRegion* region
    size_t size
    PyObject* owner  # a reference, which keeps them; NULL in a child, which must never drop it
    void* copy  # during a fork
    Loan* previous
    Loan* next

cdef Loan loans  # the head of a ring of this process's own
loans.previous = loans.next = &loans
cdef int loans_lock = 0
cdef unsigned forks = 0  # between the first process and this one


@cython.final
@cython.no_gc_clear
cdef class SharedCore(RegionCore):
    """`borrow(size)` gives an object that keeps whole pages at its `address`.

    Where it refuses, ordinary pages serve instead, and `complain` is called with the error.
    """

    cdef object borrow, complain
    cdef unsigned forks
    cdef bint huge

    def __cinit__(
        self,
        uint64_t limit,
        uint64_t max_idle,
        bint debug,
        uint64_t alignment,
        bint huge,
        borrow,
        complain,
    ):
        self.borrow, self.complain, self.forks, self.huge = borrow, complain, forks, huge
        self.setup(limit, max_idle, debug)
        self.make_heap(alignment)

    def __dealloc__(self):
        self.close()

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        with gil:
            self.find_pages(region, round_up(region.size, page_size()))
        return region.address != NULL

    cdef void find_pages(self, HeapRegion* region, size_t size) noexcept:
        """Python runs in an empty context, so that any arrays that it makes come from no pool."""
        refusal = interruption = None
        while self.forks == forks and region.address == NULL and refusal is None:
            try:
                take_loan(region, size, Context().run(self.borrow, size))
            except (ArmallocError, MemoryError) as error:
                refusal = reason_of(error)
            except BaseException as error:
                # A signal's handler may raise anything, as for a timeout. An error that comes
                # again is no signal's.
                if isinstance(error, Exception) and isinstance(interruption, Exception):
                    refusal, interruption = reason_of(error), None
                else:
                    interruption = error
        if region.address == NULL:
            region.address = <char*>map_addresses(size, 0, True)
            if region.address != NULL and self.huge and size >= HUGE_FROM:
                advise_huge_pages(region.address, size)
        try:
            if refusal is not None and region.address != NULL:
                Context().run(self.complain, refusal)
        except (KeyboardInterrupt, SystemExit) as error:
            interruption = error
        if interruption is not None:  # from a signal's handler. An allocator cannot raise it.
            Py_INCREF(interruption)
            Py_AddPendingCall(raise_later, <void*>interruption)

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        cdef Loan* loan = <Loan*>region.handle
        if loan == NULL:
            unmap_pages(region.address, round_up(region.size, page_size()))
        elif loan.owner == NULL:  # the driver's books still have these addresses
            discard_pages(region.address, loan.size)
        else:
            lock(&loans_lock)
            loan.previous.next, loan.next.previous = loan.next, loan.previous
            unlock(&loans_lock)
            with gil:
                Py_DECREF(<object>loan.owner)
        free(loan)


cdef str reason_of(error):
    return str(error) or type(error).__name__


cdef int raise_later(void* reference) except -1:
    error = <object>reference
    Py_DECREF(error)
    raise error


cdef int take_loan(HeapRegion* region, size_t size, object owner) except -1:
    cdef uintptr_t address = owner.address
    cdef Loan* loan = <Loan*>calloc(1, sizeof(Loan))
    if loan == NULL:
        raise MemoryError
    Py_INCREF(owner)
    loan.region, loan.size, loan.owner = region, size, <PyObject*>owner
    region.address, region.handle = <char*>address, loan
    lock(&loans_lock)
    loan.previous, loan.next = &loans, loans.next
    loans.next.previous = loan
    loans.next = loan
    unlock(&loans_lock)
    return 0


# These are the C library's hooks, since other threads may run between Python's and the fork.

cdef void copy_loans() noexcept nogil:
    lock(&loans_lock)
    cdef Loan* loan = loans.next
    while loan != &loans:
        loan.copy = map_addresses(loan.size, 0, True)
        if loan.copy != NULL and loan.region.users:
            memcpy(loan.copy, loan.region.address, loan.size)
        loan = loan.next


cdef void drop_copies() noexcept nogil:
    cdef Loan* loan = loans.next
    while loan != &loans:
        if loan.copy != NULL:
            unmap_pages(loan.copy, loan.size)
        loan = loan.next
    unlock(&loans_lock)


cdef void adopt_copies() noexcept nogil:
    global forks
    cdef Loan* loan = loans.next
    cdef const char* warning = NULL
    cdef void* address
    while loan != &loans:
        loan.owner, address = NULL, loan.region.address
        if loan.copy == NULL or not replace_pages(loan.copy, address, loan.size):
            # A crash is better than wrong contents, or than a write to the parent's arrays.
            if not map_over(address, loan.size, not loan.region.users) or loan.region.users:
                warning = (
                    "armalloc: there was no memory to copy the arrays of a pool with shared_with "
                    "for this forked process, which will crash if it uses them or that pool\n"
                )
        loan = loan.next
    loans.previous = loans.next = &loans
    forks += 1
    unlock(&loans_lock)
    if warning != NULL and write(2, warning, strlen(warning)) < 0:
        pass  # there is nowhere else to say it


if pthread_atfork(copy_loans, drop_copies, adopt_copies):
    raise MemoryError
