"""One frame of the pipeline with armalloc, and without. All run the same layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import armalloc as am
from armalloc.cli._demo.pipeline import Layers, run_directly

Frames = dict[str, Callable[[], object]]


def on_numpy(loaded: am.LoadedNetwork, layers: Layers, photo: NDArray[np.uint8]) -> Frames:
    return {
        "armalloc": partial(loaded.run, {"photo": photo}, {"result": loaded.empty("result")}),
        "unpooled arrays": partial(run_directly, layers, np.empty, photo),
    }


def on_opencl(
    loaded: am.LoadedNetwork, layers: Layers, photo: NDArray[np.uint8], queue: Any
) -> Frames:
    """The photograph and the result stay on the device, so only the memory differs."""
    import pyopencl.array as cla
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    resident = cla.to_device(queue, photo)

    def directly(allocator: Any) -> None:
        run_directly(layers, partial(cla.Array, queue, allocator=allocator), resident, queue)
        queue.finish()

    return {
        "armalloc": partial(loaded.run, {"photo": resident}, {"result": cla.empty_like(resident)}),
        "unpooled buffers": partial(directly, None),
        "pyopencl MemoryPool": partial(directly, MemoryPool(ImmediateAllocator(queue))),
    }
