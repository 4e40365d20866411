"""The `with` block of `planned()`. Python raises Ctrl-C at the first line of any function, so an
`__exit__` written in Python may never run. These are compiled, and tidy up before they run any.
"""

cimport cython

from armalloc._dropin.core cimport Core

import functools

from armalloc.errors import StateError


@cython.final
cdef class Pass:
    """A pass inside another, or beside another thread's, is not a pass of its own."""

    cdef Core core
    cdef object turn  # a lock, held through a pass and its review
    cdef object review
    cdef object scope  # another block to be in meanwhile, or None
    cdef bint entered
    cdef bint has_turn

    def __cinit__(self, Core core not None, turn, review, scope):
        self.core, self.turn, self.review, self.scope = core, turn, review, scope

    def __enter__(self):
        if self.entered:
            raise StateError("this pass is already open; call planned() for each")
        if self.scope is not None:
            self.scope.__enter__()
        self.entered, self.has_turn = True, self.turn.acquire(False)
        if self.has_turn:
            self.core.begin_pass()

    def __exit__(self, kind, error, traceback):
        cdef bint had_turn = self.has_turn
        self.entered = self.has_turn = False
        try:
            try:
                outcome = self.core.end_pass() if had_turn else None
            finally:
                if self.scope is not None:
                    self.scope.__exit__(kind, error, traceback)
            if had_turn and kind is None:
                self.review(outcome)
        finally:
            if had_turn:
                self.turn.release()

    def __del__(self):
        if self.has_turn:
            self.has_turn = False
            try:
                self.core.end_pass()
            finally:
                self.turn.release()

    def __call__(self, function):
        """As a decorator, make each call a pass."""

        @functools.wraps(function)
        def in_a_pass(*args, **options):
            with Pass(self.core, self.turn, self.review, self.scope):
                return function(*args, **options)

        return in_a_pass
