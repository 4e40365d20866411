"""Whole buffers over a parent's host memory, for a CPU driver that crashes on sub-buffers.

It is for PoCL alone, which keeps a buffer at one address for all its life, uses a host pointer in
place, and allows a release from within a destructor callback.
"""

cimport cython
from libc.stdint cimport int32_t, uint64_t, uintptr_t

from armalloc.opencl._driver.entry_points cimport check, cl

import functools

import pyopencl

from armalloc.opencl._driver.driver_map import DriverMap


cdef enum:
    MEM_HOST_PTR = 0x1103
    USE_HOST_PTR = 1 << 3
    ALLOC_OR_COPY_HOST_PTR = 3 << 4
    HOST_ACCESS_LIMITS = 7 << 7

cdef object wrap = pyopencl.Buffer.from_int_ptr


def aliases_of(parent):
    """None where the driver will not say where `parent` lies."""
    cdef uint64_t flags = parent.flags
    cdef HostAliases aliases = HostAliases.__new__(HostAliases)
    aliases.parent, aliases.flags, aliases.size = parent, flags, parent.size
    context = parent.context
    aliases.mem, aliases.context = <void*><uintptr_t>parent.int_ptr, context.int_ptr
    aliases.alignment = max([device.mem_base_addr_align // 8 for device in context.devices])
    if flags & USE_HOST_PTR:
        check(
            cl.clGetMemObjectInfo(aliases.mem, MEM_HOST_PTR, sizeof(void*), &aliases.address, NULL),
            "clGetMemObjectInfo",
        )
        return aliases
    if flags & HOST_ACCESS_LIMITS:
        return None
    queue = pyopencl.CommandQueue(context)
    mapping = DriverMap(queue, parent, 1)
    aliases.address = mapping.address
    mapping.unmap()
    queue.finish()
    return aliases


cdef void release_parent(void* _mem, void* parent) noexcept nogil:
    cl.clReleaseMemObject(parent)


@cython.final
cdef class HostAliases:
    cdef object parent
    cdef void* mem
    cdef uintptr_t context, address
    cdef uint64_t flags
    cdef Py_ssize_t size, alignment

    def get_sub_region(self, Py_ssize_t origin, Py_ssize_t size, flags):
        """As the parent's own method. The result retains the parent, as a sub-buffer does."""
        cdef uint64_t access = self.flags
        cdef int32_t status = 0
        if flags or origin < 0 or origin % self.alignment or not 0 < size <= self.size - origin:
            # The driver refuses what is wrong, and says which flags are inherited.
            access = self.parent.get_sub_region(origin, size, flags).flags
        access = access & ~<uint64_t>ALLOC_OR_COPY_HOST_PTR | USE_HOST_PTR
        cdef void* mem = cl.clCreateBuffer(
            <void*>self.context, access, size, <void*>(self.address + origin), &status
        )
        check(status, "clCreateBuffer")
        alias = wrap(<uintptr_t>mem, False)
        status = cl.clSetMemObjectDestructorCallback(mem, release_parent, self.mem)
        check(status, "clSetMemObjectDestructorCallback")
        cl.clRetainMemObject(self.mem)
        return alias

    def pose_as_part(self, handle, origin):
        """Make a wrapper of an alias tell its parent and offset, as a sub-buffer's does."""
        handle.__class__ = _posing_type(type(handle))
        handle._place = <uintptr_t>self.mem, origin


@functools.cache
def _posing_type(base):
    class SubBuffer(base):
        __slots__ = ()

        @property
        def associated_memobject(self):
            return wrap(self._place[0])

        @property
        def offset(self):
            return self._place[1]

    return SubBuffer
