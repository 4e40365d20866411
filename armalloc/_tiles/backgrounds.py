"""Checks a function on inputs whose corners hold only background, and so prove nothing.

A scan with a black border, or a recording that starts in silence, hides a function that divides by
the maximum or returns positions. So the run finds the first tile with another result, and
the corners are then tried again, sprinkled with numbers from the range of that tile. The function
never gets a number beyond those of its own inputs, since compiled code may index with it.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from armalloc._tiles import reductions
from armalloc._tiles.calls import Call
from armalloc._tiles.geometry import Index
from armalloc._tiles.seams import Array
from armalloc.numpy import Pool

Range = tuple[float, float]

# One element in so many is replaced: few enough that they form no long shapes.
SPARSITY = 8
NUMBERS = "biufc"  # the kinds of types that have a range


class RangeFinder:
    """Finds the range of each input in the first tile that holds more than background."""

    def __init__(self, call: Call, is_reduction: bool, background: Any) -> None:
        """`background` is a reduction's result for a corner, or each flat result's one value."""
        self._call, self._is_reduction, self._background = call, is_reduction, background
        self._lock = threading.Lock()  # guards the two below
        self._first = np.inf  # the tile's number, so that threads do not change the choice
        self.ranges: dict[int, Range] = {}

    def wants(self, index: int, returned: Any) -> bool:
        """Whether to `measure` the tile that gave this."""
        if index > self._first:
            return False
        if self._is_reduction:
            return not reductions.are_equal(returned, self._background)
        return not all(_is_all(returned[n], value) for n, value in self._background.items())

    def measure(self, index: int, window: Index, pool: Pool) -> None:
        ranges = {}
        for place, part in self._call.read(window, pool, views=True).items():
            if (found := range_of(part)) is not None:
                ranges[place] = found
        with self._lock:
            if ranges and index < self._first:
                self._first, self.ranges = index, ranges


def finder_for_reduction(call: Call, near: Any, far: Any) -> RangeFinder | None:
    """None if the results of the two corners differ."""
    return RangeFinder(call, True, near) if reductions.are_equal(near, far) else None


def finder_for_arrays(call: Call, results: Sequence[Array]) -> RangeFinder | None:
    """None if each of the joined corners' `results` has several values."""
    flat = {
        number: result.flat[0]
        for number, result in enumerate(results)
        if result.size and result.dtype.kind in NUMBERS and _is_all(result, result.flat[0])
    }
    return RangeFinder(call, False, flat) if flat else None


def _is_all(array: Array, value: Any) -> bool:
    if not array.size:
        return True
    if value != value:
        return bool(np.isnan(np.fmax.reduce(array, None)))
    return bool(array.max() == value == array.min())


def range_of(part: Array) -> Range | None:
    """None unless it has several finite numbers."""
    if part.dtype.kind not in NUMBERS or not part.size:
        return None
    low, high = (float(each.reduce(part.real, None)) for each in (np.fmin, np.fmax))
    return (low, high) if 0 < high - low < np.inf else None


def sprinkle(joined: Array, far: Index, within: Range, dense: bool) -> None:
    """Only the `far` corners get the ends of the range, so that their extremes are their own.

    If `dense`, most of their elements are replaced, so that their median moves too.
    """
    random, (low, high) = np.random.default_rng(0), within
    everywhere = joined, SPARSITY, 0.25, 0.75
    far_only = joined[far], 1 if dense else SPARSITY, -0.25, 1.25
    for part, sparsity, start, stop in everywhere, far_only:
        places = random.integers(part.size, size=-(-part.size // sparsity))
        numbers = low + (high - low) * random.uniform(start, stop, len(places))
        numbers = numbers.clip(low, high)
        with np.errstate(all="ignore"):
            part.flat[places] = numbers if part.dtype.kind in "fc" else numbers.round()
