"""Three tensors in the memory of two, on the host and then on OpenCL."""

import numpy as np

import armalloc as am


def run(allocator):
    manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(), am.PoolManager())
    group = am.MemoryGroup(manager)
    a, b = group.tensor(1024, np.float32), group.tensor(1024, np.float32)
    group.end(a)
    c = group.tensor(1024, np.float32)  # takes a's memory
    manager.populate(allocator)
    with group:
        on_host = isinstance(allocator, am.HostAllocator)
        x, y, z = (tensor.array if on_host else tensor.cl_array for tensor in (a, b, c))
        x.fill(1)
        y[:] = x
        z.fill(2)
        z += y
        with c.mapped() as result:
            print(f"{type(allocator).__name__}: {result[0]:g} in {manager.pool_bytes:,} bytes")
    manager.clear()


def on_opencl():
    import pyopencl as cl

    from armalloc.opencl import ClAllocator

    try:
        context = cl.create_some_context(interactive=False)
    except (cl.Error, RuntimeError):
        print("OpenCL is skipped: there is no driver")
    else:
        run(ClAllocator(cl.CommandQueue(context)))


run(am.HostAllocator())
on_opencl()
