"""Arm NN's custom-allocator sample: a 1x1 fully connected layer, in memory that you allocate."""

import ctypes

import numpy as np

import armalloc as am

libc = ctypes.CDLL(None)
libc.aligned_alloc.restype = ctypes.c_void_p
libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.free.argtypes = [ctypes.c_void_p]
ALIGNMENT = 4096  # enough for drivers that share host memory


class Malloc(am.ICustomAllocator):
    memory_source = am.MemorySource.MALLOC

    def allocate(self, size, alignment):
        return libc.aligned_alloc(alignment, -(-size // alignment) * alignment)

    def free(self, handle):
        libc.free(handle)


def multiply_on_device(queue, x, weight, out):
    out[:] = x * weight


number = float(input("Please enter a number: "))
allocator = Malloc()
try:
    backend, layer = "GpuAcc", multiply_on_device
    runtime = am.Runtime(custom_allocators={backend: allocator})
except am.StateError as error:
    print(f"Using NumPy: {error}")
    backend, layer = "CpuAcc", np.multiply
    runtime = am.Runtime(custom_allocators={backend: allocator})

info = am.TensorInfo(1, np.float32)
net = am.Network()
weight = net.add_constant(np.ones(1, np.float32))
net.add_output("y", net.add_layer(layer, [net.add_input("x", info), weight], info))

addresses = [allocator.allocate(info.nbytes, ALIGNMENT) for _ in range(2)]
x, y = (np.ctypeslib.as_array((ctypes.c_float * 1).from_address(at)) for at in addresses)
x[0], y[0] = number, -10
with runtime.load(net, backend) as loaded:
    loaded.run({"x": x}, {"y": y})
print(f"Your number was {y[0]:g}")
for address in addresses:
    allocator.free(address)
