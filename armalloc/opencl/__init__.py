"""OpenCL memory. Importing this loads pyopencl."""

from armalloc.opencl._dropin.pool import Pool
from armalloc.opencl._memory.allocator import ClAllocator
from armalloc.opencl._memory.custom import ClCustomAllocatorWrapper

__all__ = ["ClAllocator", "ClCustomAllocatorWrapper", "Pool"]
