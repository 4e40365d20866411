"""The recorded lifetimes of one group and its clones."""

cimport cython

from collections import namedtuple
from itertools import count

from armalloc.planning import Trace

# `upper` is None until the life ends; `fixed` is an offset, or -1.
Life = namedtuple("Life", "info alignment name lower upper fixed")

cdef object versions = count(1)


@cython.final
cdef class Lifetimes:
    """Lives in the order they began. Each change is made first, and the version renewed after."""

    def __cinit__(self):
        self.lives = []
        self.clock = 0
        self.version = next(versions)

    @cython.critical_section
    def begin(self, info, alignment, name):
        """Return the index of a new life."""
        lower = self.clock
        self.clock += 1  # before Life(), which runs Python code and so lets other threads in
        life = Life(info, alignment, name, lower, None, -1)
        cdef Py_ssize_t index = len(self.lives)
        self.lives.append(life)
        self.version = next(versions)
        return index

    def end(self, Py_ssize_t index):
        with cython.critical_section(self):
            upper = self.clock
        self.lives[index] = self.lives[index]._replace(upper=upper)
        self.version = next(versions)

    def fill(self, list lives not None):
        """Take whole lives, in place of recording them."""
        clock = max([life.upper for life in lives], default=0)
        with cython.critical_section(self):
            self.lives.extend(lives)
            self.clock = clock
        self.version = next(versions)

    def retire(self):
        self.retired = True
        self.version = next(versions)

    def snapshot(self):
        """Return a version, and lives that are at least that new."""
        version = self.version
        return version, tuple(self.lives)


def trace_of(lives, least_alignment=1):
    """The lives as a Trace. One that never ended lasts to the end."""
    end = max([life.lower + 1 if life.upper is None else life.upper for life in lives], default=0)
    ids = {}
    for index, life in enumerate(lives):
        label = str(index) if life.name is None else life.name
        while label in ids:
            label = f"{label}#{index}"
        ids[label] = None
    return Trace(
        lower=[life.lower for life in lives],
        upper=[end if life.upper is None else life.upper for life in lives],
        size=[life.info.nbytes for life in lives],
        alignment=[
            max(life.alignment, life.info.dtype.alignment, least_alignment) for life in lives
        ],
        ids=list(ids),
        fixed=[life.fixed for life in lives],
    )
