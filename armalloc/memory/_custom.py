"""Arm NN's custom allocators: the user's own memory behind every tensor."""

from abc import ABC, abstractmethod

from armalloc._checks import checked_instance, round_up
from armalloc.errors import MemoryImportError
from armalloc.memory._allocators import IAllocator, MemorySource
from armalloc.memory._host_bytes import CACHE_LINE


class ICustomAllocator(ABC):
    """Gives a runtime its memory. Each block is freed once, on any thread, after its last use.

    A subclass defines `allocate` and `free`, and sets `memory_source` unless its blocks are host
    memory.
    """

    memory_source: MemorySource = MemorySource.MALLOC

    @abstractmethod
    def allocate(self, size: int, alignment: int) -> int:
        """Return an address that is a multiple of `alignment`, or a writable dma-buf descriptor.

        For exhaustion, raise `MemoryError` or return None.
        """

    @abstractmethod
    def free(self, handle: int) -> None:
        """Give back what `allocate` returned."""


def source_of(custom: ICustomAllocator, supported: tuple[MemorySource, ...]) -> MemorySource:
    source = checked_instance(custom, ICustomAllocator, "a custom allocator").memory_source
    if source not in supported:
        raise MemoryImportError(
            f"{type(custom).__name__} has the unsupported memory_source {source}; "
            f"use {' or '.join(map(str, supported))} here"
        )
    return source


class CustomAllocatorWrapper(IAllocator):
    """Makes an `ICustomAllocator` of host memory an `IAllocator`, for pools and tensors."""

    def __init__(self, custom: ICustomAllocator) -> None:
        source_of(custom, (MemorySource.MALLOC,))
        self._custom = custom

    def allocate(self, size: int, alignment: int = 0) -> int:
        size, alignment = self._checked_request(size, alignment)
        # Whole cache lines, so that a device's cache upkeep touches no neighbour.
        return self._custom.allocate(round_up(size, CACHE_LINE), alignment)

    def free(self, handle: int) -> None:
        self._custom.free(handle)
