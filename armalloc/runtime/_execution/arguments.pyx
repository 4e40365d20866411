"""Checks the arrays of one run, and finds those that overlap."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t

import sys
from collections.abc import Mapping

from armalloc.errors import TraceError
from armalloc.runtime._execution.carriers import carrier_of


cdef extern from "numpy/arrayobject.h":
    object PyArray_View(cnp.ndarray array, void* dtype, void* subtype)

cnp.import_array()

cdef object ClArray = None, ClArrayCarrier = None


cdef bint is_cl_array(memory) except -1:
    """No pyopencl Array can exist before its module is loaded, so this never loads it."""
    global ClArray, ClArrayCarrier
    if ClArray is None:
        kind = getattr(sys.modules.get("pyopencl.array"), "Array", None)
        if kind is None or not isinstance(memory, kind):
            return False
        from armalloc.runtime._execution.cl_carrier import ClArrayCarrier as carrier_kind

        ClArrayCarrier = carrier_kind
        ClArray = kind
    return isinstance(memory, ClArray)


@cython.final
cdef class Port:
    """An input or output of a loaded network."""

    def __cinit__(self, name, info, bint is_output, Py_ssize_t slot):
        self.name, self.info, self.is_output, self.slot = str(name), info, is_output, slot
        self.shape, self.dtype = info.shape, info.dtype
        self.imports = {}

    def __str__(self):
        return f"{'output' if self.is_output else 'input'} {self.name!r}"

    cpdef int require(self, shape, dtype, bint writable) except -1:
        if tuple(shape) != self.shape or (dtype is not self.dtype and dtype != self.dtype):
            raise TraceError(
                f"{self} must be {self.dtype} of shape {self.shape}, "
                f"not {dtype} of shape {tuple(shape)}"
            )
        if self.is_output and not writable:
            raise TraceError(f"{self} is read-only; pass writable memory")
        return 0


@cython.final
cdef class Argument:
    """What a caller passed for a port: a host array, or a carrier of other memory."""

    def __cinit__(self, Port port not None, memory, bint is_fresh=False):
        self.port = port
        self.is_fresh = is_fresh
        self.result = memory
        if not cnp.PyArray_CheckExact(memory):
            self.in_opencl = is_cl_array(memory)
            memory = ClArrayCarrier(memory, port) if self.in_opencl else carrier_of(memory, port)
            if not cnp.PyArray_Check(memory):
                self.carrier = memory
                self.space, self.low, self.high = memory.extent
                return
            if not cnp.PyArray_Check(self.result):
                self.result = memory
        self.array = memory
        if not self.is_as_expected():
            port.require(memory.shape, memory.dtype, memory.flags.writeable)
        self.measure()

    @property
    def key(self):
        """What an import of it is known by, within its port."""
        return self.make_key()

    cdef tuple make_key(self):
        if self.array is None:
            return self.space, self.low, self.carrier.layout
        return self.space, self.low, cnp.PyArray_FLAGS(self.array) & (
            cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_WRITEABLE
        )

    cdef bint is_as_expected(self) except -1:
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


def read_arguments(dict in_ports not None, inputs, dict out_ports not None, outputs, new_output):
    """Return an argument for each port, inputs first. `new_output(info)` makes those not given."""
    cdef Port port
    cdef list arguments = []
    cdef dict given = checked_names(in_ports, inputs, "input")
    for port in in_ports.values():
        if port.name not in given:
            raise TraceError(f"{port} is missing; the network needs {list(in_ports)}")
        arguments.append(Argument.__new__(Argument, port, given[port.name]))
    given = {} if outputs is None else checked_names(out_ports, outputs, "output")
    for port in out_ports.values():
        memory = given.get(port.name)
        if memory is None:
            arguments.append(Argument.__new__(Argument, port, new_output(port.info), True))
        else:
            arguments.append(Argument.__new__(Argument, port, memory))
    mark_overlaps(arguments)
    return arguments


cdef int mark_overlaps(list arguments) except -1:
    cdef Argument earlier, later
    cdef Py_ssize_t first, second
    for second in range(1, len(arguments)):
        later = arguments[second]
        for first in range(second):
            earlier = <Argument>arguments[first]
            if max(earlier.low, later.low) >= min(earlier.high, later.high):
                continue
            if earlier.space != later.space:
                continue
            if earlier.port.is_output:
                earlier.overlaps = True
            if later.port.is_output or not are_the_same(earlier, later):
                later.overlaps = True
    return 0


cdef bint are_the_same(Argument first, Argument second) except -1:
    return first.make_key() == second.make_key() and first.port.info == second.port.info


cpdef cnp.ndarray read_only(cnp.ndarray array):
    cdef cnp.ndarray view = PyArray_View(array, NULL, NULL)
    cnp.PyArray_CLEARFLAGS(view, cnp.NPY_ARRAY_WRITEABLE)
    return view


def results(list arguments not None):
    cdef Argument argument
    cdef dict named = {}
    for argument in arguments:
        if argument.port.is_output:
            named[argument.port.name] = argument.result
    return named
