"""Moving data between host and device, and whole passes on the device."""

import itertools
import mmap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import armalloc as am
from armalloc.cli._demo import PHOTOGRAPH, contenders
from bench.harness import Figure, Options, in_turns, opencl_queue, timer

MIB = 1 << 20
SOURCE = """
__kernel void increment(__global const float4 *a, __global float4 *out) {
    out[get_global_id(0)] = a[get_global_id(0)] + 1;
}
__kernel void churn(__global const float4 *a, __global float4 *out) {
    float4 x = a[get_global_id(0)];
    for (int i = 0; i < ROUNDS; i++) x = x * 0.999f + 1;
    out[get_global_id(0)] = x;
}
"""


class Bench:
    def __init__(self) -> None:
        from armalloc.opencl._driver.device import build_quietly

        self.queue = opencl_queue()
        self.discrete = not self.queue.device.host_unified_memory
        rounds = 2000 if self.discrete else 4
        program = build_quietly(self.queue.context, SOURCE.replace("ROUNDS", str(rounds)))
        self.kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}

    def on_card(self, target: float) -> float | None:
        return target if self.discrete else None

    def launch(
        self, queue: Any, source: Any, target: Any, size: int, kernel: str = "increment"
    ) -> None:
        self.kernels[kernel](queue, (size // 16,), None, source, target)

    def chain(self, size: int, layers: int = 1, kernel: str = "increment", **options: Any) -> Any:
        def layer(queue: Any, source: Any, target: Any) -> None:
            self.launch(queue, source.data, target.data, size, kernel)

        info, network = am.TensorInfo(size // 4, np.float32), am.Network()
        value = network.add_input("x", info)
        for _ in range(layers):
            value = network.add_layer(layer, [value], info)
        network.add_output("y", value)
        return am.Runtime(queue=self.queue).load(network, "GpuAcc", **options)

    def new_buffer(self, size: int) -> Any:
        import pyopencl as cl

        return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)


def runner(loaded: Any, own_arrays: bool = False) -> Callable[[], object]:
    x, y = loaded.empty("x"), loaded.empty("y")
    x[:] = y[:] = 1
    if own_arrays:
        x, y = x.copy(), y.copy()
    else:
        loaded.import_inputs({"x": x})
        loaded.import_outputs({"y": y})
    return partial(loaded.run, {"x": x}, {"y": y})


def mapping(bench: Bench) -> Iterator[Figure]:
    from armalloc.opencl import ClAllocator

    queue = bench.queue
    large, small = (ClAllocator(queue, "host").make_region(n * MIB) for n in (256, 1))
    pair = "region.map(queue); region.unmap(queue)"
    ours, theirs = in_turns(*(timer(pair, 200, region=r, queue=queue) for r in (large, small)))
    yield Figure("map and unmap of a host region, 256 MiB", "s", ours, "1 MiB", theirs, 2)
    addresses = set()
    for _ in range(20):
        addresses.add(large.map(queue).ctypes.data)
        large.unmap(queue)
    yield Figure("20 maps of it", "address", [len(addresses)], at_most=1)


def round_trips(bench: Bench, size: int = 256 * MIB) -> Iterator[Figure]:
    """From data in host memory to a result in host memory. Making the data is not timed."""
    import pyopencl as cl

    queue = bench.queue
    x, y = np.ones((2, size // 4), np.float32)
    source, target = bench.new_buffer(size), bench.new_buffer(size)

    def by_copying() -> None:
        cl.enqueue_copy(queue, source, x)
        bench.launch(queue, source, target, size)
        cl.enqueue_copy(queue, y, target)

    ways = {
        "loaded.empty arrays in place": (runner(bench.chain(size)), bench.on_card(1 / 8)),
        "loaded.empty arrays copied": (runner(bench.chain(size, import_memory=False)), None),
        "ordinary arrays": (runner(bench.chain(size), own_arrays=True), None),
    }
    for name, (run, target_ratio) in ways.items():
        ours, theirs = in_turns(timer(run, 1), timer(by_copying, 1), rounds=7)
        title = f"host to one kernel to host, 256 MiB, {name}"
        yield Figure(title, "s", ours, "enqueue_copy in and out", theirs, target_ratio)


def overlap(bench: Bench, size: int = 64 * MIB) -> Iterator[Figure]:
    def two_threads(runs: list[Callable[[], object]]) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda run: [run() for _ in range(4)], runs))
        return (time.perf_counter() - start) / 8

    for name, own_arrays in (("loaded.empty arrays", False), ("ordinary arrays", True)):
        networks = [bench.chain(size, 3, "churn", num_pools=n, import_memory=False) for n in (2, 1)]
        measures = [partial(two_threads, [runner(n, own_arrays) for _ in "ab"]) for n in networks]
        ours, theirs = in_turns(*measures, rounds=5)
        yield Figure(
            f"a run from two threads on 2 pools, {name} copied", "s", ours, "1 pool", theirs
        )


def small_layers(bench: Bench, size: int, label: str, layers: int = 100) -> Iterator[Figure]:
    import pyopencl.array as cla
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    queue = bench.queue
    x, y = (cla.zeros(queue, size // 4, np.float32) for _ in "xy")
    pool = MemoryPool(ImmediateAllocator(queue))

    def direct_pass(new_buffer: Callable[[], Any]) -> None:
        source = x.data
        for _ in range(layers):
            target = new_buffer()
            bench.launch(queue, source, target, size)
            source = target
        queue.finish()

    peers = {
        "fresh Buffers": (partial(bench.new_buffer, size), bench.on_card(1 / 3)),
        "MemoryPool arrays": (
            lambda: cla.Array(queue, x.shape, x.dtype, allocator=pool).data,
            bench.on_card(1),
        ),
        # No allocator can beat this one.
        "the launches alone": (itertools.cycle([y.data, x.data]).__next__, None),
    }
    ours, *theirs = in_turns(
        timer(partial(bench.chain(size, layers).run, {"x": x}, {"y": y}), 5),
        *(timer(partial(direct_pass, new_buffer), 5) for new_buffer, _ in peers.values()),
    )
    for (peer, (_, target)), samples in zip(peers.items(), theirs, strict=True):
        yield Figure(f"a pass of 100 layers of {label}", "s", ours, peer, samples, target)


def staging(bench: Bench) -> Iterator[Figure]:
    from armalloc.opencl import ClAllocator

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(), am.PoolManager())
    group = am.MemoryGroup(manager)
    for index in range(100):
        group.tensor(4 * MIB, np.uint8)
        if index:
            group.end(group.tensors[index - 1])
    manager.populate(ClAllocator(bench.queue, "device"))
    before = resident()
    with group:
        for tensor in group.tensors:
            with tensor.mapped() as array:
                array[:] = 1
    # On a CPU driver, the pool itself becomes resident too.
    name, grown = "host memory to map 100 tensors of a device pool", resident() - before
    yield Figure(name, "B", [grown], "the pool", [manager.pool_bytes], 2.5)


def demo_at_4k(bench: Bench) -> Iterator[Figure]:
    with Image.open(PHOTOGRAPH) as image:
        photo = np.array(image.resize((3840, 2160)))
    *plain, ours = contenders.on_opencl(photo, bench.queue)
    for peer, theirs in zip(("unpooled buffers", "MemoryPool"), plain, strict=True):
        yield Figure("the demo at 4K, a frame", "s", [ours.seconds], peer, [theirs.seconds], 1)
        yield Figure("the demo at 4K", "B", [ours.bytes_held], peer, [theirs.bytes_held], 0.25)


def figures(options: Options) -> Iterator[Figure]:
    bench = Bench()
    for part in (mapping, staging, round_trips, overlap, demo_at_4k):
        yield from part(bench)
    yield from small_layers(bench, 16 << 10, "16 KiB")
    yield from small_layers(bench, MIB, "1 MiB")
