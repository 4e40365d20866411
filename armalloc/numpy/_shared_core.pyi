"""The core of a pool whose arrays are born in memory that a device shares."""

from collections.abc import Callable
from typing import final

from typing_extensions import Self

from armalloc._dropin.region_core import RegionCore

@final
class SharedCore(RegionCore):
    def __new__(
        cls, lease: Callable[[int], object], alignment: int, limit: int, max_idle: int, debug: bool
    ) -> Self: ...

@final
class Snapshot:
    def __new__(cls, address: int, size: int) -> Self: ...
    def take_place(self) -> bool: ...

def keep_for_ever(thing: object) -> None: ...
