"""The runtime: what a run allocates and copies, what it costs, and what importing saves."""

import contextlib
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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


def empty_layer(queue: Any) -> Callable[..., object]:
    """It writes its output, as the checked runs require, until `past_checks` empties it."""
    if queue is None:
        return lambda x, y: y.fill(0)

    def layer(queue: Any, x: Any, y: Any) -> None:
        import pyopencl as cl

        cl.enqueue_fill_buffer(queue, y.data, np.uint8(0), 0, y.nbytes)

    return layer


def past_checks(layer: Any, *runs: Callable[[], object]) -> None:
    """Make the checked runs, and then give `layer` a body that does nothing."""
    for run in runs:
        run()
    on_host = layer.__code__.co_argcount == 2
    layer.__code__ = ((lambda x, y: None) if on_host else (lambda queue, x, y: None)).__code__


def steady_runs(backend: str, queue: Any) -> Iterator[Figure]:
    allocator, info = Counting(), am.TensorInfo(1 << 20, np.uint8)
    runtime = am.Runtime({backend: allocator}, queue)
    with runtime.load(chain(layer := empty_layer(queue), 8, info), backend) as loaded:
        arrays = imported(loaded)
        past_checks(layer, partial(loaded.run, *arrays))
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
    loop = "for layer, arguments in calls: layer(*arguments)"
    loop += "" if queue is None else "\nqueue.finish()"
    samples = {}
    for count in (1, 100, 1000):
        layer = empty_layer(queue)
        with am.Runtime(queue=queue).load(chain(layer, count), backend) as loaded:
            x, y = imported(loaded)
            if cl_arrays:
                import pyopencl.array as cla

                x, y = {"x": cla.to_device(queue, x["x"])}, {"y": cla.to_device(queue, y["y"])}
            past_checks(layer, partial(loaded.run, x, y))
            calls = [(layer, (*([queue] if queue else []), x["x"], y["y"])) for _ in range(count)]
            ours, plain = in_turns(
                timer("run(x, y)", 200, run=loaded.run, x=x, y=y),
                timer(loop, 200, calls=calls, queue=queue),
            )
        name = f"{backend}{where}, {count:,} empty layer{'s' * (count > 1)}"
        yield Figure(name, "s", ours, "plain loop", plain)
        samples[count] = np.array([ours, plain])
    ours, plain = ((samples[1000] - np.median(samples[1], axis=1, keepdims=True)) / 999).tolist()
    name, target = f"{backend}{where}, each further layer", 1.0 if queue is None else 1.1
    yield Figure(name, "s", ours, "plain loop", plain, at_most=target)


def doubling_kernel(queue: Any) -> Any:
    import pyopencl as cl

    from armalloc.opencl._driver.device import build_quietly

    return cl.Kernel(build_quietly(queue.context, DOUBLE), "twice")


def doubling_layer(queue: Any, group: tuple[int] | None = None) -> Callable[..., object]:
    kernel = doubling_kernel(queue)
    return lambda queue, x, y: kernel(queue, x.shape, group, x.data, y.data)


def kernel_chain(queue: Any, count: int, info: am.TensorInfo = SMALL) -> am.Network:
    net, kernel = am.Network(), doubling_kernel(queue)
    value = net.add_input("x", info)
    for _ in range(count):
        value = net.add_kernel(kernel, [value])
    net.add_output("y", value)
    return net


def tiny_kernel(queue: Any, where: str, cl_arrays: bool) -> list[Figure]:
    import pyopencl.array as cla

    layer, runtime = doubling_layer(queue), am.Runtime(queue=queue)
    source, target = (cla.zeros(queue, SMALL.shape, SMALL.dtype) for _ in "xy")
    with (
        runtime.load(chain(layer, 1), "GpuAcc") as as_layer,
        runtime.load(kernel_chain(queue, 1), "GpuAcc") as as_kernel,
    ):
        timers = []
        for loaded in (as_layer, as_kernel):
            x, y = ({"x": source}, {"y": target}) if cl_arrays else imported(loaded)
            timers.append(timer("run(x, y)", 100, run=loaded.run, x=x, y=y))
        launch = "layer(queue, x, y); queue.finish()"
        timers.append(timer(launch, 100, layer=layer, queue=queue, x=source, y=target))
        by_layer, by_kernel, plain = in_turns(*timers, rounds=41)
    name, peer = f"GpuAcc{where}, one tiny kernel", "its launch and finish()"
    return [
        Figure(f"{name} as a layer", "s", by_layer, peer, plain, at_most=1.2),
        Figure(f"{name} by add_kernel", "s", by_kernel, peer, plain, at_most=1.1),
    ]


def small_kernels(queue: Any) -> Iterator[Figure]:
    import pyopencl.array as cla

    info, runtime = am.TensorInfo(4096, np.float32), am.Runtime(queue=queue)
    x, y = ({name: cla.zeros(queue, info.shape, info.dtype)} for name in "xy")
    with (
        runtime.load(kernel_chain(queue, 100, info), "GpuAcc") as kernels,
        runtime.load(chain(doubling_layer(queue), 100, info), "GpuAcc") as layers,
    ):
        timers = (timer("run(x, y)", 10, run=each.run, x=x, y=y) for each in (kernels, layers))
        ours, theirs = in_turns(*timers, rounds=41)
    name = "GpuAcc, 100 kernels on 16 KiB by add_kernel"
    yield Figure(name, "s", ours, "as Python layers", theirs, at_most=0.65)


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
        yield from tiny_kernel(queue, f", {arrays}, main thread", cl_arrays)
        with ThreadPoolExecutor(1) as thread:
            in_thread = empty_layers("GpuAcc", queue, f", {arrays}, other thread", cl_arrays)
            yield from thread.submit(list, in_thread).result()
            where = f", {arrays}, other thread"
            yield from thread.submit(tiny_kernel, queue, where, cl_arrays).result()
    yield from small_kernels(queue)
    yield one_kernel(queue)
