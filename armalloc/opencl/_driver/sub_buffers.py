"""Creates sub-buffers, and lets them die only in a way that the driver survives.

NVIDIA's driver (seen in 580) crashes when overlapping sub-buffers that have been used are destroyed
in any order but youngest first, or while a command on one of them is pending. So there, none goes
before its factory has and the queues have caught up. Each then keeps the one before it, until the
driver reports it destroyed. A new factory carries on a chain that is still waiting to go, and waits
for one that has begun to go.
"""

import threading
from collections.abc import Callable, Iterable

import pyopencl as cl

from armalloc._native.finalizer import finalizer
from armalloc.memory._host_bytes import Lease
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver.deferred_release import (
    DeferredRelease,
    are_idle,
    by_handle,
    keep_until_idle,
    reap,
)
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.interception import Tracker, track
from armalloc.opencl._driver.quirks import tracks_overlaps

# These are by the parent's handle, and only for drivers that need chains.
_shared: "WeakValues[int, SubBufferFactory]" = WeakValues()
_chains: "WeakValues[int, _Chain]" = WeakValues()
_remains: "WeakValues[int, _Remains]" = WeakValues()
_linked_before: set[int] = set()  # the handles of callers' sub-buffers, until they are destroyed


class _Remains:
    """Outlives a chain until the driver has destroyed its sub-buffers."""

    # The release of the last to go. A caller's sub-buffer may stay for long and keeps those before
    # it, so only later ones count.
    last: DeferredRelease | None = None


class _Chain:
    """The sub-buffers of one parent that are kept. A link keeps the one before it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # guards the five fields below
        self.windows: dict[tuple[int, ...], cl.Buffer] = {}
        self.links: set[int] = set()  # by handle
        self._older: list[cl.Buffer] = []  # a caller's, from before it. The first link keeps them.
        self._youngest: object = self._older
        self._remains: _Remains | None = None
        self.awaited: list[cl.CommandQueue] = []  # since its last factory died
        self.may_die_busy = False

    def follow(self, remains: _Remains) -> None:
        """Wait for what is left of the parent's previous chain, since its sub-buffers are older."""
        with self.lock:
            if self._remains is None:
                if remains.last is not None:
                    remains.last.wait()
                remains.last, self._remains = None, remains

    def link(self, part: cl.Buffer, is_callers: bool = False) -> None:
        remains = self._remains
        assert remains is not None
        remains.last = None if is_callers else remains.last or DeferredRelease(part, remains)
        DeferredRelease(part, self._youngest)
        self._youngest = part
        self.links.add(part.int_ptr)

    def adopt(self, part: cl.Buffer) -> None:
        """A caller's sub-buffer is linked once, or it would keep the links of every chain."""
        reap()  # the handle may be one that was just destroyed
        if part.int_ptr in _linked_before:
            self._older.append(part)
            self.links.add(part.int_ptr)
        else:
            DeferredRelease(part, Lease(_linked_before.discard, part.int_ptr))
            _linked_before.add(part.int_ptr)
            self.link(part, is_callers=True)


def _let_go_if_idle(parent: cl.Buffer) -> None:
    """Else factories that follow one another closely would lengthen one chain for ever."""
    queues = getattr(_chains.get(parent.int_ptr), "awaited", None)
    if queues and are_idle(by_handle(queues)):
        reap()


class SubBufferFactory:
    _chained = False

    @staticmethod
    def of(parent: cl.Buffer, queues: Iterable[cl.CommandQueue]) -> "SubBufferFactory":
        if tracks_overlaps(parent.context):
            key = parent.int_ptr
            factory = _shared.get(key) or _shared.setdefault(key, ChainedFactory(parent))
        else:
            factory = SubBufferFactory(parent)
        for queue in queues:
            factory.tracker.add(queue)
        return factory

    def __init__(self, parent: cl.Buffer) -> None:
        self.parent = parent
        self.tracker = track(parent)
        self._chain = _Chain()

    @property
    def chain_length(self) -> int:
        return len(self._chain.links)

    def expect_busy_death(self) -> None:
        """Make even a lone sub-buffer wait for the queues, since a later one may overlap it."""
        self._chain.may_die_busy = True

    def create(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        """A new sub-buffer. Drop it and never release it, and let it refer to nothing."""
        with self._chain.lock:
            part = self.parent.get_sub_region(origin, size, flags)
            if self._chained:
                self._chain.link(part)
            return part

    def adopt(self, part: cl.MemoryObjectHolder, origin: int, size: int) -> None:
        """Make a caller's sub-buffer outlive the window that is about to be made within it."""
        chain = self._chain
        with chain.lock:
            is_new = part.int_ptr not in chain.links and (origin, size, 0) not in chain.windows
            if self._chained and is_new:
                chain.adopt(wrap_buffer(part.int_ptr))

    def create_or_share(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        """As `create`, but equal requests may share a sub-buffer, rather than lengthen a chain."""
        return (self._create_once if self._chained else self.create)(origin, size, flags)

    def window(self, origin: int, size: int) -> cl.Buffer:
        """A handle of the caller's own, to a sub-buffer that equal windows share."""
        return wrap_buffer(self._create_once(origin, size, 0).int_ptr)

    def _create_once(self, *window: int) -> cl.Buffer:
        chain = self._chain
        with chain.lock:
            if window not in chain.windows:
                chain.windows[window] = self.create(*window)
            return chain.windows[window]


class ChainedFactory(SubBufferFactory):
    """Only this kind ends in a finalizer, so a pool can drop the others inside an allocator."""

    _chained = True

    def __init__(self, parent: cl.Buffer) -> None:
        super().__init__(parent)
        _let_go_if_idle(parent)
        self._chain = _chains.setdefault(parent.int_ptr, self._chain)
        self._chain.follow(_remains.setdefault(parent.int_ptr, _Remains()))
        self._keeper = _ChainKeeper(parent, self.tracker, self._chain)


class _ChainKeeper:
    """Keeps a chain after its factory's death, until the queues have caught up.

    This cannot be the factory's own finalizer: while that ran, `_shared` would still hand it out.
    """

    def __init__(self, parent: cl.Buffer, tracker: Tracker, chain: _Chain) -> None:
        self._parent, self._tracker, self._chain = parent, tracker, chain

    @finalizer
    def __del__(self, retire: Callable[..., None] = keep_until_idle) -> None:  # globals go at exit
        if not hasattr(self, "_chain"):  # Ctrl-C cut `__init__` short, or this is a repeat
            return
        if len(self._chain.links) > (0 if self._chain.may_die_busy else 1):
            queues = self._tracker.queues()  # first: Ctrl-C can strike after any call
            self._chain.awaited, last = queues, [self._chain]
            del self._chain
            retire(queues, last)
