# The log of a pass's allocations and frees, and its comparison with the logs that have a plan.
# Needs no GIL; the caller locks.
#
# An event is an allocation's size or, for a free, ~position of that allocation in the log. While a
# pass matches a planned log event for event, exactly the blocks that the plan expects are alive, so
# the next allocation's planned place is free. Logs that begin alike place those blocks alike, so a
# pass may go on along any of them.

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport realloc

from armalloc._dropin.block cimport lowest_bit


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()
    bint pthread_equal(pthread_t, pthread_t)

cdef enum:
    MAX_EVENTS = 1 << 21
    MAX_LOGS = 8
    # In place of an arena's number:
    IN_HEAP = -1  # the plan leaves the place of this temporary to the heap
    LASTING = -2  # it outlives the pass

cdef struct PlanStep:
    int64_t event
    uint64_t offset
    int32_t arena

cdef struct PassLog:
    bint recording
    bint overflowed
    unsigned matching  # while recording, a bit for each planned log that began as this pass did
    pthread_t thread
    uint64_t start  # the tick of this pass's first event; ticks rise from 1 and never repeat
    int64_t* events
    size_t length
    size_t capacity
    PlanStep* planned[MAX_LOGS]  # each ends with an event of 0
    int planned_count


cdef inline bint is_logging(PassLog* log) noexcept nogil:
    return log.recording and pthread_equal(log.thread, pthread_self())


cdef inline unsigned logs_that_expect(PassLog* log, int64_t event) noexcept nogil:
    cdef unsigned found = 0, left = log.matching
    while left:
        if log.planned[lowest_bit(left)][log.length].event == event:
            found |= left & -left
        left &= left - 1
    return found


cdef inline PlanStep* next_planned_step(PassLog* log, int64_t event) noexcept nogil:
    """The step of a planned log that goes on with this event, if this thread is in a pass."""
    cdef unsigned found = logs_that_expect(log, event) if is_logging(log) else 0
    return &log.planned[lowest_bit(found)][log.length] if found else NULL


cdef inline void log_event(PassLog* log, int64_t event) noexcept nogil:
    cdef size_t capacity = max(log.capacity * 2, <size_t>256)
    cdef void* events = NULL
    if log.length == log.capacity:
        if capacity <= MAX_EVENTS:
            events = realloc(log.events, capacity * sizeof(int64_t))
        if events == NULL:
            log.overflowed, log.recording, log.matching = True, False, 0
            return
        log.events, log.capacity = <int64_t*>events, capacity
    log.matching = logs_that_expect(log, event)
    log.events[log.length] = event
    log.length += 1


cdef inline void log_free(PassLog* log, uint64_t tick) noexcept nogil:
    """Log the free of any block of this pass, whichever thread frees it."""
    if log.recording and tick >= log.start:
        log_event(log, ~<int64_t>(tick - log.start))
