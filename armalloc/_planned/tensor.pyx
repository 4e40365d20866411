"""Tensors: a shape and type, and the way to their memory."""

cimport cython

from armalloc._planned.pool_hold cimport PoolHold, checked_view
from armalloc._pool cimport ViewTable
from armalloc.memory._expired cimport make_read_only
from armalloc.memory._view cimport View

import numpy as np

from armalloc._checks import checked_alignment, checked_instance
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, StateError, TraceError
from armalloc.memory._allocators import (
    HostAllocator,
    IAllocator,
    Region,
    get_global_allocator,
    region_from,
)
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._foreign import require_dtype_or_bytes


cdef class Tensor:
    """Tensor(shape, dtype, alignment=0, allocator=None, name=None)\n--\n
    A dense array whose memory comes from a group, from an allocator, or from the caller.

    It has none until its group is acquired, or until `allocate` or `import_memory`. Then reach it
    by `array` on the host, by `buffer` or `cl_array` in OpenCL, or by `mapped` in either.

    `alignment` is a power of two, in bytes, or 0 for the default. `allocator` serves a tensor in no
    group; without one, the global allocator does, or else a `HostAllocator`. `name` appears in
    errors and traces.
    """

    def __init__(self, shape, dtype, alignment=0, allocator=None, name=None):
        if self._info is not None:
            raise StateError(f"{self!r} cannot be initialised again; make a new Tensor")
        try:
            info = TensorInfo(shape, dtype)
            self.alignment = checked_alignment(alignment)
        except TraceError as error:
            raise TraceError(f"tensor{'' if name is None else f' {name!r}'}: {error}") from None
        if allocator is not None:
            self.allocator = checked_instance(allocator, IAllocator, "allocator")
        if name is not None:
            self.name = checked_instance(name, str, "a tensor's name")
        self._info = info

    def __repr__(self):
        if self._info is None:
            return "<uninitialised tensor>"
        name = "" if self.name is None else f" {self.name!r}"
        return f"<tensor{name} {self._info.shape} {self._info.dtype}>"

    @property
    def info(self):
        """The shape and type, as a `TensorInfo`."""
        if self._info is None:
            raise StateError(f"{type(self).__name__}.__init__ must call Tensor.__init__")
        return self._info

    @property
    def shape(self):
        """The length of each axis."""
        return self.info.shape

    @property
    def dtype(self):
        """The NumPy type of the elements."""
        return self.info.dtype

    @property
    def nbytes(self):
        """The bytes that the elements take, without padding."""
        return self.info.nbytes

    @property
    def array(self):
        """The NumPy view of a tensor in host memory. In a group, it ends at the release."""
        cdef View view = self.view()
        with cython.critical_section(view):
            array = view.array
        if array is None:
            raise StateError(f"{self!r} is in OpenCL memory; use `with tensor.mapped() as array`")
        return array

    def __array__(self, dtype=None, copy=None):
        """`np.asarray(tensor)` is `tensor.array`."""
        return np.array(self.array, dtype, copy=copy)

    @property
    def buffer(self):
        """The OpenCL buffer, of the tensor's exact length. An empty tensor has None."""
        cdef View view = self.view()
        if view.array is not None:
            raise StateError(f"{self!r} is in host memory; for a buffer, use a ClAllocator")
        return view.buffer

    @property
    def cl_array(self):
        """A pyopencl Array over `buffer`, on the group's queue."""
        cdef View view = self.view()
        queue = self.queue()
        with cython.critical_section(view):
            if view.queue is queue and view.cl_array is not None:
                return view.cl_array
        array = view.bind(queue)
        cdef PoolHold hold = self.current_hold()
        cdef ViewTable table = None if hold is None else hold.held_table()
        if table is not None:
            table.note_cl_array(self.index, array)
        return array

    def mapped(self, mode="rw"):
        """A context that waits for the queue, and gives a NumPy array of the tensor.

        With "r" the array is read-only, and so is any after the block. "w" and "rw" keep what is
        not written. "discard" is for a block that writes every element: where mapping copies, it
        spares the copy to the host.
        """
        if mode not in ("r", "w", "rw", "discard"):
            raise TraceError(f"mode must be 'r', 'w', 'rw' or 'discard', not {mode!r}")
        self.view()
        return MappedTensor(self, mode != "discard", mode != "r")

    def allocate(self):
        """In a group, END the tensor's life, as Compute Library does. Otherwise take memory."""
        cdef PoolHold hold = self.current_hold()
        if hold is not None:
            hold.lifetime_manager.end_lifetime(self)
            return
        self.require_unbound("allocate")
        info = self.info
        alignment = max(self.alignment, info.dtype.alignment)
        region = region_from(self._chosen_allocator(), info.nbytes, alignment)
        self.bind(None, 0, region._view(0, info))

    def import_memory(self, memory):
        """Use `memory` in place, and keep it alive until `free`. It replaces an earlier import."""
        if self.current_hold() is not None:
            raise MemoryImportError(f"{self!r} is in a group, which gives it its memory")
        info = self.info
        alignment = max(self.alignment, info.dtype.alignment)
        cdef View view
        with cython.critical_section(self):
            view = self.own_view if self.imported else None
        if view is not None:
            view.prepare_reimport(memory)
        try:
            require_dtype_or_bytes(memory, info.dtype)
            if isinstance(memory, DmaBuf):
                memory._admit_import(info)
            if isinstance(memory, Region):
                memory._require_fit(info.nbytes, alignment)
                view = memory._view(0, info)
            else:
                storage = self._chosen_allocator()._import(memory, info.nbytes, alignment)
                view = storage.view(0, info)
        except MemoryImportError as error:
            raise MemoryImportError(f"cannot import memory into {self!r}: {error}") from None
        self.free()
        self.bind(None, 0, view)
        self.imported = True

    def free(self):
        """Let go of the tensor's own or imported memory. Views of it stay valid.

        For an import it first waits for the queue, so that the caller has its memory back whole.
        """
        if self.current_hold() is not None:
            raise StateError(f"{self!r} is in a group; clear() its manager to free the memory")
        view = None  # dies outside the critical section
        with cython.critical_section(self):
            view, self.own_view = self.own_view, view
            imported, self.imported = self.imported, False
        if view is not None:
            wait_for_release = view.dismiss() if imported else view.wait_for_release
            view = None
            if wait_for_release is not None:
                wait_for_release()

    def _view(self):
        return self.view()

    def _place(self):
        """The hold of its group, or None, and its index in that group's lifetimes."""
        with cython.critical_section(self):
            return self.hold, self.index

    def _begin_life(self, PoolHold hold not None):
        self.require_unbound("manage")
        hold.require_recording(f"add {self!r}")
        self.bind(hold, hold.lifetimes.begin(self.info, self.alignment, self.name), None)

    def _chosen_allocator(self):
        for allocator in (self.allocator, get_global_allocator()):
            if allocator is not None:
                return allocator
        return HostAllocator()

    cdef PoolHold current_hold(self):
        with cython.critical_section(self):
            return self.hold

    @cython.final
    cdef View view(self):
        cdef View view
        cdef PoolHold hold
        cdef Py_ssize_t index
        with cython.critical_section(self):
            view, hold, index = self.own_view, self.hold, self.index
        if hold is not None:
            with cython.critical_section(hold.pools):
                known = checked_view(hold, index)
                if known != NULL:
                    return <View>known
            table = hold.held_table()
            if table is None or index >= len(table.entries):
                raise StateError(
                    f"{self!r} has memory only inside `with group:`; in a clone, use clone[tensor]"
                )
            return table.view(index, hold.pools)
        if view is None:
            raise StateError(f"{self!r} has no memory; call allocate() or import_memory()")
        return view

    cdef object queue(self):
        """The queue of the pool that the group holds. None stands for the allocator's."""
        cdef PoolHold hold = self.current_hold()
        return None if hold is None else hold.pool_queue()

    cdef int require_unbound(self, str action) except -1:
        if self.hold is not None:
            raise StateError(f"cannot {action} {self!r}: it is already in a group")
        if self.own_view is not None:
            raise StateError(f"cannot {action} {self!r}: it already has memory; free() it first")
        return 0

    cdef int bind(self, PoolHold hold, Py_ssize_t index, View view) except -1:
        with cython.critical_section(self):
            if self.hold is None and self.own_view is None:
                self.hold, self.index, self.own_view = hold, index, view
                return 0
        raise StateError(f"another thread gave {self!r} memory at the same time")


cdef Tensor tensor_in(PoolHold hold, Py_ssize_t index):
    """A new tensor for a life that is already recorded."""
    cdef Tensor tensor = Tensor.__new__(Tensor)
    life = hold.lifetimes.lives[index]
    tensor._info, tensor.alignment, tensor.name = life.info, life.alignment, life.name
    tensor.hold, tensor.index = hold, index
    return tensor


@cython.final
cdef class MappedTensor:
    """While it is open, the tensor's group cannot be released."""

    cdef Tensor tensor
    cdef bint read, write
    cdef list opened  # (hold, view, queue, array) for each time it was entered

    def __cinit__(self, Tensor tensor not None, bint read, bint write):
        self.tensor, self.read, self.write, self.opened = tensor, read, write, []

    def __array__(self, dtype=None, copy=None):
        raise StateError("this is no array; use `with tensor.mapped() as array`")

    def __enter__(self):
        cdef PoolHold hold = self.tensor.current_hold()
        count_maps(hold, 1)
        try:
            view, queue = self.tensor.view(), self.tensor.queue()
            array = view.map(queue, self.read, self.write).view()
        except BaseException:
            count_maps(hold, -1)
            raise
        self.opened.append((hold, view, queue, array))
        if not self.write:
            make_read_only(array)
        if hold is not None:
            hold.note_mapped(array)
        return array

    def __exit__(self, *_):
        if not self.opened:
            raise StateError(f"{self.tensor!r} is not mapped")
        hold, view, queue, array = self.opened.pop()
        make_read_only(array)
        try:
            view.unmap(queue)
        finally:
            count_maps(hold, -1)

    def __del__(self):
        while self.opened:
            self.__exit__()


cdef void count_maps(PoolHold hold, Py_ssize_t change) noexcept:
    if hold is not None:
        with cython.critical_section(hold.pools):
            hold.open_maps += change
