"""Plans for pools that hand out whole blobs."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from armalloc._checks import checked_instance
from armalloc.errors import TraceError
from armalloc.planning._plans import BlobPlan
from armalloc.planning._solvers.blobs import assign, deepening
from armalloc.planning._trace import MAX_PLAN_BYTES, Column, Trace

MAX_PASSES = 16
PASS_BUFFERS = 100_000  # passes beyond the second stop when they have placed this many in all


def plan_blobs(trace: Trace) -> BlobPlan:
    """Give each buffer a whole blob, which it shares with buffers that are never live with it.

    Use it where memory cannot be split at offsets. It usually needs more bytes than `plan`, and
    allows no fixed offsets. The same trace gives the same plan on any machine.
    """
    checked_instance(trace, Trace, "trace")
    if len(pinned := np.flatnonzero(trace.fixed >= 0)):
        raise TraceError(
            f"buffer {trace.ids[pinned[0]]!r} has a fixed offset, but blobs have no offsets;"
            " drop the fixed offsets, or plan offsets"
        )
    _, ranks = np.unique(np.concatenate((trace.lower, trace.upper)), return_inverse=True)
    lo, hi = ranks.astype(np.int64, copy=False).reshape(2, -1)
    order = np.argsort(-trace.size)
    bound = int(trace.size[order[deepening(lo[order], hi[order])]].sum())

    blob_of, best = np.empty_like(lo), None
    passes = min(max(PASS_BUFFERS // (len(trace) + 1), 2), MAX_PASSES)
    for start, end, tie_break in islice(_variants(lo, hi), passes):
        order = np.lexsort((tie_break, -trace.size))
        blobs = assign(start[order], end[order])
        # Blobs are numbered as they are opened, each by its largest buffer.
        sizes = trace.size[order[np.diff(np.maximum.accumulate(blobs), prepend=-1) > 0]]
        if best is None or sizes.sum() < best.sum():
            blob_of[order], best = blobs, sizes
        if best.sum() == bound:
            break
    assert best is not None
    return BlobPlan(trace, blob_of, best, _alignments(trace, blob_of, len(best)), bound)


def _variants(lo: Column, hi: Column) -> Iterator[tuple[Column, Column, Column]]:
    """Time forwards and backwards, with ever new ways to order buffers of one size."""
    last = hi.max(initial=0)
    directions = (lo, hi), (last - hi, last - lo)
    for start, end in directions:
        yield start, end, start * (last + 1) - end
    for start, end in directions:
        yield start, end, start - end
    for start, end in directions:
        yield start, end, end
    scrambled = lo * (last + 1) + hi
    while True:
        for start, end in directions:
            scrambled = scrambled % 2_147_483_647 * 48_271
            yield start, end, start + scrambled % 1021 * last // 4096


def _alignments(trace: Trace, blob_of: Column, count: int) -> Column:
    """The least alignment of each blob that suits all its buffers."""
    alignments = np.ones(count, np.int64)
    np.maximum.at(alignments, blob_of, trace.alignment)
    for row in np.flatnonzero(alignments[blob_of] % trace.alignment).tolist():
        common = math.lcm(int(alignments[blob_of[row]]), int(trace.alignment[row]))
        if common >= MAX_PLAN_BYTES:
            raise TraceError(
                f"buffer {trace.ids[row]!r} shares a blob with buffers whose alignments have no"
                " common multiple below 2**62; use powers of two"
            )
        alignments[blob_of[row]] = common
    return alignments
