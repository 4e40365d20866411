"""Calls a network's layers, with next to no work for each but the call."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF, PyObject

from armalloc.runtime._execution.dict_edits cimport edition, start_watching, watch

import sys

from armalloc.errors import LayerError
from armalloc.runtime._execution.mistakes import Mistake, describe_failure


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)
    object PyType_GenericNew(PyTypeObject* kind, PyObject* arguments, PyObject* names)

cdef extern from "numpy/arrayobject.h":
    void* NDARRAY "&PyArray_Type"
    int flags_of "PyArray_FLAGS"(cnp.PyArrayObject* array)
    int rank_of "PyArray_NDIM"(cnp.PyArrayObject* array)
    cnp.npy_intp length_of "PyArray_DIM"(cnp.PyArrayObject* array, int axis)
    void* dtype_of "PyArray_DESCR"(cnp.PyArrayObject* array)
    object PyArray_NewFromDescr(
        void* kind, void* dtype, int rank, cnp.npy_intp* shape, void* strides, void* data,
        int flags, void* prototype,
    )

cnp.import_array()
start_watching()

cdef enum:
    MOST_ARRAYS = 256  # that one memory remembers, since shapes may never repeat

cdef object ClArray = None


@cython.final
@cython.freelist(8)
cdef class ArrayCopy:
    """What layers get in place of a pyopencl Array, so that no change to it reaches that one."""

    def __cinit__(self, original):
        self.original = original
        self.renew()

    cdef int renew(self) except -1:
        """pyopencl's constructor takes as long as a launch, so this is `copy.copy`, done here."""
        global ClArray
        if ClArray is None:
            ClArray = sys.modules["pyopencl.array"].Array
        if type(self.original) is ClArray:
            array = PyType_GenericNew(<PyTypeObject*>ClArray, NULL, NULL)
            self.original_fields = self.original.__dict__
        else:  # a subclass may keep more than its dict holds
            array = self.original.with_queue(self.original.queue)
            self.original_fields = array.__dict__.copy()
        # Always a new dict: from Python 3.13, changes to an object's first one reach no watcher.
        array.__dict__ = self.fields = self.original_fields.copy()
        watch(self.fields)
        self.array, self.checked_edition = array, edition(self.fields)
        return 0

    cdef int keep_intact(self) except -1:
        self.checked_edition = edition(self.fields)
        for name in ("base_data", "offset", "queue", "shape", "dtype", "strides", "size", "nbytes"):
            if self.fields.get(name) is not self.original_fields.get(name):
                return self.renew()
        return 0


@cython.final
cdef class Operand:
    """One object that layers get. Arrays are made once, and anew if a layer has changed them."""

    def __dealloc__(self):
        PyMem_Free(self.lengths)

    cpdef int place(self, memory) except -1:
        """Put it in its home's memory."""
        if self.kind == HOST_ARRAY:
            return self.view_at(memory, cnp.PyArray_BYTES(<cnp.ndarray?>memory) + self.offset)
        cdef dict arrays = memory.arrays
        cdef ArrayCopy copy = arrays.get(self)
        if copy is None:
            array = arrays.get(self.key)
            if array is None:
                array = memory.new_array(self.queue, self.info, self.offset, self.cut)
            if len(arrays) >= MOST_ARRAYS:
                arrays.clear()
            arrays[self.key] = array
            arrays[self] = copy = ArrayCopy.__new__(ArrayCopy, array)
        self.copy, self.given = copy, copy.array
        return 0

    cpdef void clear(self) noexcept:
        self.given = self.copy = None

    cdef int view_at(self, base, char* data) except -1:
        cdef int flags = cnp.NPY_ARRAY_WRITEABLE if self.writable else 0
        Py_INCREF(self.dtype)
        array = PyArray_NewFromDescr(
            NDARRAY, <void*>self.dtype, self.rank, self.lengths, NULL, data, flags, NULL
        )
        cnp.set_array_base(<cnp.ndarray>array, base)
        self.given = array
        return 0

    cdef int give_copy_of(self, array) except -1:
        self.copy = ArrayCopy.__new__(ArrayCopy, array)
        self.given = self.copy.array
        return 0

    cdef inline bint is_same_view(self) noexcept:
        """Whether the host's array is as `view_at` made it. Each layer asks, so it is inline."""
        cdef cnp.PyArrayObject* array = <cnp.PyArrayObject*>self.given
        cdef int axis, flags = cnp.NPY_ARRAY_CARRAY if self.writable else cnp.NPY_ARRAY_CARRAY_RO
        if flags_of(array) & cnp.NPY_ARRAY_CARRAY != flags or rank_of(array) != self.rank:
            return False
        for axis in range(self.rank):
            if length_of(array, axis) != self.lengths[axis]:
                return False
        return dtype_of(array) == <void*>self.dtype

    cdef inline int keep_intact(self) except -1:
        if self.kind == DEVICE_ARRAY:
            if edition(self.copy.fields) != self.copy.checked_edition:
                self.copy.keep_intact()
                self.given = self.copy.array
        elif self.kind == HOST_ARRAY and not self.is_same_view():
            self.view_at(self.given.base, cnp.PyArray_BYTES(<cnp.ndarray>self.given))
        return 0


cdef list new_operands(program, sizes, queue):
    """All of a program's, for runs of those sizes on that queue. None has its memory yet."""
    cdef Operand operand
    cdef tuple shape
    cdef int axis
    cdef list operands = [Operand.__new__(Operand) for _ in range(1 + len(program.parameters))]
    cdef dict infos = sizes.infos, offsets = sizes.offsets
    (<Operand>operands[0]).given = queue
    for value, on_device, writable, uncut in program.forms:
        operand = Operand.__new__(Operand)
        operand.kind = DEVICE_ARRAY if on_device else HOST_ARRAY
        operand.info = info = infos.get(value) or value.info
        shape, operand.dtype, operand.writable = info.shape, info.dtype, writable
        operand.offset = offsets.get(value, value._offset)
        if on_device:
            operand.queue, operand.cut = queue, None if uncut else value.info.nbytes
            operand.key = id(queue), shape, operand.dtype, operand.offset, operand.cut
        else:
            operand.rank = len(shape)
            operand.lengths = <cnp.npy_intp*>PyMem_Malloc(operand.rank * sizeof(cnp.npy_intp))
            if operand.lengths == NULL:
                raise MemoryError()
            for axis in range(operand.rank):
                operand.lengths[axis] = shape[axis]
        operands.append(operand)
    return operands


@cython.final
cdef class Calls:
    """The layers of one segment. One thread at a time may run them.

    Each call is (layer, function, operand numbers). `check_result(layer, result, written)` sees
    what a layer returns, but for a result of the same type as its last.
    """

    def __cinit__(self, list calls not None, check_result):
        self.functions = tuple([call[1] for call in calls])
        self.layers = tuple([call[0] for call in calls])
        self.check_result, self.checked_types = check_result, [None] * len(calls)
        numbers = []
        for layer, _, operands in calls:
            written = len(layer.outputs) + len(layer.scratch)
            numbers += [len(operands), len(operands) - written, *operands]
        most = max([len(call[2]) for call in calls], default=0)
        self.numbers = <Py_ssize_t*>PyMem_Malloc(len(numbers) * sizeof(Py_ssize_t))
        self.arguments = <PyObject**>PyMem_Malloc((most + 1) * sizeof(PyObject*))
        if self.numbers == NULL or self.arguments == NULL:
            raise MemoryError()
        for index, number in enumerate(numbers):
            self.numbers[index] = number

    def __dealloc__(self):
        PyMem_Free(self.numbers)
        PyMem_Free(self.arguments)

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int run(self, list operands) except -1:
        cdef Py_ssize_t step = 0, index, at, count = 0, first_written
        cdef Py_ssize_t* numbers = self.numbers
        cdef PyObject* operand
        try:
            for step in range(len(self.functions)):
                count, first_written = numbers[0], numbers[1]
                for index in range(count):
                    operand = PyList_GET_ITEM(operands, numbers[index + 2])
                    (<Operand>operand).keep_intact()
                    self.arguments[index] = <PyObject*>(<Operand>operand).given
                self.arguments[count] = NULL
                numbers += count + 2
                result = PyObject_Vectorcall(self.functions[step], self.arguments, count, NULL)
                if (
                    result is not None
                    and <PyObject*>result != self.arguments[first_written]  # as a ufunc's is
                    and type(result) is not self.checked_types[step]
                ):
                    written = [<object>self.arguments[at] for at in range(first_written, count)]
                    self.check_result(self.layers[step], result, written)
                    self.checked_types[step] = type(result)
                result = None
                PyErr_CheckSignals()  # a layer written in C never looks
        except Mistake as mistake:
            raise LayerError(f"layer {self.layers[step].name!r} {mistake}") from None
        except Exception as error:
            raise LayerError(describe_failure(self.layers[step], count, error)) from error
        return 0
