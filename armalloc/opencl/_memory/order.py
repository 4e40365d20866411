"""Orders the queues that use one pool after one another."""

from typing import Any

import pyopencl as cl

from armalloc._checks import checked_instance
from armalloc.errors import StateError
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver.device import is_out_of_order, own_handle, wait_on
from armalloc.opencl._driver.interception import Tracker

_orders: "WeakValues[int, ClQueueOrder]" = WeakValues()


def follow_pools(queue: cl.CommandQueue) -> None:
    """Make an allocator's queue wait for the last users of its pools."""
    for order in _orders.values():
        if order._default == queue and (last := order._last) and last != queue:
            wait_on(queue, last)


class ClQueueOrder:
    """Remembers a pool's last queue. Only the pool's holder calls it, so it needs no lock."""

    def __init__(self, default: cl.CommandQueue) -> None:
        self._default = default
        self._last: cl.CommandQueue | None = None
        self._trackers: list[tuple[Tracker, bool]] = []
        _orders.setdefault(id(self), self)

    def cover(self, storages: list[Any]) -> None:
        self._trackers = [(storage.tracker, storage.shares_buffer) for storage in storages]
        for storage in storages:
            storage.is_planned = True

    def switch(self, queue: cl.CommandQueue | None) -> cl.CommandQueue:
        queue = self._default if queue is None else queue
        checked_instance(queue, cl.CommandQueue, "a group's queue")
        if self._last is not None and queue == self._last:
            return self._last
        if queue.context != self._default.context:
            raise StateError("the group's queue and the pool's allocator have different contexts")
        if is_out_of_order(queue):
            raise StateError(
                "planned pools reuse memory in program order, which an out-of-order queue ignores; "
                "give the group an in-order queue, or use armalloc.opencl.Pool"
            )
        if self._last is not None:
            wait_on(queue, self._last)
        for tracker, is_shared in self._trackers:
            # Another pool in the same buffer relies on the home queue that the buffer has.
            tracker.set_home(queue, may_replace=not is_shared)
        self._last = own_handle(queue)
        return self._last
