"""Tries the function on the inputs' corners, to learn its results and its cost, and to check it.

Each corner is computed alone, and so is a small array made of all of them joined. A local function
gives the same in both, away from the joins. Since the ends of the joined array are the input's own,
this also catches one that wraps around or flips.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from armalloc._checks import round_up
from armalloc._tiles import backgrounds, outlines, reductions, seams
from armalloc._tiles.calls import WHOLE, Call, Result
from armalloc._tiles.geometry import Axis, Index, Reach
from armalloc._tiles.scheduler import Combine
from armalloc._tiles.seams import Alter, Array
from armalloc.errors import LayerError
from armalloc.numpy import Pool

# A corner has this many elements if the array allows, so that there is something to compare.
ELEMENTS = 1 << 14
# A function may refuse a short array, or one that its blocks do not divide. So each further try
# grows the corner, to a multiple of the gcd of the input's length and the next of these numbers.
FACTORS = (12, 240, 100_800, 100_800, 100_800, 1)
# An axis shorter than this stays whole if it is too short to tell by what factor it shrinks.
SHORT_AXIS = 256


@dataclass(frozen=True)
class Survey:
    """What the corners show of the function."""

    axes: list[Axis]
    kind: type  # of what the function returns
    results: list[Result]  # none for a reduction
    working: float  # the bytes alive at once, for each position of a window
    fixed: int  # those that do not grow with the window
    result_bytes: int  # of the joined corners
    range_finder: backgrounds.RangeFinder | None = None  # if the check found only background


class _Misfit(LayerError):
    """A result's shape does not follow the inputs'."""

    def __init__(self, message: str, factors: dict[int, int]) -> None:
        super().__init__(message)
        self.factors = factors  # for each axis at fault, the factor by which it seems to shrink


def corner_sizes(call: Call) -> list[int]:
    """A corner's length along each leading axis; 0 where that is whole, or too short to cut."""
    sizes = []
    for reach, length in zip(call.reaches, call.lengths, strict=True):
        size = reach and round_up(max(2 * reach.halo, reach.margin) + 1, reach.step)
        sizes.append(size if size and 2 * size <= length else 0)
    trailing = max(math.prod(each.shape[len(sizes) :]) for each in call.inputs.values())
    while trailing * _positions(sizes, call.lengths) < ELEMENTS:
        short = [axis for axis, size in enumerate(sizes) if 0 < 16 * size <= call.lengths[axis]]
        if not short:
            break
        sizes[min(short, key=sizes.__getitem__)] *= 2
    return sizes


def _positions(sizes: Sequence[int], lengths: Sequence[int]) -> int:
    return math.prod(size or length for size, length in zip(sizes, lengths, strict=True))


def _shrinking(size: int, given: int) -> int:
    """The whole factor nearest to that by which `size` elements became `given`."""
    return max(round(size / (given or 0.5)), 1)


def survey(
    call: Call, sizes: list[int], combine: Combine | None, check: bool, limit: int | None
) -> Survey | None:
    """Try corners of `sizes`, and larger ones if the function cannot take those.

    None means that no axis is long enough to tell its scale.
    """
    failure: Exception | None = None
    for factor in FACTORS:
        corners = _Corners(call, sizes, combine, limit)
        try:
            found = corners.survey()
        except MemoryError:
            if failure is None:
                raise
            break
        except Exception as error:
            failure = error
        else:
            if not check:
                return found
            corners.compare(found)
            if not combine and any(map(outlines.is_mask, call.arrays_in(corners.whole))):
                outlines.require_local(call, found.results, sizes, corners.pool)
            return replace(found, range_finder=corners.range_finder())
        tried, sizes = sizes, _grown(call, sizes, factor, failure)
        if not any(sizes):
            return None
        if sizes == tried:
            break
    assert failure is not None
    raise LayerError(str(failure)) if isinstance(failure, _Misfit) else failure


def check_sprinkled(call: Call, found: Survey, combine: Combine | None, limit: int | None) -> None:
    """If the corners held only background, compare them again with numbers from real tiles."""
    if not (found.range_finder and found.range_finder.ranges):
        return
    sizes = [axis.least for axis in found.axes]
    real = _Corners(call, sizes, combine, limit)
    real.reaches = [axis.reach for axis in found.axes]
    real.locate_far_corner()
    corners = _Corners(real.sprinkled(found.range_finder.ranges), sizes, combine, limit)
    try:
        with np.errstate(all="ignore"):
            corners.compare(corners.survey())
    except Exception as error:
        # Only a difference counts. The function, or reduce, may refuse such data.
        if type(error) is LayerError and error.__cause__ is None:
            raise


def _grown(call: Call, sizes: list[int], factor: int, failure: Exception) -> list[int]:
    grown = list(sizes)
    for axis, (size, reach) in enumerate(zip(sizes, call.reaches, strict=True)):
        length = call.lengths[axis]
        if not (size and reach):
            continue
        if not isinstance(failure, _Misfit):
            unit = math.lcm(reach.step, math.gcd(length, factor))
            wanted = round_up(size + min(size, 64), unit)
            grown[axis] = max(min(wanted, length // 2 // unit * unit), size)
        elif down := failure.factors.get(axis):
            # A result of more than `down` elements tells the factor for certain.
            elements = max(min(2 * down + 1, length // 16 // down), min(down + 1, 8))
            wanted = round_up(max(size + 1, down * elements), math.lcm(reach.step, down))
            if 2 * wanted <= length or length < SHORT_AXIS:
                grown[axis] = wanted if 2 * wanted <= length else 0
    return grown


class _Corners:
    """The corners of one size. Each is named by a 0 or a 1 for the near or far end of each axis."""

    def __init__(
        self, call: Call, sizes: list[int], combine: Combine | None, limit: int | None
    ) -> None:
        self.call, self.sizes, self.combine, self.limit = call, sizes, combine, limit
        self.names = list(itertools.product(*((0, 1) if size else (0,) for size in sizes)))
        self.reaches = [r if size else None for r, size in zip(call.reaches, sizes, strict=True)]
        self.pool = Pool(limit)

    def survey(self) -> Survey:
        call, lengths = self.call, self.call.lengths
        near = tuple(slice(0, size) if size else WHOLE for size in self.sizes)
        self.first = call.first(near, self.pool)
        first_peak = self.pool.stats().peak_active_bytes
        firsts = () if self.combine else call.arrays_in(self.first)
        scales = self._scales(firsts)
        for axis, reach in enumerate(self.reaches):
            if reach:
                step = math.lcm(reach.step, *(each[axis].step for each in scales))  # type: ignore[union-attr]
                self.reaches[axis] = Reach(reach.halo, step)
        self.locate_far_corner()

        pool = Pool(self.limit)
        self.whole = call.on(self._join(pool), pool)
        peak, result_bytes = pool.stats().peak_active_bytes, pool.active_bytes
        wholes = () if self.combine else call.arrays_in(self.whole, len(firsts))
        results = list(map(self._result, firsts, wholes, scales))

        few, many = _positions(self.sizes, lengths), math.prod(self.joined)
        working = max((peak - first_peak) / (many - few), call.nbytes / math.prod(lengths))
        axes = list(map(Axis, lengths, self.reaches, self.sizes))
        fixed = max(math.ceil(peak - working * many), 0)
        return Survey(axes, type(self.first), results, working, fixed, result_bytes)

    def locate_far_corner(self) -> None:
        """It starts at a whole step, so it also takes the rest after the last whole step."""
        lengths = self.call.lengths
        self.far = [
            (length - size) // reach.step * reach.step if reach else 0
            for length, size, reach in zip(lengths, self.sizes, self.reaches, strict=True)
        ]
        self.joined = [
            size + length - far
            for length, size, far in zip(lengths, self.sizes, self.far, strict=True)
        ]

    def _index(self, name: tuple[int, ...]) -> tuple[Index, Index]:
        """Where a corner lies in the inputs, and in the joined corners."""
        pairs = [
            (slice(far, None), slice(size, None)) if end else (slice(size or None),) * 2
            for end, size, far in zip(name, self.sizes, self.far, strict=True)
        ]
        return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

    def _join(self, pool: Pool) -> dict[int, Array]:
        parts = {}
        for place, source in self.call.inputs.items():
            leading = zip(self.joined, source.shape, self.sizes, strict=False)
            shape = [joined if size and length > 1 else length for joined, length, size in leading]
            with pool:
                parts[place] = np.empty((*shape, *source.shape[len(shape) :]), source.dtype)
            for name in self.names:
                where, within = (self.call.index_in(source, each) for each in self._index(name))
                source.read_into(where, parts[place][within])
        return parts

    def _scales(self, firsts: Sequence[Array]) -> list[list[Reach | None]]:
        """By what factor each result grows or shrinks along each axis."""
        factors: dict[int, int] = {}
        scales, unsure = [], None
        for first in firsts:
            if first.ndim < len(self.sizes):
                raise self._misfit(self.sizes, first, {})
            reaches = list(self.reaches)
            for axis, (reach, size) in enumerate(zip(reaches, self.sizes, strict=True)):
                if not reach:
                    continue
                given = first.shape[axis]
                up, down = max(given // size, 1), _shrinking(size, given)
                # A few elements could as well be the rounded result of another factor.
                sure = given > min(down, 7) or down == 1 or down == reach.step > 3
                if size * up != given * down or not sure:
                    unsure = first
                    factors[axis] = math.lcm(factors.get(axis, 1), down)
                reaches[axis] = replace(reach, up=up, down=down)
            scales.append(reaches)
        if unsure is not None:
            # What suits the other results must go on suiting them.
            for axis, reaches in itertools.product(factors, scales):
                factors[axis] = math.lcm(factors[axis], reaches[axis].down)  # type: ignore[union-attr]
            raise self._misfit(self.sizes, unsure, factors)
        return scales

    def _result(self, first: Array, whole: Array, reaches: list[Reach | None]) -> Result:
        if whole.ndim != first.ndim:
            raise self._misfit(self.joined, whole, self._every_axis())
        shape = list(first.shape)
        for axis, given in enumerate(whole.shape):
            if reach := reaches[axis] if axis < len(reaches) else None:
                # The function may drop what is left over after the last step, or keep it.
                fits = abs(given * reach.down - self.joined[axis] * reach.up) < reach.down
                shape[axis] = given + reach.scaled(self.far[axis] - self.sizes[axis])
            else:
                fits = given == shape[axis]
            if not fits:
                factors = {axis: _shrinking(self.joined[axis], given)} if reach else {}
                raise self._misfit(self.joined, whole, factors)
        return Result(tuple(shape), whole.dtype, reaches, self.call.lengths)

    def _every_axis(self) -> dict[int, int]:
        return dict.fromkeys(range(len(self.sizes)), 1)

    def _misfit(self, sizes: Sequence[int], result: Array, factors: dict[int, int]) -> _Misfit:
        window = [size or length for size, length in zip(sizes, self.call.lengths, strict=True)]
        return _Misfit(self.call.wrong_shape(window, result), factors)

    def compare(self, found: Survey) -> None:
        call = self.call
        if self.combine:
            reductions.require_same(call.name, self._together, self._alone, self.combine)
            return
        allowed = [0.0] * len(found.results)
        for name, returned in zip(self.names, self._alone(None), strict=True):
            pairs = zip(
                call.arrays_in(returned, len(allowed)), call.arrays_in(self.whole), strict=True
            )
            for number, (part, whole) in enumerate(pairs):
                in_part, in_whole = self._away_from_joins(name, found.results[number])
                if part[in_part].shape != whole[in_whole].shape:
                    raise LayerError(str(self._misfit(self.sizes, part, {})))
                gap = seams.difference(part[in_part], whole[in_whole])
                if gap > allowed[number]:
                    allowed[number] = seams.allowance(gap, partial(self._array_together, number))
                if gap > allowed[number]:
                    where = "its results for a corner, whole and in tiles,"
                    raise seams.reaches_further(call.name, call.halo, where, gap, optional=True)

    def range_finder(self) -> backgrounds.RangeFinder | None:
        call = self.call
        if not self.combine:
            return backgrounds.finder_for_arrays(call, call.arrays_in(self.whole))
        ends = (self._index(name)[0] for name in (self.names[0], self.names[-1]))
        near, far = (call.on(call.read(end, self.pool), self.pool) for end in ends)
        return backgrounds.finder_for_reduction(call, near, far)

    def sprinkled(self, ranges: Mapping[int, backgrounds.Range]) -> Call:
        """The call on the joined corners, with numbers from each input's range among them."""
        call, parts = self.call, self._join(self.pool)
        axis = next(axis for axis, size in enumerate(self.sizes) if size)
        far = (*(WHOLE,) * axis, slice(self.sizes[axis], None))
        for place, within in ranges.items():
            index = call.index_in(call.inputs[place], far)
            backgrounds.sprinkle(parts[place], index, within, dense=bool(self.combine))
        arguments = [parts.get(place, each) for place, each in enumerate(call.arguments)]
        sprinkled = Call(call.fn, arguments, call.reaches, call.limited)
        sprinkled.halo = call.halo
        return sprinkled

    def _alone(self, alter: Alter) -> Iterator[Any]:
        call = self.call
        for name in self.names:
            if any(name) or alter:
                yield call.on(call.read(self._index(name)[0], self.pool), self.pool, alter)
            else:
                yield self.first

    def _together(self, alter: Alter) -> Any:
        return self.call.on(self._join(self.pool), self.pool, alter) if alter else self.whole

    def _array_together(self, number: int, alter: Alter) -> Array:
        return self.call.arrays_in(self._together(alter))[number]

    def _away_from_joins(self, name: tuple[int, ...], result: Result) -> tuple[Index, Index]:
        """The part of a corner's result that no other corner affects: alone, and when joined."""
        in_part, in_whole = [], []
        for end, size, reach in zip(name, self.sizes, result.reaches, strict=True):
            join, margin = (reach.scaled(size), reach.scaled(reach.margin)) if reach else (0, 0)
            near = slice(max(join - margin, 0)) if reach else WHOLE
            in_part.append(slice(margin, None) if end else near)
            in_whole.append(slice(join + margin, None) if end else near)
        return tuple(in_part), tuple(in_whole)
