"""Reuses pyopencl's wrapper objects. All that relies on pyopencl's internals is here.

Making a pyopencl wrapper costs as much as all of MemoryPool's allocation, and a wrapper takes no
weak reference. So pooled buffers have a type of their own, whose deallocator frees the block and
keeps the object for the next allocation, as CPython's own free lists do.

A released wrapper still names a sub-buffer, which is soon another's or gone, and pyopencl would use
it unchecked. So until it is reused or dies, it has a type that pyopencl does not accept.

If this module refuses to load, or fails `passes_trial`, pools make a new wrapper each time.
"""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_Occurred, PyErr_Restore
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_REFCNT, Py_XDECREF
from libc.stdint cimport uintptr_t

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
from armalloc.opencl._dropin.sub_buffer cimport SubBuffer

from pyopencl import Buffer, Error

from armalloc.errors import StateError
from armalloc.opencl._dropin.pooled_buffer import RELEASED_TWICE, WAS_RELEASED, pooled_buffer_base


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
# A reference to the sub-buffer of each active wrapper. A wrapper's own attributes would not do:
# the garbage collector clears them before the wrapper dies.
cdef AddressMap active
cdef AddressMap released_info  # a reference to the `size_and_hash` of each released wrapper
cdef int* maps_mutex = assign_lock()  # guards both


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
    lock_unless_gil(maps_mutex)
    cdef void* found = address_map_pop(&released_info, wrapper)
    unlock_unless_gil(maps_mutex)
    Py_XDECREF(<PyObject*>found)
    enable(wrapper)


@cython.final
@cython.no_gc
cdef class ReusingSubBuffer(SubBuffer):
    """Its `references` also count the wrappers that it keeps or has handed out."""

    cdef object spare  # a wrapper that nothing else refers to
    cdef object released  # a wrapper that the program released, and may still refer to
    cdef tuple size_and_hash  # what a released wrapper still tells

    def __init__(self, factory, offset, size):
        SubBuffer.__init__(self, factory, offset, size)
        self.size_and_hash = self.size, hash(self.owner)

    def __dealloc__(self):
        if self.released is not None:
            revoke(self.released)

    cdef object wrap(self):
        if self.spare is not None:
            wrapper, self.spare = self.spare, None
        elif self.released is not None and is_only_ours(<PyObject*>self.released):
            wrapper, self.released = self.released, None
            revive(<PyObject*>wrapper)
        else:
            wrapper = self.new_wrapper()
        Py_INCREF(self)
        lock_unless_gil(maps_mutex)
        cdef bint added = address_map_add(&active, <void*>wrapper, <void*>self)
        unlock_unless_gil(maps_mutex)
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
        """Keep the latest released wrapper, to reuse once the program has dropped it."""
        lock_unless_gil(maps_mutex)
        if address_map_add(&released_info, <void*>wrapper, <void*>self.size_and_hash):
            Py_INCREF(self.size_and_hash)
        unlock_unless_gil(maps_mutex)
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


cdef inline ReusingSubBuffer pop_active(void* wrapper):
    lock_unless_gil(maps_mutex)
    cdef void* found = address_map_pop(&active, wrapper)
    unlock_unless_gil(maps_mutex)
    if found == NULL:
        return None
    cdef ReusingSubBuffer sub = <ReusingSubBuffer>found
    Py_DECREF(sub)
    return sub


cdef ReusingSubBuffer find_active(wrapper):
    cdef ReusingSubBuffer sub = None
    lock_unless_gil(maps_mutex)
    cdef void* found = address_map_get(&active, <void*>wrapper)
    if found != NULL:
        sub = <ReusingSubBuffer>found
    unlock_unless_gil(maps_mutex)
    return sub


cdef tuple size_and_hash_of(wrapper):
    lock_unless_gil(maps_mutex)
    cdef void* found = address_map_get(&released_info, <void*>wrapper)
    unlock_unless_gil(maps_mutex)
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


class PooledBuffer(pooled_buffer_base(Buffer)):
    """A buffer from a pool. Its block goes back when it is released or collected."""

    __slots__ = ()

    def _sub_buffer(self):
        return find_active(self)

    def release(self):
        """Return the block now. Any later use of the buffer raises."""
        cdef ReusingSubBuffer sub = pop_active(<void*>self)
        if sub is None:
            raise StateError(RELEASED_TWICE)
        clear_attributes(self)
        try:
            sub.keep_released(self)
        finally:
            sub.on_free(sub)


cdef void deallocate(PyObject* wrapper) noexcept:
    cdef ReusingSubBuffer sub = pop_active(wrapper)
    if sub is None:
        plain_type.tp_dealloc(wrapper)
        return
    cdef PyTypeObject* kind = wrapper.ob_type
    cdef PyObject* error[3]
    cdef bint is_raising = PyErr_Occurred() != NULL
    if is_raising:
        PyErr_Fetch(&error[0], &error[1], &error[2])
    # Untracking takes it out of any collection that is under way.
    PyObject_GC_UnTrack(wrapper)
    PyObject_Init(wrapper, kind)
    Py_DECREF(<object>kind)
    PyObject_GC_Track(wrapper)
    clear_attributes(<object>wrapper)
    if sub.spare is not None:
        sub.references -= 1
    sub.spare = <object>wrapper
    Py_DECREF(<object>wrapper)
    sub.on_free(sub)
    sub = None
    if is_raising:
        PyErr_Restore(error[0], error[1], error[2])


cdef object refuse_to_allocate(PyTypeObject* _kind, Py_ssize_t _items):
    raise TypeError("a released buffer comes only from release()")


cdef void deallocate_released(PyObject* wrapper) noexcept:
    revive(wrapper)
    plain_type.tp_dealloc(wrapper)


cdef void count_free(SubBuffer sub) noexcept:
    (<list>sub.core).append(None)


def passes_trial(factory):
    """Whether a real buffer frees its block, both when dropped and when released."""
    cdef ReusingSubBuffer sub = ReusingSubBuffer(factory, 0, 1)
    cdef SubBuffer plain = SubBuffer(factory, 0, 1)  # to count with, once `sub` is gone
    cdef void* mem = sub.mem
    owner, at_rest, returns = sub.owner, sub.references, []
    if type(Buffer.from_int_ptr(<uintptr_t>mem)) is not Buffer:
        return False
    sub.core, sub.on_free = returns, count_free
    try:
        wrapper = sub.wrap()
        wrapper.mark = True
        wrapper = None
        wrapper = sub.wrap()
        if len(returns) != 1 or vars(wrapper) or wrapper != owner or wrapper.size != 1:
            return False
        wrapper.release()
    except (AttributeError, TypeError):
        return False
    try:
        Buffer.size.__get__(wrapper)
    except (StateError, TypeError):  # pyopencl must refuse it now
        wrapper = sub = None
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
