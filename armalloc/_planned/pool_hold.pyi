from typing import Any, final

from armalloc._planned.lifetimes import Lifetimes
from armalloc._pool import PoolManager

@final
class PoolHold:
    def __new__(
        cls,
        lifetime_manager: Any,
        lifetimes: Lifetimes,
        pools: PoolManager,
        queue: Any,
        debug: bool,
    ) -> PoolHold: ...
    @property
    def lifetime_manager(self) -> Any: ...
    @property
    def lifetimes(self) -> Lifetimes: ...
    @property
    def queue(self) -> Any: ...
    def sibling(self, queue: Any) -> PoolHold: ...
    def restart(self, lifetimes: Lifetimes) -> Lifetimes: ...
    def require_recording(self, action: str) -> None: ...
