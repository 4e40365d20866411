"""OpenCL memory. Importing this loads pyopencl."""

from typing import TYPE_CHECKING

from armalloc.opencl._memory.allocator import ClAllocator
from armalloc.opencl._memory.custom import ClCustomAllocatorWrapper

__all__ = ["ClAllocator", "ClCustomAllocatorWrapper", "Pool"]

if TYPE_CHECKING:
    from armalloc.opencl._dropin.pool import Pool
else:

    def __getattr__(name):
        """Only programs that use the drop-in pool load it."""
        if name != "Pool":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from armalloc.opencl._dropin.pool import Pool

        globals()[name] = Pool
        return Pool

    def __dir__():
        return sorted({*globals(), *__all__})
