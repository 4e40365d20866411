# The recording of a pass, and its comparison with the plan. Needs no GIL; the caller locks.
#
# An event is an allocation's size, or ~position of the allocation that it frees. While a pass has
# matched the plan's tape event for event, exactly the blocks that the plan expects are alive, so
# the next allocation's planned place is vacant.

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport realloc

from armalloc._dropin.heap cimport HeapRegion


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()
    bint pthread_equal(pthread_t, pthread_t)

cdef enum:
    MAX_EVENTS = 1 << 21

cdef struct TapeStep:
    int64_t event
    HeapRegion* arena  # NULL for a free, and for an allocation that outlives the pass
    uint64_t offset

cdef struct Tape:
    bint recording
    bint following  # implies recording, and that every event so far matched `steps`
    bint overflowed
    pthread_t thread
    uint64_t start  # the tick of this pass's first event; ticks rise from 1 and never repeat
    int64_t* events
    size_t length
    size_t capacity
    TapeStep* steps
    size_t step_count


cdef inline bint tape_listens(Tape* tape) noexcept nogil:
    return tape.recording and pthread_equal(tape.thread, pthread_self())


cdef inline TapeStep* tape_expects(Tape* tape, int64_t event) noexcept nogil:
    """The plan's next step, if it is this event."""
    if tape.following and tape.length < tape.step_count and tape.steps[tape.length].event == event:
        return &tape.steps[tape.length]
    return NULL


cdef inline void tape_record(Tape* tape, int64_t event) noexcept nogil:
    cdef size_t capacity = max(tape.capacity * 2, <size_t>256)
    cdef void* events = NULL
    if tape.length == tape.capacity:
        if capacity <= MAX_EVENTS:
            events = realloc(tape.events, capacity * sizeof(int64_t))
        if events == NULL:
            tape.overflowed = True
            tape.recording = tape.following = False
            return
        tape.events, tape.capacity = <int64_t*>events, capacity
    tape.following = tape_expects(tape, event) != NULL
    tape.events[tape.length] = event
    tape.length += 1
