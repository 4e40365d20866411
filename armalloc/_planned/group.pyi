from collections.abc import Iterable
from types import TracebackType
from typing import SupportsIndex

import pyopencl as cl
from numpy.typing import DTypeLike
from typing_extensions import Self, disjoint_base

from armalloc._planned.lifetimes import Lifetimes
from armalloc._planned.manager import MemoryManagerOnDemand
from armalloc._planned.pool_hold import PoolHold
from armalloc._planned.tensor import Tensor
from armalloc.planning import Trace

@disjoint_base
class MemoryGroup:
    def __init__(
        self, manager: MemoryManagerOnDemand | None = None, queue: cl.CommandQueue | None = None
    ) -> None: ...
    @classmethod
    def from_trace(
        cls, manager: MemoryManagerOnDemand, trace: Trace, queue: cl.CommandQueue | None = None
    ) -> Self: ...
    @property
    def tensors(self) -> list[Tensor]: ...
    @property
    def trace(self) -> Trace: ...
    def tensor(
        self,
        shape: SupportsIndex | Iterable[SupportsIndex],
        dtype: DTypeLike,
        alignment: int = 0,
        name: str | None = None,
    ) -> Tensor: ...
    def manage(self, tensor: Tensor) -> None: ...
    def end(self, tensor: Tensor) -> None: ...
    def clone(self, queue: cl.CommandQueue | None = None) -> MemoryGroup: ...
    def __getitem__(self, tensor: Tensor, /) -> Tensor: ...
    def acquire(self, timeout: float | None = None) -> None: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    @property
    def _hold(self) -> PoolHold: ...
    def _restart(self, lifetimes: Lifetimes, /) -> Lifetimes: ...
