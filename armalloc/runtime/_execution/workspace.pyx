"""One pool of a loaded network, with its queue and its layers' prepared arguments."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from armalloc._pool cimport PlannedPool
from armalloc.runtime._execution.arguments cimport Argument, Request
from armalloc.runtime._execution.calls cimport Calls, Operand, new_operands
from armalloc.runtime._execution.ports cimport Port, Shapes

from armalloc.runtime._execution.signature import RECENT_SHAPES
from armalloc.runtime._execution.visits import Visitor

cnp.import_array()


@cython.final
cdef class Workspace(PlannedPool):
    """A PlannedPool only so that a PoolManager can lend it, to one run at a time.

    Its frames keep no locals, so a traceback holds neither an import nor working memory.
    """

    cdef readonly int64_t bytes_copied  # no object, since any thread may read it
    cdef readonly bint needs_layer_lock  # its run has yet to leave its last device layer
    cdef readonly object state  # of its run
    cdef object program, visitor
    cdef dict importers  # by side
    cdef object engine, run_queue  # the pool's
    cdef object lock_layers, unlock_layers, queue_handle, context, finish  # None without a device
    cdef dict abandoned  # the engine's
    cdef bint imports
    cdef list segments  # of (Calls, visits); the visits of a device's segment are None
    cdef Calls last_on_device
    cdef list state_homes
    cdef list memories  # by home. Those of ports and states are there only during a run
    cdef list operands_of  # by home
    cdef dict staging  # by home; made when its port first needs a copy
    cdef dict prepared  # by Shapes: operands, of which the pool's and the constants' are placed
    cdef list operands  # of the run

    def __cinit__(self, program, dict importers not None, Py_ssize_t number, new_calls):
        importer = importers[max(importers)]
        self.program, self.importers, self.engine = program, importers, importer.engine
        self.run_queue = self.engine.queue(number)
        self.context, lock = self.engine.context, self.engine.layer_lock
        if lock is not None:
            self.lock_layers, self.unlock_layers = lock.acquire, lock.release
            self.queue_handle = self.run_queue.int_ptr
        self.finish, self.abandoned = self.engine.finish, self.engine.abandoned
        self.imports = importer.enabled and not self.engine.protected
        self.segments = []
        for segment in program.segments:
            calls = new_calls(segment)
            self.segments.append((calls, None if segment.on_device else segment.visits))
            if segment.on_device:
                self.last_on_device = calls
        self.state_homes = [home.number for home in program.homes.states]
        self.operands_of = [home.operands for home in program.homes.all]
        self.memories = [None] * len(self.operands_of)
        self.staging, self.prepared = {}, {}
        if program.visited:
            self.visitor = Visitor(program, self.engine, self.run_queue, self.memories)

    def occupy(self, dict memories not None):
        """Take the memory of the pool's homes and of the constants', by number."""
        for home, memory in memories.items():
            self.memories[home] = memory

    def vacate(self):
        self.memories[:] = [None] * len(self.memories)
        self.prepared.clear()
        self.staging.clear()
        if self.visitor is not None:
            self.visitor.vacate()

    cdef int run(self, Request request) except -1:
        cdef Argument argument
        cdef bint idle = False
        cdef list departures = []
        if self.abandoned:
            self.engine.drain()
        self.operands = self.prepared.get(request.shapes) or self.prepare(request.shapes)
        try:
            try:
                self.run_layers(request)
            except Exception:
                self.wait()
                idle = True
                raise
            # While the kernels run, and so for free. Their memory is held until `forget`.
            self.clear_operands(request)
            request.name_results()
            self.wait()
            idle = True
        finally:
            if not idle and self.finish is not None:  # Ctrl-C leaves the queue running
                self.abandoned[object()] = self.run_queue
            self.forget(request)
            self.end_imports(request.arguments, idle, departures)
        for argument in request.arguments:
            if argument.is_staged and argument.port.is_output:
                self.copy_out(argument)
        self.bytes_copied += request.shapes.bytes_copied
        # The caller may free its memory as soon as `run` returns.
        for await_departure in departures:
            await_departure()
        return 0

    cdef list prepare(self, Shapes shapes):
        cdef list operands = new_operands(self.program, shapes.sizes, self.run_queue)
        cdef Py_ssize_t home
        for home in range(len(self.memories)):
            if self.memories[home] is not None:
                for number in <list>self.operands_of[home]:
                    (<Operand>operands[number]).place(self.memories[home])
        if len(self.prepared) >= 2 * RECENT_SHAPES:
            for old in sorted(self.prepared, key=last_use)[:-RECENT_SHAPES]:
                del self.prepared[old]
        self.prepared[shapes] = operands
        return operands

    cdef int run_layers(self, Request request) except -1:
        cdef Argument argument
        cdef tuple segment
        cdef Py_ssize_t index
        self.needs_layer_lock, self.state = self.last_on_device is not None, request.state
        try:
            for argument in request.arguments:
                if not self.use_directly(argument):
                    self.import_or_stage(argument)
            if request.parameters is not None:
                for index in range(len(request.parameters)):
                    (<Operand>self.operands[1 + index]).given = request.parameters[index]
            if request.state is not None:
                self.place_state(request.state._memories)
            if self.visitor is not None:
                self.visitor.recover()
            for segment in self.segments:
                if segment[1] is None:
                    self.run_on_device(<Calls>segment[0])
                else:
                    self.run_on_host(<Calls>segment[0], <list>segment[1], request.shapes.sizes)
        finally:
            self.needs_layer_lock, self.state = False, None
        return 0

    cdef int run_on_device(self, Calls calls) except -1:
        """Under a lock, since threads that share a Kernel would race on its arguments."""
        if not self.lock_layers(False):
            # In slices, since a signal that comes just before a wait does not end it.
            while not self.lock_layers(True, 0.05):
                PyErr_CheckSignals()
        try:
            calls.run(self.operands)
        finally:
            self.unlock_layers()
        self.needs_layer_lock = calls is not self.last_on_device
        return 0

    cdef int run_on_host(self, Calls calls, list visits, sizes) except -1:
        # Even with nothing to read: it may write bytes that a queued kernel has yet to read.
        self.wait()
        if not visits:
            return calls.run(self.operands)
        try:
            self.bytes_copied += <int64_t>self.visitor.enter(visits, self.operands, sizes)
            calls.run(self.operands)
            self.bytes_copied += <int64_t>self.visitor.publish(visits, sizes)
        finally:
            try:
                self.visitor.leave(visits, self.operands)
            except KeyboardInterrupt:
                self.visitor.leave(visits, self.operands)
                raise
        return 0

    cdef int wait(self) except -1:
        if self.finish is not None:
            self.finish(self.run_queue)
        return 0

    cdef int place(self, Py_ssize_t home, memory) except -1:
        cdef Py_ssize_t number
        self.memories[home] = memory
        for number in <list>self.operands_of[home]:
            (<Operand>self.operands[number]).place(memory)
        return 0

    cdef int place_state(self, list memories) except -1:
        cdef Py_ssize_t index
        for index in range(len(memories)):
            if not cnp.PyArray_Check(memories[index]):
                memories[index].unmap(self.run_queue)  # in case that failed, in an earlier call
            self.place(self.state_homes[index], memories[index])
        return 0

    cdef bint use_directly(self, Argument argument) except -1:
        """Use memory of the port's own side, if layers can have it as it is."""
        cdef Port port = argument.port
        cdef Py_ssize_t number
        if not self.imports or (argument.overlaps and port.is_output):
            return False
        if not port.on_device:
            if argument.array is None or not cnp.PyArray_ISCARRAY_RO(argument.array):
                return False
            self.place(port.home, argument.array)
            return True
        if not argument.in_opencl:
            return False
        array = argument.carrier.in_place(self.run_queue, self.queue_handle, self.context)
        if array is None:
            return False
        if not port.is_plain:
            self.place(port.home, self.engine.memory_of_array(array))
            return True
        for number in <list>self.operands_of[port.home]:
            (<Operand>self.operands[number]).give_copy_of(array)
        return True

    cdef int import_or_stage(self, Argument argument) except -1:
        cdef Port port = argument.port
        found = None if argument.overlaps else port.imports.get(argument.make_key())
        if found is None or (port.resizable and found.nbytes < port.nbytes):
            found = self.importers[port.on_device].find(argument)
        if found is not None:
            argument.begun, memory = found, found.steady_memory
            if memory is None:
                argument.needs_end = True  # first, since Ctrl-C may strike just as `begin` returns
                memory = found.begin(self.run_queue)
            return self.place(port.home, memory)
        argument.is_staged = True
        engine = self.importers[port.on_device].engine
        if port.home not in self.staging:
            self.staging[port.home] = engine.new_memory(port.largest)
        if port.on_device:
            self.staging[port.home].unmap(self.run_queue)  # in case that failed, in an earlier run
        if not port.is_output:
            engine.copy_in(argument, self.staging[port.home], self.run_queue)
            self.bytes_copied += port.nbytes
        return self.place(port.home, self.staging[port.home])

    cdef int copy_out(self, Argument argument) except -1:
        engine = self.importers[argument.port.on_device].engine
        try:
            engine.copy_out(self.staging[argument.port.home], argument, self.run_queue)
        except BaseException:
            if self.finish is not None:
                self.abandoned[object()] = self.run_queue
            raise
        self.bytes_copied += argument.port.nbytes
        return 0

    cdef int clear_operands(self, Request request) except -1:
        cdef Argument argument
        cdef Py_ssize_t home, number
        for argument in request.arguments:
            for number in <list>self.operands_of[argument.port.home]:
                (<Operand>self.operands[number]).clear()
        for home in self.state_homes:
            for number in <list>self.operands_of[home]:
                (<Operand>self.operands[number]).clear()
        if request.parameters is not None:
            for number in range(len(request.parameters)):
                (<Operand>self.operands[1 + number]).clear()
        self.operands = None
        return 0

    cdef int forget(self, Request request) except -1:
        """Drop every reference to what the run was given."""
        cdef Argument argument
        cdef Py_ssize_t home
        if self.operands is not None:
            self.clear_operands(request)
        for argument in request.arguments:
            self.memories[argument.port.home] = None
        for home in self.state_homes:
            self.memories[home] = None
        return 0

    cdef int end_imports(self, list arguments, bint idle, list departures) except -1:
        """Let go of all the caller's memory, even if Ctrl-C cuts one import's end short."""
        cdef Argument argument
        failure = None
        for argument in arguments:
            found, argument.begun = argument.begun, None
            if found is None:
                continue
            try:
                if argument.needs_end:
                    ending = self.run_queue, idle and failure is None, argument.port.is_output
                    try:
                        found.end(*ending)
                    except KeyboardInterrupt:
                        found.end(*ending)
                        raise
                if argument.port.imports.get(argument.make_key()) is not found:
                    departures.append(found.departure())
            except BaseException as error:
                if not isinstance(failure, KeyboardInterrupt):
                    failure = error
        if failure is not None:
            raise failure
        return 0


def last_use(Shapes shapes not None, /):
    return shapes.last_used


def run_in(Workspace workspace not None, Request request not None, /):
    workspace.run(request)
