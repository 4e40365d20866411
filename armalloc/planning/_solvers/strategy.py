"""What to try next on a problem. Each strategy is a generator, so that its caller can stop it.

A strategy yields every few milliseconds, with the work done since, as `Search.advance` counts it.
It reads no clock and draws only from its own `Random`, so alone it is the same on every machine.
"""

import heapq
from collections.abc import Callable, Generator
from random import Random

from armalloc.planning._solvers.eviction import Eviction
from armalloc.planning._solvers.priorities import RULE_COUNT
from armalloc.planning._solvers.problem import Problem
from armalloc.planning._solvers.search import Search
from armalloc.planning._solvers.skyline import Skyline

Strategy = Generator[int, None, None]

SLICE = 500_000  # the work that a search does between two yields
# Work for each buffer of the problem:
PASS_WORK = 200  # a greedy pass
SWEEP_WORK = 50  # sorting a plan
EVICTION_WORK = 2000  # the most that the first attempt to evict may take


def unsolved(problem: Problem, goal: int) -> bool:
    return problem.size > max(goal, problem.bound)


def fit(problem: Problem, goal: int, random: Random) -> Strategy:
    """Search for a plan within the goal, until there is one or a proof that there is none."""
    search = Search(problem, random.getrandbits(64))
    search.aim(goal)
    while problem.bound <= goal < problem.size:
        yield search.advance(SLICE)


def shrink(problem: Problem, goal: int, random: Random, work: int = SLICE) -> Strategy:
    """Search for ever smaller plans, down to the goal or to a proof.

    Attempts aim at the goal, then half of the way there, a quarter and so on, and each round
    allows more failures. The goal comes first because a tight capacity prunes the most, and so is
    often easier than a loose one.
    """
    search = Search(problem, random.getrandbits(64))
    halvings = 0
    while (size := problem.size) > (lowest := max(goal, problem.bound)):
        capacity = size - max((size - lowest) >> halvings, 1)
        allowance = max(100 + len(problem) // 4, search.failures // 16)
        search.aim(capacity)
        while problem.bound <= capacity < problem.size and search.stalled < allowance:
            yield search.advance(work)
        if problem.bound > capacity:
            halvings = 1
        elif problem.size > capacity:
            halvings = (halvings + 1) % 5


def repeat_greedy(problem: Problem, goal: int, random: Random) -> Strategy:
    """Repeat the greedy pass, promoting what ended too high. For traces too large to search."""
    skyline = Skyline(problem)
    yield SWEEP_WORK * len(problem)
    while True:
        skyline.run(_below(random, RULE_COUNT))
        by_section, percent = bool(_below(random, 2)), 20 + _below(random, 80)
        for _ in range(24):
            yield PASS_WORK * len(problem)
            if not unsolved(problem, goal):
                return
            skyline.promote(by_section, percent, random.getrandbits(64))
        yield PASS_WORK * len(problem)


def evict(problem: Problem, goal: int, random: Random) -> Strategy:
    """Lower the top of the plan step by step, making room below for what stuck out.

    After a failure the next step is smaller, and gets more work.
    """
    eviction = Eviction(problem, random.getrandbits(64))
    allowance, halvings = EVICTION_WORK * len(problem), 0
    while (size := problem.size) > (lowest := max(goal, problem.bound)):
        step = min(max((size - lowest) // 16, size // 64), size - lowest) >> halvings
        capacity = size - max(step, 1)
        eviction.aim(capacity)
        yield SWEEP_WORK * len(problem)
        left = allowance
        while left > 0 and problem.size > capacity and (work := eviction.advance(SLICE)):
            left -= work
            yield work
        if problem.size > capacity:
            allowance, halvings = allowance + allowance // 8 * (left <= 0), (halvings + 1) % 6


def interleave(*strategies: Strategy) -> Strategy:
    """Share the work evenly between strategies, until one of them is done."""
    spent = [0] * len(strategies)
    while (work := next(strategies[index := spent.index(min(spent))], None)) is not None:
        spent[index] += work
        yield work


def largest_first(
    problems: list[Problem],
    goal: int,
    start: Callable[[Problem], Strategy],
    started: dict[Problem, Strategy] | None = None,
) -> Strategy:
    """Keep working on the problem that sets the plan's size, until that one is done.

    `started` holds each problem's suspended strategy. One that the caller removes starts anew.
    """
    queue = [(-problem.size, index) for index, problem in enumerate(problems)]
    heapq.heapify(queue)
    started = {} if started is None else started
    while queue:
        negated_size, index = queue[0]
        problem = problems[index]
        work = None
        if problem.size == -negated_size and unsolved(problem, goal):
            if problem not in started:
                started[problem] = start(problem)
            work = next(started[problem], None)
        if problem.size < -negated_size:
            heapq.heapreplace(queue, (-problem.size, index))
            if problem in started and not unsolved(problem, goal):
                started.pop(problem).close()
        elif work is None:
            return
        yield work or 0


def _below(random: Random, limit: int) -> int:
    # Only the generator's raw bits are the same in every version of Python.
    return random.getrandbits(64) % limit
