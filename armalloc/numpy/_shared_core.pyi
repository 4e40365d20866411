"""The core of a pool whose arrays are allocated in a driver's memory."""

from collections.abc import Callable
from typing import final

from typing_extensions import Self

from armalloc._dropin.region_core import RegionCore

@final
class SharedCore(RegionCore):
    def __new__(
        cls,
        limit: int,
        max_idle: int,
        debug: bool,
        alignment: int,
        huge: bool,
        borrow: Callable[[int], object],
        complain: Callable[[str], object],
    ) -> Self: ...
