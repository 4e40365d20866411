"""How a pool becomes NumPy's allocator, and stops being it.

It is compiled because Python raises Ctrl-C at the first line of any function, so an `__exit__`
written in Python may never run.
"""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject

from armalloc._native.collector cimport pause_collector, resume_collector

import gc
import inspect
import math
import sys
from contextlib import suppress
from contextvars import Context, ContextVar

from armalloc.errors import StateError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyDataMem_SetHandler(object handler)

cdef extern from "Python.h":
    PyObject* PyEval_GetFrame "(PyObject*)PyEval_GetFrame"()
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

cdef extern from *:
    PyObject* current_context "(PyThreadState_Get()->context)"

cdef int SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# NumPy keeps its allocator in a context variable, so the entries are kept in one too, each with the
# allocator that it replaced. Generators end in any order, so any may go first. Copies of a context
# share the dictionary, so it is never changed in place. No collection may run during a change,
# since it could close an abandoned generator, and so make another.
cdef object entries = ContextVar("entries", default={})


@cython.final
@cython.internal
cdef class Entry:
    """A `with` block that is open, or an `install`, which never ends."""

    cdef Scope scope
    cdef PyObject* frame  # that entered; only its identity is used
    cdef long thread  # that entered
    cdef bint is_install
    cdef bint ended  # in another thread or task, which cannot change this one's allocator


cdef class Scope:
    """The part of `Pool` that `with` uses."""

    cdef public object _handler  # a capsule
    cdef object core
    cdef dict suspending  # the entries that generators made, by their frame's address

    def _serve_from(self, core, handler):
        self.core, self._handler, self.suspending = core, handler, {}

    cdef Entry push(self):
        if self.core is None:
            raise StateError("this pool is not set up; call Pool.__init__ from the subclass")
        cdef Entry entry = Entry.__new__(Entry)
        entry.scope, entry.frame = self, PyEval_GetFrame()
        entry.thread = PyThread_get_thread_ident()
        cdef bint collects = pause_collector()
        try:
            entries.set({**entries.get(), entry: PyDataMem_SetHandler(self._handler)})
        finally:
            if collects:
                resume_collector()
        return entry

    def _install(self):
        remove_install()
        self.push().is_install = True
        # A task's context ends with the task, so the thread's other contexts need the pool too.
        asyncio = sys.modules.get("asyncio")
        if asyncio is None or asyncio._get_running_loop() is None:
            return
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            with suppress(RuntimeError):  # its context is entered, so it is an outer one
                context_of(task).run(self._install_beneath)
        self.install_in_outer_contexts()

    def _install_beneath(self):
        """As `_install`, but the `with` blocks that are open keep their pools until they end."""
        remove_install()
        cdef dict blocks = entries.get()
        cdef Entry entry = self.push()
        entry.is_install = True
        if blocks:
            outermost = next(iter(blocks))
            PyDataMem_SetHandler(entries.get()[entry])
            entries.set({entry: blocks[outermost], **blocks, outermost: self._handler})

    cdef int install_in_outer_contexts(self) except -1:
        inner = <object>current_context
        try:
            PyContext_Exit(inner)
        except RuntimeError:  # the thread's own context, which was never entered
            return 0
        try:
            self._install_beneath()
            self.install_in_outer_contexts()
        finally:
            PyContext_Enter(inner)
        return 0

    def __enter__(self):
        remove_ended()
        cdef Entry entry = self.push()
        if entry.frame != NULL and (<object>entry.frame).f_code.co_flags & SUSPENDS:
            self.suspending.setdefault(<size_t>entry.frame, []).append(entry)
        return self

    def __exit__(self, kind, error, traceback):
        cdef Entry entry = self.entry_to_end()
        if entry is None:
            raise StateError("this pool was not entered here; leave it where it was entered")
        # Another thread may have a copy of the context, and leaving that would not end the block.
        if entry in entries.get() and entry.thread == PyThread_get_thread_ident():
            remove(entry)
        else:
            entry.ended = True
        remove_ended()
        # NumPy lets an allocator give no reason, so add it to NumPy's own error here.
        if isinstance(error, MemoryError) and hasattr(error, "shape") and hasattr(error, "dtype"):
            raise self.core.exhausted(math.prod(error.shape) * error.dtype.itemsize) from error

    cdef Entry entry_to_end(self):
        """That of the calling frame, or else, as for an `ExitStack`, this pool's latest."""
        cdef PyObject* frame = PyEval_GetFrame()
        cdef Entry entry, latest = None
        if self.suspending and (own := self.suspending.get(<size_t>frame)):
            if len(own) == 1:
                del self.suspending[<size_t>frame]
            return own.pop()
        for entry in reversed(entries.get()):
            if entry.scope is self and not (entry.is_install or entry.ended):
                if entry.frame == frame:
                    return entry
                if latest is None:
                    latest = entry
        if latest is not None and (own := self.suspending.get(<size_t>latest.frame)):
            if latest in own:
                own.remove(latest)
            if not own:
                del self.suspending[<size_t>latest.frame]
        return latest


cdef int remove(Entry entry) except -1:
    cdef dict present
    cdef list order
    cdef bint collects = pause_collector()
    try:
        present = entries.get().copy()
        order = list(present)
        replaced = present.pop(entry)
        if entry is order[-1]:
            PyDataMem_SetHandler(replaced)
        else:
            present[order[order.index(entry) + 1]] = replaced
        entries.set(present)
    finally:
        if collects:
            resume_collector()
    return 0


cdef int remove_install() except -1:
    cdef Entry entry
    for entry in entries.get():
        if entry.is_install:
            remove(entry)
    return 0


cdef object context_of(task):
    if hasattr(task, "get_context"):  # from Python 3.12
        return task.get_context()
    found = [each for each in gc.get_referents(task) if isinstance(each, Context)]
    return found[0] if found else task._context


cdef int remove_ended() except -1:
    cdef Entry entry
    for entry in entries.get():
        if entry.ended:
            remove(entry)
    return 0
