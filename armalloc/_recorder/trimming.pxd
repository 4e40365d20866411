# Allocators call these functions from any thread, but never under a spinlock.

cdef enum:
    LARGE = 1 << 20  # smaller allocations are not counted

cdef bint* is_counted  # whether to call them, for HOST and for DEVICE

# Memory that is not a device pool's. Its key is as for the recorder.
cdef void count_start(void* key, size_t size) noexcept nogil
cdef void count_end(void* key) noexcept nogil

# Call it before new memory is touched. `coming` bytes are not yet counted, and `source` is the
# core of the device pool that the memory is from, or else HOST or DEVICE.
cdef void make_room(size_t coming, source) noexcept
