"""The memory manager: a lifetime manager and a pool manager, used together."""

import traceback

from armalloc._checks import Uncopyable, checked_count, checked_instance
from armalloc._planned.lifetime_managers import BlobLifetimeManager, OffsetLifetimeManager
from armalloc._planned.placement import shared_regions
from armalloc._pool import PlannedPool, PoolManager
from armalloc.errors import StateError, TraceError
from armalloc.memory import IAllocator

MAX_POOLS = 4096


def checked_pool_count(num_pools: int) -> int:
    """As in Compute Library, 0 gives 1."""
    if checked_count(num_pools, "num_pools") > MAX_POOLS:
        raise TraceError(f"num_pools must be at most {MAX_POOLS}: one for each thread is enough")
    return int(num_pools) or 1


class MemoryManagerOnDemand(Uncopyable):
    """Serves any number of groups from a few equal pools, each of which fits the largest group.

    `lifetime_manager` plans the pools, and `pool_manager` lends them. With `debug`, releasing a
    group warns of NumPy views that are still held.

        manager = MemoryManagerOnDemand(OffsetLifetimeManager(), PoolManager())
        group = MemoryGroup(manager)
        image = group.tensor((512, 512), "float32")
        manager.populate(HostAllocator())
        with group:
            image.array[:] = 0
    """

    def __init__(
        self,
        lifetime_manager: BlobLifetimeManager | OffsetLifetimeManager,
        pool_manager: PoolManager,
        debug: bool = False,
    ) -> None:
        if not isinstance(lifetime_manager, (BlobLifetimeManager, OffsetLifetimeManager)):
            raise TraceError(
                "lifetime_manager must be a BlobLifetimeManager or an OffsetLifetimeManager, "
                f"not {lifetime_manager!r}"
            )
        self.lifetime_manager = lifetime_manager
        self.pool_manager = checked_instance(pool_manager, PoolManager, "pool_manager")
        self.debug = debug

    @property
    def pool_bytes(self) -> int:
        """The size of one pool. Before the first `populate`, the size it would have on the host."""
        if (size := self.pool_manager._pool_bytes()) is not None:
            return size
        placements = list(self.lifetime_manager._placements().values())
        return sum(region.size for region in shared_regions(placements))

    def populate(self, allocator: IAllocator, num_pools: int = 1) -> None:
        """Plan all groups, and allocate the pools: all of them, or none.

        `num_pools` groups can then be acquired at once. To populate again, first call `clear`.
        """
        count = checked_pool_count(num_pools)
        if self.pool_manager.num_pools:
            raise StateError("the manager is already populated; call clear() first")
        pools: list[PlannedPool] = []
        try:
            pools.extend(self.lifetime_manager.create_pool(allocator) for _ in range(count))
            if type(self.pool_manager) is PoolManager:
                self.pool_manager._register(pools, as_first=True)
            else:
                self._register_by_override(pools)
        finally:
            pools.clear()  # or a traceback would keep them

    def _register_by_override(self, pools: list[PlannedPool]) -> None:
        try:
            while pools:
                self.pool_manager.register_pool(pools.pop())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold a pool
            self.pool_manager.clear_pools()
            raise

    def clear(self) -> None:
        """Free the pools, and keep the lifetimes. No group may be acquired."""
        self.pool_manager.clear_pools()
