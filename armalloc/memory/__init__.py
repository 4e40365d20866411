"""Allocators, the regions that they make, and the storages and views behind a region."""

from armalloc.memory._allocators import (
    HostAllocator,
    IAllocator,
    MemorySource,
    Region,
    get_global_allocator,
    set_global_allocator,
)

__all__ = [
    "HostAllocator",
    "IAllocator",
    "MemorySource",
    "Region",
    "get_global_allocator",
    "set_global_allocator",
]
