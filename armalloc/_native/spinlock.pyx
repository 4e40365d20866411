"""Locks that cost one atomic operation, need no GIL and survive fork()."""

from posix.unistd cimport usleep


cdef extern from "<pthread.h>" nogil:
    ctypedef void (*ForkHandler)() noexcept nogil
    int pthread_atfork(ForkHandler before, ForkHandler in_parent, ForkHandler in_child)
    int sched_yield()

cdef enum:
    LOCKS = 32
    SPACING = 64  # words between locks, to keep them on separate cache lines
    YIELDS = 100

cdef int words[LOCKS * SPACING]
cdef unsigned assigned = 0


cdef int* assign_lock() noexcept:
    global assigned
    lock(words)
    assigned += 1
    cdef int* word = &words[assigned % LOCKS * SPACING]
    unlock(words)
    return word


cdef void wait_for_lock(int* word) noexcept nogil:
    cdef size_t attempts = 0
    while not try_lock(word):
        attempts += 1
        if attempts < YIELDS:
            sched_yield()
        else:
            usleep(50)  # a holder of lower priority runs only if this thread sleeps


cdef void lock_all() noexcept nogil:
    cdef int index
    for index in range(LOCKS):
        lock(&words[index * SPACING])


cdef void unlock_all() noexcept nogil:
    cdef int index
    for index in range(LOCKS):
        unlock(&words[index * SPACING])


if pthread_atfork(lock_all, unlock_all, unlock_all):
    raise MemoryError
