"""The buffers and pyopencl Arrays that kernels and layers get."""

cimport cython
from libc.stdint cimport uintptr_t

from armalloc.opencl._driver.entry_points cimport cl
from armalloc.opencl._driver.fence cimport finish, finish_at
from armalloc.opencl._driver.tracking cimport swap_run_queue
from armalloc.runtime._calls cimport RunQueue, View

import numpy as np
from pyopencl.array import Array

from armalloc._tensor_info import TensorInfo
from armalloc.opencl._driver.interception import is_intercepted
from armalloc.opencl._driver.tracking import mark, quirks_of
from armalloc.opencl._memory.imports import import_buffer


cdef class DeviceMemory:
    """The memory of one slot on a device. This base class serves a caller's own buffer.

    One buffer serves every shape, so only a view that starts inside it needs a sub-buffer.
    """

    cdef readonly object buffer
    cdef public bint zero_copy  # whether `map` gives its very bytes, or a staging buffer
    cdef public bint is_mapped  # also after an unmap that failed
    cdef public object queue  # the last that it was prepared for
    cdef object host_copy
    cdef dict sub_buffers  # by offset and size

    def __init__(self, buffer, queue):
        self.buffer, self.queue = buffer, queue

    def prepare(self, queue):
        """Make it ready for kernels on `queue`."""

    def buffer_of(self, View view not None, /):
        """A buffer that starts where `view` does. An empty view has None."""
        if 0 in view.shape:
            return None
        if not view.offset:
            return self.buffer
        with cython.critical_section(self):
            if self.sub_buffers is None:
                self.sub_buffers = {}
        key = view.offset, view.capacity
        if key not in self.sub_buffers:
            whole = self.whole_view()
            size = min(view.capacity, self.buffer.size - view.offset)
            part = whole.storage.view(whole.offset + view.offset, TensorInfo(size, np.uint8))
            # Another pool's kernel may have been given one meanwhile, and holds no reference to it.
            self.sub_buffers.setdefault(key, part.buffer)
        return self.sub_buffers[key]

    def whole_view(self):
        # All of the buffer, so that Arrays of any length over it share their sub-buffers.
        storage = import_buffer(self.queue, self.buffer, self.buffer.size, 1, writable=False)
        return storage.view(0, TensorInfo(0, np.uint8))

    def map(self, queue):
        """Its bytes on the host. Unless it is zero-copy, the caller transfers what it needs."""
        if self.host_copy is None:
            self.host_copy = np.empty(0 if self.buffer is None else self.buffer.size, np.uint8)
        return self.host_copy

    def unmap(self, queue):
        """It may be repeated, also after it has failed."""


@cython.final
cdef class ClRunQueue(RunQueue):
    cdef object queue
    cdef void* handle
    cdef object quirks  # of its driver; None if that is not intercepted

    def __cinit__(self, queue):
        self.queue, self.handle = queue, <void*><uintptr_t>queue.int_ptr
        self.quirks = quirks_of(queue.context) if is_intercepted(queue.context) else None

    def borrow(self, buffer, /):
        """The memory of a caller's buffer. Commands on it are serialized, like those on ours."""
        if buffer is not None and self.quirks is not None:
            mark(buffer, self.quirks)
        return DeviceMemory(buffer, self.queue)

    def __dealloc__(self):
        self.drop_event()

    cdef void drop_event(self) noexcept:
        """Ctrl-C may have come between a run's last kernel and its wait."""
        if self.last_event != NULL:
            cl.clReleaseEvent(self.last_event)
            self.last_event = NULL

    cdef int wait(self) except -1:
        cdef void* event = self.last_event
        if event == NULL:
            finish(self.queue)
            return 0
        self.last_event = NULL
        return finish_at(self.queue, event)

    cdef void* enter(self) noexcept:
        self.drop_event()
        return swap_run_queue(self.handle)

    cdef void leave(self, void* outer) noexcept:
        swap_run_queue(outer)


@cython.final
cdef class ArrayMaker:
    """Makes pyopencl Arrays on one queue.

    pyopencl's constructor takes as long as a launch. So this copies a blank Array's attributes,
    if a probe shows that to give the same Array, and otherwise calls the constructor.
    """

    cdef object queue
    cdef dict fields  # those of an Array of `info`; None if the probe failed
    cdef object info

    def __cinit__(self, queue):
        self.queue, self.fields = queue, dict(getattr(Array(queue, 0, np.uint8), "__dict__", {}))
        info, buffer = TensorInfo((2, 3), np.float32), object()
        try:
            is_same = vars(self(buffer, info)) == vars(Array(queue, (2, 3), "f4", data=buffer))
        except Exception:  # whatever another pyopencl makes of it
            is_same = False
        if not is_same:
            self.fields = None

    def __call__(self, buffer, info, /):
        if self.fields is None:
            return Array(self.queue, info.shape, info.dtype, data=buffer)
        if info is not self.info:
            self.describe(info)
        cdef dict fields = self.fields.copy()
        fields["base_data"], fields["events"] = buffer, []
        array = object.__new__(Array)
        array.__dict__ = fields
        return array

    cdef int describe(self, info) except -1:
        cdef dict fields = self.fields
        cdef list strides = []
        cdef Py_ssize_t length, itemsize = info.dtype.itemsize, step = itemsize
        for length in reversed(<tuple>info.shape):
            strides.insert(0, step)
            step *= length or 1
        fields["shape"], fields["dtype"], fields["strides"] = info.shape, info.dtype, tuple(strides)
        fields["nbytes"], fields["size"] = info.nbytes, info.nbytes // itemsize
        self.info = info
        return 0
