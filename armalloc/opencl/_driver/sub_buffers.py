"""Cuts sub-buffers, and lets them die only in a way that the driver survives.

NVIDIA's driver (seen in 580) crashes when overlapping sub-buffers that have been used are destroyed
in any order but youngest first, or while a command on one of them is pending. So there, none goes
before its cutter has and the queues have caught up. Each then keeps the one before it, until the
driver reports it destroyed.

PoCL before 7 crashes in rectangular and image copies of any sub-buffer. So there, a whole buffer
over the same host memory stands in for each.
"""

import threading
from collections.abc import Callable, Iterable
from functools import cached_property

import pyopencl as cl

from armalloc._native.finalizer import finalizer
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver.deferred_release import Keeper, keep_until_idle, note_queue
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.host_aliases import HostAliases, aliases_of
from armalloc.opencl._driver.quirks import crashes_in_rect_copies, tracks_overlaps

_shared: "WeakValues[int, Cutter]" = WeakValues()


class Cutter:
    chain_length = 0  # also for `__del__`, where Ctrl-C cut `__init__` short

    @staticmethod
    def of(parent: cl.Buffer, queues: Iterable[cl.CommandQueue]) -> "Cutter":
        context = parent.context
        cutter = Cutter(parent, tracks_overlaps(context), crashes_in_rect_copies(context))
        if cutter._chained:
            cutter = _shared.setdefault(parent.int_ptr, cutter)
        for queue in queues:
            cutter.use_on(queue, queue.int_ptr)
        return cutter

    def __init__(self, parent: cl.Buffer, chained: bool, aliased: bool = False) -> None:
        self.parent = parent
        self._chained = chained
        self._aliased = aliased
        self.queues: dict[int, cl.CommandQueue] = {}  # on which its sub-buffers may be used
        self._lock = threading.RLock()  # guards the three fields below
        self.chain_length = 0
        self._youngest: cl.Buffer | None = None
        self._windows: dict[tuple[int, ...], cl.Buffer] = {}

    @finalizer
    def __del__(self, retire: Callable[..., None] = keep_until_idle) -> None:  # globals go at exit
        if self.chain_length > 1:
            self._windows.clear()
            queues = list(self.queues.values())  # first: Ctrl-C can strike after any call
            last, self._youngest = [self._youngest], None
            retire(queues, last)

    def use_on(self, queue: cl.CommandQueue, role: int) -> None:
        """Learn of a queue. It must wait for the one that had the same `role` before it."""
        self.queues[role] = queue
        note_queue(self.parent, queue)

    def cut(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        """A new sub-buffer. Drop it and never release it, and let it refer to nothing."""
        with self._lock:
            part = (self._aliases or self.parent).get_sub_region(origin, size, flags)
            if self._chained:
                if self._youngest is not None:
                    Keeper(part, self._youngest)
                self._youngest = part
                self.chain_length += 1
            return part

    def cut_sparingly(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        """As `cut`, but equal requests may share a sub-buffer, rather than lengthen a chain."""
        return (self._cut_once if self._chained else self.cut)(origin, size, flags)

    def window(self, origin: int, size: int) -> cl.Buffer:
        """A handle of the caller's own, to a sub-buffer that equal windows share."""
        return self.new_handle(self._cut_once(origin, size, 0), origin)

    def new_handle(self, part: cl.Buffer, origin: int) -> cl.Buffer:
        """A handle of the caller's own to `part`, which was cut at `origin`."""
        handle = wrap_buffer(part.int_ptr)
        if self._aliases:
            self._aliases.pose_as_part(handle, origin)
        return handle

    @cached_property
    def _aliases(self) -> HostAliases | None:
        return aliases_of(self.parent) if self._aliased else None

    def _cut_once(self, *window: int) -> cl.Buffer:
        with self._lock:
            if window not in self._windows:
                self._windows[window] = self.cut(*window)
            return self._windows[window]
