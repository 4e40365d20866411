"""One pool of a loaded network, with its queue and its layers' prepared arguments."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from armalloc._pool cimport PlannedPool
from armalloc.runtime._execution.arguments cimport Argument, Port, read_only

from armalloc.runtime._execution.program import Program
from armalloc.runtime._execution.schedule import QUEUE_SLOT

cnp.import_array()


@cython.final
cdef class Workspace(PlannedPool):
    """A PlannedPool only so that a PoolManager can lend it, to one run at a time.

    Its frames keep no locals, so a traceback holds neither an import nor working memory.
    """

    cdef readonly int64_t bytes_copied  # no object, since any thread may read it
    cdef readonly bint needs_layer_lock  # its run has yet to leave the layers
    cdef object engine, importer, schedule, run_queue
    cdef object run_program
    cdef object layer_lock, context, finish  # None on the host
    cdef set abandoned  # the engine's
    cdef bint imports
    cdef list slots
    cdef dict staging  # by port; made when it first needs a copy

    def __cinit__(self, engine, importer, schedule, queue):
        self.engine, self.importer, self.schedule = engine, importer, schedule
        self.run_queue = queue
        self.layer_lock, self.context = engine.layer_lock, engine.context
        self.finish, self.abandoned = engine.finish, engine.abandoned
        self.imports = importer.enabled and not engine.protected
        self.slots = [None] * schedule.slot_count
        self.run_program = Program(schedule.steps, self.slots).run
        self.staging = {}

    def occupy(self, group, dict constants not None):
        """Prepare the layers' arguments in the pool that `group` holds."""
        self.slots[QUEUE_SLOT] = self.run_queue
        views = {value: group[tensor]._view() for value, tensor in self.schedule.tensors.items()}
        for value, view in (constants | views).items():
            self.bind(self.schedule.slot_of[value], self.engine.operands(view, self.run_queue))

    def vacate(self):
        self.slots[:] = [None] * len(self.slots)
        self.staging.clear()

    cdef int run(self, list arguments) except -1:
        cdef Argument argument
        cdef bint idle = False
        cdef list departures = []
        if self.abandoned:
            self.engine.drain()
        try:
            try:
                self.run_layers(arguments)
            except Exception:
                self.wait()
                idle = True
                raise
            self.wait()
            idle = True
        finally:
            if not idle and self.finish is not None:  # Ctrl-C leaves the queue running
                self.abandoned.add(self.run_queue)
            self.end_imports(arguments, idle, departures)
        for argument in arguments:
            if argument.is_staged and argument.port.is_output:
                self.copy_out(argument)
        if self.schedule.bytes_copied:
            self.bytes_copied += self.schedule.bytes_copied
        # The caller may free its memory as soon as `run` returns.
        for await_departure in departures:
            await_departure()
        return 0

    cdef int run_layers(self, list arguments) except -1:
        cdef Argument argument
        self.needs_layer_lock = True
        try:
            for argument in arguments:
                if not self.bind_directly(argument):
                    self.import_or_stage(argument)
            if self.layer_lock is None:
                self.run_program()
            else:
                self.run_program_locked()
        finally:
            self.needs_layer_lock = False
        return 0

    cdef int run_program_locked(self) except -1:
        """Threads that share a Kernel would race on its arguments."""
        # In slices, since a signal that comes just before a wait does not end it.
        while not self.layer_lock.acquire(True, 0.05):
            PyErr_CheckSignals()
        try:
            self.run_program()
        finally:
            self.layer_lock.release()
        return 0

    cdef int wait(self) except -1:
        if self.finish is not None:
            self.finish(self.run_queue)
        return 0

    cdef bint bind_directly(self, Argument argument) except -1:
        """Bind memory of the backend's own kind, if layers can use it as it is."""
        cdef Port port = argument.port
        if not self.imports or (argument.overlaps and port.is_output):
            return False
        if self.context is None:
            if argument.array is None or not cnp.PyArray_ISCARRAY_RO(argument.array):
                return False
            self.slots[port.slot] = read_only(argument.array)
            self.slots[port.slot + 1] = argument.array
            return True
        if not argument.in_opencl:
            return False
        array = argument.carrier.in_place(self.run_queue, self.context)
        self.slots[port.slot] = self.slots[port.slot + 1] = array
        return array is not None

    cdef int import_or_stage(self, Argument argument) except -1:
        cdef Port port = argument.port
        found = None if argument.overlaps else port.imports.get(argument.make_key())
        if found is None:
            found = self.importer.find(argument)
        if found is not None:
            argument.begun = found  # first, since Ctrl-C may strike just as `begin` returns
            return self.bind(port.slot, found.begin(self.run_queue))
        argument.is_staged = True
        if port not in self.staging:
            self.staging[port] = self.engine.new_view(port.info)
        if not port.is_output:
            self.engine.copy_in(argument, self.staging[port], self.run_queue)
            self.bytes_copied += port.info.nbytes
        return self.bind(port.slot, self.engine.operands(self.staging[port], self.run_queue))

    cdef int copy_out(self, Argument argument) except -1:
        try:
            self.engine.copy_out(self.staging[argument.port], argument, self.run_queue)
        except BaseException:
            if self.finish is not None:
                self.abandoned.add(self.run_queue)
            raise
        self.bytes_copied += argument.port.info.nbytes
        return 0

    cdef int end_imports(self, list arguments, bint idle, list departures) except -1:
        """Let go of all the caller's memory, even if Ctrl-C cuts one import's end short."""
        cdef Argument argument
        failure = None
        for argument in arguments:
            self.slots[argument.port.slot] = self.slots[argument.port.slot + 1] = None
            found, argument.begun = argument.begun, None
            if found is None:
                continue
            try:
                ending = self.run_queue, idle and failure is None, argument.port.is_output
                try:
                    found.end(*ending)
                except KeyboardInterrupt:
                    found.end(*ending)
                    raise
                if argument.port.imports.get(argument.make_key()) is not found:
                    departures.append(found.departure())
            except BaseException as error:
                failure = error
        if failure is not None:
            raise failure
        return 0

    cdef int bind(self, Py_ssize_t slot, tuple operands) except -1:
        self.slots[slot], self.slots[slot + 1] = operands
        return 0


def run_in(Workspace workspace not None, list arguments not None, /):
    workspace.run(arguments)
