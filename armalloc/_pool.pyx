"""Pools, and the manager that lends each to one holder at a time."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY

from armalloc.memory._view cimport View

from numbers import Real
from threading import Lock
from time import monotonic

from armalloc.errors import PoolTimeoutError, StateError, TraceError


cdef extern from "<pthread.h>":
    int pthread_atfork(void*, void*, void (*child)() noexcept nogil)

# A signal that comes just before a wait begins, or to another thread, does not end that wait.
cdef double SIGNAL_SECONDS = 0.05
cdef object NO_QUEUE_YET = object()
cdef unsigned forks = 0
cdef unsigned long forking_thread = 0  # the only one that came through the last fork


cdef void count_fork() noexcept nogil:
    global forks, forking_thread
    forks += 1
    forking_thread = PyThread_get_thread_ident()


pthread_atfork(NULL, NULL, count_fork)


cdef unsigned fork_count() noexcept:
    return forks


@cython.final
cdef class ViewTable:
    """One group's views of one pool."""

    def __cinit__(self, version, tuple lives not None, placement, tuple regions not None):
        self.version = version
        self.lives = lives
        self.placement = placement
        self.regions = regions
        self.views = [None] * len(lives)

    cdef View make_view(self, Py_ssize_t index):
        storage = self.regions[self.placement.region_of[index]]._storage
        cdef View view = storage.view(self.placement.offsets[index], self.lives[index].info)
        with cython.critical_section(self):
            if self.views[index] is None:
                self.views[index] = view
            return self.views[index]

    cdef list renew_views(self):
        """Return the names of the tensors whose arrays someone has kept."""
        return [
            self.placement.plan.trace.ids[index]
            for index, view in enumerate(self.views)
            if view is not None and view.renew()
        ]


cdef class PlannedPool:
    """The regions of one blob or offset plan. Lifetime managers make pools."""

    def __cinit__(self):
        self.regions = ()
        self.tables = []
        self.asked_queue = NO_QUEUE_YET

    @property
    def size(self):
        return sum([region.size for region in self.regions])


def new_pool(tuple regions not None, list tables not None):
    cdef PlannedPool pool = PlannedPool()
    pool.regions = regions
    pool.tables = [<ViewTable?>table if table is not None else None for table in tables]
    pool.order = regions[0]._storage.new_order() if regions else None
    if pool.order is not None:
        pool.order.cover([region._storage for region in regions])
    return pool


@cython.final
cdef class Waiter:
    cdef object gate  # opened once `pool` is set
    cdef PlannedPool pool
    cdef Holder holder
    cdef unsigned forks

    def __cinit__(self, Holder holder):
        self.gate = Lock()
        self.gate.acquire()
        self.holder = holder
        self.forks = forks


cdef int open_gate(Waiter waiter) except -1:
    waiter.gate.release()
    return 0


cdef int discard(list items, item) except -1:
    """Remove by identity, which runs no Python code."""
    cdef Py_ssize_t index
    for index in range(len(items)):
        if items[index] is item:
            del items[index]
            break
    return 0


cdef double checked_seconds(timeout) except -1:
    if timeout is None:
        return INFINITY
    if not isinstance(timeout, Real) or not timeout >= 0:
        raise TraceError(f"timeout must be None, or seconds from 0 up, not {timeout!r}")
    return min(timeout, 1e30)


cdef class PoolManager:
    """Lends pools. The last one unlocked goes first; waiting threads are served in turn."""

    def __cinit__(self):
        self.pools = []
        self.waiters = []

    @property
    def num_pools(self):
        return len(self.pools)

    @property
    def _waiting(self):
        return len(self.waiters)

    def register_pool(self, pool):
        """Add a pool. All pools must be free."""
        self._register([pool])

    def lock_pool(self, timeout=None):
        """Return a free pool, waiting at most `timeout` seconds for one."""
        pool = self.take(timeout, CALLER, False)
        if pool is None:
            raise StateError("there are no pools; call populate() or register_pool() first")
        return pool

    def unlock_pool(self, pool):
        cdef PlannedPool mine
        with cython.critical_section(self):
            for mine in self.pools:
                if mine is pool and mine.holder == CALLER:
                    self.give_back(mine)
                    return
        raise StateError("this pool is not locked; unlock only what lock_pool() returned, once")

    def release_pool(self):
        """Remove a pool and return it, or None if there is none. All pools must be free."""
        cdef PlannedPool pool = None
        with cython.critical_section(self):
            self.require_all_free("remove a pool")
            if self.top_free != NULL:
                pool = <PlannedPool>pop_free(self, NOBODY)
                pool.registered = False
                discard(self.pools, pool)
        return pool

    def clear_pools(self):
        """Remove all pools. They must be free."""
        # The pools die on return, outside the critical section, since that calls allocators.
        removed = []
        with cython.critical_section(self):
            self.require_all_free("clear the pools")
            while self.top_free != NULL:
                (<PlannedPool>pop_free(self, NOBODY)).registered = False
            removed.extend(self.pools)
            del self.pools[:]

    def _register(self, list pools not None, bint as_first=False):
        """Add all of `pools`, or none."""
        cdef PlannedPool pool
        for candidate in pools:
            if not isinstance(candidate, PlannedPool):
                raise TraceError(f"{candidate!r} is no pool; take one from create_pool()")
        with cython.critical_section(self):
            self.require_all_free("add a pool")
            if as_first and self.pools:
                raise StateError("the manager is already populated; call clear() first")
            for pool in pools:
                if pool.registered:
                    raise StateError("this pool is already registered; create another")
            self.pools.extend(pools)
            for pool in reversed(pools):
                pool.registered = True
                self.give_back(pool)

    def _lend(self, function, argument=None, timeout=None):
        """Call `function(pool, argument)` as a block, and return True; False if there are no pools.

        No bytecode runs between taking the pool and the `try`, so Ctrl-C cannot lose it.
        """
        cdef PlannedPool pool = self.take(timeout, CALLER, True)
        if pool is None:
            return False
        try:
            function(pool, argument)
        finally:
            with cython.critical_section(self):
                self.give_back(pool)
        return True

    cdef PlannedPool take(self, timeout, Holder holder, bint as_block):
        cdef double seconds = checked_seconds(timeout)
        cdef PlannedPool pool = None
        cdef Waiter waiter = None
        cdef bint queued = False
        while pool is None and not queued:
            with cython.critical_section(self):
                if self.top_free != NULL:
                    pool = <PlannedPool>pop_free(self, holder)
                elif not self.pools:
                    return None
                elif as_block and self.waits_for_itself():
                    raise StateError(
                        "every pool is held by a block around this one, or by a thread lost in a "
                        "fork, so this would wait for ever; leave that block, or use more pools"
                    )
                elif waiter is not None:
                    self.waiters.append(waiter)
                    queued = True
            if pool is None and waiter is None:
                waiter = Waiter(holder)  # may run the collector, so it is made outside; look again
        if queued:
            pool = self.wait(waiter, seconds)
        if as_block:
            with cython.critical_section(self):
                mark_block(<void*>pool)
        return pool

    cdef PlannedPool wait(self, queued, double seconds):
        cdef Waiter waiter = queued
        cdef double left = seconds, deadline
        try:
            deadline = monotonic() + seconds
            while not waiter.gate.acquire(True, min(left, SIGNAL_SECONDS)):
                PyErr_CheckSignals()
                left = deadline - monotonic()
                if left <= 0:
                    raise PoolTimeoutError(
                        f"none of the {len(self.pools)} pools came free in {seconds:g} s; "
                        "release one, or use more pools"
                    )
        except BaseException:
            with cython.critical_section(self):
                if waiter.pool is not None:  # it came just too late
                    self.give_back(waiter.pool)
                else:
                    discard(self.waiters, waiter)
            raise
        return waiter.pool

    cdef void give_back(self, PlannedPool pool) noexcept:
        """Call it in the critical section. A waiter is handed the pool, so none can overtake it."""
        cdef Waiter waiter
        pool.block_thread = 0
        while self.waiters:
            waiter = self.waiters.pop(0)
            if waiter.forks == forks:  # else its thread stayed in the parent process
                pool.holder = waiter.holder
                waiter.pool = pool
                open_gate(waiter)
                return
        push_free(self, <void*>pool)

    cdef bint waits_for_itself(self) noexcept:
        cdef PlannedPool pool
        for pool in self.pools:
            if pool.block_thread != PyThread_get_thread_ident() and (
                pool.block_thread in (0, forking_thread) or pool.block_forks == forks
            ):
                return False
        return True

    cdef int require_all_free(self, str action) except -1:
        cdef PlannedPool pool
        for pool in self.pools:
            if pool.holder != NOBODY:
                raise StateError(f"cannot {action} while a pool is in use; release it first")
        return 0
