"""Writing traces and plans as MiniMalloc's CSV, which has no quotes, mark or blank lines."""

from collections.abc import Iterable

import numpy as np

from armalloc.planning._disk import FilePath, write_whole
from armalloc.planning._formats.csv_cells import write_id
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._plans import BlobPlan, Plan, end_to_end
from armalloc.planning._trace import Trace


def write(subject: Trace | Plan | BlobPlan | GraphPlan, path: FilePath) -> None:
    if isinstance(subject, GraphPlan):
        write(subject.buffer_plan, path)
    elif isinstance(subject, Plan):
        _write(subject.trace, path, offset=subject.offsets.tolist())
    elif isinstance(subject, BlobPlan):
        # With offsets, the file is also a plan like any other.
        offsets = end_to_end(subject).offsets.tolist()
        _write(subject.trace, path, blob=subject.blob_of.tolist(), offset=offsets)
    elif np.any(subject.fixed >= 0):
        # MiniMalloc would take -1 for an offset; an empty cell it refuses.
        _write(subject, path, offset=("" if at < 0 else at for at in subject.fixed.tolist()))
    else:
        _write(subject, path)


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
