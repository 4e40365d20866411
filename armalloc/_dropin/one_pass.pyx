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
from armalloc._dropin.pass_log cimport (
    IN_HEAP,
    LASTING,
    MAX_LOGS,
    PlanStep,
    pthread_self,
    logs_that_expect,
)
from armalloc._dropin.suballocation cimport release_arena
from armalloc._native.spinlock cimport lock

import functools

from armalloc.errors import StateError

# The log's constants, for the planner.
MOST_LOGS = <int>MAX_LOGS
PLACE_IN_HEAP, PLACE_LASTING = <int>IN_HEAP, <int>LASTING

# The caller of these functions holds the replayer's mutex.


def adopt_plan(Core core not None, list logs, list arena_sizes, uint64_t peak):
    """Each log has a row for each event: the event, its arena and its offset."""
    cdef size_t row, index, count = min(len(logs), <Py_ssize_t>MAX_LOGS)
    cdef size_t arena_count = len(arena_sizes)
    cdef const int64_t[:, :] rows
    cdef PlanStep* steps[MAX_LOGS]
    cdef Arena* arenas = <Arena*>calloc(arena_count + 1, sizeof(Arena))
    if arenas == NULL:
        raise MemoryError
    memset(steps, 0, sizeof(steps))
    try:
        for index in range(count):
            rows = logs[index]
            steps[index] = <PlanStep*>calloc(len(rows) + 1, sizeof(PlanStep))
            if steps[index] == NULL:
                raise MemoryError
            for row in range(<size_t>len(rows)):
                steps[index][row] = PlanStep(rows[row, 0], rows[row, 2], rows[row, 1])
        for index in range(arena_count):
            arenas[index].size = arena_sizes[index]
    except BaseException:
        for index in range(count):
            free(steps[index])
        free(arenas)
        raise
    lock(core.mutex)
    core.forget_plan()
    core.log.planned, core.log.planned_count = steps, count
    core.arenas, core.arena_count, core.planned_peak = arenas, arena_count, peak
    core.unlock_and_close()


cdef void begin_pass(Core core) noexcept:
    lock(core.mutex)
    core.log.thread = pthread_self()
    core.log.recording, core.log.overflowed = True, False
    core.log.matching = bit(core.log.planned_count) - 1
    core.expected_peak = core.counters.active_bytes + core.planned_peak
    core.unlock_and_close()


cdef object end_pass(Core core):
    """The number of the planned log that the pass matched, or else its events as bytes."""
    lock(core.mutex)
    cdef unsigned matched = logs_that_expect(&core.log, 0)
    cdef size_t index, length = 0 if core.log.overflowed else core.log.length
    for index in range(core.arena_count if core.suballocations else 0):
        if core.arenas[index].active != NULL:  # a survivor, whose place the next pass would use
            release_arena(core, &core.arenas[index])
    core.log.recording, core.log.matching = False, 0
    core.log.start += core.log.length + 1
    core.log.length = core.expected_peak = 0
    core.unlock_and_close()
    if matched:
        return lowest_bit(matched)
    return (<char*>core.log.events)[:length * sizeof(int64_t)] if length else b""


@cython.final
cdef class Pass:
    """What `planned()` returns. While one pass is open, in any thread, others log nothing."""

    cdef Core core
    cdef object mutex  # held through a pass and its review
    cdef object review
    cdef object scope  # a context manager to enter as well, or None
    cdef bint entered
    cdef bint is_outermost

    def __cinit__(self, Core core not None, mutex, review, scope):
        self.core, self.mutex, self.review, self.scope = core, mutex, review, scope

    def __enter__(self):
        if self.entered:
            raise StateError("this pass is already open; call planned() for each")
        if self.scope is not None:
            self.scope.__enter__()
        self.entered, self.is_outermost = True, self.mutex.acquire(False)
        if self.is_outermost:
            begin_pass(self.core)

    def __exit__(self, kind, error, traceback):
        cdef bint was_outermost = self.is_outermost
        self.entered = self.is_outermost = False
        try:
            try:
                outcome = end_pass(self.core) if was_outermost else None
            finally:
                if self.scope is not None:
                    self.scope.__exit__(kind, error, traceback)
            if was_outermost and kind is None:
                self.review(outcome)
        finally:
            if was_outermost:
                self.mutex.release()

    def __del__(self):
        if self.is_outermost:
            self.is_outermost = False
            try:
                end_pass(self.core)
            finally:
                self.mutex.release()

    def __call__(self, function):
        """As a decorator, make each call a pass."""

        @functools.wraps(function)
        def in_a_pass(*args, **options):
            with Pass(self.core, self.mutex, self.review, self.scope):
                return function(*args, **options)

        return in_a_pass
