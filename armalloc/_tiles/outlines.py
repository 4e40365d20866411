"""Finds a function that follows shapes, as filling holes does, for which no halo is enough.

Seams and corners can miss one, since two tiles that both see an open shape agree. So a function
that gives masks is also tried on the outline of a box, once closed and once open at its far end.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from armalloc._checks import round_up
from armalloc._tiles import seams
from armalloc._tiles.calls import WHOLE, Call, Result
from armalloc._tiles.geometry import Index
from armalloc._tiles.seams import Array
from armalloc.errors import LayerError
from armalloc.numpy import Pool

# Along each axis a box has a free element, a wall, at least one inside, a wall and a free one.
NEAR, SHORTEST = 3, 5


def is_mask(result: Array) -> bool:
    """Whether it holds at most two different numbers."""
    if result.dtype.kind not in "biuf" or not result.size:
        return False
    return bool(((result == result.min()) | (result == result.max())).all())


def require_local(call: Call, results: Sequence[Result], sizes: Sequence[int], pool: Pool) -> None:
    """`sizes` are the corners' lengths, with 0 for an axis that is not cut."""
    for axis, reach in enumerate(results[0].reaches):
        if reach is None:
            continue
        step = math.lcm(*(each.reaches[axis].step for each in results))  # type: ignore[union-attr]
        near, margin = round_up(NEAR, step), round_up(reach.halo, step)
        lengths = [size and round_up(SHORTEST, size) for size in sizes]
        lengths[axis] = round_up(near + margin + 2, sizes[axis])
        # The middle is likelier than a corner to show the range of the values.
        window = tuple(
            slice(max(whole - part, 0) // 2, (whole + part) // 2) if part else WHOLE
            for part, whole in zip(lengths, call.lengths, strict=True)
        )
        for is_negative in (False, True):
            gap = 0.0
            with suppress(Exception), np.errstate(all="ignore"):  # it may refuse such data
                closed, opened = (
                    _near_parts(call, results, window, axis, near, end, is_negative, pool)
                    for end in (None, near + margin)
                )
                gap = max(map(_beyond_noise, closed, opened))
            if gap:
                raise LayerError(
                    f"{call.name} reaches further than its halo of {call.halo}: its result for one "
                    "end of an outline depends on the other end. No halo serves a function that "
                    "follows shapes; pass check=False if you know that yours are smaller than it"
                )


def _near_parts(
    call: Call,
    results: Sequence[Result],
    window: Index,
    axis: int,
    near: int,
    end: int | None,
    is_negative: bool,
    pool: Pool,
) -> list[Array]:
    draw = partial(_draw, (WHOLE,) * axis + (slice(end, None),) if end else None, is_negative)
    arrays = call.arrays_in(call.on(call.read(window, pool), pool, draw))
    return [
        array[(WHOLE,) * axis + (slice(result.at(axis, near)),)].copy()
        for array, result in zip(arrays, results, strict=True)
    ]


def background_and_foreground(part: Array, is_negative: bool) -> tuple[float, float]:
    """Two values that a threshold for this input is likely between."""
    top = 127 if part.dtype == np.int8 else 255
    low, high = np.fmin.reduce(part, None, initial=0), np.fmax.reduce(part, None, initial=top)
    return (high, low) if is_negative else (low, high)


def _draw(erased: Index | None, is_negative: bool, part: Array) -> None:
    """Replace an input's part by an outline."""
    if part.dtype.kind not in "biuf":
        return
    background, foreground = background_and_foreground(part, is_negative)
    part[...] = background
    part[tuple(slice(1, -1) if n >= SHORTEST else WHOLE for n in part.shape)] = foreground
    part[tuple(slice(2, -2) if n >= SHORTEST else WHOLE for n in part.shape)] = background
    if erased:
        part[erased] = background


def _beyond_noise(one: Array, other: Array) -> float:
    """Floats count only if they are still a mask, which rounding and NaN are not."""
    if one.dtype.kind == "f" and not (is_mask(one) and is_mask(other)):
        return 0.0
    return seams.difference(one, other)
