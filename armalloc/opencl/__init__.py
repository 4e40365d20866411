"""OpenCL memory. Importing this loads pyopencl."""

from importlib import import_module
from typing import TYPE_CHECKING

from armalloc.opencl._memory.allocator import ClAllocator
from armalloc.opencl._memory.custom import ClCustomAllocatorWrapper

__all__ = ["ClAllocator", "ClCustomAllocatorWrapper", "Pool", "install"]

if TYPE_CHECKING:
    from armalloc.opencl._dropin.pool import Pool
    from armalloc.opencl._install import install
else:

    def __getattr__(name):
        """Only programs that use the drop-in pool load it."""
        home = {"Pool": "_dropin.pool", "install": "_install"}.get(name)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{home}"), name))

    def __dir__():
        return sorted({*globals(), *__all__})
