"""The kernels in NumPy. Each writes its last argument."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.cli._demo.pipeline import Layers

Array = NDArray[Any]
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def brightness(photo: Array, out: Array) -> None:
    np.matmul(photo, LUMA, out=out)


def shrink(plane: Array, out: Array, axis: int) -> None:
    centres = 2 * np.arange(out.shape[axis])
    taps = zip(range(-2, 3), (1, 4, 6, 4, 1), strict=True)
    out[...] = sum(weight / 16 * plane.take(centres + at, axis, mode="clip") for at, weight in taps)


def grow(plane: Array, out: Array, axis: int) -> None:
    places = np.arange(out.shape[axis])
    before, after = (plane.take((places + up) // 2, axis, mode="clip") for up in (0, 1))
    out[...] = 0.5 * (before + after)


def boost(plane: Array, smooth: Array, out: Array) -> None:
    detail = plane - smooth
    out[...] = detail + 1.5 * detail / (1 + np.abs(detail) / 6)


def recolour(photo: Array, plane: Array, out: Array) -> None:
    out[...] = np.rint(photo + (plane - photo @ LUMA)[..., None]).clip(0, 255)


LAYERS: Layers = {
    "brightness": brightness,
    "shrink_x": partial(shrink, axis=1),
    "shrink_y": partial(shrink, axis=0),
    "grow_x": partial(grow, axis=1),
    "grow_y": partial(grow, axis=0),
    "boost": boost,
    "add": np.add,
    "recolour": recolour,
}
