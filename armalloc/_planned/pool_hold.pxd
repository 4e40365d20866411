cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from libc.stdint cimport int64_t

from armalloc._pool cimport (
    GROUP,
    PlannedPool,
    PoolManager,
    ViewEntry,
    ViewTable,
    begin_acquisition,
    skip_unkept_entries,
    mark_block,
    pop_free,
    push_free,
)


# The part of a group's Lifetimes that its holds read and write.
cdef class Versioned:
    cdef public Py_ssize_t number  # its place in its lifetime manager, and so in each pool
    # Unique in the process, and new for every change: a pool serves only the version it planned.
    cdef public int64_t version
    cdef readonly Py_ssize_t holds  # 0 once the group, its clones and all their tensors are gone


cdef enum HoldState:
    IDLE
    WAITING
    HELD
    LEAVING


# The collector finalizes a hold, which gives its pool back, before it clears anything.
@cython.final
@cython.no_gc_clear
cdef class PoolHold:
    cdef readonly object lifetime_manager
    cdef PoolManager pools
    cdef readonly object queue
    cdef bint debug
    cdef bint by_overrides  # `pools` is of a subclass, so every acquire goes through its methods
    # The critical section of `pools` guards the rest.
    cdef Versioned _lifetimes
    cdef HoldState state
    # Both are borrowed, since a held pool cannot be removed. An empty group is HELD without them.
    cdef void* pool
    cdef void* table
    cdef Py_ssize_t open_maps
    cdef list mapped  # the arrays that this acquisition's maps gave, or None
    cdef Py_ssize_t prune_at

    cdef int acquire_slowly(self, timeout, bint as_block) except -1
    cdef int release_slowly(self) except -1
    cdef int note_mapped(self, array) except -1
    cdef int expire_arrays(self) except -1
    cdef int leave(self) except -1
    cdef ViewTable held_table(self)
    cdef object pool_queue(self)


cdef inline void* planned_table(void* pool, void* lifetimes) noexcept:
    """The pool's table for exactly this version of the lifetimes, or NULL."""
    cdef void* tables = <void*>(<PlannedPool>pool).tables
    if (<Versioned>lifetimes).number >= PyList_GET_SIZE(<object>tables):
        return NULL
    cdef void* table = PyList_GET_ITEM(<object>tables, (<Versioned>lifetimes).number)
    if table == <void*>None or (<ViewTable>table).version != (<Versioned>lifetimes).version:
        return NULL
    return table


cdef inline void* checked_view(PoolHold hold, Py_ssize_t index) noexcept:
    """A view that this acquisition has used, or NULL. Needs the pools' critical section."""
    if hold.state != HELD or hold.table == NULL:
        return NULL
    cdef void* entries = <void*>(<ViewTable>hold.table).entries
    if index >= PyList_GET_SIZE(<object>entries):
        return NULL
    cdef void* entry = PyList_GET_ITEM(<object>entries, index)
    if (
        entry == <void*>None
        or (<ViewEntry>entry).checked_acquisition != (<ViewTable>hold.table).acquisition
    ):
        return NULL
    return <void*>(<ViewEntry>entry).view


# The two fast paths. Each does the whole job and returns true, or else changes nothing.

cdef inline bint acquire_quickly(PoolHold hold, PoolManager pools, bint as_block) noexcept:
    cdef void* table = NULL
    with cython.critical_section(pools):
        if hold.state == IDLE and pools.top_free != NULL and not hold.by_overrides:
            if (<PlannedPool>pools.top_free).asked_queue is hold.queue:
                table = planned_table(pools.top_free, <void*>hold._lifetimes)
        if table != NULL:
            hold.pool = pop_free(pools, GROUP)
            hold.table = table
            begin_acquisition(table)
            hold.state = HELD
            if as_block:
                mark_block(hold.pool)
    return table != NULL


cdef inline bint release_quickly(PoolHold hold, PoolManager pools) noexcept:
    cdef bint is_plain
    with cython.critical_section(pools):
        is_plain = hold.state == HELD and hold.pool != NULL and not (
            hold.open_maps
            or hold.mapped is not None
            or hold.debug
            or hold.by_overrides
            or PyList_GET_SIZE(<object><void*>pools.waiters)
        )
        is_plain = is_plain and skip_unkept_entries(hold.table)
        if is_plain:
            push_free(pools, hold.pool)
            hold.pool = hold.table = NULL
            hold.state = IDLE
    return is_plain
