"""Lifetime managers: they record each group's lifetimes, and make pools that fit every group."""

cimport cython

from armalloc._planned.lifetimes cimport Lifetimes
from armalloc._planned.pool_hold cimport PoolHold
from armalloc._planned.tensor cimport Tensor

from numbers import Real

from armalloc._planned.placement import place, place_at_offsets, place_in_blobs, shared_regions
from armalloc._checks import checked_instance
from armalloc._pool import PoolManager, ViewTable, new_pool
from armalloc.errors import StateError, TraceError
from armalloc.memory._allocators import HostAllocator, IAllocator, region_from


cdef class LifetimeManager:
    """What the blob and offset managers share. `time_limit` lets the planner search that long."""

    cdef object placer
    cdef object time_limit
    cdef list recorded  # by number; None where a group was released
    cdef dict placements  # by lifetimes version, for `constraints`
    cdef tuple constraints  # the last allocator's alignment and largest region
    cdef Lifetimes loose  # of tensors that were started in no group

    def __cinit__(self):
        self.recorded = []
        self.placements = {}
        self.constraints = constraints_of(HostAllocator())
        self.loose = LifetimeManager._new_lifetimes(self)

    def __init__(self, time_limit=None):
        if time_limit is not None and not (isinstance(time_limit, Real) and time_limit >= 0):
            raise TraceError(f"time_limit must be None, or seconds from 0 up, not {time_limit!r}")
        self.time_limit = time_limit

    def start_lifetime(self, tensor):
        """Begin a life. Use `group.manage`: a tensor in no group only adds to the pool's size."""
        self._start(tensor, PoolHold(self, self.loose, PoolManager(), None, False))

    def end_lifetime(self, tensor):
        cdef Tensor ending = checked_instance(tensor, Tensor, "tensor")
        cdef PoolHold hold = ending.current_hold()
        if hold is None or hold.lifetime_manager is not self:
            raise StateError(f"{tensor!r} has no life here; call group.manage(tensor) first")
        if hold.lifetimes.lives[ending.index].upper is not None:
            raise StateError(f"the life of {tensor!r} has already ended")
        hold.require_recording(f"end {tensor!r}")
        hold.lifetimes.end(ending.index)

    def release_group(self, group):
        """Forget a group's lifetimes, and free its tensors for other uses.

        Returns whether the group was this manager's. Pools shrink when they are next made.
        """
        hold = getattr(group, "_hold", None)
        if not isinstance(hold, PoolHold) or hold.lifetime_manager is not self:
            return False
        if hold.lifetimes.retired:
            return False
        cdef Lifetimes unused = self._new_lifetimes()
        try:
            unused = group._restart(unused)
        finally:
            unused.retire()
            self.recorded[unused.number] = None
        return True

    def create_pool(self, allocator):
        """Plan every group, and allocate one pool that fits the largest."""
        constraints = constraints_of(checked_instance(allocator, IAllocator, "allocator"))
        regions = []
        while True:
            planned = self._planned(constraints)
            for spec in shared_regions([placement for _, _, _, placement in planned]):
                regions.append(region_from(allocator, spec.size, spec.alignment))
            # An allocator that passes another's regions on need not know how they must be cut.
            alignment = max([region._storage.view_alignment for region in regions], default=1)
            if alignment <= constraints[0]:
                break
            constraints, regions = (alignment, constraints[1]), []
        if self.placer is place_at_offsets and not all([r._storage.divisible for r in regions]):
            raise StateError(
                "the device may not read and write parts of this memory at once, "
                "so tensors cannot share it at offsets; use blobs (MemoryAffinity.BUFFER)"
            )
        kept = tuple(regions)
        tables = [None] * (planned[-1][0] + 1 if planned else 0)
        for number, version, lives, placement in planned:
            tables[number] = ViewTable(version, lives, placement, kept)
        return new_pool(kept, tables)

    def _start(self, tensor, PoolHold hold not None):
        cdef Tensor starting = checked_instance(tensor, Tensor, "tensor")
        starting.require_unbound("manage")
        hold.require_recording(f"add {tensor!r}")
        index = hold.lifetimes.begin(starting.info, starting.alignment, starting.name)
        starting.bind(hold, index, None)

    def _new_lifetimes(self):
        cdef Lifetimes lifetimes = Lifetimes()
        with cython.critical_section(self):
            lifetimes.number = 0
            for taken in self.recorded:
                if taken is None:
                    break
                lifetimes.number += 1
            if lifetimes.number < len(self.recorded):
                self.recorded[lifetimes.number] = lifetimes
            else:
                self.recorded.append(lifetimes)
        return lifetimes

    def _placements(self, allocator=None):
        """Each group's placement, by number: for `allocator`, or else for the last one."""
        with cython.critical_section(self):
            constraints = self.constraints
        planned = self._planned(constraints if allocator is None else constraints_of(allocator))
        return {number: placement for number, _, _, placement in planned}

    def _planned(self, tuple constraints not None):
        """Return (number, version, lives, placement) for each group that has tensors."""
        with cython.critical_section(self):
            known, known_constraints = self.placements, self.constraints
        if constraints != known_constraints:
            known = {}
        planned = []
        for lifetimes in list(self.recorded):
            version, lives = (0, ()) if lifetimes is None else lifetimes.snapshot()
            if lives:
                placement = known.get(version) or place(
                    self.placer, lives, *constraints, self.time_limit
                )
                planned.append((lifetimes.number, version, lives, placement))
        known = {version: placement for _, version, _, placement in planned}
        with cython.critical_section(self):
            self.placements, self.constraints = known, constraints
        return planned


cdef tuple constraints_of(allocator):
    return allocator.alignment, allocator.max_region_size


cdef class BlobLifetimeManager(LifetimeManager):
    """Tensors take turns in whole regions. Every kind of memory allows it."""

    def __cinit__(self):
        self.placer = place_in_blobs


cdef class OffsetLifetimeManager(LifetimeManager):
    """Tensors lie at offsets in one region. It takes the fewest bytes."""

    def __cinit__(self):
        self.placer = place_at_offsets
