"""The inputs and outputs of a loaded network, and its one cache by shape."""

cimport cython

from itertools import islice

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError

cdef enum:
    RECENT_SHAPES = 64
    EVICTED_AT_ONCE = 16  # so that few new shapes pay for a sort


@cython.final
cdef class Port:
    """An input or output, for the layers of one side. An input that both sides read has two."""

    def __cinit__(self, name, value, bint is_output, Py_ssize_t slot, bint on_device, info=None):
        self.name, self.value, self.is_output = str(name), value, is_output
        self.slot, self.on_device, self.resizable = slot, on_device, value._varies
        self.largest = value.info
        self.info = info = info or self.largest
        self.shape, self.dtype, self.nbytes = info.shape, info.dtype, info.nbytes
        self.imports = {}

    def __str__(self):
        return f"{'output' if self.is_output else 'input'} {self.name!r}"

    def with_info(self, info):
        """The same port, with the same imports, in a run of other shapes."""
        cdef Port port = Port(
            self.name, self.value, self.is_output, self.slot, self.on_device, info
        )
        port.imports = self.imports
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
    """An entry of the cache: the sizes, ports and bound ops for one set of input shapes."""

    def __cinit__(self, sizes, list inputs not None, list outputs not None):
        self.sizes, self.bound = sizes, {}
        self.inputs, self.outputs = ports_at(inputs, sizes), ports_at(outputs, sizes)


cdef list ports_at(list ports, sizes):
    cdef Port port
    return [port.with_info(sizes.info(port.value)) if port.resizable else port for port in ports]


@cython.final
cdef class ShapeCache:
    """The shapes that were used last. `sizes_for(infos)` takes those of the resizable inputs."""

    def __cinit__(self, list inputs not None, list outputs not None, sizes_for):
        self.largest = Shapes(sizes_for({}), inputs, outputs)
        self.resizable = list({port.name: port for port in inputs if port.resizable}.values())
        self.sizes_for, self.recent = sizes_for, {}

    def unbind(self):
        """Drop every bound op, and with it its references to memory."""
        for shapes in [self.largest, *self.recent.copy().values()]:
            (<Shapes>shapes).bound.clear()

    cdef Shapes get(self, bytes key):
        """`key` holds the lengths of all axes of the resizable inputs, as 64-bit integers."""
        cdef Shapes shapes = self.recent.get(key)
        if shapes is None:
            shapes = self.add(key)
        self.clock += 1
        shapes.last_used = self.clock
        return shapes

    cdef Shapes add(self, bytes key):
        cdef Port port
        lengths, infos = iter(memoryview(key).cast("q")), {}
        for port in self.resizable:
            shape = tuple(islice(lengths, len(port.shape)))
            port.require_within(shape)
            infos[port.value] = TensorInfo(shape, port.dtype)
        shapes = Shapes(self.sizes_for(infos), self.largest.inputs, self.largest.outputs)
        if len(self.recent) >= RECENT_SHAPES + EVICTED_AT_ONCE:
            ages = [((<Shapes>old).last_used, name) for name, old in self.recent.copy().items()]
            for _, name in sorted(ages)[:-RECENT_SHAPES]:
                self.recent.pop(name, None)
        return self.recent.setdefault(key, shapes)
