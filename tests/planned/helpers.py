import contextlib

import numpy as np

import armalloc as am
from tests.support import user_event


def new_manager(kind=am.OffsetLifetimeManager, **options):
    return am.MemoryManagerOnDemand(kind(), am.PoolManager(), **options)


def populated(allocator=None, num_pools=1, size=256, **options):
    """A manager, a group on it, and the group's one tensor."""
    manager = new_manager(**options)
    group = am.MemoryGroup(manager)
    tensor = group.tensor(size, np.uint8, name="only")
    manager.populate(allocator or am.HostAllocator(), num_pools)
    return manager, group, tensor


def address(array):
    return array.__array_interface__["data"][0]


def write(tensor, value):
    with tensor.mapped("w") as array:
        array[...] = value


def read(tensor):
    with tensor.mapped("r") as array:
        return array.copy()


class Counting(am.IAllocator):
    """Defines only what a user must. It raises `failure` at call number `fail_at`."""

    def __init__(self, fail_at=None, failure=MemoryError):
        self.live = {}
        self.calls = 0
        self.fail_at, self.failure = fail_at, failure

    def allocate(self, size, alignment=0):
        self.calls += 1
        if self.calls == self.fail_at:
            raise self.failure("injected")
        memory = np.empty(size + alignment, np.uint8)
        start = address(memory) + -address(memory) % alignment
        self.live[start] = memory
        return start

    def free(self, handle):
        del self.live[handle]


@contextlib.contextmanager
def blocked(queue):
    """Hold `queue` back until the block ends."""
    import pyopencl as cl

    gate = user_event(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
