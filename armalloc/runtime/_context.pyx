"""One run, from its wait for a pool to its results.

`Runner.run` reads the arguments, `run_request` waits for the state and a pool, `run_in_pool` finds
that pool's context, and `Context.run` does the rest.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from armalloc._pool cimport PlannedPool
from armalloc.runtime._arguments cimport Argument, Request, RequestReader, is_cl_array
from armalloc.runtime._calls cimport Bound, RunQueue, BoundSequence
from armalloc.runtime._mutex cimport Mutex, deadline_after, seconds_until
from armalloc.runtime._ports cimport Port, Shapes

from armalloc.errors import PoolTimeoutError, StateError

cnp.import_array()


@cython.final
cdef class StateBuffers:
    """The memory of one State. A run writes to spare buffers, and swaps them in if it succeeds."""

    cdef readonly Mutex mutex
    cdef public list current  # by state; None once the network is closed. The mutex guards it
    cdef readonly list spares  # sets of spare buffers: one for each run that needs them at once
    cdef public int64_t runs
    cdef object new_spares

    def __cinit__(self, list current not None, new_spares):
        self.mutex, self.current, self.new_spares = Mutex("the state"), current, new_spares
        self.spares = [new_spares()]


@cython.final
cdef class Runner:
    """Queues each run for its state, and gives it a pool with that pool's context."""

    cdef readonly int64_t bytes_copied
    cdef RequestReader reader
    cdef object memory
    cdef object lend  # calls a function with a free pool; false if there are no pools yet
    cdef dict contexts  # the memory's, by pool
    cdef readonly Mutex layer_lock
    cdef bint starts_with_state

    def __cinit__(self, RequestReader reader not None, memory, bint starts_with_state):
        self.reader, self.memory, self.starts_with_state = reader, memory, starts_with_state
        self.lend, self.contexts = memory.pools._lend, memory.contexts
        self.layer_lock = memory.backend.layer_lock

    def run(self, inputs, outputs, timeout, StateBuffers state, /):
        cdef Request request = self.reader.read(inputs, outputs, state)
        if self.layer_lock is not None and self.layer_lock.held_ticket() is not None:
            # A layer is the caller. The runs that this one waits for may need the layer lock.
            return self.layer_lock.call_released(self.execute, request, timeout)
        return self.run_request(request, timeout)

    def without_layer_lock(self, function, *arguments):
        """For a wait on other runs, of which a layer may be the caller."""
        if self.layer_lock is None:
            return function(*arguments)
        return self.layer_lock.call_released(function, *arguments)

    def enqueue(self, Request request not None, set threads not None, /):
        """Give a request its place in the order of its state, for one of `threads` to `execute`."""
        if request.state is not None:
            request.ticket = (<StateBuffers>request.state).mutex.enqueue(False, False)
            request.ticket.worker_threads = threads

    def withdraw(self, Request request not None, /):
        if request.ticket is not None:
            (<StateBuffers>request.state).mutex.leave(request.ticket)

    def execute(self, Request request not None, timeout, /):
        return self.run_request(request, timeout)

    cdef dict run_request(self, Request request, timeout):
        cdef StateBuffers state = request.state
        try:
            request.deadline = deadline_after(timeout)
            if self.memory.closed:
                raise StateError("the network is closed; load it again")
            if state is not None:
                if request.ticket is None:
                    request.ticket = state.mutex.enqueue(True, False)
                # A run that can do nothing without its state holds no pool while it waits for it.
                state.mutex.wait(request.ticket, request.deadline, not self.starts_with_state)
            while not self.lend(run_in_pool, (self, request), seconds_until(request.deadline)):
                self.memory.take_pools(seconds_until(request.deadline))
        finally:
            if request.ticket is not None:
                state.mutex.leave(request.ticket)
        return request.results


cdef Context context_in(Runner runner, PlannedPool pool):
    """The pool's context, whose queue first waits for any other that used the pool last."""
    cdef Context context = runner.contexts.get(pool)
    if context is None:
        context = runner.memory.new_context(pool)
    if pool.order is not None and pool.asked_queue is not context.queue:
        pool.asked_queue = pool.order  # matches no queue, should the switch fail
        pool.queue = pool.order.switch(context.queue)
        pool.asked_queue = context.queue
    return context


def run_in_pool(PlannedPool pool not None, tuple job not None, /):
    cdef Runner runner = job[0]
    cdef Request request = job[1]
    cdef Context context = context_in(runner, pool)
    if request.ticket is not None:
        (<StateBuffers>request.state).mutex.set_ready(request.ticket)
    try:
        context.runner = runner
        context.run(request)
    finally:
        with cython.critical_section(runner):
            runner.bytes_copied += request.bytes_copied + context.bytes_copied
        context.forget_run()


@cython.final
cdef class Context:
    """One pool, its queue, and the memory that is in each slot. One run at a time has it.

    Compiled functions show no locals in a traceback, so an error keeps none of that memory alive.
    """

    cdef readonly list memories  # by slot. Only pool and constant slots are filled between runs
    cdef readonly object device, queue, device_arrays  # None without a device
    cdef readonly Mutex layer_lock  # likewise
    cdef readonly RunQueue run_queue
    cdef readonly dict backends  # by `on_device`; a plain dict, which is the quickest
    cdef readonly dict kernels  # by op: this pool's own kernel object
    cdef readonly list mapped  # the device memory that host layers have mapped
    cdef public int64_t bytes_copied  # in this run
    cdef object program, checks, imports, main_backend
    cdef public object tile  # of a stage, while its ops run
    cdef Runner runner  # of the run in progress
    cdef dict abandoned  # the main backend's queues that Ctrl-C left running
    cdef bint uses_arguments_directly
    cdef bint is_prepared  # false before the first run, and after one that failed
    cdef list per_run_slots  # all that are not fixed; they are emptied after each run
    cdef list state_slots, spare_slots, parameter_slots
    cdef set tiled_slots  # those that are only used tile by tile
    cdef dict staging  # by slot; made when its port first needs a copy
    cdef Request request  # of the run in progress
    cdef list spares  # the state's buffers that this run writes

    def __cinit__(self, program, backends, queue, dict fixed, imports, checks):
        """`fixed` has the memory of the pool's slots and the constants', by number."""
        self.program, self.backends, self.queue = program, dict(backends), queue
        self.imports, self.checks = imports, checks
        backend = backends.main
        self.device, self.main_backend = backends.device, backend
        self.layer_lock, self.abandoned = backend.layer_lock, backend.abandoned
        self.uses_arguments_directly = imports.enabled and not backend.protected
        self.run_queue = RunQueue() if queue is None else backend.run_queue(queue)
        if queue is not None:
            self.device_arrays = backend.array_maker(queue)
        slots = program.slots
        self.memories = [fixed.get(slot.number) for slot in slots.all]
        self.per_run_slots = [slot.number for slot in slots.all if slot.number not in fixed]
        self.state_slots = [slot.number for slot in slots.states]
        self.spare_slots = [slot.number for slot in slots.spares]
        self.parameter_slots = [slot.number for slot in slots.parameters.values()]
        self.tiled_slots = program.tiled_slots
        self.staging, self.kernels, self.mapped = {}, {}, []

    cdef int run(self, Request request) except -1:
        cdef Argument argument
        cdef bint idle = False  # the queue has finished; false after Ctrl-C
        cdef list releases = []
        cdef BoundSequence ops = request.shapes.bound.get(self)
        cdef bint is_checked = ops is None and self.checks.are_due(request.shapes.sizes)
        if self.abandoned or not self.is_prepared:
            self.prepare()
        if ops is None:
            ops = self.bind(request.shapes, is_checked)
        self.request, self.is_prepared = request, False
        try:
            try:
                self.start(ops)
            except Exception:
                self.wait()
                idle = True
                raise
            self.wait()
            idle = True
        finally:
            if not idle:
                self.abandon_queue()
            for slot in self.per_run_slots:
                self.memories[slot] = None
            self.end_imports(idle, releases)
        for argument in request.arguments:
            if argument.is_staged and argument.port.is_output:
                self.copy_out(argument)
        for await_release in releases:  # the caller may free its memory as soon as `run` returns
            await_release()
        if is_checked:
            self.checks.note_passed(request.shapes.sizes)
        if request.state is not None:
            self.advance_state()
        self.is_prepared = True
        return 0

    cdef BoundSequence bind(self, Shapes shapes, bint is_checked):
        """Bound ops are kept for later runs at these shapes, unless they have checks."""
        ops = self.program.ops_for(shapes.sizes)
        if is_checked:
            return BoundSequence(self.checks.wrap(ops), self, shapes.sizes)
        cdef BoundSequence sequence = BoundSequence(ops, self, shapes.sizes)
        if sequence.bound_ops:
            (<Bound>sequence.bound_ops[-1]).ends_run = True
        return shapes.bound.setdefault(self, sequence)

    cdef int start(self, BoundSequence ops) except -1:
        """Put the arguments in their slots, and run the ops. Kernels may still be queued."""
        cdef Argument argument
        cdef Request request = self.request
        cdef Py_ssize_t index
        for argument in request.arguments:
            if argument.result is None:  # an output that the caller did not give
                backend = self.backends[argument.port.on_device]
                argument.take(backend.new_output(argument.port.info))
                argument.is_made_by_runtime = True
            if not self.use_directly(argument):
                self.import_or_stage(argument)
        for index in range(len(self.parameter_slots)):
            self.memories[self.parameter_slots[index]] = parameter = request.parameters[index]
            if self.queue is not None and is_cl_array(parameter):
                self.device.await_parameter(self.queue, parameter)
        try:
            ops.run()
        finally:
            if self.mapped:
                self.unmap()
        request.results = {}  # made while the kernels run
        for argument in request.arguments:
            if argument.port.is_output:
                request.results[argument.port.name] = argument.result
        return 0

    cdef int place(self, Py_ssize_t slot, memory) except -1:
        if not cnp.PyArray_Check(memory) and (memory.queue is not self.queue or memory.is_mapped):
            memory.prepare(self.queue)
        self.memories[slot] = memory
        return 0

    # What ops call.

    cpdef int wait(self) except -1:
        """Wait for the queue."""
        self.run_queue.wait()
        if self.run_queue.kept:
            self.run_queue.kept = []
        return 0

    cpdef int unmap(self) except -1:
        """Give all that host layers have mapped back to the device, even if Ctrl-C strikes."""
        try:
            while self.mapped:
                memory = self.mapped.pop()
                memory.unmap(self.queue)
        except KeyboardInterrupt:
            self.mapped.append(memory)
            self.unmap()
            raise
        finally:
            self.mapped.clear()
        return 0

    def with_idle_contexts(self, Py_ssize_t count, function, /):
        """Call `function` with a list of this context and up to `count` whose pools are free."""
        cdef Borrowing borrowing = Borrowing.__new__(Borrowing)
        borrowing.runner, borrowing.owner, borrowing.contexts = self.runner, self, [self]
        borrowing.pools_left, borrowing.function = count, function
        borrow_next_pool(borrowing)

    def await_state(self):
        """Wait for the earlier runs on this run's state, and put its buffers in their slots."""
        cdef StateBuffers state = self.request.state
        state.mutex.wait(self.request.ticket, self.request.deadline, False)
        self.place_state(self.state_slots, state.current)

    def claim_spares(self):
        """Take buffers for the state's next values, which need not wait for earlier runs."""
        cdef StateBuffers state = self.request.state
        with cython.critical_section(state):
            self.spares = state.spares.pop() if state.spares else None
        if self.spares is None:
            self.spares = state.new_spares()
        self.place_state(self.spare_slots, self.spares)

    cdef int place_state(self, list slots, list memories) except -1:
        cdef Py_ssize_t index
        if self.abandoned:  # an interrupted run's kernels may still use these buffers
            self.main_backend.drain()
        for index in range(len(slots)):
            self.place(slots[index], memories[index])
        return 0

    # The steps of a run.

    cdef int prepare(self) except -1:
        """Make the fixed slots ready for this queue, whatever an earlier run left undone."""
        self.main_backend.drain()
        for slot, memory in enumerate(self.memories):
            if memory is not None:
                self.place(slot, memory)
        return 0

    cdef int abandon_queue(self) except -1:
        """Ctrl-C cannot stop kernels, so whoever needs their memory next must wait for them."""
        cdef Argument argument
        if self.queue is None:
            return 0
        cdef list kept = self.run_queue.kept
        if self.request is not None:
            # pyopencl's MemoryPool would hand a dropped Array's buffer to another queue at once.
            kept += [argument.adapter for argument in self.request.arguments if argument.in_opencl]
            kept += [each for each in self.request.parameters or () if is_cl_array(each)]
        self.abandoned[object()] = self.queue, kept
        self.run_queue.kept = []
        return 0

    cdef bint use_directly(self, Argument argument) except -1:
        """Use memory of the port's own side as it is, if layers can."""
        cdef Port port = argument.port
        if not self.uses_arguments_directly or (argument.overlaps and port.is_output):
            return False
        if port.on_device:
            if not (argument.in_opencl and argument.adapter.use_on(self.queue)):
                return False
            self.memories[port.slot] = self.run_queue.borrow(argument.adapter.array.base_data)
        elif argument.array is not None and cnp.PyArray_ISCARRAY_RO(argument.array):
            self.memories[port.slot] = argument.array
        else:
            return False
        return True

    cdef int import_or_stage(self, Argument argument) except -1:
        cdef Port port = argument.port
        found = None if argument.overlaps else port.imports.get(argument.make_key())
        if found is None or (port.resizable and found.nbytes < port.nbytes):
            found = self.imports.find(argument)
        if found is not None:
            argument.imported = found
            if found.needs_handover:
                argument.needs_end = True  # first, since Ctrl-C may strike just as `begin` returns
                found.begin(self.queue)
            return self.place(port.slot, found.memory)
        if port.slot in self.tiled_slots and argument.array is not None:
            # Stages copy it one tile at a time. An output that overlaps must wait for them all.
            must_wait = argument.overlaps and port.is_output
            if (port.on_device or self.imports.enabled) and not must_wait:
                self.memories[port.slot] = argument.array
                return 0
        argument.is_staged = True
        backend = self.backends[port.on_device]
        if port.slot not in self.staging:
            self.staging[port.slot] = backend.new_memory(port.largest)
        self.place(port.slot, self.staging[port.slot])
        if not port.is_output:
            backend.copy_in(argument, self.staging[port.slot], self.queue)
            self.bytes_copied += port.nbytes
        return 0

    cdef int copy_out(self, Argument argument) except -1:
        cdef Port port = argument.port
        try:
            self.backends[port.on_device].copy_out(self.staging[port.slot], argument, self.queue)
        except BaseException:
            self.abandon_queue()
            raise
        self.bytes_copied += port.nbytes
        return 0

    cdef int end_imports(self, bint idle, list releases) except -1:
        """Let go of all the caller's memory, even if Ctrl-C cuts one import's end short."""
        cdef Argument argument
        failure = None
        for argument in self.request.arguments:
            found, argument.imported = argument.imported, None
            if found is None:
                continue
            try:
                if argument.needs_end:
                    ending = self.queue, idle and failure is None, argument.port.is_output
                    try:
                        found.end(*ending)
                    except KeyboardInterrupt:
                        found.end(*ending)
                        raise
                if argument.port.imports.get(argument.make_key()) is not found:
                    releases.append(found.release_waiter())
            except BaseException as error:
                if not isinstance(failure, KeyboardInterrupt):
                    failure = error
        if failure is not None:
            raise failure
        return 0

    cdef int advance_state(self) except -1:
        cdef StateBuffers state = self.request.state
        cdef list buffers = state.current + (self.spares or [])
        cdef list rotated = [buffers[index] for index in self.program.slots.rotation]
        cdef Py_ssize_t count = len(state.current)
        PyErr_CheckSignals()  # or a Ctrl-C that has already come would be raised after the swap
        state.current = rotated[:count]
        if self.spares is not None:
            self.spares = rotated[count:]
        state.runs += 1
        return 0

    cdef int forget_run(self) except -1:
        if self.spares is not None:
            (<StateBuffers>self.request.state).spares.append(self.spares)
        self.request = self.spares = self.runner = None
        self.bytes_copied = 0
        return 0


@cython.final
cdef class Borrowing:
    """One call of `with_idle_contexts`."""

    cdef Runner runner
    cdef Context owner
    cdef list contexts  # the owner, and those borrowed so far
    cdef Py_ssize_t pools_left  # that it may still take
    cdef object function


cdef int borrow_next_pool(Borrowing borrowing) except -1:
    """Take one more pool, or else call the function. The calls nest, so Ctrl-C can lose no pool."""
    cdef Py_ssize_t before = borrowing.pools_left
    if before > 0:
        try:
            borrowing.runner.lend(use_borrowed_pool, borrowing, 0)
        except (PoolTimeoutError, StateError):  # no pool is free, unless `function` raised this
            if borrowing.pools_left < before:
                raise
    if borrowing.pools_left == before:
        borrowing.function(borrowing.contexts)
    return 0


def use_borrowed_pool(PlannedPool pool not None, Borrowing borrowing not None, /):
    cdef bint idle = False
    borrowing.pools_left -= 1
    cdef Context context = context_in(borrowing.runner, pool)
    borrowing.contexts.append(context)
    if context.abandoned or not context.is_prepared:
        context.prepare()
    context.is_prepared = False
    try:
        try:
            borrow_next_pool(borrowing)
        except Exception:
            context.wait()
            idle = True
            raise
        idle = context.is_prepared = True  # each tile has waited for its queue
    finally:
        if not idle:
            context.abandon_queue()
        for slot in context.per_run_slots:
            context.memories[slot] = None
        borrowing.owner.bytes_copied += context.bytes_copied
        context.bytes_copied = 0
