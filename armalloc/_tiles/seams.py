"""Compares what two tiles, or a tile and a whole call, give for the same elements."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.errors import LayerError

Array = NDArray[Any]
Alter = Callable[[Array], None] | None  # changes a copy of an input in place

# Running sums and FFTs round differently on each tile: by up to so many epsilons of its largest
# value, for floats of 16 bits, of 32 bits, and of more.
EPSILONS = {16: 2, 32: 16}
EPSILONS_OF_DOUBLES = 4096
# Where large values cancel, a small result carries their rounding. So results may also differ by so
# many times the measured rounding, but not by more than this share of the largest result.
NOISE_FACTOR, MOST_NOISE = 16, 0.01
SAMPLES = 4096  # the elements of a result on which rounding is measured
# Below this difference, the error says that magnified rounding may be the cause.
SLIGHT = 1e-5


class Seams:
    """Holds the slice that a tile shares with a neighbour, until the neighbour has its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, bytes | Array] = {}

    def difference(self, seam: Hashable, part: Array) -> float:
        """Call this from both tiles, in any order. The second call gets the `difference`."""
        # Bytes are copied and compared without handing over the GIL, unlike arrays.
        own = part.copy() if part.dtype.hasobject else part.tobytes()
        with self._lock:
            other = self._waiting.pop(seam, None)
            if other is None:
                self._waiting[seam] = own
                return 0.0
        if isinstance(other, bytes):
            if other == own:
                return 0.0
            other = np.frombuffer(other, part.dtype).reshape(part.shape)
        return difference(part, other)


def difference(one: Array, other: Array) -> float:
    """The largest difference between two arrays of one shape. NaN equals NaN.

    It is infinite where unequal elements are not both finite numbers.
    """
    if one.dtype.names:
        return max(difference(one[name], other[name]) for name in one.dtype.names)
    with np.errstate(all="ignore"):
        unequal = np.asarray((one != other) & ((one == one) | (other == other)))
        if not unequal.any():
            return 0.0
        if one.dtype.kind not in "biufc":
            return math.inf
        wide = np.result_type(one.dtype, np.float64)
        gap = float(np.abs(one[unequal].astype(wide) - other[unequal].astype(wide)).max())
    return gap if gap > 0 else math.inf  # NaN, or integers too large for a float to tell apart


def rounding(result: Array) -> float:
    """The largest `difference` that rounding explains, in a tile with this result."""
    if result.dtype.names:
        return max(rounding(result[name]) for name in result.dtype.names)
    if result.dtype.kind not in "fc":
        return 0.0
    return _relative_rounding(result.dtype) * largest(result)


def _relative_rounding(dtype: np.dtype[Any]) -> float:
    kind = np.finfo(dtype)
    return EPSILONS.get(kind.bits, EPSILONS_OF_DOUBLES) * float(kind.eps)


def allowance(gap: float, compute: Callable[[Alter], Array]) -> float:
    """What rounding explains in a tile. If `rounding` falls short of `gap`, this measures it.

    `compute(alter)` gives the tile's result, after calling `alter`, if any, on each input's copy.
    """
    result = compute(None)
    allowed = rounding(result)
    if gap <= allowed or result.dtype.kind not in "fc":
        return allowed
    every, most, shape = result.size // SAMPLES | 1, largest(result), result.shape
    sample = result.flat[::every]
    del result  # since the next takes its room

    def change(nudge: _Nudge) -> Array:
        nudged = compute(nudge)
        with np.errstate(all="ignore"):
            return nudged.reshape(shape).flat[::every] - sample

    try:
        changes, noise = change(nudge := _Nudge("fc", 1)), 0.0
        if nudge.step:
            # Two opposite changes add up to nothing but rounding.
            with np.errstate(all="ignore"):
                noise = NOISE_FACTOR * _typical(changes + change(_Nudge("fc", -1)))
        else:
            changes = change(nudge := _Nudge("iu", 1))
    except (IndexError, ValueError):  # the function may refuse that data
        return allowed
    if not nudge.step:
        return allowed
    relative, cancelled = _relative_rounding(sample.dtype), _typical(changes) / nudge.step
    noise = max(noise, relative * cancelled)
    # A result may be nothing but rounding, as a high-pass of a flat area is.
    if most <= min(noise, relative * nudge.largest):
        return noise
    return max(allowed, min(noise, MOST_NOISE * most))


def _typical(changes: Array) -> float:
    """The median, since a threshold turns a few small changes into large ones."""
    return float(np.median(np.nan_to_num(np.abs(changes), posinf=0)))


class _Nudge:
    """Changes some elements a little, in the inputs whose types are of these kinds."""

    def __init__(self, kinds: str, sign: int) -> None:
        self.kinds, self.sign = kinds, sign
        self.largest = 0.0  # of those inputs
        self.step = 0.0  # the most that it changed one, as a share of that one's largest value

    def __call__(self, array: Array) -> None:
        if array.dtype.kind not in self.kinds:
            return
        most, some = largest(array), array.ravel("K")[::3]
        if array.dtype.kind in "iu":
            some ^= 1
            step = 1 / max(most, 1)
        else:
            # A long sum notices this much, and yet its square is less than rounding.
            step = math.sqrt(np.finfo(array.dtype).eps) / 4
            with np.errstate(all="ignore"):
                some += some * (self.sign * step)
        self.largest, self.step = max(self.largest, most), max(self.step, step)


def largest(array: Array) -> float:
    """The largest finite magnitude in an array of numbers."""
    with np.errstate(all="ignore"):
        magnitudes = np.abs(array)
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))


def reaches_further(
    name: str, halo: object, where: str, gap: float, optional: bool = False
) -> LayerError:
    """The error for a difference beyond rounding. An `optional` check can be turned off."""
    amount = f" by {gap:.3g}"
    if gap == math.inf:
        amount = ". If the data has NaN or infinity, fill those first: many filters spread them"
    elif optional and gap < SLIGHT:
        amount += ". If it only magnifies its rounding, as a root near 0 does, pass check=False"
    return LayerError(
        f"{name} reaches further than its halo of {halo}: {where} differ{amount}. Give a larger "
        "halo, or multiple= if it works on blocks. No halo serves a function that uses positions "
        "or the whole array, such as its mean; compute that first, and pass it in"
    )
