"""For code that runs as an object dies, which may be at exit.

Python only reports what a `__del__` raises, so a Ctrl-C that strikes there would be lost.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetInterrupt

import sys


cdef extern from "Python.h":
    object bound_method "PyMethod_New" (object function, object instance)

cdef enum:
    MOST_TRIES = 4  # in case the function raises KeyboardInterrupt by itself

cdef object is_finalizing = sys.is_finalizing  # module globals are gone by then


cdef bint interpreter_is_exiting() except -1:
    return is_finalizing()


@cython.final
cdef class Finalizer:
    cdef object function

    def __cinit__(self, function):
        self.function = function

    def __get__(self, instance, kind):
        return self if instance is None else bound_method(self, instance)

    def __call__(self, *arguments):
        cdef bint interrupted = False
        try:
            for _ in range(MOST_TRIES):
                try:
                    PyErr_CheckSignals()  # so that one that is pending does not strike inside
                    return self.function(*arguments)
                except KeyboardInterrupt:
                    interrupted = True
        finally:
            if interrupted:
                PyErr_SetInterrupt()


def finalizer(function):
    """Decorates a `__del__`. If Ctrl-C cuts it short, it runs again, and then Ctrl-C strikes anew.

    So it must be safe to repeat.
    """
    return Finalizer(function)
