"""Launches a kernel of `add_kernel` from C, setting only the arguments that have changed."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint32_t, uintptr_t

from armalloc.opencl._driver.entry_points cimport check, cl
from armalloc.opencl._driver.fence cimport hears_signals
from armalloc.runtime._calls cimport Bound, RunQueue, View, view_of

import math
import operator

import numpy as np
import pyopencl
from pyopencl.array import Array


cdef enum:
    INVALID_ARG_VALUE = -50
    INVALID_ARG_SIZE = -51

# While a parameter of these types is the same object, it has the same value.
cdef tuple IMMUTABLE = (int, float, complex, str, bytes, type(None), np.number, np.bool_)


@cython.final
cdef class KernelOperand:
    """What `launch` gets for a tensor. Among the kernel's arguments, it stands for its buffer."""

    cdef View view

    def __repr__(self):
        return f"<operand of {self.view.dtype}, of shape {self.view.shape}>"

    @property
    def shape(self):
        return self.view.shape

    @property
    def dtype(self):
        return self.view.dtype

    @property
    def ndim(self):
        return len(self.view.shape)

    @property
    def size(self):
        return math.prod(self.view.shape)

    @property
    def nbytes(self):
        return self.view.info.nbytes

    @property
    def data(self):
        raise AttributeError("launch gets no pyopencl Array; pass the tensor itself, without .data")


@cython.final
cdef class PoolKernel:
    """One pool's kernel object for one op. That op's launches, one for each shape, share it."""

    cdef object cl_kernel
    cdef void* handle
    cdef Py_ssize_t argument_count
    cdef object owner  # the token of the launch whose arguments are set

    def __cinit__(self, original):
        try:
            self.cl_kernel = pyopencl.Kernel(original.program, original.function_name)
        except pyopencl.LogicError:  # Intel's driver forgets a program that only kernels refer to
            self.cl_kernel = original.clone()  # the second choice, as it needs OpenCL 2.1
        self.handle = <void*><uintptr_t>self.cl_kernel.int_ptr
        self.argument_count = original.num_args

    cdef int set_buffer(self, uint32_t index, buffer) except -1:
        cdef void* mem = NULL if buffer is None else <void*><uintptr_t>buffer.int_ptr
        status = cl.clSetKernelArg(self.handle, index, sizeof(mem), &mem)
        if status in (INVALID_ARG_VALUE, INVALID_ARG_SIZE):
            raise unfit_argument(index, "a tensor")
        return check(status, "clSetKernelArg")


@cython.final
cdef class KernelLaunch(Bound):
    cdef PoolKernel kernel
    cdef object launch  # the user's function
    cdef object token  # stands for this launch in `kernel.owner`, without a reference cycle
    cdef list memories
    cdef list operands  # what `launch` gets; parameters as they were at its last call
    cdef list parameters  # the position and slot of each
    cdef bint all_immutable  # those parameters
    cdef list arguments  # what `launch` returned; None if it must be called again
    cdef list users_memory  # those of them that may own memory, such as Buffers
    cdef list per_run  # the index and view of each argument whose memory may change
    cdef void* queue
    cdef RunQueue run_queue
    cdef uint32_t rank  # 0 where there is no work-item
    cdef size_t global_size[3]
    cdef size_t local_size[3]
    cdef bint has_local_size

    def __cinit__(self, op, context, sizes):
        cdef View view
        cdef KernelOperand operand
        if op not in context.kernels:
            context.kernels[op] = PoolKernel(op.layer.function.kernel)
        self.kernel, self.launch = context.kernels[op], op.layer.function.launch
        self.memories, self.queue = context.memories, <void*><uintptr_t>context.queue.int_ptr
        self.run_queue = <RunQueue?>context.run_queue
        self.token, self.operands, self.parameters = object(), [], []
        for each in op.operands:
            view, operand = view_of(each, sizes), None
            if view.info is None:
                self.parameters.append((len(self.operands), view.slot))
            else:
                operand = KernelOperand.__new__(KernelOperand)
                operand.view = view
            self.operands.append(operand)

    cdef int run(self) except -1:
        cdef View view
        try:
            if self.arguments is None or (self.parameters and self.parameters_differ()):
                self.ask_launch()
            if self.rank:
                if self.kernel.owner is not self.token:
                    self.set_arguments()
                # In every run, since a new buffer may have the handle of one that is gone.
                for index, view in self.per_run:
                    self.kernel.set_buffer(index, self.memories[view.slot].buffer_of(view))
                if self.users_memory:  # a driver keeps no host memory or pooled buffer alive
                    self.run_queue.kept.append(self.users_memory)
                self.enqueue()
        finally:
            if not self.all_immutable:  # they may change, and must not outlive the run
                self.arguments = self.users_memory = None
                for position, _ in self.parameters:
                    self.operands[position] = None
        return PyErr_CheckSignals()

    cdef inline int enqueue(self) except -1:
        cdef size_t* local_size = &self.local_size[0] if self.has_local_size else NULL
        # The main thread waits by watching an event, and the kernel's own spares it a marker.
        cdef void** event = NULL
        if self.ends_run and hears_signals():
            event = &self.run_queue.last_event
        status = cl.clEnqueueNDRangeKernel(
            self.queue, self.kernel.handle, self.rank, NULL, self.global_size, local_size,
            0, NULL, event,
        )
        return check(status, "clEnqueueNDRangeKernel") if status else 0

    cdef bint parameters_differ(self) except -1:
        for position, slot in self.parameters:
            if self.operands[position] is not self.memories[slot]:
                return True
        return False

    cdef int ask_launch(self) except -1:
        self.arguments = self.kernel.owner = None
        self.all_immutable = True
        for position, slot in self.parameters:
            self.operands[position] = self.memories[slot]
            self.all_immutable &= isinstance(self.memories[slot], IMMUTABLE)
        answer = self.launch(*self.operands)
        if not isinstance(answer, (tuple, list)) or len(answer) != 2 + self.kernel.argument_count:
            raise TypeError(
                "launch must return the global size, the local size and the kernel's "
                f"{self.kernel.argument_count} arguments, not {answer!r}"
            )
        global_size, local_size, *arguments = answer
        self.rank = read_size(global_size, "global", self.global_size)
        self.has_local_size = local_size is not None
        if self.has_local_size and read_size(local_size, "local", self.local_size) != self.rank:
            raise ValueError(f"the local size {local_size} does not fit the global {global_size}")
        if 0 in [self.global_size[axis] for axis in range(self.rank)]:
            self.rank = 0
        self.per_run = [
            (index, (<KernelOperand>each).view)
            for index, each in enumerate(arguments)
            if type(each) is KernelOperand and not (<KernelOperand>each).view.is_fixed
        ]
        self.users_memory = [
            each for each in arguments if not isinstance(each, (KernelOperand, np.generic))
        ]
        self.arguments = arguments
        return 0

    cdef int set_arguments(self) except -1:
        cdef View view
        self.kernel.owner = None
        for index, each in enumerate(self.arguments):
            if type(each) is KernelOperand:
                view = (<KernelOperand>each).view
                if view.is_fixed:
                    self.kernel.set_buffer(index, self.memories[view.slot].buffer_of(view))
            elif type(each) in (bool, int, float, complex):
                raise TypeError(
                    f"the kernel's argument {index} is a Python {type(each).__name__}, which has "
                    f"no fixed size; give it the kernel's type, as in np.float32({each!r})"
                )
            else:
                try:
                    value = each.data if isinstance(each, Array) else each
                    self.kernel.cl_kernel.set_arg(index, value)
                except pyopencl.LogicError as error:
                    what = f"a {type(each).__name__}"
                    if isinstance(each, np.ndarray):
                        what = "a NumPy array's bytes; for a buffer, use an input or a constant"
                    raise unfit_argument(index, what) from error
        self.kernel.owner = self.token
        return 0


cdef object unfit_argument(index, what):
    return TypeError(f"the kernel's argument {index} is declared as another type than {what}")


cdef int read_size(size, str kind, size_t* lengths) except -1:
    """Fill `lengths`, and return how many there are. A scalar's shape is one work-item."""
    given = [operator.index(each) for each in (size if np.iterable(size) else [size])] or [1]
    if len(given) > 3 or min(given) < 0:
        raise ValueError(f"the {kind} size must be one to three lengths, not {size!r}")
    for axis, length in enumerate(given):
        lengths[axis] = length
    return len(given)
