"""One way to drive either pool: blocks that know where they lie, and carry a mark."""

import ctypes
from itertools import pairwise

import numpy as np

import armalloc.numpy

KIB, MIB = 1 << 10, 1 << 20
MARK_BYTES = 256  # at each end of a block


class HostBlocks:
    slack = 4 * MIB  # that a pool may hold beyond what it needs, since pages move 2 MiB at a time

    def make_pool(self, **options):
        return armalloc.numpy.Pool(**options)

    def allocate(self, pool, size):
        with pool:
            return np.empty(size, np.uint8)

    def span(self, block):
        return 0, block.ctypes.data, block.size

    def mark(self, block, value):
        data = memoryview(block)  # unlike NumPy's own calls, this allocates no array
        data[:MARK_BYTES] = data[-MARK_BYTES:] = bytes([value]) * min(block.size, MARK_BYTES)

    def marks(self, block):
        data = memoryview(block)
        return set(data[:MARK_BYTES]) | set(data[-MARK_BYTES:])

    def stale_view(self, block):
        """The same memory, unknown to the pool."""
        return np.frombuffer((ctypes.c_char * block.size).from_address(block.ctypes.data), np.uint8)

    def overrun(self, block):
        ctypes.memset(block.ctypes.data + block.size, 0, 1)

    def finish(self):
        pass


class DeviceBlocks:
    slack = 0

    def __init__(self, *queues):
        import pyopencl

        self.cl, self.queues, self.queue = pyopencl, queues, queues[0]

    def make_pool(self, **options):
        import armalloc.opencl

        return armalloc.opencl.Pool(self.queue, self.queues, **options)

    def allocate(self, pool, size):
        return pool(size)

    def span(self, block):
        return block.associated_memobject.int_ptr, block.offset, block.size

    def ends(self, block):
        count = min(block.size, MARK_BYTES)
        return [(0, count), (block.size - count, count)]

    def mark(self, block, value):
        for start, count in self.ends(block):
            self.cl.enqueue_copy(self.queue, block, bytes([value]) * count, dst_offset=start)

    def marks(self, block):
        found = set()
        for start, count in self.ends(block):
            data = bytearray(count)
            self.cl.enqueue_copy(self.queue, data, block, src_offset=start)
            found.update(data)
        return found

    def stale_view(self, block):
        from armalloc.opencl._driver.sub_buffers import SubBufferFactory

        return SubBufferFactory.of(block.associated_memobject, self.queues).window(
            block.offset, block.size
        )

    def overrun(self, block):
        end = block.offset + block.size
        self.cl.enqueue_copy(self.queue, block.associated_memobject, b"\0", dst_offset=end)

    def finish(self):
        for queue in self.queues:
            queue.finish()


def assert_disjoint(spans):
    for (region, start, size), (next_region, next_start, _) in pairwise(sorted(spans)):
        assert region != next_region or start + size <= next_start, "two live blocks overlap"
