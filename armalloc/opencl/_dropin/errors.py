"""The error of an exhausted pool, which programs written for MemoryPool catch too."""

import pyopencl as cl

from armalloc import errors


class OutOfMemoryError(errors.OutOfMemoryError, cl.MemoryError):
    """A pool's limit, or its device, is exhausted."""

    # pyopencl reads these from a record that only its own C++ can make.
    code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    routine = "armalloc.opencl.Pool"
    __str__ = Exception.__str__
