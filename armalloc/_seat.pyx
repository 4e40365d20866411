"""A group's hold on a pool. Tensors refer to the seat, not the group, so there is no cycle."""

cimport cython

from armalloc._layout cimport Layout
from armalloc._pool cimport GROUP, Pool, PoolManager, Table
from armalloc._view cimport View

import warnings

from armalloc.errors import StateError


@cython.final
@cython.no_gc
cdef class Seat:
    def __cinit__(
        self, lifetimes, Layout layout not None, PoolManager pools not None, queue, bint debug
    ):
        self.lifetimes = lifetimes
        self._layout = layout
        self.pools = pools
        self.queue = queue
        self.debug = debug

    def __dealloc__(self):
        if self.pool != NULL:
            self.leave()

    @property
    def layout(self):
        with cython.critical_section(self.pools):
            return self._layout

    def sibling(self, queue):
        return Seat(self.lifetimes, self.layout, self.pools, queue, self.debug)

    def restart(self, Layout layout not None):
        """Record in `layout` from now on, and return the old one."""
        with cython.critical_section(self.pools):
            if self.state != IDLE:
                raise StateError("the group is acquired; release() it before release_group()")
            self._layout, layout = layout, self._layout
        return layout

    def require_recording(self, str action):
        if self.layout.retired:
            raise StateError(f"cannot {action}: this is a clone of a group that was released")
        if self.pools.num_pools or self.state != IDLE:
            raise StateError(
                f"cannot {action} once the pools are made or the group is acquired; "
                "release the group, clear() the manager, and populate() it again afterwards"
            )

    cdef int acquire_slowly(self, timeout, bint as_block) except -1:
        cdef Pool pool = None
        cdef void* table = NULL
        with cython.critical_section(self.pools):
            if self.state != IDLE:
                raise StateError(
                    "the group is already acquired; release it first, "
                    "or give each thread its own group.clone()"
                )
            self.state = WAITING
        try:
            if self._layout.retired:
                raise StateError("this is a clone of a group that was released")
            if self._layout.lives:
                pool = self.pools.take(timeout, GROUP, as_block)
                if pool is None:
                    raise StateError("the manager has no pools; call populate() before acquire()")
                table = planned_table(<void*>pool, <void*>self._layout)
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
                self.state = IDLE
                if pool is not None:
                    self.pools.give_back(pool)
            raise
        with cython.critical_section(self.pools):
            if pool is not None:
                self.pool, self.table = <void*>pool, table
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
            kept = (<Table>self.table).renew_views() if self.debug and self.table else None
        finally:
            self.leave()
        if kept:
            warnings.warn(
                f"views of {', '.join(map(repr, kept))} outlive the group's release, and will "
                "show the next holder's data; copy what you need, and drop them before the release",
                RuntimeWarning,
            )
        return 0

    cdef void leave(self) noexcept:
        with cython.critical_section(self.pools):
            if self.pool != NULL:
                self.pools.give_back(<Pool>self.pool)
            self.pool = self.table = NULL
            self.state = IDLE

    cdef View view(self, Py_ssize_t index):
        """A tensor's view, or None outside the group."""
        cdef Table table
        with cython.critical_section(self.pools):
            if self.state != HELD or self.table == NULL:
                return None
            table = <Table>self.table
        if index >= len(table.views):
            return None
        view = table.views[index]
        return table.make_view(index) if view is None else <View>view

    cdef object pool_queue(self):
        with cython.critical_section(self.pools):
            return None if self.pool == NULL else (<Pool>self.pool).queue
