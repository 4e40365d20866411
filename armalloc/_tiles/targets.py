"""The arrays that `map_tiles` writes its results to."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from armalloc._tiles.calls import Call, Result
from armalloc._tiles.datasets import Dataset
from armalloc._tiles.seams import Array
from armalloc.errors import TraceError


def checked_out(call: Call, out: Any) -> list[Dataset | None]:
    """What can be checked before the function has run. Without `out`, the list is empty."""
    if out is None:
        return []
    several = isinstance(out, tuple | list)
    targets: list[Dataset | None] = []
    for number, array in enumerate(out if several else [out]):
        what = f"out[{number}]" if several else "out"
        if array is not None and not (hasattr(array, "shape") and hasattr(array, "__setitem__")):
            raise TraceError(f"{what} must be an array to write to, not a {type(array).__name__}")
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise TraceError(f"{what} is read-only")
        targets.append(None if array is None else call.dataset(array, what))
    given = [target for target in targets if target]
    pairs = itertools.product(given, call.inputs.values())
    for target, other in itertools.chain(pairs, itertools.combinations(given, 2)):
        if target.overlaps(other):
            raise TraceError(
                f"{target.what} overlaps {other.what}, so one tile would overwrite what another "
                "needs; write to a separate array"
            )
    return targets


def fitted(
    name: str, targets: Sequence[Dataset | None], results: Sequence[Result | Array]
) -> list[Dataset]:
    """`targets`, checked against the results, with a new array for each result that has none."""
    if targets and len(targets) != len(results):
        raise TraceError(f"out has {len(targets)} arrays, but {name} returns {len(results)}")
    for target, result in zip(targets, results, strict=False):
        if target and target.shape != result.shape:
            raise TraceError(
                f"{target.what} has the shape {target.shape}, but {name} gives {result.shape}"
            )
        if target and not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TraceError(
                f"{target.what} holds {target.dtype}, but {name} gives {result.dtype}; convert "
                "the result with astype in the function"
            )
    return [
        target or Dataset(np.empty(result.shape, result.dtype), "the result")
        for target, result in zip(targets or [None] * len(results), results, strict=True)
    ]
