"""One frame of the pipeline with armalloc, and without. Each goes from host array to host array."""

import statistics
import time
import timeit
import tracemalloc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import armalloc as am
from armalloc.cli._demo import numpy_layers, pipeline

Picture = NDArray[np.uint8]
FRAMES = 5
LEAST_LIMIT = 1 << 20
LEAST_ROWS = 1024  # of the photograph, whose bytes leave room for a tile and its halo


class Outcome(NamedTuple):
    name: str
    result: Picture
    seconds: float
    bytes_held: int  # at the most, beside the photograph and the result


def on_numpy(photo: Picture) -> list[Outcome]:
    enhance = partial(pipeline.run_directly, numpy_layers.LAYERS, np.empty)
    tiled = partial(am.map_tiles, enhance, halo=pipeline.HALO, multiple=pipeline.MULTIPLE)
    return [_traced("one plain call", enhance, photo), _traced("armalloc.map_tiles", tiled, photo)]


def _traced(name: str, enhance: Callable[[Picture], Picture], photo: Picture) -> Outcome:
    tracemalloc.start()
    try:
        start = time.perf_counter()
        result = enhance(photo)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return Outcome(name, result, seconds, peak - result.nbytes)


def on_opencl(photo: Picture, queue: Any) -> list[Outcome]:
    import pyopencl.array as cla
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    from armalloc.cli._demo import opencl_layers

    layers, pool = opencl_layers.build(queue.context), MemoryPool(ImmediateAllocator(queue))
    unpooled, pooled = (partial(cla.Array, queue, allocator=each) for each in (None, pool))

    def directly(empty: Callable[..., Any], result: Picture) -> None:
        on_device = empty(photo.shape, photo.dtype)
        on_device.set(photo)
        pipeline.run_directly(layers, empty, on_device, queue).get(ary=result)

    network, runtime = pipeline.as_network(layers, photo.shape), am.Runtime(queue=queue)
    limit = max(photo.nbytes, LEAST_ROWS * photo[0].nbytes, LEAST_LIMIT)
    with runtime.load(network, "GpuAcc", memory_limit=limit) as loaded:
        # These two arrays lie where the device reaches them fastest.
        shared, result = loaded.empty("photo"), loaded.empty("result")
        shared[...], results = photo, [np.empty_like(photo), np.empty_like(photo), result]
        frames: dict[str, Callable[[], object]] = {
            "unpooled buffers": partial(directly, unpooled, results[0]),
            "pyopencl MemoryPool": partial(directly, pooled, results[1]),
            "armalloc.Network": partial(loaded.run, {"photo": shared}, {"result": result}),
        }
        # The first run compiles the kernels, and checks the layers and their halos.
        frames["armalloc.Network"]()
        peak = _peak(partial(directly, result=results[0]), unpooled)
        rounds = [[timeit.timeit(f, number=1) for f in frames.values()] for _ in range(FRAMES)]
        seconds = map(statistics.median, zip(*rounds, strict=True))
        held = peak, pool.managed_bytes, loaded.pool_bytes
    return list(map(Outcome, frames, results, seconds, held))


def _peak(frame: Callable[[Callable[..., Any]], None], empty: Callable[..., Any]) -> int:
    """The most bytes of arrays alive in a frame. A driver keeps more, for its queued kernels."""
    arrays, totals = [], [0]

    def watched(shape: Any, dtype: Any) -> Any:
        array = empty(shape, dtype)
        arrays.append((weakref.ref(array), array.nbytes))
        totals.append(sum(nbytes for alive, nbytes in arrays if alive() is not None))
        return array

    frame(watched)
    return max(totals)
