"""`map_tiles`: checks its arguments, chooses the tiles, and runs them."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from armalloc._checks import checked_bytes, checked_integer, round_up
from armalloc._tiles import corners, reductions
from armalloc._tiles.calls import WHOLE, Call, packed_like
from armalloc._tiles.geometry import Axis, checked_reaches
from armalloc._tiles.scheduler import RESULTS_AHEAD, Combine, Progress, run_tiles
from armalloc._tiles.sizing import Choice, Cost, choose_tiles
from armalloc._tiles.storage import Storage
from armalloc._tiles.tiling import Tiling, window_of
from armalloc.errors import OutOfMemoryError, TraceError
from armalloc.numpy import Pool

# Inputs of up to this many bytes fit the cache as they are, so they get one plain call. Under a
# limit, that needs room for so many copies of them.
SMALL, SMALL_COPIES = 1 << 20, 64
# To tell the least limit that would do, the corners may take this much, whatever the limit.
TRIAL_BYTES = 256 << 20
# A pool holds up to this much more than is live. Its pages and a thread's stack add the slack.
POOL_WASTE, THREAD_SLACK = 1.25, 3 << 20
# A reduction's tiles and their limits are the same on any number of threads up to this.
MOST_REDUCING_THREADS = 64


def map_tiles(
    fn: Callable[..., Any],
    /,
    *inputs: Any,
    halo: int | Sequence[int | None],
    multiple: int | Sequence[int] = 1,
    reduce: Combine | Sequence[Combine] | None = None,
    out: Any = None,
    memory_limit: int | str | None = None,
    threads: int | None = None,
    progress: bool | Progress = False,
    check: bool = True,
) -> Any:
    """Return ``fn(*inputs)``, computed tile by tile on every core, in a fraction of the memory.

    `fn` gets a copy of a part of each array, and returns an array or a tuple of them. An input is
    anything with a shape, a dtype and slicing, such as a memmap or an array of Zarr or HDF5. Other
    arguments go to every tile as they are.

    halo: each element of a result depends only on inputs within this many places. An integer cuts
        the first axis. A tuple has an entry for each leading axis, or None to keep that whole.
    multiple: tiles start at multiples of this, for a function that works on blocks.
    reduce: combines the tiles' results in order, as ``np.add`` does for a histogram.
    out: where to write the result, or a tuple for several. It must not overlap an input.
    memory_limit: bounds the memory beside the inputs and results, in bytes or as "200MiB".
    threads: the most to use. By default there is one for each core.
    progress: True shows a bar. A function is called with the tiles done and the tiles in all.
    check: compare the tiles at every seam and corner. A halo that is too small raises `LayerError`.

    What `fn` raises is raised here. `out` then holds some finished tiles among its old values.
    """
    reaches = checked_reaches(halo, multiple)
    limit = None if memory_limit is None else checked_bytes(memory_limit, "memory_limit")
    if threads is None:
        threads = len(os.sched_getaffinity(0))
    threads = checked_integer(threads, "threads", 1)
    if not (callable(progress) or progress in (True, False, None)):
        raise TraceError(f"progress must be True or a function of two counts, not {progress!r}")
    combine = None if reduce is None else reductions.combiner(reduce)
    if combine and any(reach and reach.halo for reach in reaches):
        raise TraceError("reduce needs a halo of 0, or the halos would be counted twice")
    if combine and out is not None:
        raise TraceError("reduce returns its result, so it takes no out")
    call = Call(fn, inputs, reaches, limited=limit is not None)
    targets = _checked_out(call, out)

    with _reporter(progress, call.name) as report:
        sizes = corners.corner_sizes(call)
        survey = None
        if _worth_cutting(call, sizes, limit):
            with _trial(call, limit) as trial_limit:
                survey = corners.survey(call, sizes, combine, check, trial_limit)
        if survey is None:
            plain = partial(_whole, call, targets, limit)
            return run_tiles(1, [plain], combine=max, progress=report)
        targets = _fitted(call, targets, survey.results)
        if combine:
            return _run(call, survey, [], combine, threads, limit, report, False)
        _run(call, survey, targets, None, threads, limit, report, check)
        return packed_like(survey.kind, [target.given for target in targets if target])


def _worth_cutting(call: Call, sizes: list[int], limit: int | None) -> bool:
    given = sum(each.bytes_after(0) for each in call.inputs.values())
    if not any(sizes) or not given:
        return False
    if limit is not None and given * SMALL_COPIES > limit:
        return True
    # The corners are computed twice, and by one thread.
    share = math.prod(2 * size / n for size, n in zip(sizes, call.lengths, strict=True) if size)
    return given > SMALL and share <= 0.25


def _whole(call: Call, targets: list[Storage | None], limit: int | None, _: int) -> Any:
    """One plain call."""
    with _trial(call, limit) as trial_limit:
        pool = Pool(trial_limit)
        returned = call.on(call.read((WHOLE,), pool), pool)
    if limit is not None and (needed := pool.stats().peak_active_bytes) > limit:
        raise _too_little(call, limit, needed, call.lengths)
    if not targets:
        return returned
    results = call.arrays_in(returned)
    _require_count(call, targets, results)
    for target, result in zip(targets, results, strict=True):
        if target:
            _require_fit(call, target, result)
    for target, result in zip(targets, results, strict=True):
        if target:
            target.write((WHOLE,), result)
    given = [t.given if t else result for t, result in zip(targets, results, strict=True)]
    return packed_like(type(returned), given)


def _run(
    call: Call,
    survey: corners.Survey,
    targets: Sequence[Any],
    combine: Combine | None,
    threads: int,
    limit: int | None,
    report: Progress | None,
    check: bool,
) -> Any:
    axes = _with_chunks(survey, [*call.inputs.values()], targets)
    cost = _cost(call, survey, targets, bool(combine))
    while True:
        most = MOST_REDUCING_THREADS if combine else threads
        choice = choose_tiles(axes, cost, most, limit, seams=check, reproducible=bool(combine))
        if limit is not None and choice.memory > limit:
            raise _too_little(call, limit, choice.memory, choice.grid.window)
        bound = _pool_limit(choice, cost, limit)
        pools = [Pool(bound) for _ in range(min(choice.threads, threads))]
        grid = choice.grid

        def reduce_tile(pool: Pool, index: int, grid: Any = grid) -> Any:
            return call.on(call.read(window_of(grid, grid.tile(index)), pool), pool)

        work = reduce_tile if combine else Tiling(call, grid, survey.results, targets).run
        try:
            workers = [partial(work, pool) for pool in pools]
            return run_tiles(grid.count, workers, combine=combine, progress=report)
        except MemoryError:
            if bound is None:
                raise
        # The function needs more for some data than for the corners. Start again, smaller.
        del workers, pools
        cost = replace(cost, working=2 * max(cost.working, bound / math.prod(grid.window)))


def _with_chunks(
    survey: corners.Survey, sources: Sequence[Storage], targets: Sequence[Storage]
) -> list[Axis]:
    """Align the tiles with the chunks of a result, which are costlier to split, or of an input."""
    axes = []
    for number, axis in enumerate(survey.axes):
        written = [
            -(-target.chunks[number] * axis.length // max(target.shape[number], 1))
            for target in targets
            if target.chunks[number] > 1
        ]
        chunk = max(written or [source.chunks[number] for source in sources])
        axes.append(replace(axis, chunk=chunk))
    return axes


def _cost(call: Call, survey: corners.Survey, targets: Sequence[Storage], reduces: bool) -> Cost:
    positions = math.prod(call.lengths)
    results = [math.prod(each.shape) * each.dtype.itemsize for each in survey.results]
    arrays = [*call.inputs.values(), *targets]
    waiting = (RESULTS_AHEAD + 2) * survey.result_bytes * reduces
    return Cost(
        widest=max(*(each.bytes_after(0) for each in call.inputs.values()), *results, 1)
        / positions,
        working=POOL_WASTE * survey.working,
        fixed=int(POOL_WASTE * survey.fixed) + waiting + max(each.buffer_bytes for each in arrays),
        seam=sum(results) / positions,
        slack=THREAD_SLACK + max(each.slack_bytes for each in arrays),
    )


def _pool_limit(choice: Choice, cost: Cost, limit: int | None) -> int | None:
    """What a thread's tile is expected to take, and its share of the rest of the limit."""
    if limit is None:
        return None
    expected = cost.fixed + cost.working * math.prod(choice.grid.window)
    return int(expected + (limit - choice.memory) / choice.threads) + THREAD_SLACK // 2


@contextmanager
def _trial(call: Call, limit: int | None) -> Iterator[int | None]:
    """Give the limit for a call whose cost is not yet known."""
    bound = None if limit is None else max(limit, TRIAL_BYTES)
    try:
        yield bound
    except MemoryError as error:
        if bound is None:
            raise
        raise OutOfMemoryError(
            f"{call.name} needs more than {bound:,} bytes for its smallest tile, and memory_limit "
            f"is {limit:,}. {_what_stays_whole(call, ())}"
        ) from error


def _too_little(call: Call, limit: int, needed: int, window: Sequence[int]) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{call.name} needs a memory_limit of at least {round_up(needed, 1024):,} bytes, not "
        f"{limit:,}. {_what_stays_whole(call, window)}"
    )


def _what_stays_whole(call: Call, window: Sequence[int]) -> str:
    shape = max((each.shape for each in call.inputs.values()), key=math.prod)
    text = f"With a halo of {corners.halo_of(call)}, the input of shape {shape} cannot be cut"
    text += f" smaller than {(*window, *shape[len(window) :])}" if window else " small enough"
    if len(shape) > sum(map(bool, call.reaches)):
        text += "; a halo for more of its axes would let those be cut too"
    return text


def _checked_out(call: Call, out: Any) -> list[Storage | None]:
    targets: list[Storage | None] = []
    several = isinstance(out, tuple | list)
    for number, array in enumerate(out if several else [out] * (out is not None)):
        what = f"out[{number}]" if several else "out"
        if array is not None and not (hasattr(array, "shape") and hasattr(array, "__setitem__")):
            raise TraceError(f"{what} must be an array to write to, not a {type(array).__name__}")
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise TraceError(f"{what} is read-only")
        targets.append(None if array is None else call.storage(array, what))
    given = [target for target in targets if target]
    pairs = itertools.product(given, call.inputs.values())
    for target, other in itertools.chain(pairs, itertools.combinations(given, 2)):
        if target.overlaps(other):
            raise TraceError(
                f"{target.what} overlaps {other.what}, so one tile would overwrite what another "
                "needs; write to a separate array"
            )
    return targets


def _fitted(call: Call, targets: list[Storage | None], results: Sequence[Any]) -> list[Any]:
    """`targets`, checked against the results, with a new array for each that has none."""
    targets = targets or [None] * len(results)
    _require_count(call, targets, results)
    for target, result in zip(targets, results, strict=True):
        if target:
            _require_fit(call, target, result)
    return [
        target or Storage(np.empty(result.shape, result.dtype), "the result")
        for target, result in zip(targets, results, strict=True)
    ]


def _require_count(call: Call, targets: Sequence[object], results: Sequence[object]) -> None:
    if len(targets) != len(results):
        raise TraceError(f"out has {len(targets)} arrays, but {call.name} returns {len(results)}")


def _require_fit(call: Call, target: Storage, result: Any) -> None:
    if target.shape != result.shape:
        raise TraceError(
            f"{target.what} has the shape {target.shape}, but {call.name} gives {result.shape}"
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TraceError(
            f"{target.what} holds {target.dtype}, but {call.name} gives {result.dtype}; convert "
            "the result with astype in the function"
        )


@contextmanager
def _reporter(progress: bool | Progress, name: str) -> Iterator[Progress | None]:
    if callable(progress) or not progress:
        yield progress or None
        return
    from tqdm.auto import tqdm

    # By default tqdm starts a thread that never ends.
    with type("Bar", (tqdm,), {"monitor_interval": 0})(desc=name, unit="tile") as bar:

        def show(done: int, count: int) -> None:
            if done:
                bar.update()
            else:
                bar.reset(count)

        yield show
