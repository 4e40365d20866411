"""Detail enhancement with a Laplacian pyramid, described once for any way of running it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import armalloc as am

LEVELS = 2
IN_PLACE = {"boost", "add"}  # each pixel of their result needs only the same one of their inputs
HALOS = {"shrink_y": 2, "grow_y": 1}  # the other kernels read only the row that they write
# The whole pipeline reaches this many rows, and halves their number at each level.
HALO, MULTIPLE = 3 * (2**LEVELS - 1), 2**LEVELS
Layers = Mapping[str, Callable[..., object]]


def enhance(step: Callable[..., Any], photo: Any) -> Any:
    """`step(kernel, shape, dtype, *inputs)` runs or records one kernel, and returns its result."""

    def shrink(plane: Any) -> Any:
        height, width = plane.shape
        narrow = step("shrink_x", (height, (width + 1) // 2), np.float32, plane)
        return step("shrink_y", ((height + 1) // 2, (width + 1) // 2), np.float32, narrow)

    def grow(plane: Any, shape: tuple[int, int]) -> Any:
        wide = step("grow_x", (plane.shape[0], shape[1]), np.float32, plane)
        return step("grow_y", shape, np.float32, wide)

    plane = step("brightness", photo.shape[:2], np.float32, photo)
    details = []
    for _ in range(LEVELS):
        coarse = shrink(plane)
        details.append(step("boost", plane.shape, np.float32, plane, grow(coarse, plane.shape)))
        plane = coarse
    while details:
        shape = details[-1].shape
        plane = step("add", shape, np.float32, details.pop(), grow(plane, shape))
    return step("recolour", photo.shape, np.uint8, photo, plane)


def as_network(layers: Layers, shape: tuple[int, ...]) -> am.Network:
    """With armalloc: each step becomes a layer, and the runtime works out the tiles."""
    network = am.Network()

    def record(kernel: str, shape: Any, dtype: Any, *inputs: Any) -> Any:
        info, halo = am.TensorInfo(shape, dtype), HALOS.get(kernel, 0)
        return network.add_layer(
            layers[kernel], inputs, info, inplace=kernel in IN_PLACE, halo=halo
        )

    photo = network.add_input("photo", am.TensorInfo(shape, np.uint8))
    network.add_output("result", enhance(record, photo))
    return network


def run_directly(layers: Layers, empty: Callable[..., Any], photo: Any, *queue: Any) -> Any:
    """Without armalloc: a step works in place, or takes a new array from `empty`."""

    def run(kernel: str, shape: Any, dtype: Any, *inputs: Any) -> Any:
        out = inputs[0] if kernel in IN_PLACE else empty(shape, dtype)
        layers[kernel](*queue, *inputs, out)
        return out

    return enhance(run, photo)
