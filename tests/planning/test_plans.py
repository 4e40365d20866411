import numpy as np
import pytest

from armalloc import BlobPlan, Plan, Trace, TraceError

TRACE = Trace([0, 0], [1, 1], [4, 4])


@pytest.mark.parametrize("dtype", [None, "i1", "i4", ">i8", "u8"])
def test_columns_of_any_integer_type_keep_their_values(dtype):
    def column(*values):
        return np.array(values, dtype) if dtype else values

    plan = Plan(TRACE, column(0, 4), False)
    assert (plan.offsets.tolist(), plan.size) == ([0, 4], 8)
    blobs = BlobPlan(TRACE, column(1, 0), column(4, 4), column(1, 2), 8)
    assert (blobs.blob_of.tolist(), blobs.alignments.tolist(), blobs.size) == ([1, 0], [1, 2], 8)


@pytest.mark.parametrize("column", [np.array([0.0, 4.0]), [0], np.zeros((2, 1), int), None])
def test_other_columns_are_refused(column):
    with pytest.raises(TraceError, match="offsets"):
        Plan(TRACE, column, False)
    with pytest.raises(TraceError, match="alignments"):
        BlobPlan(TRACE, [0, 1], [4, 4], column, 8)
