from collections.abc import Callable
from typing import Any, final

from typing_extensions import disjoint_base

from armalloc._arrangement import Placement
from armalloc._layout import Life
from armalloc.memory import Region

@final
class Table:
    def __new__(
        cls,
        version: int,
        lives: tuple[Life, ...],
        placement: Placement,
        regions: tuple[Region, ...],
    ) -> Table: ...

@disjoint_base
class Pool:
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
    def register_pool(self, pool: Pool) -> None: ...
    def lock_pool(self, timeout: float | None = None) -> Pool: ...
    def unlock_pool(self, pool: Pool) -> None: ...
    def release_pool(self) -> Pool | None: ...
    def clear_pools(self) -> None: ...
    def _register(self, pools: list[Pool], as_first: bool = False) -> None: ...
    def _lend(
        self,
        function: Callable[[Any, Any], object],
        argument: Any = None,
        timeout: float | None = None,
    ) -> bool: ...

def new_pool(regions: tuple[Region, ...], tables: list[Table | None]) -> Pool: ...
