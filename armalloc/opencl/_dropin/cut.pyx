"""One place in a region, as the driver knows it, and whether anything still refers to it."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from armalloc.opencl._driver.entry_points cimport check, cl

from armalloc.errors import TraceError
from armalloc.opencl._dropin.lent_buffers import new_plain_wrapper, plain_loans


cdef enum:
    MEM_MAP_COUNT = 0x1104
    MEM_REFERENCE_COUNT = 0x1105


cdef inline long query_count(void* mem, uint32_t name) except -1:
    cdef uint32_t count = 0
    cdef int status = cl.clGetMemObjectInfo(mem, name, sizeof(count), &count, NULL)
    if status:
        check(status, "clGetMemObjectInfo")
    return count


cdef long count_references(void* mem) except -1:
    return query_count(mem, MEM_REFERENCE_COUNT)


cdef inline void* handle_of(buffer) except NULL:
    return <void*><uintptr_t>buffer.int_ptr


@cython.no_gc
cdef class Cut:
    """This class lends by the plain route, with a new pyopencl wrapper for each loan."""

    def __init__(self, cutter, uint64_t offset, uint64_t size):
        self.cutter, self.offset, self.size = cutter, offset, size
        self.owner = cutter.cut(offset, size)
        self.mem = handle_of(self.owner)
        self.references = count_references(self.mem)

    cdef object lend(self):
        """A wrapper that calls `on_return` once, when it is released or dies."""
        wrapper = new_plain_wrapper(<uintptr_t>self.mem)
        self.exposed = False
        plain_loans[id(wrapper)] = self  # last, and in C, so that a loan that fails never returns
        return wrapper

    def come_back(self):
        self.on_return(self)

    def make_part(self, origin, size, flags):
        """OpenCL has no sub-buffer of a sub-buffer, so cut it from the region."""
        if not 0 <= origin < origin + size <= self.size:
            raise TraceError(f"{size} bytes from {origin} are not within a buffer of {self.size}")
        part = self.cutter.cut_sparingly(self.offset + origin, size, flags)
        entry = part, count_references(handle_of(part))
        wrapper = self.cutter.new_handle(part, self.offset + origin)
        with cython.critical_section(self):
            if self.parts is None:
                self.parts = []
            if len(self.parts) >= self.prune_at:
                self.parts = parts_in_use(self.parts)
                self.prune_at = 2 * len(self.parts) + 8
            self.parts.append(entry)
        return wrapper

    cdef bint is_shared(self) except -1:
        """Whether a map, a part or another handle may still refer to this memory."""
        cdef long count = query_count(self.mem, MEM_REFERENCE_COUNT)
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
