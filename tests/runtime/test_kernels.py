"""Kernels that are bound once, with `add_kernel`."""

import contextlib
import gc
import signal
import threading
import weakref

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, copy
from tests.support import user_event

SOURCE = """
__kernel void twice(__global const int *x, __global int *out) {
    out[get_global_id(0)] = 2 * x[get_global_id(0)];
}
__kernel void scale(__global const int *x, int factor, __global int *out) {
    const int i = get_global_id(1) * get_global_size(0) + get_global_id(0);
    out[i] = factor * x[i];
}
__kernel void mirror(__global const int *x, __local int *part, __global int *out) {
    part[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    out[get_global_id(0)] = part[get_local_size(0) - 1 - get_local_id(0)];
}
"""


@pytest.fixture(scope="module")
def kernels(queue):
    from armalloc.opencl._driver.device import build_quietly

    return {k.function_name: k for k in build_quietly(queue.context, SOURCE).all_kernels()}


def one_kernel(kernel, parameters=(), info=INFO, **options):
    net = am.Network()
    inputs = [net.add_input("x", info, resizable=True), *map(net.add_parameter, parameters)]
    net.add_output("y", net.add_kernel(kernel, inputs, **options))
    return net


@pytest.mark.parametrize("backend", ["CpuAcc", "GpuAcc"])
def test_a_chain_of_kernels_leaves_the_users_kernel_as_it_was(queue, kernels, backend):
    import pyopencl as cl
    import pyopencl.array as cla

    twice, mine, result = kernels["twice"], cla.to_device(queue, -DATA), cla.empty(queue, 256, "i4")
    twice.set_args(mine.data, result.data)
    net = am.Network()
    value = net.add_input("x", INFO)
    for _ in range(4):
        value = net.add_kernel(twice, [value], inplace=True)
    net.add_output("y", value)
    with am.Runtime(queue=queue).load(net, backend, num_pools=2) as loaded:
        frames = [{"x": cla.to_device(queue, DATA + k) if k % 2 else DATA + k} for k in range(8)]
        for k, out in enumerate(loaded.map(frames)):
            assert (out["y"] == 16 * (DATA + k)).all()
        assert loaded.pool_bytes == INFO.nbytes
    cl.enqueue_nd_range_kernel(queue, twice, (256,), None)
    assert (result.get() == -2 * DATA).all()


def test_launch_is_asked_again_only_for_a_new_shape_or_parameter(queue, kernels):
    def launch(x, factor, out):
        asked.append((out.shape, int(np.sum(factor))))
        return out.shape[::-1], (1, 1), x, np.int32(np.sum(factor)), out

    net = one_kernel(kernels["scale"], ["factor"], am.TensorInfo((8, 32), "i4"), launch=launch)
    asked, mutable = [], [1]
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:

        def run(rows, factor):
            x = DATA.reshape(8, 32)[:rows]
            assert np.array_equal(loaded.run({"x": x, "factor": factor})["y"], np.sum(factor) * x)

        for rows in (8, 2, 8, 2):  # the checked runs, and then those that bind
            run(rows, 3)
        asked.clear()
        for rows, factor in ((8, 3), (2, 3), (8, 3), (8, 5), (8, 5), (2, 3), (0, 3), (8, mutable)):
            run(rows, factor)
        mutable.append(1)
        run(8, mutable)
    assert asked == [((8, 32), 5), ((0, 32), 3), ((8, 32), 1), ((8, 32), 2)]


def test_a_refused_launch_names_the_drivers_error(queue, kernels):
    import pyopencl as cl

    def launch(x, out):
        size = 2 * queue.device.max_work_group_size
        return size, size, x, cl.LocalMemory(16), out

    net = one_kernel(kernels["mirror"], launch=launch)
    with (
        am.Runtime(queue=queue).load(net, "GpuAcc") as loaded,
        pytest.raises(am.LayerError, match=r"INVALID_WORK_(GROUP|ITEM)_SIZE"),
    ):
        loaded.run({"x": DATA})


def test_local_memory_and_a_parameter_by_default(queue, kernels):
    import pyopencl as cl

    def launch(x, out):
        return x.size, 4, x, cl.LocalMemory(16), out

    runtime = am.Runtime(queue=queue)
    with runtime.load(one_kernel(kernels["mirror"], launch=launch), "GpuAcc") as loaded:
        assert (loaded.run({"x": DATA})["y"] == DATA.reshape(-1, 4)[:, ::-1].ravel()).all()
    with runtime.load(one_kernel(kernels["scale"], ["factor"]), "GpuAcc") as loaded:
        with pytest.raises(am.LayerError, match=r"argument 1 is a Python int.* np\."):
            loaded.run({"x": DATA, "factor": 3})
        with pytest.raises(am.LayerError, match="argument 1 is declared as another type"):
            loaded.run({"x": DATA, "factor": np.int64(3)})
        assert (loaded.run({"x": DATA, "factor": np.int32(3)})["y"] == 3 * DATA).all()


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (lambda x, out: (x, out), "must return the global size"),
        (lambda x, out: ((1, 1, 1, 1), None, x, out), "one to three lengths"),
        (lambda x, out: ((256,), (1, 1), x, out), "does not fit"),
        (lambda x, out: (256, 1 << 30, x, out), "clEnqueueNDRangeKernel"),
        (lambda x, out: (255, 1, x, out), "left 1 of the 256"),
        (lambda x, out: (256, 1, out, x), "changed its input"),
        (lambda x, out: (256, 1, x.data, out.data), "without .data"),
        (lambda x, out: (256, 1, DATA, out), "use an input or a constant"),
        (lambda x, out: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_launch_names_its_kernel(queue, kernels, launch, reason):
    loaded = am.Runtime(queue=queue).load(one_kernel(kernels["twice"], launch=launch), "GpuAcc")
    with pytest.raises(am.LayerError, match=f"'twice#0' .*{reason}"):
        loaded.run({"x": DATA})


def test_what_cannot_be_launched_is_refused_early(queue, kernels):
    import pyopencl as cl

    for kernel, options, reason in (
        (np.sin, {}, "must be of type Kernel"),
        (kernels["scale"], {}, "takes 3 arguments, and has 2"),
        (kernels["twice"], {"outputs": []}, "no output"),
        (kernels["twice"], {"launch": 1}, "must be callable"),
    ):
        with pytest.raises(am.TraceError, match=reason):
            one_kernel(kernel, **options)
    other = cl.Context([queue.device])
    with pytest.raises(am.TraceError, match="another OpenCL context"):
        am.Runtime(queue=cl.CommandQueue(other)).load(one_kernel(kernels["twice"]), "GpuAcc")


def test_a_run_that_ends_in_a_kernel_hears_ctrl_c_and_the_next_is_right(queue, kernels):
    import pyopencl as cl
    import pyopencl.array as cla

    x, y, gate = cla.to_device(queue, DATA), cla.empty(queue, 256, "i4"), user_event(queue.context)
    with am.Runtime(queue=queue).load(one_kernel(kernels["twice"]), "GpuAcc") as loaded:
        loaded.run({"x": x}, {"y": y})
        cl.enqueue_barrier(queue, wait_for=[gate])
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                loaded.run({"x": x}, {"y": y})
        finally:
            gate.set_status(0)
        assert (loaded.run({"x": -DATA})["y"] == -2 * DATA).all()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_memory_that_launch_makes_lives_until_its_kernel_ends(queue, kernels, is_interrupted):
    import pyopencl as cl
    import pyopencl.array as cla

    def launch(x, number, out):
        table = DATA + number[0]
        tables.append(weakref.ref(table))
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        return out.shape, None, cl.Buffer(queue.context, flags, hostbuf=table), out

    def look():
        alive.append(tables[-1]() is not None)
        signal.raise_signal(signal.SIGINT) if is_interrupted else gate.set_status(0)

    tables, alive, gate = [], [], user_event(queue.context)
    x, y = cla.to_device(queue, DATA), cla.empty(queue, 256, "i4")
    net = one_kernel(kernels["twice"], ["number"], launch=launch)
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        assert (loaded.run({"x": x, "number": [1]})["y"] == 2 * (DATA + 1)).all()
        cl.enqueue_barrier(queue, wait_for=[gate])
        threading.Timer(0.1, look).start()
        try:
            loaded.run({"x": x, "number": [2]}, {"y": y})
        except KeyboardInterrupt:
            alive.append(tables[-1]() is not None)
            gate.set_status(0)
            loaded.run({"x": x, "number": [2]}, {"y": y})
        assert alive == [True] * (1 + is_interrupted) and (y.get() == 2 * (DATA + 2)).all()
        assert not any(table() is not None for table in tables)


@pytest.mark.parametrize("by_event", [False, True])
def test_a_run_waits_for_an_array_that_is_a_parameter(queue, kernels, by_event):
    import pyopencl as cl
    import pyopencl.array as cla

    other, gate = cl.CommandQueue(queue.context), user_event(queue.context)
    table, source = cla.zeros(other, 256, "i4"), cla.to_device(other, DATA)
    net = one_kernel(kernels["twice"], ["table"], launch=lambda x, t, out: (256, None, t, out))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        other.finish()
        loaded.run({"x": DATA, "table": table})
        event = cl.enqueue_copy(other, table.data, source.data, wait_for=[gate])
        if by_event:
            table = table.with_queue(None)
            table.add_event(event)
        threading.Timer(0.1, gate.set_status, [0]).start()
        assert (loaded.run({"x": DATA, "table": table})["y"] == 2 * DATA).all()


def test_pooled_arrays_are_not_reused_while_an_interrupted_run_has_them(queue, kernels):
    import pyopencl as cl
    import pyopencl.array as cla
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    def layer(queue, x, table, out):
        if gates:
            cl.enqueue_barrier(queue, wait_for=gates)
            signal.raise_signal(signal.SIGINT)
        copy(queue, x, out)

    def run():
        x, table, y = (cla.to_device(queue, DATA, allocator=pool) for _ in range(3))
        loaded.run({"x": x, "table": table}, {"y": y})

    pool, gate, gates = MemoryPool(ImmediateAllocator(queue)), user_event(queue.context), []
    net = am.Network()
    net.add_output(
        "y", net.add_layer(layer, [net.add_input("x", INFO), net.add_parameter("table")])
    )
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        run()
        gates.append(gate)
        with contextlib.suppress(KeyboardInterrupt):
            run()
        gc.collect()
        in_use = pool.active_blocks
        gate.set_status(0)
    assert (in_use, pool.active_blocks) == (3, 0)
