"""OpenCL memory. Importing this loads pyopencl."""

from armalloc.opencl._allocator import ClAllocator
from armalloc.opencl._custom import ClCustomAllocatorWrapper

__all__ = ["ClAllocator", "ClCustomAllocatorWrapper"]
