"""The quick route by which a pool lends. All that rests on pyopencl's insides is here.

Making a pyopencl wrapper costs as much as all of MemoryPool's allocation, and a wrapper takes no
weak reference. So lent wrappers have a type of their own, whose deallocator returns the block and
keeps the object for the next loan, as CPython's own free lists do.

A released wrapper still names a sub-buffer, which is soon another's or gone, and pyopencl would use
it unchecked. So until it is lent again or dies, it has a type that pyopencl does not accept.

A pool takes the plain route if this module refuses to load, or fails `passes_trial`.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_REFCNT, Py_XDECREF
from libc.stdint cimport uintptr_t

from armalloc._dropin.debug cimport PyErr_Fetch, PyErr_Restore
from armalloc._native.spinlock cimport (
    FREE_THREADED,
    assign_lock,
    lock_unless_gil,
    unlock_unless_gil,
)
from armalloc._native.address_map cimport (
    AddressMap,
    address_map_add,
    address_map_get,
    address_map_pop,
)
from armalloc.opencl._dropin.cut cimport Cut

from pyopencl import Buffer, Error

from armalloc.errors import StateError
from armalloc.opencl._dropin.lent_buffers import RELEASED_TWICE, WAS_RELEASED, lent_buffer_type


cdef extern from "Python.h":
    """
    #define set_allocator(kind, function) ((kind)->tp_alloc = (function))
    """
    void set_allocator(PyTypeObject* kind, object (*function)(PyTypeObject*, Py_ssize_t))
    void Py_SET_TYPE(PyObject* instance, PyTypeObject* kind)
    PyObject* PyObject_Init(PyObject* instance, PyTypeObject* kind)
    void PyObject_GC_Track(void* instance)
    void PyObject_GC_UnTrack(void* instance)

cdef PyTypeObject* plain_type = <PyTypeObject*>Buffer
cdef PyTypeObject* pooled_type
# The cut of each lent wrapper, with a reference to it. A wrapper's own attributes would not do:
# the garbage collector clears them before the wrapper dies.
cdef AddressMap loans
cdef AddressMap remains  # the `size_and_hash` of each released wrapper, with a reference to it
cdef int* loans_mutex = assign_lock()  # guards both


cdef inline void clear_attributes(wrapper) noexcept:
    plain_type.tp_clear(wrapper)


cdef inline bint is_only_ours(PyObject* wrapper) noexcept:
    return not FREE_THREADED and Py_REFCNT(<object>wrapper) == 1


cdef int revoke(wrapper) except -1:
    """Drop a released wrapper's reference to its sub-buffer, which would keep the region."""
    enable(<PyObject*>wrapper)
    try:
        Buffer.release(wrapper)
    except Error:  # the program did just that
        pass
    finally:
        disable(<PyObject*>wrapper)
    return 0


cdef inline void disable(PyObject* wrapper) noexcept:
    """The wrapper has no attributes. It keeps its reference to its true type."""
    PyObject_GC_UnTrack(wrapper)
    Py_SET_TYPE(wrapper, <PyTypeObject*>ReleasedBuffer)


cdef inline void enable(PyObject* wrapper) noexcept:
    Py_SET_TYPE(wrapper, pooled_type)
    PyObject_GC_Track(wrapper)


cdef inline void revive(PyObject* wrapper) noexcept:
    """Turn a released wrapper that the program has dropped back into a buffer."""
    lock_unless_gil(loans_mutex)
    cdef void* found = address_map_pop(&remains, wrapper)
    unlock_unless_gil(loans_mutex)
    Py_XDECREF(<PyObject*>found)
    enable(wrapper)


@cython.final
@cython.no_gc
cdef class QuickCut(Cut):
    """Its `references` also count the wrappers that it keeps or has lent."""

    cdef object spare  # a wrapper that nothing else refers to
    cdef object released  # a wrapper that the program released, and may still refer to
    cdef tuple size_and_hash  # what a released wrapper still tells

    def __init__(self, factory, offset, size):
        Cut.__init__(self, factory, offset, size)
        self.size_and_hash = self.size, hash(self.owner)

    def __dealloc__(self):
        if self.released is not None:
            revoke(self.released)

    cdef object lend(self):
        if self.spare is not None:
            wrapper, self.spare = self.spare, None
        elif self.released is not None and is_only_ours(<PyObject*>self.released):
            wrapper, self.released = self.released, None
            revive(<PyObject*>wrapper)
        else:
            wrapper = self.new_wrapper()
        Py_INCREF(self)
        lock_unless_gil(loans_mutex)
        cdef bint added = address_map_add(&loans, <void*>wrapper, <void*>self)
        unlock_unless_gil(loans_mutex)
        if not added:
            Py_DECREF(self)
            self.spare = wrapper
            raise MemoryError
        return wrapper

    cdef object new_wrapper(self):
        wrapper = Buffer.from_int_ptr(<uintptr_t>self.mem)
        self.references += 1
        Py_INCREF(PooledBuffer)
        Py_SET_TYPE(<PyObject*>wrapper, pooled_type)
        Py_DECREF(Buffer)
        return wrapper

    cdef int keep_released(self, wrapper) except -1:
        """Keep the latest released wrapper, to lend again once the program has dropped it."""
        lock_unless_gil(loans_mutex)
        if address_map_add(&remains, <void*>wrapper, <void*>self.size_and_hash):
            Py_INCREF(self.size_and_hash)
        unlock_unless_gil(loans_mutex)
        disable(<PyObject*>wrapper)
        if self.released is not None:
            if self.spare is None and is_only_ours(<PyObject*>self.released):
                self.spare = self.released
                revive(<PyObject*>self.spare)
            else:
                revoke(self.released)
                self.references -= 1
        self.released = wrapper
        return 0


cdef inline QuickCut end_loan(void* wrapper):
    lock_unless_gil(loans_mutex)
    cdef void* found = address_map_pop(&loans, wrapper)
    unlock_unless_gil(loans_mutex)
    if found == NULL:
        return None
    cdef QuickCut cut = <QuickCut>found
    Py_DECREF(cut)
    return cut


cdef QuickCut find_loan(wrapper):
    cdef QuickCut cut = None
    lock_unless_gil(loans_mutex)
    cdef void* found = address_map_get(&loans, <void*>wrapper)
    if found != NULL:
        cut = <QuickCut>found
    unlock_unless_gil(loans_mutex)
    return cut


cdef tuple size_and_hash_of(wrapper):
    lock_unless_gil(loans_mutex)
    cdef void* found = address_map_get(&remains, <void*>wrapper)
    unlock_unless_gil(loans_mutex)
    if found == NULL:  # there was no memory to note them
        raise StateError(WAS_RELEASED)
    return <tuple>found


@cython.final
@cython.internal
cdef class ReleasedBuffer:
    """What a buffer becomes at `release()`. It keeps its size, and its place in a set or dict."""

    @property
    def size(self):
        return size_and_hash_of(self)[0]

    def __hash__(self):
        return size_and_hash_of(self)[1]

    def release(self):
        raise StateError(RELEASED_TWICE)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(PooledBuffer, name):
            raise AttributeError(f"a released buffer has no attribute {name!r}")
        raise StateError(WAS_RELEASED)

    def __getitem__(self, part):
        raise StateError(WAS_RELEASED)

    def __getbuffer__(self, Py_buffer* view, int flags):
        # pyopencl takes whatever is no Buffer for host memory.
        raise StateError(WAS_RELEASED)


class PooledBuffer(lent_buffer_type(Buffer)):
    """A buffer from a pool. Its block goes back when it is released or collected."""

    __slots__ = ()

    def _cut(self):
        return find_loan(self)

    def release(self):
        """Return the block now. Any later use of the buffer raises."""
        cdef QuickCut cut = end_loan(<void*>self)
        if cut is None:
            raise StateError(RELEASED_TWICE)
        clear_attributes(self)
        try:
            cut.keep_released(self)
        finally:
            cut.on_return(cut)


cdef void deallocate(PyObject* wrapper) noexcept:
    cdef QuickCut cut = end_loan(wrapper)
    if cut is None:
        plain_type.tp_dealloc(wrapper)
        return
    cdef PyTypeObject* kind = wrapper.ob_type
    cdef PyObject* error[3]
    PyErr_Fetch(&error[0], &error[1], &error[2])
    # Untracking takes it out of any collection that is under way.
    PyObject_GC_UnTrack(wrapper)
    PyObject_Init(wrapper, kind)
    Py_DECREF(<object>kind)
    PyObject_GC_Track(wrapper)
    clear_attributes(<object>wrapper)
    if cut.spare is not None:
        cut.references -= 1
    cut.spare = <object>wrapper
    Py_DECREF(<object>wrapper)
    cut.on_return(cut)
    cut = None
    PyErr_Restore(error[0], error[1], error[2])


cdef object refuse_to_allocate(PyTypeObject* _kind, Py_ssize_t _items):
    raise TypeError("a released buffer comes only from release()")


cdef void deallocate_released(PyObject* wrapper) noexcept:
    revive(wrapper)
    plain_type.tp_dealloc(wrapper)


cdef void count_return(Cut cut) noexcept:
    (<list>cut.core).append(None)


def passes_trial(factory):
    """Whether a real loan comes back, both when it is dropped and when it is released."""
    cdef QuickCut cut = QuickCut(factory, 0, 1)
    cdef Cut plain = Cut(factory, 0, 1)  # to count with, once `cut` is gone
    cdef void* mem = cut.mem
    owner, at_rest, returns = cut.owner, cut.references, []
    if type(Buffer.from_int_ptr(<uintptr_t>mem)) is not Buffer:
        return False
    cut.core, cut.on_return = returns, count_return
    try:
        wrapper = cut.lend()
        wrapper.mark = True
        wrapper = None
        wrapper = cut.lend()
        if len(returns) != 1 or vars(wrapper) or wrapper != owner or wrapper.size != 1:
            return False
        wrapper.release()
    except (AttributeError, TypeError):
        return False
    try:
        Buffer.size.__get__(wrapper)
    except (StateError, TypeError):  # pyopencl must refuse it now
        wrapper = cut = None
        return len(returns) == 2 and plain.count_holders(mem) == at_rest
    return False


if (
    PooledBuffer.__basicsize__ != Buffer.__basicsize__
    or plain_type.tp_clear == NULL
    or Buffer.__weakrefoffset__
):
    raise ImportError("this pyopencl lays out its Buffer in a way that armalloc does not know")
pooled_type = <PyTypeObject*>PooledBuffer
pooled_type.tp_dealloc = deallocate
(<PyTypeObject*>ReleasedBuffer).tp_dealloc = deallocate_released
set_allocator(<PyTypeObject*>ReleasedBuffer, refuse_to_allocate)
