"""OpenCL memory. Importing this loads pyopencl."""

from armalloc.opencl._allocator import ClAllocator

__all__ = ["ClAllocator"]
