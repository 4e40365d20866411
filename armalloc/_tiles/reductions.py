"""How the results of tiles are combined, and the check that this equals the whole call."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from armalloc._tiles import seams
from armalloc._tiles.calls import packed_like
from armalloc._tiles.geometry import Reach
from armalloc._tiles.scheduler import Combine
from armalloc.errors import LayerError, TraceError

# A sum in another order rounds differently, and a Python float may have been summed in 32 bits.
TOLERANCE, TOLERANCE_OF_HALVES = 3e-4, 3e-2


def checked_combiner(reduce: Any, reaches: Iterable[Reach | None]) -> Combine:
    combine = combiner(reduce)
    if any(reach and reach.halo for reach in reaches):
        raise TraceError("reduce needs a halo of 0, or the halos would be counted twice")
    return combine


def combiner(reduce: Any) -> Combine:
    """A ufunc serves each result in a tuple; any other function gets two results as they are."""
    several = isinstance(reduce, tuple | list)
    if not all(map(callable, reduce if several else [reduce])):
        raise TraceError(
            f"reduce must be a function of two results, such as np.add, not {reduce!r}"
        )
    if not several and not isinstance(reduce, np.ufunc):
        return _refusing_nan(reduce)
    functions = list(map(_refusing_nan, reduce)) if several else []

    def combine(total: Any, result: Any) -> Any:
        count = len(result) if isinstance(result, tuple | list) else None
        if several and count != len(reduce):
            raise TraceError(f"reduce has {len(reduce)} functions, for {count or 1} results")
        if count is None:
            return reduce(total, result)
        steps = zip(functions or [reduce] * count, total, result, strict=True)
        return packed_like(type(result), [step(one, other) for step, one, other in steps])

    return combine


def _refusing_nan(reduce: Combine) -> Combine:
    """Python's min and max keep or drop a NaN by its place, which tiles would decide."""
    if reduce is not min and reduce is not max:
        return reduce

    def combine(total: Any, result: Any) -> Any:
        chosen = reduce(total, result)
        if (total != total) != (result != result):
            name = reduce.__name__
            raise TraceError(
                f"a tile gave NaN, which Python's {name} cannot order; reduce with np.{name}imum "
                f"to keep it, or with np.f{name} to skip it"
            )
        return chosen

    return combine


def require_same(
    name: str,
    whole: Callable[[seams.Alter], Any],
    parts: Callable[[seams.Alter], Iterable[Any]],
    combine: Combine,
) -> None:
    """Raise unless the results of an array's parts combine into the result of all of it.

    `whole(alter)` and `parts(alter)` compute those, after calling `alter` on each input's copy.
    """
    result = whole(None)
    kinds = _kinds_that_differ(name, result, parts(None), combine)
    if kinds and kinds <= {"f", "c"}:
        # A sum that cancels is nothing but rounding, so try data on which it does not cancel.
        with suppress(Exception):  # the function may refuse that data
            if _shapes(again := whole(_make_positive)) == _shapes(result):  # or it is no sum
                kinds = _kinds_that_differ(name, again, parts(_make_positive), combine)
    if not kinds:
        return
    raise LayerError(
        f"{name} gives another result for a corner than for its tiles, combined by reduce. It "
        "reaches further than its halo of 0, or reduce does not suit it: for a mean, return the "
        "sum and the count; for a histogram, fix the range and return only the counts"
    )


def are_equal(one: Any, other: Any) -> bool:
    """Whether two results are the same, in all that can be compared."""
    ours, theirs = dict(_leaves(one)), dict(_leaves(other))
    return ours.keys() == theirs.keys() and all(
        (leaf.shape, leaf.dtype) == (theirs[key].shape, theirs[key].dtype)
        and leaf.tobytes() == theirs[key].tobytes()
        for key, leaf in ours.items()
    )


def _shapes(result: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for _, leaf in _leaves(result)]


def _make_positive(array: seams.Array) -> None:
    if array.dtype.kind in "fc":
        array[...] = 0.73 * np.abs(array)


def _kinds_that_differ(name: str, whole: Any, parts: Iterable[Any], combine: Combine) -> set[str]:
    total, sizes = None, dict[object, float]()
    for number, part in enumerate(parts):
        for key, leaf in _leaves(part):
            if leaf.dtype.kind in "fc":
                sizes[key] = max(sizes.get(key, 0), seams.largest(leaf))
        try:
            total = combine(total, part) if number else part
        except TraceError:
            raise
        except (TypeError, ValueError) as error:
            raise LayerError(
                f"reduce cannot combine two results of {name} ({error}). It must be a function of "
                "two results, such as np.add or np.maximum, not np.sum or np.max"
            ) from error
    ours, theirs = dict(_leaves(total)), dict(_leaves(whole))
    if ours.keys() != theirs.keys():
        return {"O"}
    return {
        leaf.dtype.kind
        for key, leaf in theirs.items()
        if not _is_close(ours[key], leaf, sizes.get(key, 0))
    }


def _is_close(one: seams.Array, other: seams.Array, largest_part: float) -> bool:
    if one.shape != other.shape:
        return False
    gap = seams.difference(one, other)
    if not gap or other.dtype.kind not in "fc":
        return not gap
    tolerance = TOLERANCE_OF_HALVES if other.dtype == np.float16 else TOLERANCE
    return gap <= tolerance * max(largest_part, seams.largest(other))


def _leaves(result: Any, key: tuple[object, ...] = ()) -> Iterator[tuple[object, seams.Array]]:
    """The parts of a result that can be compared, as arrays. Objects of other types cannot."""
    if isinstance(result, Mapping | tuple | list):
        for name, each in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _leaves(each, (*key, name))
    elif isinstance(result, np.ndarray | np.generic | int | float | complex | str | set):
        yield key, np.asarray(result)
