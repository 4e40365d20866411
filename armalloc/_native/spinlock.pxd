# Locks for short sections of C. Under one, never run Python, wait, or take another: then it cannot
# deadlock with the GIL or the garbage collector, and fork() can collect them all.

cdef extern from *:
    """
    #define spinlock_try(lock) (!__atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE))
    #define spinlock_release(lock) __atomic_store_n(lock, 0, __ATOMIC_RELEASE)
    """
    bint try_lock "spinlock_try"(int* lock) nogil
    void unlock "spinlock_release"(int* lock) nogil

# A lock that lasts for ever and is free in a forked child. It may have other users.
cdef int* assign_lock() noexcept
cdef void wait_for_lock(int* word) noexcept nogil


cdef inline void lock(int* word) noexcept nogil:
    if not try_lock(word):
        wait_for_lock(word)


# For data that is touched only with the GIL held, which then is lock enough.
cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define FREE_THREADED 1
    #else
    #define FREE_THREADED 0
    #endif
    """
    const bint FREE_THREADED


cdef inline void lock_unless_gil(int* word) noexcept:
    if FREE_THREADED:
        lock(word)


cdef inline void unlock_unless_gil(int* word) noexcept:
    if FREE_THREADED:
        unlock(word)
