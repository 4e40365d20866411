from collections.abc import Callable
from typing import Any, final

from typing_extensions import disjoint_base

from armalloc._planned.lifetimes import Life
from armalloc._planned.placement import Placement
from armalloc.memory import Region

@final
class ViewTable:
    def __new__(
        cls,
        version: int,
        lives: tuple[Life, ...],
        placement: Placement,
        regions: tuple[Region, ...],
    ) -> ViewTable: ...

@disjoint_base
class PlannedPool:
    @property
    def regions(self) -> tuple[Region, ...]: ...
    @property
    def size(self) -> int: ...

@final
class Waiter: ...

@disjoint_base
class PoolManager:
    @property
    def num_pools(self) -> int: ...
    @property
    def _waiting(self) -> int: ...
    def register_pool(self, pool: PlannedPool) -> None: ...
    def lock_pool(self, timeout: float | None = None) -> PlannedPool: ...
    def unlock_pool(self, pool: PlannedPool) -> None: ...
    def release_pool(self) -> PlannedPool | None: ...
    def clear_pools(self) -> None: ...
    def _register(self, pools: list[PlannedPool], as_first: bool = False) -> None: ...
    def _lend(
        self,
        function: Callable[[Any, Any], object],
        argument: Any = None,
        timeout: float | None = None,
    ) -> bool: ...

def new_pool(regions: tuple[Region, ...], tables: list[ViewTable | None]) -> PlannedPool: ...
