"""A group's hold on a pool. Tensors refer to the seat, not the group, so there is no cycle."""

cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE

from armalloc._layout cimport Layout
from armalloc._pool cimport GROUP, Pool, PoolManager, Table, mark_block, pop_free
from armalloc._view cimport View

import warnings

from armalloc.errors import StateError


cdef inline void* planned_table(Pool pool, Layout layout) noexcept:
    """The pool's table for exactly this version of the layout, or NULL."""
    if <size_t>layout.slot >= <size_t>PyList_GET_SIZE(pool.tables):
        return NULL
    cdef void* table = PyList_GET_ITEM(pool.tables, layout.slot)
    return table if table != <void*>None and (<Table>table).version == layout.version else NULL


@cython.final
@cython.no_gc_clear
cdef class Seat:
    def __cinit__(
        self, lifetimes, Layout layout not None, PoolManager pools not None, queue, bint debug
    ):
        self.lifetimes = lifetimes
        self.layout = layout
        self.pools = pools
        self.queue = queue
        self.debug = debug

    def __dealloc__(self):
        if self.pool is not None:
            with cython.critical_section(self.pools):
                self.pools.give_back(self.pool)

    @property
    def held(self):
        return self.state != IDLE

    def sibling(self, Layout layout, queue):
        return Seat(self.lifetimes, layout, self.pools, queue, self.debug)

    def require_recording(self, str action):
        if self.layout.retired:
            raise StateError(f"cannot {action}: the group that this one was cloned from is released")
        if self.pools.pools or self.state != IDLE:
            raise StateError(
                f"cannot {action} once the pools are made or the group is acquired; "
                "release the group, clear() the manager, and populate() it again afterwards"
            )

    cdef int acquire(self, timeout, bint as_block) except -1:
        cdef void* table
        with cython.critical_section(self.pools):
            if self.state == IDLE and self.pools.top_free is not None and timeout is None:
                table = planned_table(self.pools.top_free, self.layout)
                if table != NULL and self.pools.top_free.asked_queue is self.queue:
                    self.pool = pop_free(self.pools, GROUP)
                    self.table = <Table>table
                    self.state = HELD
                    if as_block:
                        mark_block(self.pool)
                    return 0
        return self.acquire_slowly(timeout, as_block)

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
            if self.layout.retired:
                raise StateError("the group that this one was cloned from is released")
            if self.layout.lives:
                pool = self.pools.take(timeout, GROUP, as_block)
                if pool is None:
                    raise StateError("the manager has no pools; call populate() before acquire()")
                table = planned_table(pool, self.layout)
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
                self.pool = pool
                self.table = <Table>table
            self.state = HELD
        return 0

    cdef int release(self) except -1:
        with cython.critical_section(self.pools):
            if self.open_maps:
                # The unmap would write into the next holder's memory.
                raise StateError("a tensor of the group is mapped; leave its mapped() block first")
            if self.state != HELD:
                return 0
            if self.pool is None or not self.debug:
                if self.pool is not None:
                    self.pools.give_back(self.pool)
                self.pool = self.table = None
                self.state = IDLE
                return 0
            self.state = LEAVING
        return self.release_and_report()

    cdef int release_and_report(self) except -1:
        try:
            kept = self.table.renew_views()
        finally:
            with cython.critical_section(self.pools):
                self.pools.give_back(self.pool)
                self.pool = self.table = None
                self.state = IDLE
        if kept:
            warnings.warn(
                f"views of {', '.join(map(repr, kept))} outlive the group's release, and will "
                "show the next holder's data; copy what you need, and drop them before the release",
                RuntimeWarning,
            )
        return 0

    cdef View view(self, Py_ssize_t index):
        """A tensor's view, or None outside the group."""
        cdef Table table
        with cython.critical_section(self.pools):
            table = self.table
        if table is None or index >= len(table.views):
            return None
        view = table.views[index]
        return table.make_view(index) if view is None else <View>view
