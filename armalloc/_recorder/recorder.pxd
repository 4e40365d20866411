from armalloc._recorder.lines cimport Origin

# Allocators call these functions from any thread, but never under a spinlock. An allocation's key
# is any address that is unique while it lives, so record its end before the address is free.

cdef enum:
    HOST = 0
    DEVICE = 1

cdef int* running  # the number of recorders, for HOST and for DEVICE

cdef void record_start(int memory, void* key, size_t size, Origin origin) noexcept nogil
cdef void record_end(int memory, void* key) noexcept nogil
cdef void record_refusal(int memory, size_t size, Origin origin) noexcept nogil
cdef void change_key(int memory, void* key, void* new_key) noexcept nogil
