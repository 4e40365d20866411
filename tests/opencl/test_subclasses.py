"""Subclasses of ClAllocator, whose `free` may do anything that a user's own allocator does."""

import pytest

import armalloc as am
from tests.planned.helpers import blocked, populated, read, write
from tests.support import eventually

cl = pytest.importorskip("pyopencl")
from armalloc.opencl import ClAllocator  # noqa: E402
from armalloc.opencl._driver import deferred_release  # noqa: E402


class Caching(ClAllocator):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.spare = []

    def allocate(self, size, alignment=0):
        return self.spare.pop() if self.spare else super().allocate(size, alignment)

    def free(self, handle):
        self.spare.append(handle)


class Own(ClAllocator):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.spare, self.buffers = [], []

    def allocate(self, size, alignment=0):
        self.buffers.append(cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size))
        return self.buffers[-1].int_ptr

    def free(self, handle):
        self.spare.append(handle)


@pytest.mark.parametrize("placement", ["host", "device"])
def test_a_handle_stays_valid_until_the_base_class_frees_it(queue, placement, monkeypatch):
    monkeypatch.setattr(deferred_release, "IDLE_SECONDS", 20)  # a busy machine is no busy queue
    allocator, seen = Caching(queue, placement), set()
    for turn in range(3):
        region, tensor = allocator.make_region(4096), am.Tensor(4096, "uint8")
        seen.add((region.buffer.int_ptr, region.zero_copy))
        tensor.import_memory(region)
        assert not turn or (read(tensor) == turn).all()
        write(tensor, turn + 1)
        del region, tensor
        assert len(allocator.spare) == 1
    assert len(seen) == 1
    ClAllocator.free(allocator, *allocator.spare)


def by_allocator(kind, own, other):
    return (allocator := kind(other)), allocator.make_region(4096)


def by_map(kind, own, other):
    region = (allocator := kind(own)).make_region(4096)
    region.map(other)
    region.unmap(other)
    return allocator, region


def by_group(kind, own, other):
    manager, group, _ = populated(allocator := kind(own))
    with group.clone(other):
        return allocator, manager


def by_import(kind, own, other):
    region = (allocator := kind(own)).make_region(4096)
    tensor = am.Tensor(100, "uint8", allocator=ClAllocator(other))
    tensor.import_memory(region.buffer)
    return allocator, tensor


@pytest.mark.parametrize("kind", [Caching, Own])
@pytest.mark.parametrize("meet", [by_allocator, by_map, by_group, by_import])
def test_free_waits_for_each_known_queue(context, kind, meet):
    other = cl.CommandQueue(context)
    allocator, holder = meet(kind, cl.CommandQueue(context), other)
    with blocked(other):
        del holder
        assert not allocator.spare
    assert eventually(lambda: len(allocator.spare) == 1)
    if kind is Caching:
        ClAllocator.free(allocator, *allocator.spare)
