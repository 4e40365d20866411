"""A first-come, first-served mutex, whose waits hear Ctrl-C and can time out.

It is compiled because Ctrl-C strikes only in Python code, and so cannot lose a ticket here.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.time cimport monotonic
from libc.math cimport INFINITY

from armalloc._pool cimport fork_count

from sys import _current_frames
from threading import Lock

from armalloc import _threads
from armalloc._checks import checked_timeout
from armalloc.errors import PoolTimeoutError, StateError

cdef double SIGNAL_SECONDS = _threads.SIGNAL_SECONDS


cdef double deadline_after(timeout) except -1:
    return INFINITY if timeout is None else monotonic() + checked_timeout(timeout)


cdef object seconds_until(double deadline):
    return None if deadline == INFINITY else max(deadline - monotonic(), 0)


@cython.final
@cython.freelist(8)
cdef class Ticket:
    """A place in a mutex's queue."""


@cython.final
cdef class Mutex:
    """Lets one ticket at a time use `what`, in the order in which the tickets were made.

    A ticket is *ready* once it has all else that it needs, such as a pool. Tickets get ready in
    order too; otherwise later ones could take every pool, and then wait for one that has none.
    """

    def __cinit__(self, str what not None):
        self.what, self.tickets = what, []

    def call(self, timeout, function, *arguments):
        """Return `function(*arguments)`, after waiting at most `timeout` seconds for the mutex."""
        cdef double deadline = deadline_after(timeout)
        cdef Ticket ticket = self.enqueue(True, True)
        try:
            self.wait(ticket, deadline, False)
            return function(*arguments)
        finally:
            self.leave(ticket)

    def call_released(self, function, *arguments):
        """Return `function(*arguments)`. If this thread holds the mutex, others may meanwhile."""
        cdef Ticket ticket = self.held_ticket()
        if ticket is None:
            return function(*arguments)
        self.leave(ticket)
        try:
            return function(*arguments)
        finally:
            with cython.critical_section(self):
                self.tickets.append(ticket)
            self.wait(ticket, INFINITY, False)

    cdef Ticket enqueue(self, bint for_this_thread, bint is_ready):
        """Every ticket must `leave` in the end."""
        cdef Ticket earlier, ticket = Ticket.__new__(Ticket)
        ticket.forks, ticket.is_ready = fork_count(), is_ready
        ticket.thread = PyThread_get_thread_ident() if for_this_thread else 0
        with cython.critical_section(self):
            for earlier in self.tickets if for_this_thread else ():
                if earlier.thread == ticket.thread:
                    break
                if not earlier.thread and ticket.thread in (earlier.worker_threads or ()):
                    raise StateError(
                        f"{self.what} is due first to a submitted run that needs this thread; "
                        "use it outside layers and the callbacks of futures"
                    )
            else:
                self.tickets.append(ticket)
                return ticket
        raise StateError(
            f"{self.what} is in use by a call around this one, so this would wait for ever"
        )

    cdef int wait(self, Ticket ticket, double deadline, bint only_until_ready) except -1:
        """Wait until all earlier tickets have left, or only until they are all ready."""
        ticket.thread = PyThread_get_thread_ident()
        if self.is_next(ticket, only_until_ready):
            return 0
        while True:
            gate = Lock()
            gate.acquire()
            with cython.critical_section(self):
                if self.is_next(ticket, only_until_ready):
                    return 0
                ticket.gate, first = gate, <Ticket>self.tickets[0]
            if monotonic() >= deadline:
                raise PoolTimeoutError(f"{self.what} did not come free in time")
            if first.forks != fork_count() and first.thread not in _current_frames():
                raise StateError(f"{self.what} is held by a thread that was lost in a fork")
            gate.acquire(True, max(min(deadline - monotonic(), SIGNAL_SECONDS), 0))
            PyErr_CheckSignals()

    cdef int set_ready(self, Ticket ticket) except -1:
        with cython.critical_section(self):
            ticket.is_ready = True
            return self.wake()

    cdef int leave(self, Ticket ticket) except -1:
        """Release the mutex, or give up waiting for it. It may be repeated."""
        cdef Py_ssize_t index
        with cython.critical_section(self):
            for index in range(len(self.tickets)):
                if self.tickets[index] is ticket:
                    del self.tickets[index]
                    return self.wake()
        return 0

    cdef Ticket held_ticket(self):
        """The ticket with which this thread holds the mutex, or None."""
        cdef unsigned long thread = PyThread_get_thread_ident()
        with cython.critical_section(self):
            if self.tickets and (<Ticket>self.tickets[0]).thread == thread:
                return self.tickets[0]
        return None

    cdef bint is_next(self, Ticket ticket, bint only_until_ready) except -1:
        cdef Ticket earlier
        with cython.critical_section(self):
            for earlier in self.tickets:
                if earlier is ticket:
                    break
                if not (only_until_ready and earlier.is_ready):
                    return False
        return True

    cdef int wake(self) except -1:
        """Wake the first ticket, and the first that is not ready. Call in the critical section."""
        cdef Ticket ticket
        for ticket in self.tickets:
            if ticket.gate is not None and (not ticket.is_ready or ticket is self.tickets[0]):
                ticket.gate.release()
                ticket.gate = None
            if not ticket.is_ready:
                break
        return 0
