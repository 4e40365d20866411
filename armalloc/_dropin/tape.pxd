# The recording of a pass, and its comparison with planned tapes. Needs no GIL; the caller locks.
#
# An event is an allocation's size, or ~position of the allocation that it frees. While a pass has
# matched a planned tape event for event, exactly the blocks that the plan expects are alive, so the
# next allocation's planned place is vacant. Tapes may begin alike: they place those blocks alike,
# so a pass may go on along either.

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport realloc

from armalloc._dropin.block cimport lowest_bit


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()
    bint pthread_equal(pthread_t, pthread_t)

cdef enum:
    MAX_EVENTS = 1 << 21
    MAX_TAPES = 8
    # In place of an arena's number:
    IN_HEAP = -1  # the plan leaves the place of this temporary to the heap
    LASTING = -2  # it outlives the pass

cdef struct TapeStep:
    int64_t event
    uint64_t offset
    int32_t arena

cdef struct Tape:
    bint recording
    bint overflowed
    unsigned matching  # while recording, a bit for each planned tape that began as this pass did
    pthread_t thread
    uint64_t start  # the tick of this pass's first event; ticks rise from 1 and never repeat
    int64_t* events
    size_t length
    size_t capacity
    TapeStep* planned[MAX_TAPES]  # each ends with an event of 0
    int planned_count


cdef inline bint tape_listens(Tape* tape) noexcept nogil:
    return tape.recording and pthread_equal(tape.thread, pthread_self())


cdef inline unsigned tapes_that_expect(Tape* tape, int64_t event) noexcept nogil:
    cdef unsigned found = 0, left = tape.matching
    while left:
        if tape.planned[lowest_bit(left)][tape.length].event == event:
            found |= left & -left
        left &= left - 1
    return found


cdef inline TapeStep* tape_next_step(Tape* tape, int64_t event) noexcept nogil:
    """The step of a planned tape that goes on with this event, if this thread is in a pass."""
    cdef unsigned found = tapes_that_expect(tape, event) if tape_listens(tape) else 0
    return &tape.planned[lowest_bit(found)][tape.length] if found else NULL


cdef inline void tape_record(Tape* tape, int64_t event) noexcept nogil:
    cdef size_t capacity = max(tape.capacity * 2, <size_t>256)
    cdef void* events = NULL
    if tape.length == tape.capacity:
        if capacity <= MAX_EVENTS:
            events = realloc(tape.events, capacity * sizeof(int64_t))
        if events == NULL:
            tape.overflowed, tape.recording, tape.matching = True, False, 0
            return
        tape.events, tape.capacity = <int64_t*>events, capacity
    tape.matching = tapes_that_expect(tape, event)
    tape.events[tape.length] = event
    tape.length += 1


cdef inline void tape_record_free(Tape* tape, uint64_t tick) noexcept nogil:
    """Whichever thread frees a block of this pass, the pass must know."""
    if tape.recording and tick >= tape.start:
        tape_record(tape, ~<int64_t>(tick - tape.start))
