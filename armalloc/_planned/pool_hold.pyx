"""A group's hold on a pool. Tensors refer to the hold, not the group, so there is no cycle."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport Py_REFCNT

from armalloc._pool cimport (
    GROUP,
    PlannedPool,
    PoolManager,
    ViewTable,
    begin_acquisition,
    mark_block,
)
from armalloc.memory._expired cimport expire

import warnings

from numpy import ndarray

from armalloc._planned import expired
from armalloc.errors import StateError


# Module globals are gone at exit.
cdef object array_type = ndarray, expired_dtype = expired.EXPIRED_DTYPE
cdef object expire_on_device = expired.expire_cl_array


cdef class Versioned:
    pass


cdef void count_holds(Versioned lifetimes, Py_ssize_t change) noexcept:
    if lifetimes is not None:
        with cython.critical_section(lifetimes):
            lifetimes.holds += change


@cython.final
@cython.no_gc_clear
cdef class PoolHold:
    def __cinit__(
        self, lifetime_manager, Versioned lifetimes not None, PoolManager pools not None, queue,
        bint debug,
    ):
        self.lifetime_manager = lifetime_manager
        self._lifetimes = lifetimes
        self.pools = pools
        self.queue = queue
        self.debug = debug
        self.by_overrides = type(pools) is not PoolManager
        count_holds(lifetimes, 1)

    def __dealloc__(self):
        count_holds(self._lifetimes, -1)

    def __del__(self):
        if self.pool != NULL:
            try:
                self.expire_arrays()
            finally:
                self.leave()

    @property
    def lifetimes(self):
        with cython.critical_section(self.pools):
            return self._lifetimes

    def sibling(self, queue):
        return PoolHold(self.lifetime_manager, self.lifetimes, self.pools, queue, self.debug)

    def restart(self, Versioned lifetimes not None):
        """Record in `lifetimes` from now on, and return the old one."""
        with cython.critical_section(self.pools):
            if self.state != IDLE:
                raise StateError("the group is acquired; release() it before release_group()")
            self._lifetimes, lifetimes = lifetimes, self._lifetimes
        count_holds(self.lifetimes, 1)
        count_holds(lifetimes, -1)
        return lifetimes

    def require_recording(self, str action):
        if self.lifetimes.retired:
            raise StateError(f"cannot {action}: this is a clone of a group that was released")
        if self.pools.num_pools or self.state != IDLE:
            raise StateError(
                f"cannot {action} once the pools are made or the group is acquired; "
                "release the group, clear() the manager, and populate() it again afterwards"
            )

    cdef int acquire_slowly(self, timeout, bint as_block) except -1:
        cdef PlannedPool pool = None
        cdef void* table = NULL
        with cython.critical_section(self.pools):
            if self.state != IDLE:
                raise StateError(
                    "the group is already acquired; release it first, "
                    "or give each thread its own group.clone()"
                )
            self.state = WAITING
        try:
            if self.lifetimes.retired:
                raise StateError("this is a clone of a group that was released")
            if self.lifetimes.lives:
                if self.by_overrides:
                    pool = self.pools.take_by_override(timeout, as_block)
                else:
                    pool = self.pools.take(timeout, GROUP, as_block)
                if pool is None:
                    raise StateError("the manager has no pools; call populate() before acquire()")
                table = planned_table(<void*>pool, <void*>self._lifetimes)
                if table == NULL:
                    raise StateError(
                        "the pool was not planned for this group as it now stands; "
                        "clear() the manager and populate() it again"
                    )
                if pool.asked_queue is not self.queue and pool.order is not None:
                    pool.asked_queue = pool.order  # matches no group, should the switch fail
                    pool.queue = pool.order.switch(self.queue)
                pool.asked_queue = self.queue
        except BaseException:
            with cython.critical_section(self.pools):
                self.pool = NULL if pool is None else <void*>pool
            self.leave()
            raise
        with cython.critical_section(self.pools):
            if pool is not None:
                self.pool, self.table = <void*>pool, table
                begin_acquisition(table)
            self.state = HELD
        return 0

    cdef int release_slowly(self) except -1:
        with cython.critical_section(self.pools):
            if self.open_maps:
                # The unmap would write into the next holder's memory.
                raise StateError("a tensor of the group is mapped; leave its mapped() block first")
            if self.state != HELD:
                return 0
            self.state = LEAVING
        try:
            self.expire_arrays()
            kept = (<ViewTable>self.table).renew_views() if self.debug and self.table else None
        finally:
            self.leave()
        if kept:
            warnings.warn(
                f"views of {', '.join(map(repr, kept))} outlive the group's release, and any "
                "slice of them will show the next holder's data; copy what you need",
                RuntimeWarning,
            )
        return 0

    cdef int note_mapped(self, array) except -1:
        cdef list earlier
        cdef Py_ssize_t index
        with cython.critical_section(self.pools):
            if self.mapped is None:
                self.mapped, self.prune_at = [], 0
            if len(self.mapped) >= self.prune_at:  # since a long acquisition may map without end
                earlier, self.mapped = self.mapped, []
                for index in range(len(earlier)):
                    if Py_REFCNT(<object>PyList_GET_ITEM(earlier, index)) > 1:
                        self.mapped.append(earlier[index])
                self.prune_at = 2 * len(self.mapped) + 8
            self.mapped.append(array)
        return 0

    cdef int expire_arrays(self) except -1:
        """The next holder's data must not show through an array that the program has kept."""
        kept, self.mapped = self.mapped or [], None
        if self.table != NULL:
            kept += (<ViewTable>self.table).take_kept_arrays()
        for array in kept:
            if type(array) is array_type:
                expire(array, expired_dtype)
        for array in kept:  # last, since Ctrl-C may strike in Python code
            if type(array) is not array_type:
                expire_on_device(array)
        return 0

    cdef int leave(self) except -1:
        cdef PlannedPool pool = None
        with cython.critical_section(self.pools):
            if self.pool != NULL:
                pool = <PlannedPool>self.pool
                if not self.by_overrides:
                    self.pools.give_back(pool)
            self.pool = self.table = NULL
            self.state = IDLE
        if pool is not None and self.by_overrides:
            self.pools.give_back_by_override(pool)
        return 0

    def mark_as_block(self):
        """Note that this thread's `with` block holds the pool, if there is one."""
        with cython.critical_section(self.pools):
            if self.state == HELD and self.pool != NULL:
                mark_block(self.pool)

    def refuse_endless_wait(self):
        if self.state == IDLE and self.lifetimes.lives:
            with cython.critical_section(self.pools):
                self.pools.refuse_endless_wait()

    cdef ViewTable held_table(self):
        """The group's views, or None outside the group."""
        with cython.critical_section(self.pools):
            return <ViewTable>self.table if self.state == HELD and self.table != NULL else None

    cdef object pool_queue(self):
        with cython.critical_section(self.pools):
            return None if self.pool == NULL else (<PlannedPool>self.pool).queue
