# Records of intercept/ are void pointers here, so that other modules need not include its header.

cdef unsigned* failure_count  # rises whenever a user event fails

cdef void* block_record(void* mem) noexcept
cdef long holders_of(void* mem) noexcept
cdef int end_block_use(void* block, long holders, bint at_once, list busy) except -2
cdef void await_recovery(void* block) noexcept

# While a thread runs a network's layers, its commands on tracked buffers are serialized with the
# run's queue. Swap that queue in before the layers, and the result back in after them.
cdef void* swap_run_queue(void* queue) noexcept nogil

cdef void report_allocations_to(
    void (*before)(size_t size) noexcept nogil, void (*after)(void* mem) noexcept nogil
) noexcept
