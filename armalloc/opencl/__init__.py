"""OpenCL memory. Importing this loads pyopencl."""

from armalloc.opencl._allocator import ClAllocator
from armalloc.opencl._custom import ClCustomAllocatorWrapper
from armalloc.opencl._pool import Pool

__all__ = ["ClAllocator", "ClCustomAllocatorWrapper", "Pool"]
