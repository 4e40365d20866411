# cython: binding=False, always_allow_keywords=False
# cython: embedsignature=True, embedsignature.format=clinic
"""Memory groups. Their methods are plain C methods, which Python calls fastest."""

cimport cython

from armalloc._pool cimport PoolManager
from armalloc._planned.pool_hold cimport PoolHold, acquire_quickly, release_quickly
from armalloc._planned.tensor cimport Tensor, tensor_in

from armalloc._checks import checked_alignment, checked_instance
from armalloc._planned.lifetimes import Life, Lifetimes, trace_of
from armalloc._planned.manager import MemoryManagerOnDemand
from armalloc._tensor_info import TensorInfo
from armalloc.errors import StateError
from armalloc.planning import Trace


cdef class MemoryGroup:
    """MemoryGroup(manager=None, queue=None)\n--\n
    Tensors whose lifetimes are planned together, and that take a pool together.

    Begin each life with `tensor`, and end it with `end`. Then populate the `manager`, and use the
    tensors inside `with group:`, in the order that you declared. They keep no contents from one
    block to the next. Without a manager, each tensor takes memory of its own.

    `queue` is the in-order OpenCL queue that uses them, by default the allocator's. For another
    thread, make a `clone`, and reach its tensors as `clone[tensor]`.
    """

    cdef PoolHold hold  # set once, by __init__
    cdef dict members  # by index in the lifetimes. A clone makes its own when they are asked for
    cdef object __weakref__

    def __cinit__(self):
        self.members = {}

    def __init__(self, manager=None, queue=None):
        cdef PoolHold hold
        if manager is None:
            hold = PoolHold(None, Lifetimes(), PoolManager(), queue, False)
        else:
            checked_instance(manager, MemoryManagerOnDemand, "manager")
            lifetime_manager = manager.lifetime_manager
            lifetimes = lifetime_manager._new_lifetimes()
            hold = PoolHold(lifetime_manager, lifetimes, manager.pool_manager, queue, manager.debug)
        with cython.critical_section(self):
            if self.hold is not None:
                raise StateError("a group cannot be initialised again; make a new MemoryGroup")
            self.hold = hold

    @classmethod
    def from_trace(cls, manager, trace, queue=None):
        """Make a group with one uint8 tensor for each buffer of `trace`."""
        checked_instance(manager, MemoryManagerOnDemand, "manager")
        checked_instance(trace, Trace, "trace")
        columns = (trace.size, trace.alignment, trace.lower, trace.upper, trace.fixed)
        lives = [
            Life(
                TensorInfo(size, "uint8"),
                checked_alignment(alignment, f"the alignment of buffer {name!r}"),
                name,
                *when_and_where,
            )
            for name, size, alignment, *when_and_where in zip(
                trace.ids, *[column.tolist() for column in columns]
            )
        ]
        group = cls(manager, queue)
        group._hold.require_recording("add a group's tensors")
        group._hold.lifetimes.fill(lives)
        return group

    @property
    def tensors(self):
        """The group's tensors, in the order their lives began."""
        return [self.member(index) for index in range(len(self._hold.lifetimes.lives))]

    @property
    def trace(self):
        """The recorded lifetimes, as a `Trace`."""
        return trace_of(self._hold.lifetimes.snapshot()[1])

    def tensor(self, shape, dtype, alignment=0, name=None):
        """Make a `Tensor`, and begin its life. Unless it is ended, it lives to the end."""
        tensor = Tensor(shape, dtype, alignment, name=name)
        self.manage(tensor)
        if self._hold.lifetime_manager is None:
            tensor.allocate()
        return tensor

    @cython.always_allow_keywords(True)
    def manage(self, tensor):
        """Begin the life of a `Tensor` that has no memory and no group yet."""
        cdef Tensor managed = checked_instance(tensor, Tensor, "tensor")
        cdef PoolHold hold = self.current_hold()
        if hold.lifetime_manager is None:
            return
        managed._joining = hold
        try:
            hold.lifetime_manager.start_lifetime(managed)
        finally:
            managed._joining = None
            if managed.current_hold() is hold:
                self.members[managed.index] = managed

    @cython.always_allow_keywords(True)
    def end(self, tensor):
        """End a tensor's life. Tensors made from now on may take its memory."""
        if self._hold.lifetime_manager is not None:
            self._hold.lifetime_manager.end_lifetime(self[tensor])

    def clone(self, queue=None):
        """Make a group with the same plan and tensors of its own, for another thread."""
        cdef MemoryGroup twin = MemoryGroup.__new__(MemoryGroup)
        twin.hold = self._hold.sibling(queue)
        return twin

    def __getitem__(self, tensor):
        """This group's counterpart of a tensor of the group that it was cloned from."""
        cdef Tensor original = checked_instance(tensor, Tensor, "tensor")
        cdef PoolHold hold = original.current_hold()
        if hold is None or hold.lifetimes is not self.current_hold().lifetimes:
            raise StateError(f"{tensor!r} belongs neither to this group nor to a clone of it")
        return self.member(original.index)

    def acquire(self, timeout=None):
        """Take a pool, and so give the tensors memory. Any thread may release it.

        Raises `PoolTimeoutError` if none comes free in `timeout` seconds.
        """
        if timeout is not None or not self.acquired_quickly(False):
            self.current_hold().acquire_slowly(timeout, False)

    def release(self):
        """Give the pool back. Arrays of the tensors become unusable, so copy what you need first.

        Does nothing if the group is not acquired.
        """
        if not self.released_quickly():
            self.current_hold().release_slowly()

    def __enter__(self):
        if type(self) is not MemoryGroup:  # a subclass may override `acquire` and `release`
            self.current_hold().refuse_endless_wait()
            self.acquire()
            self.current_hold().mark_as_block()
        elif not self.acquired_quickly(True):
            self.current_hold().acquire_slowly(None, True)
        return self

    def __exit__(self, _kind, _error, _traceback, /):
        if type(self) is not MemoryGroup:
            self.release()
        elif not self.released_quickly():
            self.current_hold().release_slowly()

    @property
    def _hold(self):
        return self.current_hold()

    def _restart(self, lifetimes, /):
        """Let all tensors go, record anew in `lifetimes`, and return the old one."""
        cdef Tensor tensor
        old = self._hold.restart(lifetimes)
        for tensor in list(self.members.values()):
            with cython.critical_section(tensor):
                tensor.hold = None
        self.members.clear()
        return old

    # The hold and its manager never change, so the casts pass them without counting references.
    @cython.final
    cdef inline bint acquired_quickly(self, bint as_block) noexcept:
        cdef void* hold = <void*>self.hold
        if hold == <void*>None:
            return False
        cdef void* pools = <void*>(<PoolHold>hold).pools
        return acquire_quickly(<PoolHold>hold, <PoolManager>pools, as_block)

    @cython.final
    cdef inline bint released_quickly(self) noexcept:
        cdef void* hold = <void*>self.hold
        if hold == <void*>None:
            return False
        cdef void* pools = <void*>(<PoolHold>hold).pools
        return release_quickly(<PoolHold>hold, <PoolManager>pools)

    @cython.final
    cdef PoolHold current_hold(self):
        if self.hold is None:
            raise StateError(f"{type(self).__name__}.__init__ must call MemoryGroup.__init__")
        return self.hold

    @cython.final
    cdef Tensor member(self, index):
        tensor = self.members.get(index)
        if tensor is None:
            tensor = self.members.setdefault(index, tensor_in(self.current_hold(), index))
        return tensor
