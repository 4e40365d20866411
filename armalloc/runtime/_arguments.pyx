"""Checks what one run is given, and finds the arrays that overlap."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from armalloc.runtime._ports cimport Port, ShapeCache

import sys
from collections.abc import Mapping
from mmap import mmap
from operator import attrgetter

from armalloc.errors import TraceError
from armalloc.runtime._adapters import adapt, file_extent, shape_of

cnp.import_array()

cdef enum:
    FEW_ARGUMENTS = 16  # so few that it is quickest to try each pair for an overlap

cdef object ClArray = None, ClArrayAdapter = None


cdef bint is_cl_array(memory) except -1:
    """No pyopencl Array can exist before its module is loaded, so this never loads it."""
    global ClArray, ClArrayAdapter
    if ClArray is None:
        kind = getattr(sys.modules.get("pyopencl.array"), "Array", None)
        if kind is None or not isinstance(memory, kind):
            return False
        from armalloc.runtime._cl_adapter import ClArrayAdapter as adapter_kind

        ClArrayAdapter = adapter_kind
        ClArray = kind
    return isinstance(memory, ClArray)


@cython.final
@cython.freelist(8)
cdef class Argument:
    """What a caller passed for a port: a host array, or an adapter for other memory."""

    def __init__(self, Port port not None, memory):
        self.port = port
        self.take(memory)

    cdef int take(self, memory) except -1:
        cdef Port port = self.port
        self.result = memory
        if not cnp.PyArray_CheckExact(memory):
            self.in_opencl = is_cl_array(memory)
            memory = ClArrayAdapter(memory, port) if self.in_opencl else adapt(memory, port)
            if not cnp.PyArray_Check(memory):
                self.adapter = memory
                self.space, self.low, self.high = memory.extent
                return 0
            if not cnp.PyArray_Check(self.result):
                self.is_made_by_runtime = cnp.PyArray_IsAnyScalar(self.result) and not port.shape
                self.result = memory
        self.array = memory
        if not self.is_as_expected():
            port.require(memory.shape, memory.dtype, memory.flags.writeable)
        self.measure()
        return 0

    @property
    def key(self):
        """Identifies its memory among the imports of its port."""
        return self.make_key()

    cdef object make_key(self):
        if self.cached_key is not None:
            return self.cached_key
        if self.array is None:
            self.cached_key = self.space, self.low, self.adapter.layout
        else:  # one number, since each run looks it up
            self.cached_key = (
                <uint64_t>self.low << 2
                | (2 if cnp.PyArray_IS_C_CONTIGUOUS(self.array) else 0)
                | (1 if cnp.PyArray_ISWRITEABLE(self.array) else 0)
            )
        return self.cached_key

    cdef bint is_as_expected(self) except -1:
        """A quick test. If it fails, `Port.require` decides."""
        cdef tuple shape = self.port.shape
        cdef int axis
        if cnp.PyArray_NDIM(self.array) != len(shape):
            return False
        for axis in range(len(shape)):
            if cnp.PyArray_DIM(self.array, axis) != <cnp.npy_intp>shape[axis]:
                return False
        return <void*>cnp.PyArray_DESCR(self.array) == <void*>self.port.dtype and (
            not self.port.is_output or cnp.PyArray_ISWRITEABLE(self.array)
        )

    cdef void measure(self) noexcept:
        """Set `low` and `high`."""
        cdef int axis
        cdef cnp.npy_intp reach
        if cnp.PyArray_SIZE(self.array) == 0:
            return
        self.low = <uintptr_t>cnp.PyArray_DATA(self.array)
        self.high = self.low + cnp.PyArray_ITEMSIZE(self.array)
        for axis in range(cnp.PyArray_NDIM(self.array)):
            reach = (cnp.PyArray_DIM(self.array, axis) - 1) * cnp.PyArray_STRIDE(self.array, axis)
            if reach < 0:
                self.low += reach
            else:
                self.high += reach


def named_ports(dict ports not None, names, str kind not None):
    """The ports of `names`, all of which must exist."""
    for name in names:
        if not isinstance(name, str) or name not in ports:
            raise TraceError(f"there is no {kind} {name!r}; the network has {list(ports)}")
    return [ports[name] for name in names]


cpdef dict checked_names(dict ports, given, str kind):
    if type(given) is not dict:
        if not isinstance(given, Mapping):
            raise TraceError(f"the {kind}s must be a dict of arrays, not a {type(given).__name__}")
        given = dict(given)
    for name in <dict>given:
        if name not in ports:
            named_ports(ports, given, kind)
    return given


cdef tuple shape_in(memory, Port port):
    if cnp.PyArray_CheckExact(memory) or is_cl_array(memory):
        return tuple(memory.shape)
    return shape_of(memory, port)


def port_for(Port port not None, memory):
    """`port` at the shape of `memory`, if it takes other shapes than its largest."""
    return port.resized(shape_in(memory, port)) if port.resizable else port


@cython.final
@cython.freelist(8)
cdef class Request:
    """One call of `run` or `submit`. Outputs that were not given get their memory as it starts."""

    @property
    def inputs(self):
        return self.arguments[: len(self.shapes.inputs)]

    def use_copy(self, str name not None, cnp.ndarray copy not None):
        """Let the run read `copy` instead of the input `name`."""
        cdef Argument argument
        self.bytes_copied += copy.nbytes
        for index, argument in enumerate(self.inputs):
            if argument.port.name == name:
                self.arguments[index] = argument = Argument(argument.port, copy)
                argument.is_made_by_runtime = True


@cython.final
cdef class RequestReader:
    """Checks the inputs and outputs of each run against the network's ports."""

    def __cinit__(self, ShapeCache cache not None, list parameters not None):
        self.cache, self.parameters = cache, parameters
        self.input_names = dict.fromkeys([port.name for port in cache.largest.inputs] + parameters)
        self.output_names = dict.fromkeys([port.name for port in cache.largest.outputs])
        self.axis_count = sum([len(port.info.shape) for port in cache.resizable])

    cpdef Request read(self, inputs, outputs, state):
        cdef Port port
        cdef Argument argument
        cdef ShapeCache cache = <ShapeCache>self.cache
        cdef Request request = Request.__new__(Request)
        cdef list arguments = []
        cdef bint writes_a_mapping = False
        cdef dict given = checked_names(self.input_names, inputs, "input")
        if len(given) != len(self.input_names):
            self.refuse_missing(given)
        request.shapes = cache.get(self.key_of(given)) if cache.resizable else cache.largest
        for port in request.shapes.inputs:
            argument = Argument.__new__(Argument)
            argument.port = port
            argument.take(given[port.name])
            arguments.append(argument)
        if self.parameters:
            request.parameters = [given[name] for name in self.parameters]
        given = {} if outputs is None else checked_names(self.output_names, outputs, "output")
        for port in request.shapes.outputs:
            argument = Argument.__new__(Argument)
            argument.port, memory = port, given.get(port.name)
            if memory is not None:
                argument.take(memory)
                writes_a_mapping |= may_be_a_file(argument)
            arguments.append(argument)
        if cache.resizable:
            widen_to_imports(arguments)
        if len(arguments) > FEW_ARGUMENTS or any_overlap(arguments):
            mark_overlaps(arguments)
        if writes_a_mapping:
            mark_overlaps_in_files(arguments)
        request.arguments, request.state = arguments, state
        return request

    cdef int refuse_missing(self, dict given) except -1:
        name = [name for name in self.input_names if name not in given][0]
        if name in self.parameters:
            raise TraceError(
                f"parameter {name!r} is missing; pass it among the inputs, as {{{name!r}: ...}}"
            )
        raise TraceError(f"input {name!r} is missing; the network needs {list(self.input_names)}")

    cdef bytes key_of(self, dict given):
        """The key of these shapes in the `ShapeCache`."""
        cdef Port port
        cdef Py_ssize_t axis, rank
        cdef bytes key = PyBytes_FromStringAndSize(NULL, self.axis_count * sizeof(int64_t))
        cdef int64_t* lengths = <int64_t*>PyBytes_AS_STRING(key)
        for port in (<ShapeCache>self.cache).resizable:
            memory, rank = given[port.name], len(port.shape)
            if cnp.PyArray_CheckExact(memory) and cnp.PyArray_NDIM(<cnp.ndarray>memory) == rank:
                for axis in range(rank):
                    lengths[axis] = cnp.PyArray_DIM(<cnp.ndarray>memory, axis)
            else:
                shape = shape_in(memory, port)
                port.require_within(shape)
                for axis in range(rank):
                    lengths[axis] = shape[axis]
            lengths += rank
        return key


cdef int widen_to_imports(list arguments) except -1:
    """Check overlap against the whole imported buffer, because the device takes all of it."""
    cdef Argument argument
    for argument in arguments:
        if argument.port.on_device and argument.port.imports and argument.array is not None:
            kept = argument.port.imports.get(argument.make_key())
            if kept is not None:
                argument.high = max(argument.high, argument.low + <uintptr_t>kept.nbytes)
    return 0


cdef bint any_overlap(list arguments) except -1:
    cdef Argument earlier, later
    cdef Py_ssize_t first, second
    for second in range(1, len(arguments)):
        later = <Argument>arguments[second]
        for first in range(second):
            earlier = <Argument>arguments[first]
            if max(earlier.low, later.low) < min(earlier.high, later.high):
                if earlier.space == later.space:
                    return True
    return False


cdef object lowest_address = attrgetter("low")


cdef int mark_overlaps(list arguments) except -1:
    """Sweep each address space upwards. Inputs that stay unmarked are disjoint, or identical."""
    cdef Argument argument, earlier
    cdef dict farthest = {}, last_unmarked = {}  # by space
    for argument in sorted(arguments, key=lowest_address):
        if argument.low == argument.high:
            continue
        earlier = farthest.get(argument.space)
        if earlier is not None and argument.low < earlier.high:
            earlier.overlaps |= earlier.port.is_output
            argument.overlaps |= argument.port.is_output
        if earlier is None or argument.high > earlier.high:
            farthest[argument.space] = argument
        if argument.port.is_output:
            continue
        earlier = last_unmarked.get(argument.space)
        if earlier is None or argument.low >= earlier.high:
            last_unmarked[argument.space] = argument
        elif not are_the_same(earlier, argument):
            argument.overlaps = True
        else:  # one of the two may have been widened
            earlier.high = max(earlier.high, argument.high)
    return 0


cdef bint are_the_same(Argument first, Argument second) except -1:
    return first.make_key() == second.make_key() and first.port.info == second.port.info


cpdef object owner_of(cnp.ndarray array):
    """The object whose bytes `array` views, which may be itself."""
    cdef object owner, base = array
    while base is not None:
        owner, base = base, None
        if cnp.PyArray_Check(owner):
            base = cnp.get_array_base(<cnp.ndarray>owner)
        elif type(owner) is memoryview:
            base = owner.obj
        elif cnp.PyArray_Check(inner := getattr(owner, "base", None)):
            base = inner  # `as_strided` puts a plain object between a view and its array
    return owner


cdef object mmap_behind(cnp.ndarray array):
    """The `mmap.mmap` whose bytes `array` views, or None."""
    owner = owner_of(array)
    return owner if not cnp.PyArray_Check(owner) and isinstance(owner, mmap) else None


cdef bint may_be_a_file(Argument argument) except -1:
    if argument.array is None:
        return argument.adapter is not None and not argument.in_opencl  # a dma-buf
    return mmap_behind(argument.array) is not None


cdef int mark_overlaps_in_files(list arguments) except -1:
    """Two mappings of one file have different addresses, so compare their places in the file."""
    cdef Argument argument, in_file
    cdef list files = [argument for argument in arguments if may_be_a_file(argument)]
    cdef list in_files = []  # a stand-in for each, whose address space is its file
    mappings = [
        None if argument.array is None else mmap_behind(argument.array) for argument in files
    ]
    if len(set(mappings)) < 2:  # within one mapping, addresses have shown every overlap
        return 0
    for argument, mapping in zip(files, mappings):
        in_file = Argument.__new__(Argument)
        in_file.port, in_file.cached_key = argument.port, argument.make_key()
        if argument.low < argument.high:
            in_file.space, in_file.low, in_file.high = file_extent(argument, mapping)
        in_files.append(in_file)
    mark_overlaps(in_files)
    for argument, in_file in zip(files, in_files):
        argument.overlaps |= in_file.overlaps and in_file.port.is_output
    return 0
