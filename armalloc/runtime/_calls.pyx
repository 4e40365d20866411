"""Bound ops, and the loop that runs them."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport Py_INCREF, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from armalloc.memory._intact cimport array_digest
from armalloc.runtime._mutex cimport Ticket


cdef extern from "Python.h":
    ctypedef object (*vectorcallfunc)(object, PyObject* const*, size_t, PyObject*)
    object PyObject_Vectorcall(object, PyObject* const*, size_t, PyObject*)
    vectorcallfunc PyVectorcall_Function(object function)
    bint PyFunction_Check(object function)

cdef extern from "numpy/arrayobject.h":
    enum: NPY_MAXDIMS
    void* NDARRAY "&PyArray_Type"
    object PyArray_NewFromDescr(
        void* kind, void* dtype, int rank, cnp.npy_intp* shape, void* strides, void* data,
        int flags, void* prototype,
    )

cnp.import_array()


@cython.final
cdef class View:
    """Where an operand lies within its slot, at the shapes of one run. A parameter has no info."""

    cpdef object array(self, memory, device_arrays):
        """What a layer gets for it, when its slot holds `memory`. Each call makes a new array."""
        if self.info is None:
            return memory
        if device_arrays is not None:
            return device_arrays(memory.buffer_of(self), self.info)
        cdef cnp.npy_intp lengths[NPY_MAXDIMS]
        cdef int axis, flags = cnp.NPY_ARRAY_WRITEABLE if self.writable else 0
        for axis in range(len(self.shape)):
            lengths[axis] = self.shape[axis]
        cdef char* data = cnp.PyArray_BYTES(<cnp.ndarray?>memory) + self.offset
        Py_INCREF(self.dtype)
        array = PyArray_NewFromDescr(
            NDARRAY, <void*>self.dtype, len(self.shape), lengths, NULL, data, flags, NULL
        )
        cnp.set_array_base(<cnp.ndarray>array, memory)
        return array


cpdef View view_of(operand, sizes):
    cdef View view = View.__new__(View)
    value, view.slot, view.writable, view.is_fixed = <tuple>operand
    if value is not None:
        largest = value.info
        view.info = info = (<dict>sizes.infos).get(value, largest)
        view.offset = (<dict>sizes.offsets).get(value, value._offset)
        view.shape, view.dtype, view.capacity = info.shape, info.dtype, largest.nbytes
    return view


cdef class RunQueue:
    """A context's queue. This base class serves networks that have no device.

    Between `enter` and `leave`, this thread's commands on other queues are serialized with it.
    So a layer may use a queue of its own.
    """

    def __cinit__(self):
        self.kept = []

    cdef int wait(self) except -1:
        return 0

    cdef void* enter(self) noexcept:
        return NULL

    cdef void leave(self, void* outer) noexcept:
        pass


cdef class Bound:
    """An op that is bound to one context's memory, at one run's shapes."""

    def __call__(self):
        self.run()

    cdef int run(self) except -1:
        raise NotImplementedError


@cython.final
cdef class PythonCall(Bound):
    """Adapts an op that binds to a plain callable."""

    cdef object function

    def __cinit__(self, function):
        self.function = function

    cdef int run(self) except -1:
        self.function()
        return 0


@cython.final
cdef class LayerCall(Bound):
    """Calls a Python layer. No other layer gets the same array objects.

    Arrays over fixed slots are made once. The others are made for each call and dropped after it,
    so that nothing here keeps a caller's memory.
    """

    cdef object function
    cdef vectorcallfunc vectorcall
    cdef list arguments  # the queue on a device, and then an array for each of `views`
    cdef PyObject** items  # of that list, whose length never changes
    cdef Py_ssize_t count
    cdef uint64_t digest  # of the fixed arrays as they were made, on the host
    cdef list views
    cdef Py_ssize_t first_output  # in `arguments`; -1 if there is none
    cdef bint all_fixed
    cdef bint is_python_function  # such a function looks for Ctrl-C itself
    cdef object ignored_type  # results of this type were found not to be outputs
    cdef object context, device_arrays
    cdef list memories

    def __cinit__(self, op, context, sizes):
        cdef View view
        self.op, self.function, self.context = op, op.function, context
        self.memories, self.arguments, self.views = context.memories, [], []
        self.is_python_function = PyFunction_Check(self.function)
        self.vectorcall = PyObject_Vectorcall
        if self.is_python_function:
            self.vectorcall = PyVectorcall_Function(self.function)
        if op.on_device:
            self.needs_layer_lock, self.device_arrays = True, context.device_arrays
            self.arguments.append(context.queue)
        self.first_output = len(self.arguments) + len(op.layer.inputs) if op.layer.outputs else -1
        self.all_fixed = True
        cdef bint never_reuses = op.behaviour.changes_arrays
        for operand in <list>op.operands:
            view = view_of(operand, sizes)
            view.is_fixed &= not never_reuses
            self.all_fixed &= view.is_fixed
            self.views.append(view)
            self.arguments.append(None)
        self.items, self.count = PySequence_Fast_ITEMS(self.arguments), len(self.arguments)
        self.make_fixed_arguments()

    cdef int make_fixed_arguments(self) except -1:
        cdef View view
        cdef Py_ssize_t index = len(self.arguments) - len(self.views)
        for view in self.views:
            if view.is_fixed:
                self.arguments[index] = self.new_array(view)
            index += 1
        if not self.needs_layer_lock:
            self.digest = self.current_digest()
        return 0

    cdef inline object new_array(self, View view):
        return view.array(self.memories[view.slot], self.device_arrays)

    cdef inline uint64_t current_digest(self) noexcept:
        cdef Py_ssize_t index
        cdef uint64_t digest = 0
        for index in range(self.count):
            if self.items[index] != <PyObject*>None:
                digest = array_digest(self.items[index], digest)
        return digest

    cdef int run(self) except -1:
        # On the host, an earlier call may have set an array's shape, type or flags.
        if not self.needs_layer_lock and self.current_digest() != self.digest:
            self.make_fixed_arguments()
        if self.all_fixed:
            return self.call()
        try:
            self.set_per_run_arguments(True)
            return self.call()
        finally:
            self.set_per_run_arguments(False)

    cdef int set_per_run_arguments(self, bint make) except -1:
        cdef View view
        cdef Py_ssize_t index = len(self.arguments) - len(self.views)
        for view in self.views:
            if not view.is_fixed:
                self.arguments[index] = self.new_array(view) if make else None
            index += 1
        return 0

    cdef inline int call(self) except -1:
        result = self.vectorcall(self.function, self.items, self.count, NULL)
        if (
            result is not None
            and (self.first_output < 0 or <PyObject*>result != self.items[self.first_output])
            and type(result) is not self.ignored_type
            and not self.op.take_result(result, self.arguments, self.context)
        ):
            self.ignored_type = type(result)
        return 0 if self.is_python_function else PyErr_CheckSignals()


@cython.final
cdef class BoundSequence(Bound):
    """Binds a list of ops, to run them in order. One thread at a time may run it."""

    def __cinit__(self, ops, context, sizes):
        cdef Bound bound
        self.layer_lock, self.bound_ops = context.layer_lock, []
        self.run_queue = <RunQueue?>context.run_queue
        for op in ops:
            call = op.bind(context, sizes)
            bound = call if isinstance(call, Bound) else PythonCall(call)
            bound.op = op
            self.bound_ops.append(bound)

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int run(self) except -1:
        """Neighbouring ops that need the layer lock share one acquisition of it."""
        cdef Py_ssize_t index = 0
        cdef PyObject* bound
        cdef Ticket ticket = None
        cdef void* outer = self.run_queue.enter()
        try:
            for index in range(len(self.bound_ops)):
                bound = PyList_GET_ITEM(self.bound_ops, index)
                if (<Bound>bound).needs_layer_lock:
                    if ticket is None:
                        ticket = self.layer_lock.enqueue(True, True)
                        self.layer_lock.wait(ticket, INFINITY, False)
                elif ticket is not None:
                    self.layer_lock.leave(ticket)
                    ticket = None
                (<Bound>bound).run()
        except Exception as error:
            (<Bound>self.bound_ops[index]).op.explain(error)
            raise
        finally:
            self.run_queue.leave(outer)
            if ticket is not None:
                self.layer_lock.leave(ticket)
        return 0
