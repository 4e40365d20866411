"""A lock that Ctrl-C cannot lose, and that raises where a plain one would wait for ever."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

import sys
from threading import Lock
from time import monotonic

from armalloc._checks import checked_timeout
from armalloc.errors import PoolTimeoutError, StateError


cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident() noexcept nogil

# A signal that comes just before a wait begins does not end that wait, so it waits in slices.
cdef double SIGNAL_SECONDS = 0.05


cdef class Turns:
    """Lets one thread at a time use `what`."""

    cdef object lock
    cdef str what
    cdef unsigned long holder  # its thread, or 0

    def __cinit__(self, str what not None, *_):
        self.lock, self.what = Lock(), what

    def take(self, timeout, function, *arguments):
        """Return `function(*arguments)`, after a wait of at most `timeout` seconds."""
        if not self.lock.acquire(False):
            self.wait(checked_timeout(timeout))
        # No bytecode runs from there to the `try`, so Ctrl-C cannot strike.
        self.holder = PyThread_get_thread_ident()
        try:
            return function(*arguments)
        finally:
            self.holder = 0
            self.lock.release()

    cdef int wait(self, double seconds) except -1:
        cdef double deadline = monotonic() + seconds
        cdef unsigned long holder = self.holder
        if holder == PyThread_get_thread_ident():
            raise StateError(
                f"{self.what} is in use by a call around this one, so this would wait for ever"
            )
        while not self.lock.acquire(True, max(min(deadline - monotonic(), SIGNAL_SECONDS), 0)):
            PyErr_CheckSignals()
            if monotonic() >= deadline:
                raise PoolTimeoutError(f"{self.what} did not come free in {seconds:g} s")
            holder = self.holder
            if holder and holder not in sys._current_frames() and holder == self.holder:
                raise StateError(f"{self.what} is held by a thread that was lost in a fork")
        return 0


@cython.final
cdef class StateTurns(Turns):
    """The turns on a state, whose buffers change places at the very end of a run's turn."""

    cdef list handover
    cdef public int64_t runs

    def __cinit__(self, what, list handover not None):
        self.handover = handover

    def advance(self, list memories, run, request, timeout, start, /):
        """Take a turn for `run(request, timeout, start)`, and reorder `memories` if it succeeds."""
        if not self.lock.acquire(False):
            self.wait(checked_timeout(timeout))
        self.holder = PyThread_get_thread_ident()  # as in `take`, Ctrl-C cannot strike here
        try:
            run(request, timeout, start)
            moved = [memories[index] for index in self.handover]
            PyErr_CheckSignals()  # or a Ctrl-C that has already come would be raised after the swap
            memories[:] = moved
            self.runs += 1
        finally:
            self.holder = 0
            self.lock.release()
