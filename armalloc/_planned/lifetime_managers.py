"""Lifetime managers: they record each group's lifetimes, and make pools that fit every group."""

import functools
import itertools
import threading
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from armalloc._checks import Uncopyable, checked_instance
from armalloc._planned.lifetimes import Life, Lifetimes
from armalloc._planned.placement import (
    Placement,
    place,
    place_at_offsets,
    place_in_blobs,
    shared_regions,
)
from armalloc._planned.pool_hold import PoolHold
from armalloc._planned.tensor import Tensor
from armalloc._pool import PlannedPool, PoolManager, ViewTable, new_pool
from armalloc.errors import StateError, TraceError
from armalloc.memory import HostAllocator, IAllocator, Region
from armalloc.memory._allocators import region_from

if TYPE_CHECKING:
    from typing_extensions import Self

    from armalloc._planned.group import MemoryGroup


class Constraints(NamedTuple):
    """What a plan must keep to, for one allocator."""

    alignment: int
    max_region_size: int

    @classmethod
    def of(cls, allocator: IAllocator) -> "Constraints":
        return cls(allocator.alignment, allocator.max_region_size)


class GroupPlan(NamedTuple):
    version: int
    lives: tuple[Life, ...]
    placement: Placement


class LifetimeManager(Uncopyable):
    """What the blob and offset managers share. `time_limit` lets the planner search that long."""

    _at_offsets: bool  # or else in blobs
    _time_limit: float | None = None
    _lock: threading.RLock  # guards the next
    _recorded: dict[int, Lifetimes]  # by number
    _loose: Lifetimes  # of tensors that were started in no group
    _last_plans: tuple[Constraints, dict[int, GroupPlan]]  # by the lifetimes' number

    def __init__(self, time_limit: float | None = None) -> None:
        if time_limit is not None and not (isinstance(time_limit, Real) and time_limit >= 0):
            raise TraceError(f"time_limit must be None, or seconds from 0 up, not {time_limit!r}")
        self._time_limit = time_limit

    def __new__(cls, *_: Any, **__: Any) -> "Self":  # a subclass need not call __init__
        self = super().__new__(cls)
        self._lock, self._recorded = threading.RLock(), {}
        self._last_plans = Constraints.of(HostAllocator()), {}
        self._loose = self._new_lifetimes()
        return self

    functools.update_wrapper(__new__, __init__, assigned=())  # so that help() shows the arguments

    def start_lifetime(self, tensor: Tensor) -> None:
        """Begin a life. Use `group.manage`: a tensor in no group only adds to the pool's size."""
        hold = checked_instance(tensor, Tensor, "tensor")._joining
        tensor._begin_life(hold or PoolHold(self, self._loose, PoolManager(), None, False))

    def end_lifetime(self, tensor: Tensor) -> None:
        """End a life. `group.end` and `tensor.allocate` call this."""
        hold, index = checked_instance(tensor, Tensor, "tensor")._place()
        if hold is None or hold.lifetime_manager is not self:
            raise StateError(f"{tensor!r} has no life here; call group.manage(tensor) first")
        if hold.lifetimes.lives[index].upper is not None:
            raise StateError(f"the life of {tensor!r} has already ended")
        hold.require_recording(f"end {tensor!r}")
        hold.lifetimes.end(index)

    def release_group(self, group: "MemoryGroup") -> bool:
        """Forget a group's lifetimes, and free its tensors for other uses.

        Returns whether the group was this manager's. Pools shrink when they are next made.
        """
        hold = getattr(group, "_hold", None)
        if not isinstance(hold, PoolHold) or hold.lifetime_manager is not self:
            return False
        if hold.lifetimes.retired:
            return False
        unused = self._new_lifetimes()
        try:
            unused = group._restart(unused)
        finally:
            unused.retire()
            with self._lock:
                if self._recorded.get(unused.number) is unused:
                    del self._recorded[unused.number]
        return True

    def create_pool(self, allocator: IAllocator) -> PlannedPool:
        """Plan every group, and allocate one pool that fits the largest."""
        constraints = Constraints.of(checked_instance(allocator, IAllocator, "allocator"))
        regions: list[Region] = []
        try:
            while True:
                plans = self._plans(constraints)
                for spec in shared_regions([plan.placement for plan in plans.values()]):
                    regions.append(region_from(allocator, spec.size, spec.alignment))
                # An allocator that passes on another's regions may not know how they must be cut.
                alignment = max((each._storage.view_alignment for each in regions), default=1)
                if alignment <= constraints.alignment:
                    return self._pool_of(regions, plans)
                constraints = constraints._replace(alignment=alignment)
                regions.clear()
        finally:
            regions.clear()  # or a traceback would keep them

    def _pool_of(self, regions: list[Region], plans: dict[int, GroupPlan]) -> PlannedPool:
        if self._at_offsets and not all(r._storage.divisible for r in regions):
            raise StateError(
                "the device may not read and write parts of this memory at once, "
                "so tensors cannot share it at offsets; use blobs (MemoryAffinity.BUFFER)"
            )
        return new_pool(
            tuple(regions),
            [
                ViewTable(*plans[number], tuple(regions)) if number in plans else None
                for number in range(max(plans, default=-1) + 1)
            ],
        )

    def _new_lifetimes(self) -> Lifetimes:
        """Numbers are used again, since each pool has a list of tables by number."""
        with self._lock:
            number = next(each for each in itertools.count() if each not in self._recorded)
            lifetimes = self._recorded[number] = Lifetimes(number)
        return lifetimes

    def _counted(self) -> list[Lifetimes]:
        """The lifetimes that size a pool. Those of groups that are gone are forgotten here.

        Where all are gone, nothing can use a pool, so the caller is measuring, and they count.
        """
        with self._lock:
            groups = [each for each in self._recorded.values() if each is not self._loose]
            if [each for each in groups if each.holds and each.lives]:
                for each in groups:
                    if each.lives and not each.holds:
                        del self._recorded[each.number]
            return list(self._recorded.values())

    def _placements(self, allocator: IAllocator | None = None) -> dict[int, Placement]:
        """Each group's placement, by number: for `allocator`, or else for the last one."""
        constraints = self._last_plans[0] if allocator is None else Constraints.of(allocator)
        return {number: plan.placement for number, plan in self._plans(constraints).items()}

    def _plans(self, constraints: Constraints) -> dict[int, GroupPlan]:
        """The plan of each group that has tensors. Only those that changed are planned again."""
        last_constraints, last = self._last_plans
        plans = {}
        known = last if constraints == last_constraints else {}
        for lifetimes in self._counted():
            number, (version, lives) = lifetimes.number, lifetimes.snapshot()
            if number in known and known[number].version == version:
                plans[number] = known[number]
            elif lives:
                placer = place_at_offsets if self._at_offsets else place_in_blobs
                placement = place(placer, lives, *constraints, self._time_limit)
                plans[number] = GroupPlan(version, lives, placement)
        self._last_plans = constraints, plans
        return plans


class BlobLifetimeManager(LifetimeManager):
    """Plans tensors into whole regions, which they use in turn. Every kind of memory allows it.

    It usually takes more bytes than an `OffsetLifetimeManager`. Blob plans need no search, so
    `time_limit` has no effect.
    """

    _at_offsets = False


class OffsetLifetimeManager(LifetimeManager):
    """Plans tensors at offsets in one region, which takes the fewest bytes.

    A plan that exceeds the allocator's largest region is spread over several. `time_limit` lets the
    planner search that many seconds for a smaller plan.
    """

    _at_offsets = True
