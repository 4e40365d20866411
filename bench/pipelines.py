"""Networks with changing shapes, in-place layers, state, host layers and many ports."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import armalloc as am
from bench.harness import Figure, Options, in_turns, opencl_queue, timer
from bench.runtime import SMALL, Counting, doubling_layer, empty_layer, imported, past_checks

FRAME = am.TensorInfo((64, 64), np.float32)


def chain(
    layers: list[Callable[..., object]], info: am.TensorInfo, resizable: bool, **options: Any
) -> am.Network:
    net = am.Network()
    value = net.add_input("x", info, resizable=resizable)
    for layer in layers:
        value = net.add_layer(layer, [value], **options)
    net.add_output("y", value)
    return net


def frames(loaded: am.LoadedNetwork, count: int) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Arguments of `count` different shapes, each at the start of the same two imports."""
    whole = imported(loaded)
    shapes = itertools.islice(itertools.product(range(1, 65), repeat=2), count)
    return [
        tuple({n: a.reshape(-1)[: h * w].reshape(h, w) for n, a in each.items()} for each in whole)
        for h, w in shapes
    ]


def checked_runs(loaded: am.LoadedNetwork) -> list[Callable[[], object]]:
    """Runs of two shapes, after which no other is checked."""
    return [partial(loaded.run, x) for x, y in frames(loaded, 2)]


def many_shapes(backend: str, queue: Any) -> Iterator[Figure]:
    allocator = Counting()
    runtime, layers = am.Runtime({backend: allocator}, queue), [empty_layer(queue)] * 8
    with runtime.load(chain(layers, FRAME, True), backend) as loaded:
        first, *others = frames(loaded, 1000)
        loaded.run(*first)
        before = allocator.calls
        for arguments in others:
            loaded.run(*arguments)
        made, name = allocator.calls - before, f"{backend}, 1,000 shapes"
        fixed = runtime.load(chain(layers, FRAME, False), backend).pool_bytes
        yield Figure(f"{name}, pool", "B", [loaded.pool_bytes], "fixed shape", [fixed], at_most=1)
        yield Figure(f"{name}, allocated after the first", "tensors", [made], at_most=0)


def sub_buffers(queue: Any) -> Figure:
    """With kernels on views, which need sub-buffers. NVIDIA's driver must keep every one."""
    from armalloc.opencl._driver.sub_buffers import SubBufferFactory

    net, double = am.Network(), doubling_layer(queue, (1,))  # or PoCL compiles for each shape
    value = net.add_input("x", am.TensorInfo(4096, np.float32), resizable=True)
    for _ in range(3):
        value = net.add_layer(double, [value[1024:]])
    net.add_output("y", value)
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        inputs, outputs = imported(loaded)
        x, y = inputs["x"], outputs["y"]
        loaded.run(inputs, outputs)
        with mock.patch.object(
            SubBufferFactory, "create", autospec=True, side_effect=SubBufferFactory.create
        ) as cut:
            for count in range(1, 1001):
                loaded.run({"x": x[: 3072 + count]}, {"y": y[:count]})
    name = "GpuAcc, 1,000 shapes with views, cut after the first"
    return Figure(name, "sub-buffers", [cut.call_count], at_most=0)


def recent_shapes(backend: str, queue: Any, count: int) -> Figure:
    """Eight shapes in turn, beside one fixed shape, with layers that do nothing."""
    runtime, layers = am.Runtime(queue=queue), [empty_layer(queue)] * count
    loop = "for inputs, outputs in runs: run(inputs, outputs)"
    with (
        runtime.load(chain(layers, FRAME, True), backend) as changing,
        runtime.load(chain(layers, FRAME, False), backend) as fixed,
    ):
        past_checks(layers[0], *checked_runs(changing), partial(fixed.run, *imported(fixed)))
        ours, theirs = in_turns(
            timer(loop, 25, run=changing.run, runs=frames(changing, 8)),
            timer(loop, 25, run=fixed.run, runs=[imported(fixed)] * 8),
            rounds=41,
        )
    name = f"{backend}, 8 runs of recent shapes, {count} empty layer{'s' * (count > 1)}"
    return Figure(name, "s", ours, "fixed shape", theirs, at_most=1.2)


def new_shapes(backend: str, queue: Any, kind: str, rule: Any) -> Figure:
    net = chain([layer := empty_layer(queue)] * 50, FRAME, True, outputs=rule)
    with am.Runtime(queue=queue).load(net, backend) as loaded:
        past_checks(layer, *checked_runs(loaded))
        runs = itertools.cycle(frames(loaded, 4096))
        (seconds,) = in_turns(timer("run(*next(runs))", 100, run=loaded.run, runs=runs))
    name = f"{backend}, a new shape, for each layer {kind}"
    return Figure(name, "s", [each / 50 for each in seconds], at_most=10e-6)


def in_place_and_state(backend: str, queue: Any) -> Iterator[Figure]:
    runtime, layer = am.Runtime(queue=queue), empty_layer(queue)
    pool = runtime.load(chain([layer] * 20, FRAME, False, inplace=True), backend).pool_bytes
    yield Figure(f"{backend}, 20 layers in place", "B", [pool], "one buffer", [FRAME.nbytes], 1)
    net = am.Network()
    state = net.add_state("average", np.zeros(FRAME.shape, FRAME.dtype))
    net.set_state(state, net.add_layer(layer, [state]))
    with runtime.load(net, backend) as loaded:
        for _ in range(100):
            loaded.run({})
        yield Figure(f"{backend}, state copied in 100 runs", "B", [loaded.bytes_copied], at_most=0)


def host_layer(queue: Any) -> Iterator[Figure]:
    """The host layer sleeps, so that the figure shows overlap whatever the number of cores."""
    import pyopencl.array as cla

    def on_host(x: Any, out: Any) -> None:
        out[...] = x
        time.sleep(0.005)

    net, double = am.Network(), doubling_layer(queue)
    value = net.add_layer(double, [net.add_input("x", SMALL)])
    net.add_output("y", net.add_layer(double, [net.add_layer(on_host, [value], backend="CpuAcc")]))
    runs = [[{n: cla.zeros(queue, SMALL.shape, SMALL.dtype)} for n in "xy"] for _ in range(8)]
    runtime = am.Runtime(queue=queue)
    with (
        runtime.load(net, "GpuAcc", num_pools=2) as two,
        runtime.load(net, "GpuAcc") as one,
        ThreadPoolExecutor(2) as threads,
    ):
        one.run(*runs[0])
        shared = one.memory_manager.allocator.zero_copy
        name = f"GpuAcc, copied for a host layer, on {'shared' if shared else 'device'} memory"
        yield Figure(name, "B", [one.bytes_copied], "what crosses", [2 * SMALL.nbytes], 1 - shared)
        loop = "list(threads.map(run, *zip(*runs)))"
        ours, theirs = in_turns(
            *(timer(loop, 1, threads=threads, run=each.run, runs=runs) for each in (two, one))
        )
    yield Figure("GpuAcc, 8 runs with a host layer, two pools", "s", ours, "one pool", theirs, 0.6)


def frames_in_flight(backend: str, queue: Any) -> Figure:
    """The slow layer sleeps, so that the figure shows overlap whatever the number of cores."""

    def slow(x: Any, out: Any) -> None:
        out[...] = x
        time.sleep(0.02)

    net = am.Network()
    value = net.add_layer(slow, [net.add_input("x", SMALL)], backend="CpuAcc")
    total = net.add_state("total", np.zeros(SMALL.shape, SMALL.dtype))
    net.set_state(total, net.add_layer(np.add, [total, value], backend="CpuAcc"))
    if queue is not None:
        net.add_output("y", net.add_layer(doubling_layer(queue), [value]))
    video = [{"x": np.ones(SMALL.shape, SMALL.dtype)}] * 24
    with am.Runtime(queue=queue).load(net, backend, num_pools=4) as loaded:
        ours, theirs = in_turns(
            timer(lambda: list(loaded.map(video)), 1),
            timer(lambda: [loaded.run(frame) for frame in video], 1),
            rounds=3,
        )
    name = f"{backend}, 24 frames by map on four pools, a 20 ms layer before the state's"
    return Figure(name, "s", ours, "one at a time", theirs, at_most=1 / 3.5)


def many_ports() -> Figure:
    timers, info = [], am.TensorInfo(32, np.float32)
    for count in (8000, 1000):
        net = am.Network()
        for k in range(count):
            net.add_output(f"y{k}", net.add_layer(np.negative, [net.add_input(f"x{k}", info)]))
        inputs = {f"x{k}": np.ones(32, np.float32) for k in range(count)}
        timers.append(timer("run(inputs)", 1, run=am.Runtime().load(net).run, inputs=inputs))
    ours, theirs = in_turns(*timers)
    return Figure("CpuAcc, 8,000 inputs and outputs", "s", ours, "1,000", theirs, at_most=10)


def constants() -> Figure:
    addresses, net = set(), am.Network()
    net.add_layer(lambda w, out: addresses.add(w.ctypes.data), [net.add_constant(np.ones(1 << 20))])
    loads = [am.Runtime().load(net) for _ in range(4)]
    for loaded in loads:
        loaded.run({})
    return Figure("CpuAcc, a constant in four loads", "copies", [len(addresses)], at_most=1)


def on_backend(backend: str, queue: Any) -> Iterator[Figure]:
    yield from many_shapes(backend, queue)
    for count in (1, 10):
        yield recent_shapes(backend, queue, count)
    yield new_shapes(backend, queue, "like its input", None)
    yield new_shapes(
        backend, queue, "with an info function", lambda x: am.TensorInfo(x.shape[::-1], x.dtype)
    )
    yield from in_place_and_state(backend, queue)
    yield frames_in_flight(backend, queue)


def figures(options: Options) -> Iterator[Figure]:
    yield from on_backend("CpuAcc", None)
    yield many_ports()
    yield constants()
    queue = opencl_queue()
    yield from on_backend("GpuAcc", queue)
    yield sub_buffers(queue)
    yield from host_layer(queue)
