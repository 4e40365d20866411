"""Calls a network's layers, with next to no work for each but the call."""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_GET_ITEM

from armalloc.memory._intact cimport array_is_intact

import sys

from armalloc.errors import LayerError
from armalloc.runtime._execution.mistakes import Mistake


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)

cdef extern from "numpy/arrayobject.h":
    void* NDARRAY "&PyArray_Type"
    object PyArray_NewFromDescr(
        void* kind, void* dtype, int rank, cnp.npy_intp* shape, void* strides, void* data,
        int flags, void* prototype,
    )

cnp.import_array()

cdef enum:
    MOST_AXES = 64  # NumPy's

cdef tuple WATCHED = ("queue", "shape", "dtype", "strides")
cdef object ClArray = None


@cython.final
cdef class Operand:
    """One object that layers get. Arrays are made once, and anew if a layer has changed them."""

    cpdef int place(self, memory) except -1:
        """Put it in its home's memory."""
        if self.kind == HOST_ARRAY:
            return self.view_at(memory, cnp.PyArray_BYTES(<cnp.ndarray?>memory) + self.offset)
        cdef dict arrays = memory.arrays
        array = arrays.get(self.key)
        if array is None:
            array = memory.new_array(self.queue, self.info, self.offset, self.cut)
            if len(arrays) >= 256:  # shapes may never repeat
                arrays.clear()
            arrays[self.key] = array
        return self.give_copy_of(array)

    cpdef void clear(self) noexcept:
        self.given = self.original = self.fields = self.original_fields = None

    cdef int view_at(self, base, char* data) except -1:
        cdef cnp.npy_intp lengths[MOST_AXES]
        cdef int axis, flags = cnp.NPY_ARRAY_WRITEABLE if self.writable else 0
        for axis in range(len(self.shape)):
            lengths[axis] = self.shape[axis]
        Py_INCREF(self.dtype)
        array = PyArray_NewFromDescr(
            NDARRAY, <void*>self.dtype, len(self.shape), lengths, NULL, data, flags, NULL
        )
        cnp.set_array_base(<cnp.ndarray>array, base)
        self.given = array
        return 0

    cdef int give_copy_of(self, array) except -1:
        """pyopencl's constructor takes as long as a launch, so this is `copy.copy`, done here."""
        global ClArray
        cdef Py_ssize_t index, position = 0, next_position = 0
        cdef PyObject* name
        cdef PyObject* value
        if ClArray is None:
            ClArray = sys.modules["pyopencl.array"].Array
        if type(array) is ClArray:
            given = ClArray.__new__(ClArray)
            self.original_fields = array.__dict__
            given.__dict__ = self.fields = self.original_fields.copy()
        else:  # a subclass may keep more than its dict holds
            given = array.with_queue(array.queue)
            self.fields = given.__dict__
            self.original_fields = self.fields.copy()
        self.given, self.original = given, array
        while PyDict_Next(self.fields, &next_position, &name, &value):
            for index in range(WATCHED_FIELDS):
                if name == PyTuple_GET_ITEM(WATCHED, index):
                    self.positions[index], self.watched[index] = position, value
            position = next_position
        return 0

    cdef bint is_intact(self) noexcept:
        if self.kind == HOST_ARRAY:
            return array_is_intact(self.given, self.shape, self.dtype, self.writable)
        cdef Py_ssize_t index, position
        cdef PyObject* value
        # By position, which is several times quicker than by name. A miss only costs a renewal.
        for index in range(WATCHED_FIELDS):
            position = self.positions[index]
            if not PyDict_Next(self.fields, &position, NULL, &value):
                return False
            if value != self.watched[index]:
                return False
        return True

    cdef int renew(self) except -1:
        if self.kind == DEVICE_ARRAY:
            return self.give_copy_of(self.original)
        return self.view_at(self.given.base, cnp.PyArray_BYTES(<cnp.ndarray>self.given))


cdef list new_operands(program, sizes, queue):
    """All of a program's, for runs of those sizes on that queue. None has its memory yet."""
    cdef Operand operand
    cdef list operands = [Operand.__new__(Operand) for _ in range(1 + len(program.parameters))]
    cdef dict infos = sizes.infos, offsets = sizes.offsets
    (<Operand>operands[0]).given = queue
    for value, on_device, writable, uncut in program.forms:
        operand = Operand.__new__(Operand)
        operand.kind = DEVICE_ARRAY if on_device else HOST_ARRAY
        operand.info = info = infos.get(value) or value.info
        operand.shape, operand.dtype, operand.writable = info.shape, info.dtype, writable
        operand.offset = offsets.get(value, value._offset)
        if on_device:
            operand.queue, operand.cut = queue, None if uncut else value.info.nbytes
            operand.key = id(queue), operand.shape, operand.dtype, operand.offset, operand.cut
        operands.append(operand)
    return operands


@cython.final
cdef class Calls:
    """The layers of one segment. One thread at a time may run them.

    Each call is (layer, function, operand numbers). `check_result(layer, result, written)` sees
    what a layer returns, and says whether results of that type need no further look.
    """

    def __cinit__(self, list calls not None, check_result):
        self.functions = tuple([call[1] for call in calls])
        self.layers = tuple([call[0] for call in calls])
        self.check_result = check_result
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
        cdef Py_ssize_t step = 0, index, at, count, first_written
        cdef Py_ssize_t* numbers = self.numbers
        cdef PyObject* operand
        try:
            for step in range(len(self.functions)):
                count, first_written = numbers[0], numbers[1]
                for index in range(count):
                    operand = PyList_GET_ITEM(operands, numbers[index + 2])
                    if (<Operand>operand).kind != OBJECT and not (<Operand>operand).is_intact():
                        (<Operand>operand).renew()
                    self.arguments[index] = <PyObject*>(<Operand>operand).given
                self.arguments[count] = NULL
                numbers += count + 2
                result = PyObject_Vectorcall(self.functions[step], self.arguments, count, NULL)
                if (
                    result is not None
                    and <PyObject*>result != self.arguments[first_written]  # as a ufunc's is
                    and type(result) is not self.harmless_type
                ):
                    written = [<object>self.arguments[at] for at in range(first_written, count)]
                    if self.check_result(self.layers[step], result, written):
                        self.harmless_type = type(result)
                result = None
                PyErr_CheckSignals()  # a layer written in C never looks
        except Mistake as mistake:
            raise LayerError(f"layer {self.layers[step].name!r} {mistake}") from None
        except Exception as error:
            raise LayerError(
                f"layer {self.layers[step].name!r} raised {type(error).__name__}: {error}"
            ) from error
        return 0
