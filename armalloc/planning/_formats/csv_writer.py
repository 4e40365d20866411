"""Writing traces and plans as MiniMalloc's CSV, which has no quotes, mark or blank lines."""

from collections.abc import Iterable

import numpy as np

from armalloc.planning._disk import FilePath, write_whole
from armalloc.planning._formats.csv_cells import write_id
from armalloc.planning._plans import BlobPlan, Plan
from armalloc.planning._trace import Trace


def write_trace(trace: Trace, path: FilePath) -> None:
    if np.any(trace.fixed >= 0):
        # MiniMalloc would take -1 for an offset; an empty cell it refuses.
        _write(trace, path, offset=("" if at < 0 else at for at in trace.fixed.tolist()))
    else:
        _write(trace, path)


def write_plan(plan: Plan, path: FilePath) -> None:
    _write(plan.trace, path, offset=plan.offsets.tolist())


def write_blob_plan(blobs: BlobPlan, path: FilePath) -> None:
    """The offsets lay the blobs end to end, so that the file is also a plan like any other."""
    starts, end = [], 0
    for size, alignment in zip(blobs.sizes.tolist(), blobs.alignments.tolist(), strict=True):
        starts.append(end + -end % alignment)
        end = starts[-1] + size
    blob_of = blobs.blob_of.tolist()
    _write(blobs.trace, path, blob=blob_of, offset=(starts[blob] for blob in blob_of))


def _write(trace: Trace, path: FilePath, **placement: Iterable[object]) -> None:
    columns: dict[str, Iterable[object]] = {
        "id": map(write_id, trace.ids),
        "lower": trace.lower.tolist(),
        "upper": trace.upper.tolist(),
        "size": trace.size.tolist(),
    }
    if np.any(trace.alignment != 1):
        columns["alignment"] = trace.alignment.tolist()
    if np.any(trace.hint >= 0):
        columns["hint"] = trace.hint.tolist()
    columns.update(placement)
    line = ",".join(["%s"] * len(columns)) + "\n"
    rows = "".join(line % row for row in zip(*columns.values(), strict=True))
    write_whole(path, (line % tuple(columns) + rows).encode())
