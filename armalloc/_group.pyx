# cython: binding=False, always_allow_keywords=False
# cython: embedsignature=True, embedsignature.format=clinic
"""Memory groups. Their methods are plain C methods, which Python calls fastest."""

cimport cython

from armalloc._layout cimport Layout
from armalloc._pool cimport PoolManager
from armalloc._seat cimport Seat, acquire_quickly, release_quickly
from armalloc._tensor cimport Tensor, tensor_in

from armalloc._checks import checked_alignment, checked_instance
from armalloc._layout import Life, trace_of
from armalloc._manager import MemoryManagerOnDemand
from armalloc._tensor_info import TensorInfo
from armalloc.errors import StateError
from armalloc.planning import Trace


cdef class MemoryGroup:
    """Tensors whose lifetimes are planned together, and that take a pool together.

    Without a manager, each tensor takes memory of its own.
    """

    cdef Seat seat  # set once, by __init__
    cdef dict members  # by index in the layout. A clone makes its own when they are asked for
    cdef object __weakref__

    def __cinit__(self):
        self.members = {}

    def __init__(self, manager=None, queue=None):
        cdef Seat seat
        if manager is None:
            seat = Seat(None, Layout(), PoolManager(), queue, False)
        else:
            lifetimes = checked_instance(manager, MemoryManagerOnDemand, "manager").lifetime_manager
            layout = lifetimes._new_layout()
            seat = Seat(lifetimes, layout, manager.pool_manager, queue, manager.debug)
        with cython.critical_section(self):
            if self.seat is not None:
                raise StateError("a group cannot be initialised again; make a new MemoryGroup")
            self.seat = seat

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
        group._seat.require_recording("add a group's tensors")
        group._seat.layout.fill(lives)
        return group

    @property
    def tensors(self):
        """The group's tensors, in the order their lives began."""
        return [self.member(index) for index in range(len(self._seat.layout.lives))]

    @property
    def trace(self):
        """The recorded lifetimes."""
        return trace_of(self._seat.layout.snapshot()[1])

    def tensor(self, shape, dtype, alignment=0, name=None):
        """Make a tensor, and begin its life."""
        tensor = Tensor(shape, dtype, alignment, name=name)
        self.manage(tensor)
        if self._seat.lifetimes is None:
            tensor.allocate()
        return tensor

    @cython.always_allow_keywords(True)
    def manage(self, tensor):
        """Begin a tensor's life."""
        cdef Tensor managed = checked_instance(tensor, Tensor, "tensor")
        if self._seat.lifetimes is not None:
            self._seat.lifetimes._start(managed, self._seat)
            self.members[managed.index] = managed

    @cython.always_allow_keywords(True)
    def end(self, tensor):
        """End a tensor's life. Tensors made from now on may take its memory."""
        if self._seat.lifetimes is not None:
            self._seat.lifetimes.end_lifetime(self[tensor])

    def clone(self, queue=None):
        """Make a group with the same plan and tensors of its own, for another thread."""
        cdef MemoryGroup twin = MemoryGroup.__new__(MemoryGroup)
        twin.seat = self._seat.sibling(queue)
        return twin

    def __getitem__(self, tensor):
        """This group's counterpart of a tensor of the group that it was cloned from."""
        cdef Tensor original = checked_instance(tensor, Tensor, "tensor")
        cdef Seat seat = original.current_seat()
        if seat is None or seat.layout is not self.current_seat().layout:
            raise StateError(f"{tensor!r} belongs neither to this group nor to a clone of it")
        return self.member(original.index)

    def acquire(self, timeout=None):
        """Take a pool, waiting at most `timeout` seconds for one. Any thread may release it."""
        if timeout is not None or not self.acquired_quickly(False):
            self.current_seat().acquire_slowly(timeout, False)

    def release(self):
        """Give the pool back. Does nothing if the group is not acquired."""
        if not self.released_quickly():
            self.current_seat().release_slowly()

    def __enter__(self):
        if not self.acquired_quickly(True):
            self.current_seat().acquire_slowly(None, True)
        return self

    def __exit__(self, _kind, _error, _traceback, /):
        if not self.released_quickly():
            self.current_seat().release_slowly()

    @property
    def _seat(self):
        return self.current_seat()

    def _restart(self, Layout layout not None, /):
        """Let all tensors go, record anew in `layout`, and return the old one."""
        cdef Tensor tensor
        old = self._seat.restart(layout)
        for tensor in list(self.members.values()):
            with cython.critical_section(tensor):
                tensor.seat = None
        self.members.clear()
        return old

    # The seat and its manager never change, so the casts pass them without counting references.
    @cython.final
    cdef inline bint acquired_quickly(self, bint as_block) noexcept:
        cdef void* seat = <void*>self.seat
        if seat == <void*>None:
            return False
        cdef void* pools = <void*>(<Seat>seat).pools
        return acquire_quickly(<Seat>seat, <PoolManager>pools, as_block)

    @cython.final
    cdef inline bint released_quickly(self) noexcept:
        cdef void* seat = <void*>self.seat
        if seat == <void*>None:
            return False
        cdef void* pools = <void*>(<Seat>seat).pools
        return release_quickly(<Seat>seat, <PoolManager>pools)

    @cython.final
    cdef Seat current_seat(self):
        if self.seat is None:
            raise StateError(f"{type(self).__name__}.__init__ must call MemoryGroup.__init__")
        return self.seat

    @cython.final
    cdef Tensor member(self, index):
        tensor = self.members.get(index)
        if tensor is None:
            tensor = self.members.setdefault(index, tensor_in(self.current_seat(), index))
        return tensor
