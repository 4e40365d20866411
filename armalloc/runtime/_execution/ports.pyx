"""The inputs and outputs of a loaded network, at the shapes of a run."""

cimport cython

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError


@cython.final
cdef class Port:
    """An input or output, for the layers of one side. An input that both read has two."""

    def __cinit__(
        self, name, info, bint is_output, Py_ssize_t home, bint on_device, bint is_plain,
        bint resizable,
    ):
        self.name, self.is_output, self.home = str(name), is_output, home
        self.on_device, self.is_plain, self.resizable = on_device, is_plain, resizable
        self.info = self.largest = info
        self.shape, self.dtype, self.nbytes = info.shape, info.dtype, info.nbytes
        self.imports = {}

    def __str__(self):
        return f"{'output' if self.is_output else 'input'} {self.name!r}"

    def with_info(self, info):
        """The same port, with the same imports, in a run of other shapes."""
        cdef Port port = Port(
            self.name, info, self.is_output, self.home, self.on_device, self.is_plain, True
        )
        port.largest, port.imports = self.largest, self.imports
        return port

    def resized(self, shape):
        info = TensorInfo(shape, self.dtype)
        # An output may be longer on one axis, and still fit.
        if not (self.is_output and self.resizable) or info.nbytes > self.largest.nbytes:
            self.require_within(info.shape)
        return self.with_info(info)

    cpdef int require_within(self, tuple shape) except -1:
        cdef tuple largest = self.largest.shape
        if shape == largest:
            return 0
        if not self.resizable:
            self.require(shape, self.dtype, True)
        if len(shape) != len(largest):
            raise TraceError(
                f"{self} must have {len(largest)} axes, as its largest shape {largest} has, "
                f"not the shape {shape}"
            )
        for length, limit in zip(shape, largest):
            if length > limit:
                raise TraceError(
                    f"{self} has the shape {shape}, beyond its maximum {largest}; "
                    "pass it in parts, or give add_input() the largest shape that will come"
                )
        return 0

    cpdef int require(self, shape, dtype, bint writable) except -1:
        cdef bint fits = dtype is self.dtype or dtype == self.dtype
        if not fits or tuple(shape) != self.shape:
            advice = ""
            if fits and self.resizable and self.is_output:
                advice = "; its shape follows those of this run's inputs"
            elif fits and not self.is_output and len(shape) == len(self.shape):
                advice = "; for shapes that change, use add_input(..., resizable=True)"
            raise TraceError(
                f"{self} must be {self.dtype} of shape {self.shape}, "
                f"not {dtype} of shape {tuple(shape)}{advice}"
            )
        if self.is_output and not writable:
            raise TraceError(f"{self} is read-only; pass writable memory")
        return 0


@cython.final
cdef class Shapes:
    """What follows from the shapes of a run's inputs."""

    def __cinit__(self, sizes, list inputs not None, list outputs not None, int64_t bytes_copied):
        self.sizes, self.inputs, self.outputs = sizes, inputs, outputs
        self.bytes_copied = bytes_copied
