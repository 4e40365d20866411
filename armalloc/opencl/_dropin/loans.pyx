"""The buffers that the OpenCL pool lends, and how it learns that they are back.

Making a pyopencl wrapper costs as much as all of MemoryPool's allocation, and a wrapper takes no
weak reference. So lent wrappers have a type of their own, whose deallocator returns the block and
keeps the object for the next loan, as CPython's own free lists do.

A released wrapper still names a sub-buffer, which is soon another's or gone, and pyopencl would use
it unchecked. So until it is lent again or dies, it has a type that pyopencl does not accept.
"""

cimport cython
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_REFCNT, Py_XDECREF
from libc.stdint cimport uint32_t, uintptr_t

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
from armalloc.opencl._driver.entry_points cimport check, cl

from pyopencl import Buffer, Error

from armalloc.errors import StateError, TraceError


cdef extern from "Python.h":
    """
    #define set_allocator(kind, function) ((kind)->tp_alloc = (function))
    """
    void set_allocator(PyTypeObject* kind, object (*function)(PyTypeObject*, Py_ssize_t))
    void Py_SET_TYPE(PyObject* instance, PyTypeObject* kind)
    PyObject* PyObject_Init(PyObject* instance, PyTypeObject* kind)
    void PyObject_GC_Track(void* instance)
    void PyObject_GC_UnTrack(void* instance)

cdef enum:
    MEM_MAP_COUNT = 0x1104
    MEM_REFERENCE_COUNT = 0x1105

cdef str WAS_RELEASED = "this buffer was released; allocate another"
cdef str RELEASED_TWICE = "this buffer was already released; release it only once"

cdef PyTypeObject* plain_type = <PyTypeObject*>Buffer
cdef PyTypeObject* pooled_type
# The cut of each lent wrapper, with a reference to it. A wrapper's own attributes would not do:
# the garbage collector clears them before the wrapper dies.
cdef AddressMap loans
cdef AddressMap remains  # the `size_and_hash` of each released wrapper, with a reference to it
cdef int* loans_mutex = assign_lock()  # guards both


cdef inline long query_count(void* mem, uint32_t name) except -1:
    cdef uint32_t count = 0
    cdef int status = cl.clGetMemObjectInfo(mem, name, sizeof(count), &count, NULL)
    if status:
        check(status, "clGetMemObjectInfo")
    return count


cdef inline long count_references(void* mem) except -1:
    return query_count(mem, MEM_REFERENCE_COUNT)


cdef inline void* handle_of(buffer) except NULL:
    return <void*><uintptr_t>buffer.int_ptr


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


cdef Cut new_cut(cutter, uint64_t offset, uint64_t size):
    cdef Cut cut = Cut.__new__(Cut)
    cut.cutter, cut.offset, cut.size = cutter, offset, size
    cut.owner = cutter.cut(offset, size)
    cut.mem = handle_of(cut.owner)
    cut.references = count_references(cut.mem)
    cut.size_and_hash = size, hash(cut.owner)
    return cut


@cython.final
@cython.no_gc
cdef class Cut:
    def __dealloc__(self):
        if self.released is not None:
            revoke(self.released)

    cdef object lend(self):
        """A wrapper that calls `on_return` once, when it is released or dies."""
        if self.spare is not None:
            wrapper, self.spare = self.spare, None
        elif self.released is not None and is_only_ours(<PyObject*>self.released):
            wrapper, self.released = self.released, None
            revive(<PyObject*>wrapper)
        else:
            wrapper = self.new_wrapper()
        self.exposed = False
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
        if Py_TYPE(wrapper) != plain_type:
            raise StateError(f"pyopencl gave a {type(wrapper)}, which a pool cannot lend")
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

    cdef object make_part(self, origin, size, flags):
        """OpenCL has no sub-buffer of a sub-buffer, so cut it from the region."""
        if not 0 <= origin < origin + size <= self.size:
            raise TraceError(f"{size} bytes from {origin} are not within a buffer of {self.size}")
        part = self.cutter.cut_sparingly(self.offset + origin, size, flags)
        entry = part, count_references(handle_of(part))
        wrapper = Buffer.from_int_ptr(part.int_ptr)
        with cython.critical_section(self):
            if self.parts is None:
                self.parts = []
            if len(self.parts) >= self.prune_at:
                self.parts = parts_in_use(self.parts)
                self.prune_at = 2 * len(self.parts) + 8
            self.parts.append(entry)
        return wrapper

    cdef bint is_shared(self) except -1:
        """Whether a map, a part or another handle still refers to this memory."""
        cdef long count = count_references(self.mem)
        self.broken |= count < self.references
        if self.parts is not None:
            self.parts = parts_in_use(self.parts) or None
            self.prune_at = 0
            if self.parts is not None:
                return True
        if count > self.references and self.by_map_count and not self.exposed:
            return query_count(self.mem, MEM_MAP_COUNT) > 0
        return count > self.references


cdef list parts_in_use(list parts):
    return [entry for entry in parts if count_references(handle_of(entry[0])) > entry[1]]


cdef inline Cut end_loan(void* wrapper):
    lock_unless_gil(loans_mutex)
    cdef void* found = address_map_pop(&loans, wrapper)
    unlock_unless_gil(loans_mutex)
    if found == NULL:
        return None
    cdef Cut cut = <Cut>found
    Py_DECREF(cut)
    return cut


cdef Cut find_loan(wrapper):
    cdef Cut cut = None
    lock_unless_gil(loans_mutex)
    cdef void* found = address_map_get(&loans, <void*>wrapper)
    if found != NULL:
        cut = <Cut>found
    unlock_unless_gil(loans_mutex)
    return cut


cdef Cut require_loan(wrapper):
    cdef Cut cut = find_loan(wrapper)
    if cut is None:
        raise StateError(WAS_RELEASED)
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


class PooledBuffer(Buffer):
    """A buffer from a pool. Its block goes back when it is released or collected."""

    __slots__ = ()

    @property
    def int_ptr(self):
        """The `cl_mem`. The block is not reused while a handle made from it lives."""
        cdef Cut cut = find_loan(self)
        if cut is not None:
            cut.exposed = True
        return Buffer.int_ptr.__get__(self)

    def release(self):
        """Return the block now. Any later use of the buffer raises."""
        cdef Cut cut = end_loan(<void*>self)
        if cut is None:
            raise StateError(RELEASED_TWICE)
        clear_attributes(self)
        try:
            cut.keep_released(self)
        finally:
            cut.on_return(cut)

    def get_sub_region(self, origin, size, flags=0):
        """A part of this buffer. The block is not reused while the part lives."""
        return require_loan(self).make_part(origin, size, flags)

    def __getitem__(self, part):
        cdef Cut cut = require_loan(self)
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TraceError(f"a buffer takes a slice with a step of 1, not {part!r}")
        start, stop, _ = part.indices(cut.size)
        return cut.make_part(start, stop - start, 0)

    def bind_to_queue(self, queue):
        """Does nothing, as for a buffer of MemoryPool. Declare queues to the pool."""

    def unbind_from_queue(self):
        """Does nothing, as for a buffer of MemoryPool."""


cdef void deallocate(PyObject* wrapper) noexcept:
    cdef Cut cut = end_loan(wrapper)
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
