"""A pyopencl Array as an input or output. Each run checks it, so it asks the driver in C."""

cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from armalloc.opencl._driver.entry_points cimport check
from armalloc.opencl._driver.entry_points cimport cl as driver
from armalloc.runtime._ports cimport Port

import contextlib
import threading

import numpy as np
import pyopencl as cl

from armalloc.errors import TraceError
from armalloc.memory._host_bytes import HostBytes
from armalloc.opencl._driver.device import wait_on
from armalloc.opencl._driver.fence import finish, flush, is_complete
from armalloc.opencl._memory.transfers import read_buffer, write_buffer


cdef enum:
    QUEUE_CONTEXT = 0x1090
    MEM_FLAGS = 0x1101
    MEM_SIZE = 0x1102
    MEM_HOST_PTR = 0x1103
    MEM_CONTEXT = 0x1106
    MEM_PARENT = 0x1107
    MEM_OFFSET = 0x1108
    WRITE_ONLY = 2
    READ_ONLY = 4
    USE_HOST_PTR = 8

cdef object MemoryObjectHolder = cl.MemoryObjectHolder
# A strided output is written with the bytes between its elements, which may be another run's.
cdef object rewrite_lock = threading.RLock()


cdef uintptr_t word_of(uintptr_t mem, uint32_t name) except? 0:
    """A pointer or a size."""
    cdef uintptr_t word = 0
    status = driver.clGetMemObjectInfo(<void*>mem, name, sizeof(word), &word, NULL)
    check(status, "clGetMemObjectInfo")
    return word


cdef uint64_t flags_of(uintptr_t mem) except? 0:
    cdef uint64_t flags = 0
    status = driver.clGetMemObjectInfo(<void*>mem, MEM_FLAGS, sizeof(flags), &flags, NULL)
    check(status, "clGetMemObjectInfo")
    return flags


cpdef hold_back(queue, array):
    """Make `queue` wait for the work that may still touch `array`. The host does not wait."""
    own = array.queue
    if own is not None and own != queue:
        wait_on(queue, own)
    await_events(queue, array)


cdef await_events(queue, array):
    cdef list events = array.events
    if not events:
        return
    for event in list(events):
        if is_complete(event):
            try:
                events.remove(event)  # so that the next run need not ask
            except ValueError:
                pass  # another run was first
            continue
        source = event.command_queue  # None for a user event
        if source is not None:
            flush(source)
        cl.enqueue_barrier(queue, wait_for=[event])


@cython.final
@cython.freelist(8)
cdef class ClArrayAdapter:
    cdef readonly object array
    cdef readonly tuple extent
    cdef uintptr_t mem, context  # 0 for an empty array, and for one in SVM
    cdef uintptr_t svm  # the address of its shared virtual memory, or 0
    cdef Py_ssize_t low, high  # the data spans this much of `mem` or `svm`
    cdef bint dense, readable

    def __cinit__(self, array, Port port not None):
        cdef tuple shape = tuple(array.shape)
        port.require(shape, array.dtype, True)
        self.array = array
        self.dense = self.readable = True
        if not port.nbytes:
            self.extent = None, 0, 0
            return
        try:
            self.measure(shape, tuple(array.strides), port.dtype.itemsize)
        except OverflowError:
            raise TraceError(f"{port} reaches outside any buffer") from None
        data = array.base_data
        if PyObject_TypeCheck(data, <PyTypeObject*>MemoryObjectHolder):  # quicker than isinstance
            self.mem = data.int_ptr
            self.locate(port)
        else:
            self.locate_in_svm(data, port)

    @cython.overflowcheck(True)
    cdef int measure(self, tuple shape, tuple strides, Py_ssize_t itemsize) except -1:
        cdef Py_ssize_t axis, length, stride, dense_stride = itemsize
        self.low = self.array.offset
        self.high = self.low + itemsize
        for axis in reversed(range(len(shape))):
            length, stride = shape[axis], strides[axis]
            self.dense &= length == 1 or stride == dense_stride
            dense_stride *= length
            self.low += min(0, (length - 1) * stride)
            self.high += max(0, (length - 1) * stride)
        return 0

    cdef int require_within(self, Py_ssize_t size, Port port) except -1:
        if self.low < 0 or self.high > size:
            raise TraceError(f"{port} reaches outside its buffer of {size:,} bytes")
        return 0

    cdef int locate_in_svm(self, data, Port port) except -1:
        if not isinstance(data, cl.SVMPointer) or not data.svm_ptr:
            raise TraceError(f"{port} has neither a Buffer nor shared virtual memory")
        if data.size is not None:
            self.require_within(data.size, port)
        self.svm = data.svm_ptr
        self.extent = None, self.svm + self.low, self.svm + self.high
        return 0

    cdef int locate(self, Port port) except -1:
        cdef uintptr_t root = word_of(self.mem, MEM_PARENT), start = 0
        cdef Py_ssize_t size = word_of(self.mem, MEM_SIZE)
        cdef uint64_t flags = flags_of(self.mem)
        self.require_within(size, port)
        if root:
            start = word_of(self.mem, MEM_OFFSET)
            flags |= flags_of(root)
        else:
            root = self.mem
        if flags & READ_ONLY:
            port.require(port.shape, port.dtype, False)
        self.readable = not flags & WRITE_ONLY
        self.context = word_of(self.mem, MEM_CONTEXT)
        space = None
        if flags & USE_HOST_PTR:
            start += word_of(root, MEM_HOST_PTR)
        else:
            space = root
        # Kernels may not use a buffer and a part of it at once, so in place it counts whole.
        self.extent = space, start + self.low, start + (
            size if self.dense and not self.low else self.high
        )
        return 0

    @property
    def layout(self):
        # An empty Array has no buffer to tell it from one of another context.
        return self.mem or self.array.context.int_ptr, self.low, self.dense

    cpdef bint is_dense_in(self, uintptr_t context) noexcept:
        """Whether a queue of `context` can copy it as one run of bytes."""
        return self.dense and self.context == context

    cpdef str obstacle(self, uintptr_t context):
        """Why kernels of `context` cannot use it in place, or None."""
        if self.svm:
            return "it is in shared virtual memory, and layers get Buffers; pass an Array over one"
        if self.array.context.int_ptr != context if not self.mem else self.context != context:
            return "it belongs to another OpenCL context"
        if not self.dense:
            return "it is strided; pass an Array that is contiguous in C order"
        if self.low:
            return "it starts at an offset, which a kernel cannot see; pass one over a sub-buffer"
        return None if self.readable else "its buffer is write-only"

    def use_on(self, queue, /):
        """Make it ready for layers on `queue`, or return false if there is an obstacle."""
        cdef uintptr_t context = 0, handle = queue.int_ptr
        driver.clGetCommandQueueInfo(<void*>handle, QUEUE_CONTEXT, sizeof(context), &context, NULL)
        if self.obstacle(context) is not None:
            return False
        own = self.array.queue
        if own is not None and own.int_ptr == handle:  # quicker than the queues' own ==
            await_events(queue, self.array)
        else:
            hold_back(queue, self.array)
        return True

    @contextlib.contextmanager
    def on_host(self, bint write):
        array = self.array
        if not self.mem and not self.svm:
            yield np.empty(array.shape, array.dtype)
            return
        queue = array.queue or cl.CommandQueue(array.context)
        hold_back(queue, array)
        finish(queue)
        span = np.empty(self.high - self.low, np.uint8)
        with rewrite_lock if write and not self.dense else contextlib.nullcontext():
            if not (write and self.dense):
                self.transfer(queue, span, False)
            yield np.ndarray(array.shape, array.dtype, span, array.offset - self.low, array.strides)
            if write:
                self.transfer(queue, span, True)
                finish(queue)

    cdef transfer(self, queue, span, bint to_device):
        """Copy the bytes that the data spans to `span`, or from it."""
        data = self.array.base_data
        if self.svm:
            # pyopencl takes no offset into SVM. The host never touches this array over it.
            part = cl.SVM(np.frombuffer(HostBytes(self.svm + self.low, span.size, data), np.uint8))
            cl.enqueue_copy(queue, *((part, span) if to_device else (span, part)))
        else:
            (write_buffer if to_device else read_buffer)(queue, data, self.low, span)
