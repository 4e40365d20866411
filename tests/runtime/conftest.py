import gc

import numpy as np
import pytest

import armalloc as am

INFO = am.TensorInfo(256, np.int32)
DATA = np.arange(256, dtype=np.int32)


def copy(*arguments):
    """A layer for either backend: its last argument takes the one before."""
    source, target = arguments[-2:]
    if isinstance(source, np.ndarray):
        target[...] = source
    elif source.size:
        import pyopencl as cl

        cl.enqueue_copy(arguments[0], target.data, source.data, byte_count=source.nbytes)


def chain(*layers, info=INFO):
    net = am.Network()
    value = net.add_input("x", info)
    for layer in layers or (copy, copy):
        value = net.add_layer(layer, [value], info)
    net.add_output("y", value)
    return net


class Counting(am.ICustomAllocator):
    """Its call number `fail_at` gives what `fault` does."""

    def __init__(self, fail_at=None, fault=None):
        self.live, self.calls, self.fail_at, self.fault = set(), 0, fail_at, fault

    def allocate(self, size, alignment):
        self.calls += 1
        if self.calls != self.fail_at:
            address = am.HostAllocator().allocate(size, alignment)
        elif not isinstance(address := self.fault, int):
            raise self.fault
        self.live |= {address} - {0}
        return address

    def free(self, handle):
        self.live.remove(handle)
        if handle != self.fault:
            am.HostAllocator().free(handle)


@pytest.fixture(scope="module", params=["CpuAcc", "GpuAcc"])
def load(request):
    backend = request.param
    queue = request.getfixturevalue("queue") if backend == "GpuAcc" else None

    def load(net, allocator=None, **options):
        return am.Runtime(allocator and {backend: allocator}, queue).load(net, backend, **options)

    return load


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()
