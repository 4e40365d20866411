"""`map_tiles`: checks its arguments, chooses the tiles, and runs them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from armalloc._checks import checked_bytes, checked_integer
from armalloc._tiles import budget, corners, reductions, solids
from armalloc._tiles.calls import WHOLE, Call, packed_like
from armalloc._tiles.datasets import Dataset
from armalloc._tiles.geometry import Grid, checked_reaches
from armalloc._tiles.runner import TileRunner
from armalloc._tiles.scheduler import Combine, Progress, run_tiles
from armalloc._tiles.sizing import choose_tiles
from armalloc._tiles.targets import checked_out, fitted
from armalloc.errors import TraceError
from armalloc.numpy import Pool

# Inputs of up to this many bytes fit the cache as they are, so they get one plain call.
SMALL = 1 << 20
# Under a limit, a plain call needs room for so many copies of the inputs.
PLAIN_CALL_COPIES = 64
# One thread computes the corners twice. Above this share of the inputs, a plain call is faster.
MOST_IN_CORNERS = 0.25
# A reduction is sized for so many threads, so that its tiles and their limits never depend on them.
REDUCING_THREADS = 64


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

    `fn` gets a part of each array, and returns an array or a tuple of them. An input is
    anything with a shape, a dtype and slicing, such as a memmap or an array of Zarr or HDF5. Other
    arguments go to every tile as they are. Several threads call `fn` at once.

        blurred = map_tiles(scipy.ndimage.gaussian_filter, image, 2.0, halo=(8, 8))
        map_tiles(smooth, source, halo=1, out=target, memory_limit="200MiB", progress=True)
        total = map_tiles(np.sum, image, halo=0, reduce=np.add)

    halo: each element of a result depends only on inputs within this many places. An integer cuts
        the first axis. A tuple has an entry for each leading axis, or None to keep that whole.
        It is 0 for arithmetic, k // 2 for a filter of size k, and the sum for a chain of filters.
    multiple: tiles start at multiples of this, for a function that works on blocks.
    reduce: combines the tiles' results in order, as ``np.add`` does for a histogram. A tuple has
        one function for each result. The halo must be 0.
    out: where to write the result, or a tuple for several. It must not overlap an input.
    memory_limit: bounds the memory beside the inputs and results, in bytes or as "200MiB". If no
        tile fits, `OutOfMemoryError` gives the least limit that would do.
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
    combine = None if reduce is None else reductions.checked_combiner(reduce, reaches)
    if combine and out is not None:
        raise TraceError("reduce returns its result, so it takes no out")
    call = Call(fn, inputs, reaches, limited=limit is not None)
    given = checked_out(call, out)

    with _reporter(progress, call.name) as report:
        sizes, survey = corners.corner_sizes(call), None
        if _worth_cutting(call, sizes, limit):
            with budget.trial_limit(call, limit) as bound:
                survey = corners.survey(call, sizes, combine, check, bound)
        if survey is None:
            return _plain_call(call, given, limit, report or (lambda done, count: None))
        targets = [] if combine else fitted(call.name, given, survey.results)
        seams = check and not combine
        total, grid = _run(call, survey, targets, combine, threads, limit, report, seams)
        corners.check_sprinkled(call, survey, combine, limit)
        if seams and survey.range_finder and grid.count > 1:
            is_empty = not survey.range_finder.ranges
            solids.require_local(call, survey.results, grid, is_empty, limit)
        return total if combine else packed_like(survey.kind, [each.given for each in targets])


def _worth_cutting(call: Call, sizes: list[int], limit: int | None) -> bool:
    if not any(sizes) or not call.nbytes:
        return False
    if limit is not None and call.nbytes * PLAIN_CALL_COPIES > limit:
        return True
    share = math.prod(2 * size / n for size, n in zip(sizes, call.lengths, strict=True) if size)
    return call.nbytes > SMALL and share <= MOST_IN_CORNERS


def _plain_call(
    call: Call, given: list[Dataset | None], limit: int | None, report: Progress
) -> Any:
    report(0, 1)
    with budget.trial_limit(call, limit) as bound:
        pool = None if bound is None else Pool(bound)
        returned = call.whole(pool, views=call.nbytes > SMALL)
    if pool and limit is not None and (needed := pool.stats().peak_active_bytes) > limit:
        raise budget.too_little(call, limit, needed, call.lengths)
    if given:
        results = call.arrays_in(returned)
        targets = fitted(call.name, given, results)
        for target, result in zip(targets, results, strict=True):
            target.write((WHOLE,), result)
        returned = packed_like(type(returned), [target.given for target in targets])
    report(1, 1)
    return returned


def _run(
    call: Call,
    survey: corners.Survey,
    targets: Sequence[Dataset],
    combine: Combine | None,
    threads: int,
    limit: int | None,
    report: Progress | None,
    seams: bool,
) -> tuple[Any, Grid]:
    """Return a reduction's total, and the tiles that were used."""
    axes, cost = budget.axes_of(call, survey, targets), budget.cost_of(call, survey, targets)
    most = REDUCING_THREADS if combine else threads
    while True:
        choice = choose_tiles(axes, cost, most, limit, seams=seams, reproducible=bool(combine))
        if limit is not None and choice.memory > limit:
            raise budget.too_little(call, limit, choice.memory, choice.grid.window)
        bound = None if limit is None else budget.pool_limit(choice, cost, limit)
        runner = TileRunner(call, choice.grid, survey, targets)
        work = runner.reduce_tile if combine else runner.write_tile
        workers = [partial(work, Pool(bound)) for _ in range(min(choice.threads, threads))]
        try:
            total = run_tiles(choice.grid.count, workers, combine=combine, progress=report)
            return total, choice.grid
        except MemoryError:
            if bound is None:
                raise
        # The function needs more for some data than for the corners. Start again, smaller.
        cost = replace(cost, working=2 * max(cost.working, bound / math.prod(choice.grid.window)))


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
