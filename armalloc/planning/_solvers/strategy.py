"""What to try next on a problem. Each strategy is a generator, so that its caller can stop it.

A strategy yields every few milliseconds, with the work done since, as `Search.advance` counts it.
It reads no clock and draws only from its own `Random`, so alone it is the same on every machine.
"""

import heapq
from collections.abc import Callable, Generator
from random import Random

from armalloc.planning._solvers.band import Band
from armalloc.planning._solvers.eviction import Eviction
from armalloc.planning._solvers.priorities import RULE_COUNT
from armalloc.planning._solvers.problem import Problem
from armalloc.planning._solvers.search import Search
from armalloc.planning._solvers.skyline import Skyline

Steps = Generator[int, None, None]

SLICE = 500_000  # the work that a search does between two yields
# Work for each buffer of the problem:
PASS_WORK = 200  # a greedy pass
SWEEP_WORK = 50  # sorting a plan, or letting it sink
WINDOW_WORK = 4000  # the most that the search of a window may take
EVICTION_WORK = 2000  # the most that the first attempt to evict may take


def unsolved(problem: Problem, goal: int) -> bool:
    return problem.size > max(goal, problem.bound)


def fit(problem: Problem, goal: int, random: Random) -> Steps:
    """Search for a plan within the goal, until there is one or a proof that there is none."""
    search = Search(problem, random.getrandbits(64))
    search.aim(goal)
    while problem.bound <= goal < problem.size:
        yield search.advance(SLICE)


def shrink(problem: Problem, goal: int, random: Random, work: int = SLICE) -> Steps:
    """Search for ever smaller plans, down to the goal or to a proof.

    Attempts aim at the goal, then half of the way there, a quarter and so on, and each round is
    more patient. The goal comes first because a tight capacity prunes the most, and so is often
    easier than a loose one.
    """
    search = Search(problem, random.getrandbits(64))
    halvings = 0
    while (size := problem.size) > (lowest := max(goal, problem.bound)):
        capacity = size - max((size - lowest) >> halvings, 1)
        patience = max(100 + len(problem) // 4, search.failures // 16)
        search.aim(capacity)
        while problem.bound <= capacity < problem.size and search.stalled < patience:
            yield search.advance(work)
        if problem.bound > capacity:
            halvings = 1
        elif problem.size > capacity:
            halvings = (halvings + 1) % 5


def shrink_windows(problem: Problem, goal: int, random: Random) -> Steps:
    """Shrink a large plan by searching again in small windows of it."""
    count = len(problem)
    while (size := problem.size) > (lowest := max(goal, problem.bound)):
        target = size - max((size - lowest) >> _below(random, 5), 1)
        width = _spread(random, 32, 1024)
        # If few buffers are live at once, a window can hold them all. If not, it holds a band.
        whole = problem.pairs < 2 * width * count and _below(random, 3)
        height = count if whole else min(_spread(random, width, count), count)
        first = min(max(_below(random, count + height) - height, 0), count - height)
        band = Band(problem, target, first, first + height)
        yield SWEEP_WORK * count
        band.squeeze()
        yield SWEEP_WORK * count
        while window := band.next_window(width):
            budget = WINDOW_WORK * len(window)
            for work in shrink(window, target, random, budget // 8):
                yield work
                if (budget := budget - work) <= 0:
                    break
            band.paste(window)
            yield SWEEP_WORK * len(window)
        band.finish()
        yield SWEEP_WORK * count


def reorder(problem: Problem, goal: int, random: Random) -> Steps:
    """Repeat the greedy pass, learning from each. This suits traces too deep for any search."""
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


def evict(problem: Problem, goal: int, random: Random) -> Steps:
    """Lower the top of the plan step by step, making room below for what stuck out.

    After a failure the next step is smaller, and gets more work.
    """
    eviction = Eviction(problem, random.getrandbits(64))
    patience, halvings = EVICTION_WORK * len(problem), 0
    while (size := problem.size) > (lowest := max(goal, problem.bound)):
        step = min(max((size - lowest) // 16, size // 64), size - lowest) >> halvings
        capacity = size - max(step, 1)
        eviction.aim(capacity)
        yield SWEEP_WORK * len(problem)
        left = patience
        while left > 0 and problem.size > capacity and (work := eviction.advance(SLICE)):
            left -= work
            yield work
        if problem.size > capacity:
            patience, halvings = patience + patience // 8 * (left <= 0), (halvings + 1) % 6


def in_turns(*strategies: Steps) -> Steps:
    """Share the work evenly between strategies, until one of them is done."""
    spent = [0] * len(strategies)
    while (work := next(strategies[turn := spent.index(min(spent))], None)) is not None:
        spent[turn] += work
        yield work


def largest_first(
    problems: list[Problem],
    goal: int,
    start: Callable[[Problem], Steps],
    started: dict[Problem, Steps] | None = None,
) -> Steps:
    """Keep working on the problem that sets the plan's size, until that one is done.

    Strategies wait in `started` for their next turn. One that is taken out is started anew.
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


def _spread(random: Random, low: int, high: int) -> int:
    """A number between about `low` and `high`, with each power of two as likely as any other."""
    power = low << _below(random, max((high // low).bit_length() - 1, 1))
    return power + _below(random, power)
