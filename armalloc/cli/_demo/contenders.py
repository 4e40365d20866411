"""One frame of the pipeline with armalloc, and without. All run the same layers."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import armalloc as am
from armalloc.cli._demo.pipeline import Layers, run_directly


class Contender(NamedTuple):
    name: str
    frame: Callable[[], object]
    bytes_held: int  # by intermediates, at the most


def on_numpy(loaded: am.LoadedNetwork, layers: Layers, photo: NDArray[np.uint8]) -> list[Contender]:
    result = loaded.empty("result")

    def directly(empty: Callable[..., Any]) -> None:
        run_directly(layers, empty, photo, result)

    return [
        _planned(loaded, photo, result),
        Contender("unpooled arrays", partial(directly, np.empty), _peak(directly, np.empty)),
    ]


def on_opencl(
    loaded: am.LoadedNetwork, layers: Layers, photo: NDArray[np.uint8], queue: Any
) -> list[Contender]:
    """The photograph and the result stay on the device, so only the memory differs."""
    import pyopencl.array as cla
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    resident, pool = cla.to_device(queue, photo), MemoryPool(ImmediateAllocator(queue))
    result = cla.empty_like(resident)
    unpooled, pooled = (partial(cla.Array, queue, allocator=each) for each in (None, pool))

    def directly(empty: Callable[..., Any]) -> None:
        run_directly(layers, empty, resident, result, queue)
        queue.finish()

    directly(pooled)
    return [
        _planned(loaded, resident, result),
        Contender("unpooled buffers", partial(directly, unpooled), _peak(directly, unpooled)),
        Contender("pyopencl MemoryPool", partial(directly, pooled), pool.managed_bytes),
    ]


def _planned(loaded: am.LoadedNetwork, photo: Any, result: Any) -> Contender:
    frame = partial(loaded.run, {"photo": photo}, {"result": result})
    return Contender("armalloc", frame, loaded.pool_bytes)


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
