"""How a pool becomes NumPy's allocator, and stops being it.

It is compiled because Python raises Ctrl-C at the first line of any function, so an `__exit__`
written in Python may never run.
"""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject

from armalloc._native.collector cimport pause_collector, resume_collector
from armalloc._native.spinlock cimport FREE_THREADED

import gc
import inspect
import math
import sys
from contextlib import suppress
from contextvars import Context, ContextVar, Token

from armalloc._recorder.numpy_observer import add_pool
from armalloc.errors import StateError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyDataMem_SetHandler(object handler)
    PyObject* PyDataMem_DefaultHandler

cdef extern from "Python.h":
    PyObject* PyEval_GetFrame "(PyObject*)PyEval_GetFrame"()
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

cdef extern from *:
    PyObject* current_context "(PyThreadState_Get()->context)"

cdef int SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# NumPy keeps its allocator in a context variable, so the entries are kept in one too, each with the
# token that restores what it replaced. Generators end in any order, so any may go first. Copies of
# a context share the dictionary, so it is never changed in place. No collection may run during a
# change, since it could close an abandoned generator, and so make another.
cdef object entries = ContextVar("entries", default={})
cdef object allocator = find_numpys_variable()
cdef Scope default_pool = None


cdef object find_numpys_variable():
    """NumPy does not export it, but it is all that setting an allocator leaves in a context."""
    context = Context()
    context.run(lambda: PyDataMem_SetHandler(<object>PyDataMem_DefaultHandler))
    (variable,) = context
    return variable


cdef object default_handler():
    return Context().run(allocator.get)


def set_default_pool(Scope pool):
    """Serve every context that has set no allocator, and return the pool that did so until now.

    That covers threads, greenlets and tasks alike, whenever they started. Python has no way to
    change a context variable's default, so this finds that field by its value.
    """
    global default_pool
    cdef PyObject** fields = <PyObject**><PyObject*>allocator
    cdef size_t index
    new = <object>PyDataMem_DefaultHandler if pool is None else pool._handler
    cdef size_t count = ContextVar.__basicsize__ // sizeof(PyObject*)
    with cython.critical_section(entries):
        old = default_handler()
        for index in range(count):
            if fields[index] == <PyObject*>old:
                Py_INCREF(new)
                fields[index] = <PyObject*>new
                if not FREE_THREADED:  # else another thread may be reading it
                    Py_DECREF(old)
                default_pool, pool = pool, default_pool
                return pool
    raise StateError("this Python lays out a ContextVar in a way that armalloc does not know")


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
        add_pool(self)

    cdef Entry push(self, bint is_install):
        if self.core is None:
            raise StateError("this pool is not set up; call Pool.__init__ from the subclass")
        cdef Entry entry = Entry.__new__(Entry)
        entry.scope, entry.frame = self, PyEval_GetFrame()
        entry.thread = PyThread_get_thread_ident()
        entry.is_install = is_install
        cdef bint collects = pause_collector()
        try:
            token = allocator.set(self._handler)
            # A token refers to its context, and that cycle would keep a dead thread's pool.
            entries.set({**entries.get(), entry: token.old_value if is_install else token})
        finally:
            if collects:
                resume_collector()
        return entry

    def _install(self):
        remove_install()
        self.push(True)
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
        cdef Entry entry = self.push(True)
        if blocks:
            outermost = next(iter(blocks))
            restore(entries.get()[entry])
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
        cdef Entry entry = self.push(False)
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


cdef int restore(replaced) except -1:
    """Given a token, a context that had no allocator of its own follows the default again."""
    if type(replaced) is Token:
        try:
            allocator.reset(replaced)
            return 0
        except (RuntimeError, ValueError):  # this context is a copy
            replaced = replaced.old_value
    allocator.set(default_handler() if replaced is Token.MISSING else replaced)
    return 0


cdef int remove(Entry entry) except -1:
    cdef dict present
    cdef list order
    cdef bint collects = pause_collector()
    try:
        present = entries.get().copy()
        order = list(present)
        replaced = present.pop(entry)
        if entry is order[-1]:
            restore(replaced)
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
