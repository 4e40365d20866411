"""Arm NN's backend memory managers: one manager within layers, and one between them."""

import enum
from typing import TYPE_CHECKING

from armalloc._checks import Uncopyable, checked_instance
from armalloc._planned.group import MemoryGroup
from armalloc._planned.lifetime_managers import BlobLifetimeManager, OffsetLifetimeManager
from armalloc._planned.manager import MemoryManagerOnDemand, checked_pool_count
from armalloc._pool import PoolManager
from armalloc.memory import HostAllocator, IAllocator
from armalloc.planning import Trace

if TYPE_CHECKING:
    from armalloc.opencl import ClAllocator


class MemoryAffinity(enum.Enum):
    """How tensors share a pool: BUFFER reuses whole buffers, and OFFSET packs them into one."""

    BUFFER = "buffer"
    OFFSET = "offset"


class BaseMemoryManager(Uncopyable):
    """Two managers on one `allocator`, each with `num_pools` pools of the given `affinity`.

    `inter_layer_group`, of `inter_layer_manager`, holds the tensors that pass between layers. A
    layer that keeps a group of its own makes it on `intra_layer_manager`.
    """

    def __init__(
        self,
        allocator: IAllocator,
        affinity: MemoryAffinity,
        num_pools: int = 1,
        time_limit: float | None = None,
    ) -> None:
        self.allocator = checked_instance(allocator, IAllocator, "allocator")
        self.affinity = checked_instance(affinity, MemoryAffinity, "affinity")
        self.num_pools = checked_pool_count(num_pools)
        kind = OffsetLifetimeManager if affinity is MemoryAffinity.OFFSET else BlobLifetimeManager
        self.intra_layer_manager = MemoryManagerOnDemand(kind(time_limit), PoolManager())
        self.inter_layer_manager = MemoryManagerOnDemand(kind(time_limit), PoolManager())
        self.inter_layer_group = MemoryGroup(self.inter_layer_manager)

    @property
    def _managers(self) -> tuple[MemoryManagerOnDemand, MemoryManagerOnDemand]:
        return self.intra_layer_manager, self.inter_layer_manager

    def _planned_bytes(self, trace: Trace) -> int:
        """The size that a pool for `trace` would have, without a search."""
        trial = BaseMemoryManager(self.allocator, self.affinity)
        trial.inter_layer_group = MemoryGroup.from_trace(trial.inter_layer_manager, trace)
        trial.finalize()
        return trial.inter_layer_manager.pool_bytes

    def finalize(self) -> None:
        """Plan both managers now, without taking memory. Otherwise `acquire` plans."""
        for manager in self._managers:
            manager.lifetime_manager._placements(self.allocator)

    def acquire(self) -> None:
        """Populate the intra-layer manager, then the inter-layer one, then acquire the group."""
        empty = [manager for manager in self._managers if not manager.pool_manager.num_pools]
        try:
            for manager in empty:
                manager.populate(self.allocator, self.num_pools)
            self.inter_layer_group.acquire()
        except BaseException:
            if self.inter_layer_manager in empty:  # Ctrl-C may strike just as the group is acquired
                self.inter_layer_group.release()
            for manager in empty:
                manager.clear()
            raise

    def release(self) -> None:
        """Release the group, then clear the intra-layer manager, then the inter-layer one."""
        self.inter_layer_group.release()
        for manager in self._managers:
            manager.clear()


class NeonMemoryManager(BaseMemoryManager):
    """The manager of CpuAcc: host memory, at offsets."""

    def __init__(
        self,
        allocator: IAllocator | None = None,
        affinity: MemoryAffinity = MemoryAffinity.OFFSET,
        num_pools: int = 1,
        time_limit: float | None = None,
    ) -> None:
        allocator = HostAllocator() if allocator is None else allocator
        super().__init__(allocator, affinity, num_pools, time_limit)


class ClMemoryManager(BaseMemoryManager):
    """The manager of GpuAcc: OpenCL memory, in whole buffers unless offsets are asked for."""

    def __init__(
        self,
        allocator: "ClAllocator",
        affinity: MemoryAffinity = MemoryAffinity.BUFFER,
        num_pools: int = 1,
        time_limit: float | None = None,
    ) -> None:
        super().__init__(allocator, affinity, num_pools, time_limit)
