import numpy as np
import pytest
from hypothesis import given

from armalloc import PlanError
from armalloc.planning import Trace, plan, validate
from bench._planning_traces import heavy_tailed, pinned, small_pinned, stack
from tests.planning.problems import collisions, random_trace, traces


@given(traces())
def test_every_plan_is_sound(trace):
    result = plan(trace)
    validate(trace, result.offsets, result.size)
    assert not collisions(trace, result.offsets)
    assert result.size >= result.lower_bound == trace.lower_bound
    assert result.optimal or result.size > result.lower_bound


def test_the_quick_plan_is_repeatable():
    # Too hard for the greedy passes, so the search's random choices must repeat too.
    row = np.arange(150)
    lower = row * 7919 % 61
    trace = Trace(lower, lower + 1 + row * row % 29, 1 + row**3 % 997, 1 << row % 3)
    first = plan(trace)
    assert not first.optimal
    for options in ({}, {"seed": 5, "threads": 3}):
        assert plan(trace, **options).offsets.tolist() == first.offsets.tolist()


@pytest.mark.parametrize(
    ("count", "depth", "released"),
    [
        (40, 9, (6694, 7936)),
        (200, 30, (15706, 14848)),
        (700, 60, (37956, 31360)),
        (3000, 300, (172968, 136768)),
        (20000, 50, (33621, 27264)),
    ],
)
def test_plans_are_no_larger_than_those_of_the_release(count, depth, released):
    row = np.arange(count)
    lower = row * 7919 % (count // 2 + 1)
    columns = [(1 + row**3 % 997, 1 << row % 3), (64 << row * row % 7, 64)]
    for (size, alignment), most in zip(columns, released, strict=True):
        trace = Trace(lower, lower + 1 + row * row % (depth + 1), size, alignment)
        validate(trace, plan(trace).offsets, most)


def test_a_chain_takes_two_buffers_however_long():
    steps = np.arange(50_000)
    assert plan(Trace(steps, steps + 2, np.full_like(steps, 10))).size == 20


def test_deeply_nested_lifetimes_are_stacked():
    depth = np.arange(50_000)
    result = plan(Trace(depth, 100_000 - depth, 1 + depth % 7))
    assert result.optimal
    validate(result.trace, result.offsets, result.lower_bound)


@pytest.mark.parametrize("alignment", [1, 64])
def test_many_buffers_that_are_all_alive_at_once(alignment):
    random = np.random.default_rng(0)
    lower, upper, size = random.integers((1, 1000, 1), 2000, (200_000, 3)).T
    trace = Trace(lower // 2, upper, size, alignment)
    validate(trace, plan(trace).offsets, int((-(-size // alignment) * alignment).sum()))


def test_a_large_trace_comes_near_its_bound():
    trace = random_trace(30_000, depth=20)
    validate(trace, plan(trace).offsets, int(trace.lower_bound * 1.05))


def test_the_buffer_with_most_padding_goes_on_top():
    result = plan(Trace([0, 0, 0], [1, 1, 1], [1, 64, 60], alignment=64))
    assert (result.size, result.lower_bound, result.optimal) == (129, 125, True)


def test_the_room_below_fixed_buffers_is_used():
    free = random_trace(2000, depth=10)
    lid = 2 * free.lower_bound
    trace = Trace(
        [*free.lower, 0], [*free.upper, 9999], [*free.size, 8], fixed=[-1] * len(free) + [lid]
    )
    result = plan(trace)
    validate(trace, result.offsets)
    assert (result.size, result.optimal) == (lid + 8, True)


@pytest.mark.parametrize("share", [0.0002, 0.1, 0.6])
@pytest.mark.parametrize("free", [random_trace(8000, depth=40), heavy_tailed(8000)])
@pytest.mark.parametrize("upside_down", [False, True])
def test_pinning_buffers_where_a_plan_has_them_costs_little(free, share, upside_down):
    known = plan(free)
    offsets = known.size - known.offsets - free.size if upside_down else known.offsets
    trace = pinned(free, offsets, share)
    assert trace.fixed.max() >= 0
    validate(trace, plan(trace).offsets, int(known.size * 1.1))


@pytest.mark.parametrize("seed", [14, 20, 29])
def test_small_pinned_problems_are_fitted(seed):
    trace, capacity = small_pinned(seed)
    validate(trace, plan(trace, capacity=capacity, time_limit=120).offsets, capacity)


def test_many_fixed_buffers_that_are_all_alive_at_once():
    trace = pinned(*stack(12_000), 0.1)
    validate(trace, plan(trace).offsets, int(trace.total_bytes * 1.1))


def test_fixed_buffers_that_collide_are_named():
    trace = Trace([0, 0, 1], [2, 2, 3], [4, 4, 4], ids=["x", "y", "z"], fixed=[-1, 0, 3])
    with pytest.raises(PlanError, match="fixed buffers 'y' and 'z' collide") as caught:
        plan(trace)
    assert caught.value.proven


def test_empty_buffers_take_no_room_but_keep_fixed_offsets():
    result = plan(Trace([0, 0, 0], [1, 1, 1], [0, 8, 0], fixed=[-1, -1, 4]))
    assert (result.offsets.tolist(), result.size) == ([0, 0, 4], 8)
