from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block


# A sub-buffer of a region, cached for the next block of the same offset and size. The thread that
# owns the block owns this object too, so it needs no lock.
cdef class SubBuffer:
    cdef readonly object factory
    cdef readonly uint64_t offset
    cdef readonly uint64_t size
    cdef object owner  # the pool's own reference to the sub-buffer
    cdef void* mem
    cdef void* record  # the tracker's, or NULL where the driver's commands cannot be seen
    cdef long references  # its count of holders while only the pool holds it
    cdef list busy  # the queues that its freed block must wait for
    cdef bint is_busy  # whether there are any, known without a cache miss on the list
    cdef unsigned failures  # of user events, as of its last allocation
    cdef bint broken  # someone released a wrapper behind the pool's back
    cdef list parts  # (sub-buffer, count at rest) for each get_sub_region
    cdef Py_ssize_t prune_at
    cdef Block* block
    cdef bint empty  # it stands for a request of no bytes
    cdef object core  # set only while its block is active, so that the cache makes no cycle
    cdef void (*on_free)(SubBuffer) noexcept

    cdef object wrap(self)
    cdef long count_holders(self, void* mem) except -1
    cdef list parts_in_use(self)
    cdef bint end_use(self, bint at_once) except -1
