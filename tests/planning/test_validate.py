import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from armalloc import PlanError, TraceError
from armalloc.planning import Trace, validate
from tests.planning.problems import collisions, tiling

TRACE = Trace([0, 3, 0], [3, 9, 9], [4, 4, 4], [1, 2, 1], ["a", "b", "c"], fixed=[-1, -1, 4])


def test_buffers_may_touch_in_time_and_in_space():
    assert validate(TRACE, [0, 0, 4], capacity=8) is None


@pytest.mark.parametrize(
    ("offsets", "capacity", "message"),
    [
        ([1, 0, 4], None, r"'a' and 'c' collide: .* time 0, in bytes \[1, 5\) and \[4, 8\)"),
        ([0, 6, 4], None, "'b' and 'c' collide: .* time 3"),
        ([-4, 0, 4], None, "'a' at offset -4 lies below 0"),
        ([0, 9, 4], None, "'b' .* alignment, 2"),
        ([0, 0, 5], None, "'c' .* fixed at offset 4"),
        ([0, 0, 4], 7, "'c' .* ends at 8, beyond the capacity of 7"),
        ([2**63 - 2, 0, 4], None, "'a' .* 64 bits"),
    ],
)
def test_each_broken_rule_is_named(offsets, capacity, message):
    with pytest.raises(PlanError, match=message):
        validate(TRACE, offsets, capacity)


@pytest.mark.parametrize("offsets", [[0, 0], [0, 0.5, 4], None, [0, 2**64, 4]])
def test_offsets_must_be_a_column_of_integers(offsets):
    with pytest.raises(TraceError, match="offsets"):
        validate(TRACE, offsets)


@given(st.lists(st.tuples(*[st.integers(0, top) for top in (8, 3, 4, 14)]), max_size=8))
def test_it_agrees_with_a_check_of_all_pairs(rows):
    lower, length, size, offsets = np.array(rows, int).reshape(-1, 4).T
    trace = Trace(lower, lower + length + 1, size)
    if pairs := collisions(trace, offsets):
        with pytest.raises(PlanError, match="|".join(f"'{a}' and '{b}'" for a, b in pairs)):
            validate(trace, offsets)
    else:
        validate(trace, offsets)


@pytest.mark.parametrize("shift", [-1, 1])
def test_moving_any_buffer_of_a_full_plan_by_a_byte_spoils_it(shift):
    trace, offsets = tiling(150, 1000, seed=1)
    validate(trace, offsets, 1000)
    for row in range(len(trace)):
        with pytest.raises(PlanError):
            validate(trace, offsets + shift * (np.arange(len(trace)) == row), 1000)
