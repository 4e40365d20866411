"""Eight stencil kernels over 512 MiB on a card: in tiles under a limit, and whole."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import armalloc as am
from bench.harness import Figure, Options, Unavailable, in_turns, opencl_queue, timer

SHAPE, POOLS, LIMIT = (16384, 8192), 3, "96MiB"
SOURCE = """
kernel void smooth(global const float *in, global float *out) {
    int x = get_global_id(0), y = get_global_id(1), w = get_global_size(0), h = get_global_size(1);
    float column = in[max(y - 1, 0) * w + x] + in[y * w + x] + in[min(y + 1, h - 1) * w + x];
    out[y * w + x] = 0.2f * (column + in[y * w + max(x - 1, 0)] + in[y * w + min(x + 1, w - 1)]);
}
"""


def stencils(queue: Any, shape: tuple[int, int]) -> am.Network:
    from armalloc.opencl._driver.device import build_quietly

    (kernel,) = build_quietly(queue.context, SOURCE).all_kernels()
    net = am.Network()
    value = net.add_input("x", am.TensorInfo(shape, np.float32))
    for _ in range(8):
        value = net.add_kernel(
            kernel, [value], halo=1, launch=lambda x, out: (out.shape[::-1], None, x, out)
        )
    net.add_output("y", value)
    return net


def compare(queue: Any, shape: tuple[int, int], pools: int, limit: str) -> Iterator[Figure]:
    runtime, net = am.Runtime(queue=queue), stencils(queue, shape)
    with (
        runtime.load(net, "GpuAcc", pools, memory_limit=limit) as tiled,
        runtime.load(net, "GpuAcc") as whole,
    ):
        # From ordinary arrays the whole network also needs copies of them, which are not counted.
        sizes = [pools * tiled.pool_bytes], "the whole network", [whole.pool_bytes]
        yield Figure("eight stencils, on the device", "B", *sizes, 0.1)
        picture = np.random.default_rng(0).random(shape, np.float32)
        for kind, target in ("pinned", 1.0), ("ordinary", 0.7):
            x, ours, theirs = (
                whole.empty("x") if kind == "pinned" else np.empty_like(picture) for _ in range(3)
            )
            x[...] = picture
            runs = (
                partial(tiled.run, {"x": x}, {"y": ours}),
                partial(whole.run, {"x": x}, {"y": theirs}),
            )
            seconds = in_turns(*(timer(run, 1) for run in runs), rounds=9)
            np.testing.assert_array_equal(ours, theirs)
            name = f"eight stencils, from {kind} arrays"
            yield Figure(name, "s", seconds[0], "the whole network", seconds[1], target)


def figures(options: Options) -> Iterator[Figure]:
    queue = opencl_queue()
    if queue.device.host_unified_memory:
        raise Unavailable("needs a card with memory of its own")
    yield from compare(queue, SHAPE, POOLS, LIMIT)
