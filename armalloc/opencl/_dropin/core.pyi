"""The heap over OpenCL regions: sub-buffers, and when a freed block is safe to reuse."""

from collections.abc import Callable, Sequence
from typing import final

import pyopencl
from typing_extensions import Self, disjoint_base

from armalloc._dropin.region_core import RegionCore

SHORT_WAIT_SECONDS: float
LONG_WAIT_SECONDS: float
MAX_CACHED: int

@final
class DeviceCore(RegionCore):
    def __new__(
        cls,
        make_buffer: Callable[[int], pyopencl.Buffer],
        alignment: int,
        max_region_size: int,
        queues: Sequence[pyopencl.CommandQueue],
        fenced: bool,
        reuses: bool,
        limit: int,
        debug: bool,
    ) -> Self: ...
    def inspect_guards(self) -> None: ...

@disjoint_base
class PoolBase:
    def _allocate_from(self, core: DeviceCore) -> None: ...
    def __call__(self, size: int) -> pyopencl.Buffer: ...
    def allocate(self, size: int) -> pyopencl.Buffer: ...
