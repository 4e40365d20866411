"""The shape and type of a tensor."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from armalloc._checks import MAX_BYTES, checked_count
from armalloc.errors import TraceError

_MAX_DIMENSIONS = 64  # NumPy's


@dataclass(frozen=True, init=False)
class TensorInfo:
    """The `shape` and `dtype` of a dense tensor in C order, and its size as `nbytes`.

    The shape may be one integer. The type holds no Python objects. An info is immutable.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int = field(repr=False)

    def __init__(self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike) -> None:
        try:
            element = np.dtype(dtype)
        except (TypeError, ValueError) as error:
            raise TraceError(f"{dtype!r} is not a NumPy type") from error
        # Networks make one for each layer at each new shape, so the usual case is short.
        if type(shape) is tuple and element.kind in "biufc":
            nbytes = element.itemsize
            for length in shape:
                if type(length) is not int or length <= 0:
                    break
                nbytes *= length
            else:
                if nbytes <= MAX_BYTES and len(shape) <= _MAX_DIMENSIONS:
                    vars(self).update(shape=shape, dtype=element, nbytes=nbytes)
                    return
        if element.hasobject or not element.itemsize:
            raise TraceError(
                f"type {element} is not plain data of a fixed size; use a numeric type"
            )

        lengths: Any = shape if np.iterable(shape) else (shape,)
        dimensions = [checked_count(length, f"each length in shape {shape}") for length in lengths]
        while element.subdtype:
            element, inner = element.subdtype
            dimensions += inner
        if len(dimensions) > _MAX_DIMENSIONS:
            raise TraceError(f"a shape has at most 64 dimensions, not {len(dimensions)}")
        if math.prod(filter(None, dimensions)) * element.itemsize > MAX_BYTES:
            raise TraceError(f"shape {tuple(dimensions)} of {element} overflows 2**60 bytes")

        object.__setattr__(self, "shape", tuple(dimensions))
        object.__setattr__(self, "dtype", element)
        object.__setattr__(self, "nbytes", math.prod(dimensions) * element.itemsize)
