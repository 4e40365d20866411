import copy
import pickle

import numpy as np
import pytest
from hypothesis import given

from armalloc import TraceError
from armalloc.planning import Trace, plan, plan_blobs, validate
from armalloc.planning._trace import MAX_BUFFERS
from tests.planning.problems import traces

GOOD = {"lower": [0, 3, 0], "upper": [3, 9, 9], "size": [4, 6, 5], "ids": ["a", "b", "c"]}


def test_lifetimes_are_half_open():
    trace = Trace(**GOOD)
    assert (len(trace), trace.total_bytes, trace.lower_bound) == (3, 15, 11)
    assert trace.peak_buffers().tolist() == [1, 2]


@given(traces())
def test_the_peak_is_the_fullest_moment(trace):
    live = [trace.size[(trace.lower <= t) & (t < trace.upper)].sum() for t in range(40)]
    assert trace.lower_bound == max(live) == trace.size[trace.peak_buffers()].sum()


def test_defaults():
    trace = Trace(range(2), (5, 5), np.array([1, 0], np.uint8))
    assert list(trace.ids) == ["0", "1"]
    assert trace.alignment.tolist() == [1, 1]
    assert trace.fixed.tolist() == trace.hint.tolist() == [-1, -1]
    assert trace.size.dtype == np.int64


def test_an_empty_trace_has_empty_plans():
    trace = Trace([], [], [])
    assert (trace.lower_bound, len(trace.peak_buffers())) == (0, 0)
    for result in (plan(trace), plan(trace, capacity=0), plan_blobs(trace)):
        assert (result.size, result.lower_bound, result.optimal) == (0, 0, True)
    validate(trace, [])


def test_a_trace_cannot_change():
    size = np.array([4, 6, 5])
    trace = Trace(**GOOD | {"size": size})
    size[0] = 99
    assert trace.size[0] == 4
    with pytest.raises(ValueError, match="read-only"):
        trace.size[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        trace.size.flags.writeable = True
    with pytest.raises(AttributeError, match="immutable"):
        trace.size = size
    with pytest.raises(AttributeError, match="immutable"):
        del trace.size


@pytest.mark.parametrize(
    ("change", "index", "message"),
    [
        ({"lower": [0, -1, 0]}, 1, "'b': lower is -1"),
        ({"lower": [0, 9, 0]}, 1, "'b': lower is 9 and upper is 9"),
        ({"size": [4, 6, -5]}, 2, "'c': size is -5"),
        ({"size": [4, 6.5, 5]}, 1, "'b': size is 6.5"),
        ({"size": [4, "6", 5]}, 1, "'b': size is '6'"),
        ({"size": np.ones((3, 2), int)}, 0, "give an integer"),
        ({"size": [4, 2**63, 5]}, 1, "'b': size does not fit"),
        ({"size": np.array([4, 2**63, 5], np.uint64)}, 1, "'b': size does not fit"),
        ({"size": [2**61, 2**61, 5]}, 1, r"'b': .* add up to 2\*\*62"),
        ({"size": [2**63 - 1] * 3}, 0, r"2\*\*62"),
        ({"alignment": 2**61}, 1, r"2\*\*62"),
        ({"alignment": 2**70}, 0, "alignment does not fit"),
        ({"fixed": [-1, -1, 2**62 - 12]}, 2, r"2\*\*62"),
        ({"alignment": [1, 0, 1]}, 1, "'b': alignment is 0"),
        ({"alignment": 1.5}, None, "alignment must be a sequence"),
        ({"alignment": 4, "fixed": [0, 6, -1]}, 1, "'b': the fixed offset 6 must be a multiple"),
        ({"fixed": [0, -2, -1]}, 1, "'b': the fixed offset is -2"),
        ({"hint": [0, -2, -1]}, 1, "'b': hint is -2"),
        ({"upper": [3, 9]}, None, "upper has 2 values for 3 buffers"),
        ({"lower": None}, None, "lower must be a sequence"),
        ({"ids": ["a", "b", "a"]}, 2, "'a': its id is used twice"),
        ({"ids": "abc"}, None, "ids must be a sequence of 3"),
        ({"lower": range(MAX_BUFFERS + 1)}, None, "more than the limit"),
        ({"lower": range(10**30)}, None, "more than the limit"),
    ],
)
def test_bad_values_are_named(change, index, message):
    with pytest.raises(TraceError, match=message) as caught:
        Trace(**GOOD | change)
    assert caught.value.index == index


def test_the_largest_values_are_planned():
    trace = Trace([0, 1, 2], [2, 2**63 - 1, 3], [2**60 + 1, 2**60 + 3, 2**60], [2**58, 3, 2**57])
    result = plan(trace, time_limit=10)
    validate(trace, result.offsets)
    assert result.optimal


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_traces_and_plans_can_be_copied(clone):
    trace = Trace(**GOOD, alignment=[1, 2, 4], hint=[-1, 8, 0], has_gaps=True)
    original, blobs = plan(trace), plan_blobs(trace)
    twin = clone(original)
    assert twin.offsets.tolist() == original.offsets.tolist()
    assert not twin.offsets.flags.writeable
    assert clone(blobs).blob_of.tolist() == blobs.blob_of.tolist()
    for same in (twin.trace, clone(trace)):
        assert (same.ids, same.has_gaps) == (trace.ids, True)
        for column in ("lower", "upper", "size", "alignment", "fixed", "hint"):
            assert getattr(same, column).tolist() == getattr(trace, column).tolist()


@pytest.mark.parametrize("function", [plan, plan_blobs, lambda trace: validate(trace, [])])
def test_only_whole_traces_are_taken(function):
    with pytest.raises(TraceError, match="must be of type Trace"):
        function("trace.csv")
    with pytest.raises(AttributeError):
        function(Trace.__new__(Trace))
