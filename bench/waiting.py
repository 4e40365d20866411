"""What it costs that the main thread's wait for a queue hears Ctrl-C."""

from collections.abc import Iterator

import armalloc as am
from bench.harness import Figure, Options, in_turns, opencl_queue, timer
from bench.runtime import DOUBLE, SMALL, chain, imported


def figures(options: Options) -> Iterator[Figure]:
    import pyopencl as cl
    import pyopencl.array as cla

    from armalloc.opencl._driver.device import build_quietly
    from armalloc.opencl._driver.fence import finish

    queue = opencl_queue()
    kernel = cl.Kernel(build_quietly(queue.context, DOUBLE), "twice")

    def launch(queue: cl.CommandQueue, x: cla.Array, y: cla.Array) -> None:
        kernel(queue, x.shape, None, x.data, y.data)

    a, b = (cla.zeros(queue, SMALL.shape, SMALL.dtype) for _ in range(2))
    names = {"launch": launch, "finish": finish, "queue": queue, "a": a, "b": b}
    with am.Runtime(queue=queue).load(chain(launch, 1), "GpuAcc") as loaded:
        x, y = imported(loaded)
        plain, wait, on_host, on_device = in_turns(
            timer("launch(queue, a, b); queue.finish()", 100, **names),
            timer("launch(queue, a, b); finish(queue)", 100, **names),
            timer("run(x, y)", 100, run=loaded.run, x=x, y=y),
            timer("run(x, y)", 100, run=loaded.run, x={"x": a}, y={"y": b}),
            rounds=51,
        )
    peer = "launch and queue.finish()"
    yield Figure("one tiny kernel, and armalloc's wait", "s", wait, peer, plain)
    yield Figure("GpuAcc, one tiny kernel, imported", "s", on_host, peer, plain, at_most=1.2)
    yield Figure("GpuAcc, one tiny kernel, pyopencl Arrays", "s", on_device, peer, plain, 1.2)
