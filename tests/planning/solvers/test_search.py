import _thread
import itertools
import math
import signal
import threading
from random import Random

import numpy as np
import pytest

from armalloc import PlanError, TraceError
from armalloc.planning import Trace, plan, validate
from armalloc.planning._solvers import strategy, workers
from armalloc.planning._solvers.parts import gather, split
from armalloc.planning._solvers.priorities import RULE_COUNT
from armalloc.planning._solvers.search import Search, footprint
from armalloc.planning._solvers.skyline import Skyline
from tests.planning.problems import optimum, random_trace, small_trace, tiling, with_fixed

ENDLESS = random_trace(1500, depth=300, alignment=np.arange(1500) % 7 + 1)  # no proof in sight


def solve(trace, strategy, goal, greedy=True):
    """Run one strategy alone, so that no other can hide its faults. Return offsets and bound."""
    offsets = np.maximum(trace.fixed, 0)
    bound, problems = split(trace, offsets)
    for problem in problems:
        if greedy:
            Skyline(problem).run(11)
        for _ in strategy(problem, goal, Random(0)):
            pass
        bound = max(bound, problem.bound)
    gather(problems, offsets)
    return offsets, bound


@pytest.mark.parametrize("seed", range(120))
def test_it_agrees_with_brute_force(seed):
    trace = small_trace(seed, count=5 + seed % 5)
    least = optimum(trace)
    result = plan(trace, time_limit=60, threads=1 + seed % 2, seed=seed)
    validate(trace, result.offsets)
    assert (result.size, result.optimal) == (least, True)
    with pytest.raises(PlanError, match="no plan fits") as caught:
        plan(trace, capacity=least - 1)
    assert caught.value.proven

    validate(trace, solve(trace, strategy.fit, least, greedy=False)[0], least)
    assert solve(trace, strategy.fit, least - 1, greedy=False)[1] == least


@pytest.mark.parametrize("seed", range(150))
def test_it_finds_a_plan_that_is_known_to_exist(seed):
    capacity = 30 + seed
    full, offsets = tiling(20 + seed % 50, capacity, seed)
    random = np.random.default_rng(seed)
    alignment = np.gcd(offsets, random.choice([1, 1, 2, 4, 6], len(full))) if seed % 2 else 1
    size = full.size * (random.random(len(full)) > seed % 3 / 20)
    fixed = np.where(random.random(len(full)) < seed % 5 / 40, offsets, -1)
    trace = Trace(full.lower, full.upper, size, alignment, fixed=fixed)
    validate(trace, solve(trace, strategy.fit, capacity, greedy=False)[0], capacity)


@pytest.mark.parametrize("seed", range(8))
def test_a_fixed_twin_is_not_ruled_out_without_a_reason(seed):
    # The last two are alike but for their floors. Failing to put the free one where the fixed one
    # belongs says nothing about plans in which the free one lies lower.
    trace = Trace([2, 0, 0, 0], [3, 3, 2, 2], [2, 3, 1, 1], [1, 1, 4, 4], fixed=[-1, -1, 4, -1])
    (problem,) = split(trace, np.zeros(4, np.int64))[1]
    search = Search(problem, seed)
    for capacity in (8, 7, 6):
        search.aim(capacity)
        search.advance(10**6)
    assert problem.bound <= problem.size == optimum(trace) == 6


@pytest.mark.parametrize("threads", [1, 4])
def test_it_fits_what_the_quick_plan_cannot(threads):
    trace, _ = tiling(300, 1 << 20, seed=0)
    assert plan(trace).size > 1 << 20
    for goal in ({"capacity": 1 << 20}, {}):
        result = plan(trace, **goal, time_limit=120, threads=threads)
        validate(trace, result.offsets, 1 << 20)
        assert result.optimal


@pytest.mark.parametrize("strategy", [strategy.repeat_greedy, strategy.evict])
@pytest.mark.parametrize("seed", range(6))
def test_the_strategies_for_large_traces_shrink_sound_plans(strategy, seed):
    free = random_trace(1200, depth=50, seed=seed)
    random = np.random.default_rng(seed)
    alignment = random.choice([[1], [64], [1, 3, 16]][seed % 3], len(free))
    slot = random.integers(-3000, 30 if seed >= 3 else 0, len(free))
    trace = with_fixed(free.lower, free.upper, free.size, alignment, slot)
    before, _ = solve(trace, strategy, 2**62)
    goal = int((before + trace.size).max() * 0.99)
    validate(trace, solve(trace, strategy, goal)[0], goal)


@pytest.mark.parametrize("goal", [{"capacity": 1 << 20}, {}])
def test_each_part_of_a_trace_gets_the_tables_in_turn(monkeypatch, goal):
    part, _ = tiling(150, 1 << 20, seed=0)
    assert plan(part).size > 1 << 20
    shift = np.repeat(np.arange(2) * part.upper.max(), len(part))
    lower, upper, size = (np.tile(column, 2) for column in (part.lower, part.upper, part.size))
    trace = Trace(lower + shift, upper + shift, size)
    _, problems = split(trace, np.zeros(len(trace), np.int64))
    monkeypatch.setattr(workers, "TABLE_BYTES", max(map(footprint, problems)))
    monkeypatch.setattr(strategy, "repeat_greedy", None)  # what a part without tables would get
    assert plan(trace, **goal, time_limit=120, threads=1).size == 1 << 20


@pytest.mark.parametrize("seed", range(30))
def test_every_pass_and_eviction_keeps_clear_of_fixed_buffers(seed):
    free, random = random_trace(120, depth=3 + seed, seed=seed), np.random.default_rng(seed)
    unit = 1 << 44 * (seed % 2)  # up to the limit on bytes
    alignment = random.choice([[1], [64], [1, 3, 16, 100]][seed % 3], len(free)) * unit
    slot = random.integers(-9000, 9000, len(free)) * unit // alignment
    trace = with_fixed(free.lower, free.upper, free.size * unit - seed % 2, alignment, slot)

    def briefly(problem, goal, random):
        return itertools.islice(strategy.evict(problem, goal, random), 12)

    for rule in range(RULE_COUNT):
        offsets = np.maximum(trace.fixed, 0)
        _, problems = split(trace, offsets)
        for problem in problems:
            Skyline(problem).run(rule)
        gather(problems, offsets)
        validate(trace, offsets)
    validate(trace, solve(trace, briefly, 0)[0])


def test_a_capacity_that_the_quick_plan_meets_gives_the_quick_plan():
    trace = random_trace(300, depth=40)
    quick = plan(trace)
    assert plan(trace, capacity=10**30).offsets.tolist() == quick.offsets.tolist()


def test_running_out_of_time_is_no_proof():
    with pytest.raises(PlanError, match="one may exist") as caught:
        plan(ENDLESS, capacity=ENDLESS.lower_bound + 100, time_limit=0.05)
    assert not caught.value.proven
    result = plan(ENDLESS, time_limit=0)
    validate(ENDLESS, result.offsets)
    assert not result.optimal


def test_gaps_forbid_every_proof():
    trace = Trace([0, 0], [9, 9], [4, 4], has_gaps=True)
    assert not plan(trace, time_limit=60).optimal
    with pytest.raises(PlanError, match="gaps") as caught:
        plan(trace, capacity=7)
    assert not caught.value.proven


def test_progress_comes_on_the_calling_thread_and_never_worsens():
    seen = []
    result = plan(
        ENDLESS, time_limit=0.3, progress=lambda now: seen.append((threading.get_ident(), now))
    )
    threads, reports = zip(*seen, strict=True)
    assert set(threads) == {threading.get_ident()}
    sizes = [report.size for report in reports]
    assert sizes == sorted(sizes, reverse=True)
    assert (reports[-1].size, reports[-1].lower_bound) == (result.size, result.lower_bound)
    assert reports[-1].elapsed >= 0.3


def searching():
    return any(thread.name == "armalloc-search" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("stop", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (_thread.interrupt_main, KeyboardInterrupt)],
)
def test_an_endless_search_stops_cleanly(stop, error, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(error):
        plan(ENDLESS, time_limit=math.inf, progress=lambda _: searching() and stop())
    assert not searching()


def test_a_worker_that_fails_is_heard(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(strategy, "repeat_greedy", exhausted)
    with pytest.raises(MemoryError):
        plan(ENDLESS, time_limit=math.inf)
    assert not searching()


@pytest.mark.parametrize(
    "option",
    [
        {"capacity": -1},
        {"capacity": 1.5},
        {"time_limit": -1},
        {"time_limit": math.nan},
        {"time_limit": "1"},
        {"threads": 0},
        {"seed": -1},
        {"progress": 3},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(TraceError, match=next(iter(option))):
        plan(Trace([0], [1], [1]), **option)
