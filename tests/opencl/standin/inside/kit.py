"""The controls of the stand-in driver, and the kernels and memory that the checks share."""

import contextlib
import ctypes
import gc
import mmap
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from tests.dma_bufs import Frame, new_descriptor, new_dma_buf
from tests.opencl.standin.modes import MODES
from tests.support import new_memfd

COUNT = 1000  # its bytes are no multiple of a cache line
INFO = am.TensorInfo((COUNT,), np.int32)
RAMP = np.arange(COUNT, dtype=np.int32)
ARM = ("arm_1_0", "arm_1_1")
UNSHARED = ("card", "moving", "vanishing", "panfrost")  # the modes in which every map copies
DMA_BUF = (*ARM, "khr")

_LIMITS = {"largest_buffer", "capacity", "copies_above", "refuses_imports", "fail_from", "fail_to"}
_SETTINGS = _LIMITS.union(*MODES.values())
_SOURCE = """
__kernel void add(__global const int *from, __global int *to, int amount) {
    to[get_global_id(0)] = from[get_global_id(0)] + amount;
}
__kernel void ramp(__global int *to) { to[get_global_id(0)] = get_global_id(0); }
"""


def in_modes(*modes):
    return pytest.mark.parametrize("mode", modes or MODES)


class Driver:
    """Indexing gives the layer's settings and counters."""

    def __init__(self, settings):
        self._find = ctypes.CDLL(os.environ["OPENCL_LAYERS"]).standin_value
        self._find.restype = ctypes.POINTER(ctypes.c_long)
        self._log = Path(os.environ["STANDIN_LOG"])
        for name in _SETTINGS:
            self[name] = settings.get(name, 0)
        self._at_start = self._resources()

    def __getitem__(self, name):
        return self._find(name.encode())[0]

    def __setitem__(self, name, value):
        self._find(name.encode())[0] = value

    def take_broken_rules(self):
        rules = self._log.read_text().splitlines()
        self._log.write_text("")
        return rules

    @contextlib.contextmanager
    def growing(self, counter, by):
        before = self[counter]
        yield
        assert self[counter] - before == by, f"{counter} grew by {self[counter] - before}"

    @contextlib.contextmanager
    def failing(self, nth, count):
        self["fail_from"] = self["fallible_calls"] + nth
        self["fail_to"] = self["fail_from"] + count
        try:
            yield
        finally:
            self["fail_to"] = 0

    def _resources(self):
        descriptors = len(os.listdir("/proc/self/fd"))
        return {"fds": descriptors, "buffers": self["live_buffers"], "events": self["live_events"]}

    def assert_nothing_left(self):
        def is_as_at_start():
            now = self._resources()
            # The fence of a buffer that the check before destroyed may have been counted.
            self._at_start["events"] = min(self._at_start["events"], now["events"])
            return now == self._at_start

        eventually(
            is_as_at_start, lambda: f"{self._resources()}, and at the start {self._at_start}"
        )


def eventually(condition, explain=lambda: "it never came true"):
    """Drivers destroy a buffer a moment after its last command, on a thread of their own."""
    deadline = time.monotonic() + 3
    while not condition():
        assert time.monotonic() < deadline, explain()
        gc.collect()
        time.sleep(0.0005)


class Kernels:
    def __init__(self, context):
        program = cl.Program(context, _SOURCE).build()
        self.add_kernel, self._ramp = cl.Kernel(program, "add"), cl.Kernel(program, "ramp")

    def add(self, queue, source, target, amount=1, count=COUNT, wait_for=None):
        arguments = source, target, np.int32(amount)
        return self.add_kernel(queue, (count,), (1,), *arguments, wait_for=wait_for)

    def ramp(self, queue, target):
        return self._ramp(queue, (COUNT,), (1,), target)

    def read(self, queue, buffer):
        """By a kernel, which every kind of memory allows."""
        plain = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, INFO.nbytes)
        self.add(queue, buffer, plain, 0)
        result = np.empty_like(RAMP)
        cl.enqueue_copy(queue, result, plain)
        return result

    def layer(self, queue, source, target):
        self.add(queue, source.data, target.data)

    def chain(self, length=4):
        """A network in which y is x + length."""
        network = am.Network()
        value = network.add_input("x", INFO)
        for _ in range(length):
            value = network.add_layer(self.layer, [value], INFO)
        network.add_output("y", value)
        return network


def host_array(values=0, offset=0):
    """An array that starts `offset` bytes into pages of its own."""
    array = np.frombuffer(mmap.mmap(-1, offset + INFO.nbytes), np.int32, offset=offset)
    array[:] = values
    return array


def dma_buf(values=0, protected=False, writable=True):
    if not writable:  # only a memfd can be filled, and then opened again for reading
        with open(new_memfd(INFO.nbytes), "r+b", 0) as file:
            file.write(np.full(COUNT, values, np.int32))
            with open(f"/proc/self/fd/{file.fileno()}", "rb") as reopened:
                return am.DmaBuf(reopened.fileno(), INFO.nbytes, protected)
    with new_dma_buf(INFO.nbytes) as frame:
        frame.write(np.full(COUNT, values, np.int32))
        return am.DmaBuf(frame.fd, INFO.nbytes, protected)


def contents(memory):
    """As its owner sees it, without OpenCL."""
    if isinstance(memory, am.DmaBuf):
        return np.frombuffer(Frame(memory.fd, INFO.nbytes).read(), np.int32)
    return memory


def overwrite(memory, values):
    if isinstance(memory, am.DmaBuf):
        Frame(memory.fd, INFO.nbytes).write(values)
    else:
        memory[:] = values


class Custom(am.ICustomAllocator):
    """Its `free` unmaps or closes, so the layer notices one that comes too soon."""

    def __init__(self, source):
        self.memory_source = source
        self.live = {}
        self.allocations = 0

    def allocate(self, size, alignment):
        self.allocations += 1
        if self.memory_source is am.MemorySource.MALLOC:
            pages = mmap.mmap(-1, size)
            handle, close = np.frombuffer(pages, np.uint8).ctypes.data, pages.close
        else:
            handle = new_descriptor(size)
            close = partial(os.close, handle)
        self.live[handle] = close
        return handle

    def free(self, handle):
        self.live.pop(handle)()


IMPORTABLE = pytest.mark.parametrize(
    ("mode", "new_memory"),
    [(mode, host_array) for mode in ("strict", "khr", *ARM)]
    + [(mode, dma_buf) for mode in DMA_BUF],
)
# Modes, with each source of custom memory that they support.
CUSTOM_SOURCES = [
    *[(mode, am.MemorySource.MALLOC) for mode in ("strict", *DMA_BUF, "card", "nvidia")],
    *[(mode, am.MemorySource.DMA_BUF) for mode in DMA_BUF],
]
