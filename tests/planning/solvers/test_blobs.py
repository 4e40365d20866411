import numpy as np
import pytest
from hypothesis import given

from armalloc import TraceError
from armalloc.planning import Trace, plan_blobs, validate
from tests.planning.problems import random_trace, traces


def check(blobs):
    trace = blobs.trace
    validate(Trace(trace.lower, trace.upper, np.ones_like(trace.size)), blobs.blob_of)
    assert (blobs.sizes[blobs.blob_of] >= trace.size).all()
    assert not (blobs.alignments[blobs.blob_of] % trace.alignment).any()
    assert blobs.sizes.tolist() == sorted(blobs.sizes, reverse=True)
    assert set(blobs.blob_of.tolist()) == set(range(len(blobs.sizes)))


@given(traces(fixed=False))
def test_blobs_are_sound_and_bounded_by_the_largest_at_each_rank(trace):
    blobs = plan_blobs(trace)
    check(blobs)
    live = [np.sort(trace.size * ((trace.lower <= t) & (t < trace.upper))) for t in range(40)]
    assert blobs.size >= blobs.lower_bound == np.max(live, axis=0).sum()
    assert blobs.optimal == (blobs.size == blobs.lower_bound)


def test_small_buffers_do_not_take_a_large_blob_from_a_large_buffer():
    blobs = plan_blobs(Trace([0, 0, 1, 2], [1, 1, 3, 3], [100, 1, 1, 100]))
    assert blobs.sizes.tolist() == [100, 1]


def test_a_large_trace_comes_near_its_bound():
    blobs = plan_blobs(random_trace(20_000, depth=30))
    check(blobs)
    assert blobs.size <= 1.1 * blobs.lower_bound


def test_many_buffers_that_are_all_alive_at_once():
    row = np.arange(200_000)
    blobs = plan_blobs(Trace(row, row + len(row), row % 1000))
    assert (len(blobs.sizes), blobs.optimal) == (len(row), True)


def test_gaps_forbid_the_proof():
    assert not plan_blobs(Trace([0], [9], [4], has_gaps=True)).optimal


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fixed": [-1, 0]}, "'1' has a fixed offset"), ({"alignment": [2**40, 3**25]}, "multiple")],
)
def test_what_blobs_cannot_honour_is_refused(options, message):
    with pytest.raises(TraceError, match=message):
        plan_blobs(Trace([0, 1], [1, 2], [4, 4], **options))
