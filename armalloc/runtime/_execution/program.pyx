"""Calls a network's layers, with no work for each but the call."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject

from armalloc.errors import LayerError


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)
    bint PyAsyncGen_CheckExact(object)
    bint PyCoro_CheckExact(object)
    bint PyGen_CheckExact(object)


cdef inline int require_ran(result) except -1:
    """A wrapper can hide a generator or coroutine function from `add_layer`."""
    if PyCoro_CheckExact(result):
        result.close()  # or it warns that it was never awaited
    elif not PyGen_CheckExact(result) and not PyAsyncGen_CheckExact(result):
        return 0
    raise TypeError(f"it returned {result!r}, whose body never ran; pass a plain function")


@cython.final
cdef class Program:
    """Steps of (name, function, slot numbers) over `slots`. One thread at a time may run it."""

    cdef tuple names
    cdef tuple functions
    cdef list slots
    cdef Py_ssize_t slot_count
    cdef Py_ssize_t* operands  # for each step, a count and then that many slot numbers
    cdef PyObject** arguments  # borrowed from `slots`, which nothing changes during a call

    def __cinit__(self, list steps not None, list slots not None):
        self.names = tuple([step[0] for step in steps])
        self.functions = tuple([step[1] for step in steps])
        self.slots = slots
        self.slot_count = len(slots)
        operands = [number for step in steps for number in (len(step[2]), *step[2])]
        most = max([len(step[2]) for step in steps], default=0)
        self.operands = <Py_ssize_t*>PyMem_Malloc(len(operands) * sizeof(Py_ssize_t))
        self.arguments = <PyObject**>PyMem_Malloc(most * sizeof(PyObject*))
        if self.operands == NULL or self.arguments == NULL:
            raise MemoryError()
        for index, number in enumerate(operands):
            self.operands[index] = number

    def __dealloc__(self):
        PyMem_Free(self.operands)
        PyMem_Free(self.arguments)

    @cython.boundscheck(False)
    @cython.wraparound(False)
    def run(self):
        cdef Py_ssize_t step = 0, index, count
        cdef Py_ssize_t* operand = self.operands
        assert PyList_GET_SIZE(self.slots) == self.slot_count
        try:
            for step in range(len(self.functions)):
                count = operand[0]
                for index in range(count):
                    self.arguments[index] = PyList_GET_ITEM(self.slots, operand[index + 1])
                operand += count + 1
                require_ran(PyObject_Vectorcall(self.functions[step], self.arguments, count, NULL))
                PyErr_CheckSignals()  # a layer written in C never looks
        except Exception as error:
            raise LayerError(
                f"layer {self.names[step]!r} raised {type(error).__name__}: {error}"
            ) from error
