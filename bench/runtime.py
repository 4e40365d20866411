"""The runtime: what a run allocates and copies, what it costs, and what importing saves."""

import contextlib
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import armalloc as am
from bench.harness import Figure, Options, in_turns, opencl_queue, timer

SMALL = am.TensorInfo(256, np.float32)
DOUBLE = """
__kernel void twice(__global const float *x, __global float *y) {
    y[get_global_id(0)] = 2 * x[get_global_id(0)];
}
"""


class Counting(am.ICustomAllocator):
    def __init__(self) -> None:
        self.host, self.calls, self.live = am.HostAllocator(), 0, 0

    def allocate(self, size: int, alignment: int) -> int:
        self.calls += 1
        self.live += 1
        return self.host.allocate(size, alignment)

    def free(self, handle: int) -> None:
        self.live -= 1
        self.host.free(handle)


def chain(layer: Callable[..., object], count: int, info: am.TensorInfo = SMALL) -> am.Network:
    net = am.Network()
    value = net.add_input("x", info)
    for _ in range(count):
        value = net.add_layer(layer, [value], info)
    net.add_output("y", value)
    return net


def imported(loaded: am.LoadedNetwork) -> tuple[dict[str, Any], dict[str, Any]]:
    inputs, outputs = {"x": loaded.empty("x")}, {"y": loaded.empty("y")}
    inputs["x"].fill(1)
    loaded.import_inputs(inputs)
    loaded.import_outputs(outputs)
    return inputs, outputs


def steady_runs(backend: str, queue: Any) -> Iterator[Figure]:
    allocator, info = Counting(), am.TensorInfo(1 << 20, np.uint8)
    runtime = am.Runtime({backend: allocator}, queue)
    with runtime.load(chain(lambda *_: None, 8, info), backend) as loaded:
        arrays = imported(loaded)
        loaded.run(*arrays)
        before = allocator.calls
        tracemalloc.start()  # sees NumPy's arrays, which the allocator does not
        for _ in range(100):
            loaded.run(*arrays)
        made = allocator.calls - before + tracemalloc.get_traced_memory()[1] // info.nbytes
        tracemalloc.stop()
    yield Figure(f"{backend}, allocated in 100 steady runs", "tensors", [made], at_most=0)
    yield Figure(f"{backend}, copied in 100 steady runs", "B", [loaded.bytes_copied], at_most=0)
    yield Figure(f"{backend}, live after close", "blocks", [allocator.live], at_most=0)


def empty_layers(backend: str, queue: Any, where: str, cl_arrays: bool = False) -> Iterator[Figure]:
    layer = (lambda x, y: None) if queue is None else (lambda queue, x, y: None)
    loop = "for layer, arguments in calls: layer(*arguments)"
    loop += "" if queue is None else "\nqueue.finish()"
    samples = {}
    for count in (1, 100, 1000):
        with am.Runtime(queue=queue).load(chain(layer, count), backend) as loaded:
            x, y = imported(loaded)
            if cl_arrays:
                import pyopencl.array as cla

                x, y = {"x": cla.to_device(queue, x["x"])}, {"y": cla.to_device(queue, y["y"])}
            calls = [(layer, (*([queue] if queue else []), x["x"], y["y"])) for _ in range(count)]
            ours, plain = in_turns(
                timer("run(x, y)", 200, run=loaded.run, x=x, y=y),
                timer(loop, 200, calls=calls, queue=queue),
            )
        name = f"{backend}{where}, {count:,} empty layer{'s' * (count > 1)}"
        yield Figure(name, "s", ours, "plain loop", plain)
        samples[count] = np.array([ours, plain])
    ours, plain = ((samples[1000] - np.median(samples[1], axis=1, keepdims=True)) / 999).tolist()
    yield Figure(f"{backend}{where}, each further layer", "s", ours, "plain loop", plain, at_most=2)


def doubling_layer(queue: Any, group: tuple[int] | None = None) -> Callable[..., object]:
    import pyopencl as cl

    from armalloc.opencl._driver.device import build_quietly

    kernel = cl.Kernel(build_quietly(queue.context, DOUBLE), "twice")
    return lambda queue, x, y: kernel(queue, x.shape, group, x.data, y.data)


def tiny_kernel(queue: Any, where: str, cl_arrays: bool) -> Figure:
    import pyopencl.array as cla

    layer = doubling_layer(queue)
    source, target = (cla.zeros(queue, SMALL.shape, SMALL.dtype) for _ in "xy")
    with am.Runtime(queue=queue).load(chain(layer, 1), "GpuAcc") as loaded:
        x, y = ({"x": source}, {"y": target}) if cl_arrays else imported(loaded)
        launch = "layer(queue, x, y); queue.finish()"
        ours, plain = in_turns(
            timer("run(x, y)", 100, run=loaded.run, x=x, y=y),
            timer(launch, 100, layer=layer, queue=queue, x=source, y=target),
            rounds=41,
        )
    name = f"GpuAcc{where}, one tiny kernel"
    return Figure(name, "s", ours, "its launch and finish()", plain, at_most=1.2)


def one_kernel(queue: Any) -> Figure:
    net = chain(doubling_layer(queue), 1, am.TensorInfo(16 << 20, np.float32))
    timers = []
    with contextlib.ExitStack() as stack:
        for imports in (True, False):
            loaded = am.Runtime(queue=queue).load(net, "GpuAcc", import_memory=imports)
            x, y = imported(stack.enter_context(loaded))
            timers.append(timer("run(x, y)", 1, run=loaded.run, x=x, y=y))
        ours, copied = in_turns(*timers)
    target = 1 / 3 if queue.device.host_unified_memory else None
    return Figure("one kernel on 64 MiB, imported", "s", ours, "copied", copied, at_most=target)


def figures(options: Options) -> Iterator[Figure]:
    yield from steady_runs("CpuAcc", None)
    yield from empty_layers("CpuAcc", None, "")
    queue = opencl_queue()
    yield from steady_runs("GpuAcc", queue)
    for arrays, cl_arrays in (("imported", False), ("pyopencl Arrays", True)):
        # The main thread watches an event, to hear Ctrl-C. Others use the driver's own wait.
        yield from empty_layers("GpuAcc", queue, f", {arrays}, main thread", cl_arrays)
        yield tiny_kernel(queue, f", {arrays}, main thread", cl_arrays)
        with ThreadPoolExecutor(1) as thread:
            in_thread = empty_layers("GpuAcc", queue, f", {arrays}, other thread", cl_arrays)
            yield from thread.submit(list, in_thread).result()
            yield thread.submit(tiny_kernel, queue, f", {arrays}, other thread", cl_arrays).result()
    yield one_kernel(queue)
