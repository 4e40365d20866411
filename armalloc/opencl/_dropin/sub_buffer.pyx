"""The sub-buffer of one block, and whether anything still refers to its memory."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from armalloc.opencl._driver.entry_points cimport check, cl
from armalloc.opencl._driver.tracking cimport block_record, end_block_use, holders_of

from armalloc.errors import TraceError
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._dropin.pooled_buffer import new_plain_wrapper, plain_wrappers


cdef enum:
    MEM_REFERENCE_COUNT = 0x1105


cdef inline void* handle_of(buffer) except NULL:
    return <void*><uintptr_t>buffer.int_ptr


@cython.no_gc
cdef class SubBuffer:
    """This base class makes a new pyopencl wrapper for each allocation."""

    def __init__(self, factory, uint64_t offset, uint64_t size):
        self.factory, self.offset, self.size = factory, offset, size
        self.owner = factory.create(offset, size)
        self.mem = handle_of(self.owner)
        self.record, self.busy = block_record(self.mem), []
        self.references = self.count_holders(self.mem)

    cdef object wrap(self):
        """A wrapper that calls `on_free` once, when it is released or dies."""
        wrapper = new_plain_wrapper(<uintptr_t>self.mem)
        plain_wrappers[id(wrapper)] = self  # last and in C, so that a failure frees nothing
        return wrapper

    def notify_free(self):
        self.on_free(self)

    def make_part(self, origin, size, flags):
        """OpenCL has no sub-buffer of a sub-buffer, so create it in the region."""
        if not 0 <= origin < origin + size <= self.size:
            raise TraceError(f"{size} bytes from {origin} are not within a buffer of {self.size}")
        part = self.factory.create_or_share(self.offset + origin, size, flags)
        entry = part, self.count_holders(handle_of(part))
        wrapper = wrap_buffer(part.int_ptr)
        with cython.critical_section(self):
            if self.parts is None:
                self.parts = []
            if len(self.parts) >= self.prune_at:
                self.parts = self.parts_in_use()
                self.prune_at = 2 * len(self.parts) + 8
            self.parts.append(entry)
        return wrapper

    cdef long count_holders(self, void* mem) except -1:
        """Its handles, maps and images. Some drivers' own count also rises with queued commands."""
        if self.record != NULL:
            return holders_of(mem)
        cdef uint32_t count = 0
        check(
            cl.clGetMemObjectInfo(mem, MEM_REFERENCE_COUNT, sizeof(count), &count, NULL),
            "clGetMemObjectInfo",
        )
        return count

    cdef list parts_in_use(self):
        return [entry for entry in self.parts if self.count_holders(handle_of(entry[0])) > entry[1]]

    cdef bint end_use(self, bint at_once) except -1:
        """False while a map, a part, an image or another handle may refer to this memory.

        Otherwise it adds to `busy` each queue that has used it. With `at_once` it may leave out a
        lone in-order queue, for which any other is then made to wait.
        """
        if self.parts is not None:
            self.parts = self.parts_in_use() or None
            self.prune_at = 0
            if self.parts is not None:
                return False
        cdef PyObject* busy = <PyObject*>self.busy  # borrowed, so that the list is not touched
        cdef int queues
        if self.record != NULL:
            queues = end_block_use(self.record, self.references, at_once, <list>busy)
            if queues >= 0:
                self.is_busy |= queues > 0
                return True
        cdef long count = self.count_holders(self.mem)
        if count < self.references:
            self.broken, self.references = True, count
            return self.end_use(at_once)
        return count == self.references and self.record == NULL
