"""Finds out whether a driver's commands pass through intercept/, and does without it if not."""

import functools
import logging
from typing import Protocol

import pyopencl as cl

from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver import tracking
from armalloc.opencl._driver.device import READ_WRITE, Device, new_queue, own_handle, wait_on
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.status import driver_resources

MAX_NAMED_QUEUES = 64  # of one context, which keeps them alive


class Tracker(Protocol):
    """The queues that may be using a buffer. `tracking.Tracker` describes the methods."""

    def add(self, queue: cl.CommandQueue) -> None: ...
    def set_home(self, queue: cl.CommandQueue, may_replace: bool = True) -> None: ...
    def queues(self) -> list[cl.CommandQueue]: ...
    def take_recent(self, part: cl.MemoryObjectHolder) -> list[cl.CommandQueue]: ...


class _Context:
    """What the trackers of one context share.

    Without interception it is itself the tracker of every buffer, and has each queue that armalloc
    was given.
    """

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self.quirks = tracking.quirks_of(context) if is_intercepted(context) else None
        self._named: dict[int, cl.CommandQueue] = {}

    def add(self, queue: cl.CommandQueue) -> None:
        if queue.int_ptr not in self._named:
            self._named[queue.int_ptr] = own_handle(queue)
            for oldest in self.queues()[:-MAX_NAMED_QUEUES]:
                wait_on(queue, oldest)
                self._named.pop(oldest.int_ptr, None)

    def set_home(self, queue: cl.CommandQueue, may_replace: bool = True) -> None:
        warn_once(queue.device, "enqueue the work of a group or a network only on its own queue")
        self.add(queue)

    def queues(self) -> list[cl.CommandQueue]:
        return list(self._named.copy().values())

    def take_recent(self, part: cl.MemoryObjectHolder) -> list[cl.CommandQueue]:
        return []


_contexts: "WeakValues[int, _Context]" = WeakValues()


def _shared(context: cl.Context) -> _Context:
    key = context.int_ptr
    return _contexts.get(key) or _contexts.setdefault(key, _Context(context))


def track(buffer: cl.MemoryObjectHolder) -> Tracker:
    """Call it before any sub-buffer is made of `buffer`."""
    shared = _shared(buffer.context)
    return shared if shared.quirks is None else tracking.Tracker(buffer, shared.quirks, shared)


def is_intercepted(context: cl.Context) -> bool:
    return found(context.devices[0], "interception", lambda: _probe(context))


@functools.cache
def warn_once(device: cl.Device, advice: str) -> None:
    logging.getLogger("armalloc").warning(
        "armalloc cannot see which queues use its buffers on %s: %s", device.name, advice
    )


def _probe(context: cl.Context) -> bool:
    """Whether a fill and a kernel on a sub-buffer, each on a new queue, are both recorded."""
    if not tracking.patch_driver(context):
        return False
    with driver_resources("resources to probe its dispatch table"):
        filling, launching = (new_queue(context, context.devices[0]) for _ in range(2))
        device = Device.of(launching)
        region = cl.Buffer(context, READ_WRITE, 256)
        tracker = tracking.Tracker(region, 0, context)
        part = region.get_sub_region(0, 128)
        cl.enqueue_fill_buffer(filling, part, b"0", 0, part.size)
        filling.finish()
        device.copy_by_kernel(launching, (part, 0), (part, 64), 64)
        launching.finish()
    return tracker.take_recent(part) == [filling, launching]
