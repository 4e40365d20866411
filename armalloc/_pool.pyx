"""Pools, and the manager that lends each to one holder at a time."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.time cimport monotonic
from libc.math cimport INFINITY

from armalloc.memory._intact cimport array_is_intact, cl_array_fields, cl_array_is_intact
from armalloc.memory._view cimport View

from threading import Lock

from armalloc import _threads
from armalloc._checks import checked_timeout
from armalloc.errors import PoolTimeoutError, StateError, TraceError


cdef extern from "<pthread.h>":
    int pthread_atfork(void*, void*, void (*child)() noexcept nogil)

# A signal that comes just before a wait begins, or to another thread, does not end that wait.
cdef double SIGNAL_SECONDS = _threads.SIGNAL_SECONDS
# Handing a pool to a sleeping thread costs a thread switch. So running threads may take a free pool
# ahead of the first waiter, until it has been first for this long.
cdef double OVERTAKE_SECONDS = 0.001
# While it is being overtaken, that waiter looks for a free pool this often, and nobody wakes it.
cdef double LOOK_SECONDS = 0.00025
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
cdef class ViewEntry:
    cdef bint renew(self) except -1:
        self.cl_array = None
        return self.view.renew()

    cdef bint is_intact(self) except -1:
        """Whether earlier holders left the view's array objects as they found them."""
        host = self.view.host
        if host is not None and not array_is_intact(host, self.shape, self.dtype, True):
            return False
        if self.cl_array is None:
            return True
        is_expired = "shape" not in vars(self.cl_array)
        return not is_expired and cl_array_is_intact(self.cl_array, self.cl_fields)


@cython.final
cdef class ViewTable:
    """One group's views of one pool. Each is made when first used, and then kept."""

    def __cinit__(self, version, tuple lives not None, placement, tuple regions not None):
        self.version = version
        self.lives = lives
        self.placement = placement
        self.regions = regions
        self.entries = [None] * len(lives)

    cdef View view(self, Py_ssize_t index, manager):
        cdef ViewEntry found, entry = <ViewEntry>self.entries[index]
        if (
            entry is not None
            and entry.checked_acquisition != self.acquisition
            and not entry.is_intact()
        ):
            entry.renew()
        if entry is None:
            entry = ViewEntry.__new__(ViewEntry)
            info = self.lives[index].info
            region = self.regions[self.placement.region_of[index]]
            entry.view = region._view(self.placement.offsets[index], info)
            entry.shape, entry.dtype = info.shape, info.dtype
        with cython.critical_section(manager):
            if self.entries[index] is None:  # else another thread may have been first
                self.entries[index] = entry
            found = <ViewEntry>self.entries[index]
            if found.checked_acquisition != self.acquisition:
                found.checked_acquisition, found.used_before = self.acquisition, self.last_used
                self.last_used = <void*>found
        return found.view

    cdef list take_kept_arrays(self):
        """Return the arrays of this acquisition that the program has kept."""
        cdef list kept = []
        while not skip_unkept_entries(<void*>self):
            if is_array_kept(self.last_used):
                kept.append((<ViewEntry>self.last_used).view.array)
            if is_cl_array_kept(self.last_used):
                kept.append((<ViewEntry>self.last_used).cl_array)
            self.last_used = (<ViewEntry>self.last_used).used_before
        return kept

    cdef int note_cl_array(self, Py_ssize_t index, array) except -1:
        cdef ViewEntry entry = self.entries[index]
        if entry is not None and entry.cl_array is not array:
            entry.cl_fields, entry.cl_array = cl_array_fields(array), array
        return 0

    cdef list renew_views(self):
        """Return the names of the tensors whose arrays someone has kept."""
        return [
            self.placement.plan.trace.ids[index]
            for index, entry in enumerate(self.entries)
            if entry is not None and (<ViewEntry>entry).renew()
        ]


cdef class PlannedPool:
    """The `regions` of one blob or offset plan. A lifetime manager's `create_pool` makes one."""

    def __cinit__(self):
        self.regions = ()
        self.tables = []
        self.asked_queue = NO_QUEUE_YET

    @property
    def size(self):
        """The bytes of all its regions."""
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
    """A thread that waits for a pool. The manager's critical section guards its fields."""

    cdef object gate  # a lock on which it sleeps
    cdef bint woken  # the gate was opened, and the thread has yet to note it
    cdef bint alert  # it will look for a free pool soon, without being woken again
    cdef PlannedPool pool  # once it is served
    cdef Holder holder
    cdef unsigned forks

    def __cinit__(self, Holder holder):
        self.gate = Lock()
        self.gate.acquire()
        self.holder = holder
        self.forks = forks


cdef int wake(Waiter waiter) except -1:
    waiter.alert = True
    if not waiter.woken:
        waiter.woken = True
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


cdef class PoolManager:
    """PoolManager()\n--\n
    Lends pools, each to one holder at a time. Give it to a `MemoryManagerOnDemand`.

    The last pool unlocked goes first, and waiting threads are served in order. Groups lock and
    unlock pools for you.
    """

    def __cinit__(self):
        self.pools = []
        self.waiters = []

    @property
    def num_pools(self):
        """The number of pools, free or locked."""
        return len(self.pools)

    @property
    def _waiting(self):
        return len(self.waiters)

    def _pool_bytes(self):
        """The size of the first pool, or None if there is none."""
        with cython.critical_section(self):  # whoever waits for the list's own lock gives this up
            first = self.pools[:1]
        return first[0].size if first else None

    def register_pool(self, pool):
        """Add a pool that `create_pool` made. All pools must be free."""
        self._register([pool])

    def lock_pool(self, timeout=None):
        """Return a free pool. Raises `PoolTimeoutError` if none comes in `timeout` seconds."""
        pool = self.take(timeout, CALLER, False)
        if pool is None:
            raise StateError("there are no pools; call populate() or register_pool() first")
        return pool

    def unlock_pool(self, pool):
        """Give back a pool that `lock_pool` returned. Any thread may do so."""
        cdef PlannedPool mine
        with cython.critical_section(self):
            for mine in self.pools:
                if mine is pool and mine.holder == CALLER:
                    mine.returns += 1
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
        # The pools die outside the critical section, since that calls allocators.
        removed = []
        with cython.critical_section(self):
            self.require_all_free("clear the pools")
            while self.top_free != NULL:
                (<PlannedPool>pop_free(self, NOBODY)).registered = False
            removed.extend(self.pools)
            del self.pools[:]
        waiters = [region._whole.wait_for_release for pool in removed for region in pool.regions]
        del removed[:]
        for wait_for_release in filter(None, waiters):
            wait_for_release()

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
        cdef double seconds = INFINITY if timeout is None else checked_timeout(timeout)
        cdef PlannedPool pool = None
        cdef Waiter waiter = None
        cdef bint queued = False
        while pool is None and not queued:
            with cython.critical_section(self):
                if self.top_free != NULL:
                    pool = <PlannedPool>pop_free(self, holder)
                elif not self.pools:
                    return None
                else:
                    if as_block:
                        self.refuse_endless_wait()
                    if waiter is not None:
                        if not self.has_waiters():
                            self.served_at = monotonic()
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

    cdef PlannedPool take_by_override(self, timeout, bint as_block):
        """As `take` for a group, but through a subclass's `lock_pool`."""
        cdef PlannedPool mine
        if as_block:
            with cython.critical_section(self):
                self.refuse_endless_wait()
        pool = self.lock_pool() if timeout is None else self.lock_pool(timeout)
        with cython.critical_section(self):
            for mine in self.pools:
                if mine is pool and mine.holder == CALLER:
                    mine.holder = GROUP
                    if as_block:
                        mark_block(<void*>mine)
                    return mine
        raise StateError(
            f"{type(self).__name__}.lock_pool must return a pool that it locked with "
            f"super().lock_pool(), not {pool!r}"
        )

    cdef int give_back_by_override(self, PlannedPool pool) except -1:
        """Pass a group's pool to a subclass's `unlock_pool`. If that raises, it is not lost."""
        with cython.critical_section(self):
            pool.holder, pool.block_thread, returns = CALLER, 0, pool.returns
        try:
            self.unlock_pool(pool)
        except BaseException:
            with cython.critical_section(self):
                if pool.returns == returns and pool.holder == CALLER:
                    self.give_back(pool)
            raise
        return 0

    cdef PlannedPool wait(self, queued, double seconds):
        cdef Waiter waiter = queued
        cdef double pause = SIGNAL_SECONDS, left = seconds, deadline = monotonic() + seconds
        cdef uint64_t overtaken = self.overtaken
        cdef bint opened
        try:
            while True:
                opened = waiter.gate.acquire(True, min(left, pause))
                with cython.critical_section(self):
                    waiter.woken &= not opened
                    self.serve_waiters()
                    if waiter.pool is not None:
                        return waiter.pool
                    # With no release since the last look, the holders are slow: sleep soundly.
                    waiter.alert &= self.overtaken != overtaken
                    overtaken = self.overtaken
                    pause = LOOK_SECONDS if waiter.alert else SIGNAL_SECONDS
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
                    push_free(self, <void*>waiter.pool)
                else:
                    discard(self.waiters, waiter)
                self.serve_waiters()
            raise

    # Call the rest in the critical section.

    cdef void give_back(self, PlannedPool pool) noexcept:
        push_free(self, <void*>pool)
        if not self.has_waiters():
            return
        if monotonic() - self.served_at >= OVERTAKE_SECONDS:
            self.serve_waiters()
            return
        self.overtaken += 1
        if not (<Waiter>self.waiters[0]).alert:
            wake(self.waiters[0])

    cdef bint has_waiters(self) noexcept:
        # Those from before a fork are the oldest, and their threads stayed in the parent process.
        while self.waiters and (<Waiter>self.waiters[0]).forks != forks:
            del self.waiters[0]
        return len(self.waiters) > 0

    cdef void serve_waiters(self) noexcept:
        """Hand each free pool to the waiter that is first."""
        cdef Waiter waiter
        while self.top_free != NULL and self.has_waiters():
            waiter = self.waiters.pop(0)
            waiter.pool = <PlannedPool>pop_free(self, waiter.holder)
            self.served_at = monotonic()
            wake(waiter)

    cdef int refuse_endless_wait(self) except -1:
        """Raise if only this thread's own `with` blocks, or lost threads', could free a pool."""
        cdef PlannedPool pool
        for pool in self.pools:
            if pool.block_thread != PyThread_get_thread_ident() and (
                pool.block_thread in (0, forking_thread) or pool.block_forks == forks
            ):
                return 0
        if self.pools:
            raise StateError(
                "every pool is held by a block around this one, or by a thread lost in a "
                "fork, so this would wait for ever; leave that block, or use more pools"
            )
        return 0

    cdef int require_all_free(self, str action) except -1:
        cdef PlannedPool pool
        for pool in self.pools:
            if pool.holder != NOBODY or self.has_waiters():
                raise StateError(f"cannot {action} while a pool is in use; release it first")
        return 0
