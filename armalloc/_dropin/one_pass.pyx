"""How a pass begins and ends, and how a core is given the plan that passes follow.

Python raises Ctrl-C at the first line of any function, so an `__exit__` written in Python may never
run. This one is compiled, and tidies up before it runs any.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from armalloc._dropin.arena cimport Arena
from armalloc._dropin.block cimport bit, lowest_bit
from armalloc._dropin.core cimport Core
from armalloc._dropin.tape cimport (
    IN_HEAP,
    LASTING,
    MAX_TAPES,
    TapeStep,
    pthread_self,
    tapes_that_expect,
)
from armalloc._dropin.tenancy cimport dissolve
from armalloc._native.spinlock cimport lock

import functools

from armalloc.errors import StateError

# The tape's constants, for the planner.
MOST_TAPES = <int>MAX_TAPES
PLACE_IN_HEAP, PLACE_LASTING = <int>IN_HEAP, <int>LASTING

# Only the thread whose turn it is calls these functions.


def adopt_plan(Core core not None, list tapes, list arena_sizes, uint64_t peak):
    """Each tape has a row for each event: the event, its arena and its offset."""
    cdef size_t row, index, count = min(len(tapes), <Py_ssize_t>MAX_TAPES)
    cdef size_t arena_count = len(arena_sizes)
    cdef const int64_t[:, :] rows
    cdef TapeStep* steps[MAX_TAPES]
    cdef Arena* arenas = <Arena*>calloc(arena_count + 1, sizeof(Arena))
    if arenas == NULL:
        raise MemoryError
    memset(steps, 0, sizeof(steps))
    try:
        for index in range(count):
            rows = tapes[index]
            steps[index] = <TapeStep*>calloc(len(rows) + 1, sizeof(TapeStep))
            if steps[index] == NULL:
                raise MemoryError
            for row in range(<size_t>len(rows)):
                steps[index][row] = TapeStep(rows[row, 0], rows[row, 2], rows[row, 1])
        for index in range(arena_count):
            arenas[index].size = arena_sizes[index]
    except BaseException:
        for index in range(count):
            free(steps[index])
        free(arenas)
        raise
    lock(core.mutex)
    core.forget_plan()
    core.tape.planned, core.tape.planned_count = steps, count
    core.arenas, core.arena_count, core.planned_peak = arenas, arena_count, peak
    core.unlock_and_close()


cdef void begin_pass(Core core) noexcept:
    lock(core.mutex)
    core.tape.thread = pthread_self()
    core.tape.recording, core.tape.overflowed = True, False
    core.tape.matching = bit(core.tape.planned_count) - 1
    core.expected_peak = core.counters.active_bytes + core.planned_peak
    core.unlock_and_close()


cdef object end_pass(Core core):
    """The number of the planned tape that the pass matched, or else its events as bytes."""
    lock(core.mutex)
    cdef unsigned matched = tapes_that_expect(&core.tape, 0)
    cdef size_t index, length = 0 if core.tape.overflowed else core.tape.length
    for index in range(core.arena_count if core.tenants else 0):
        if core.arenas[index].active != NULL:  # a survivor, whose place the next pass would use
            dissolve(core, &core.arenas[index])
    core.tape.recording, core.tape.matching = False, 0
    core.tape.start += core.tape.length + 1
    core.tape.length = core.expected_peak = 0
    core.unlock_and_close()
    if matched:
        return lowest_bit(matched)
    return (<char*>core.tape.events)[:length * sizeof(int64_t)] if length else b""


@cython.final
cdef class Pass:
    """A pass inside another, or beside another thread's, is not a pass of its own."""

    cdef Core core
    cdef object turn  # a lock, held through a pass and its review
    cdef object review
    cdef object scope  # another block to be in meanwhile, or None
    cdef bint entered
    cdef bint has_turn

    def __cinit__(self, Core core not None, turn, review, scope):
        self.core, self.turn, self.review, self.scope = core, turn, review, scope

    def __enter__(self):
        if self.entered:
            raise StateError("this pass is already open; call planned() for each")
        if self.scope is not None:
            self.scope.__enter__()
        self.entered, self.has_turn = True, self.turn.acquire(False)
        if self.has_turn:
            begin_pass(self.core)

    def __exit__(self, kind, error, traceback):
        cdef bint had_turn = self.has_turn
        self.entered = self.has_turn = False
        try:
            try:
                outcome = end_pass(self.core) if had_turn else None
            finally:
                if self.scope is not None:
                    self.scope.__exit__(kind, error, traceback)
            if had_turn and kind is None:
                self.review(outcome)
        finally:
            if had_turn:
                self.turn.release()

    def __del__(self):
        if self.has_turn:
            self.has_turn = False
            try:
                end_pass(self.core)
            finally:
                self.turn.release()

    def __call__(self, function):
        """As a decorator, make each call a pass."""

        @functools.wraps(function)
        def in_a_pass(*args, **options):
            with Pass(self.core, self.turn, self.review, self.scope):
                return function(*args, **options)

        return in_a_pass
