"""One map of a buffer. It is in C, so that Ctrl-C cannot come between a call and its record."""

cimport cython
from libc.stdint cimport int32_t, uint64_t, uintptr_t

from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc.opencl._driver.entry_points cimport check, cl

from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.fence import flush


cdef enum:
    READ_AND_WRITE = 3


@cython.final
@cython.no_gc
cdef class DriverMap:
    """A completed map. pyopencl's own aborts the process if the unmap at its death fails."""

    cdef readonly uintptr_t address  # 0 while nothing is mapped
    cdef object queue, buffer

    def __cinit__(self, queue, buffer, size_t size, size_t offset=0, uint64_t flags=READ_AND_WRITE):
        self.queue, self.buffer = queue, wrap_buffer(buffer.int_ptr)
        cdef void* handle = <void*><uintptr_t>queue.int_ptr
        cdef void* mem = <void*><uintptr_t>buffer.int_ptr
        cdef int32_t status = 0
        with nogil:
            self.address = <uintptr_t>cl.clEnqueueMapBuffer(
                handle, mem, True, flags, offset, size, 0, NULL, NULL, &status
            )
        check(status, "clEnqueueMapBuffer")

    def unmap(self):
        """Enqueue the unmap, unless that is done."""
        cdef void* handle = <void*><uintptr_t>self.queue.int_ptr
        cdef void* mem = <void*><uintptr_t>self.buffer.int_ptr
        cdef int32_t status
        if self.address:
            with nogil:
                status = cl.clEnqueueUnmapMemObject(handle, mem, <void*>self.address, 0, NULL, NULL)
            check(status, "clEnqueueUnmapMemObject")
            self.address = 0

    def __del__(self):
        if self.address and not interpreter_is_exiting():
            self.unmap()
            flush(self.queue)
