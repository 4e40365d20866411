"""What to try next on one problem. Each strategy is a generator, so that its caller can stop it.

A strategy yields after every few milliseconds, with the work done since. It reads no clock and
draws only from its own `Random`, so on one thread it is the same on every machine.
"""

import heapq
from collections.abc import Callable, Iterator
from random import Random

from armalloc.planning._band import Band
from armalloc.planning._priorities import RULE_COUNT
from armalloc.planning._problem import Problem
from armalloc.planning._search import Search
from armalloc.planning._skyline import Skyline

Steps = Iterator[int]

PASS_WORK = 200  # of a greedy pass, for each buffer
SLICE = 500_000  # work between two yields
WINDOW_WORK = 4000
WIDTHS = (5, 10)


def unsolved(problem: Problem, goal: int) -> bool:
    return problem.size > max(goal, problem.bound)


def fit(problem: Problem, goal: int, random: Random) -> Steps:
    """Search for a plan within the goal, until there is one or a proof that there is none."""
    search = Search(problem, random.getrandbits(64))
    search.aim(goal)
    while problem.bound <= goal < problem.size:
        search.advance(SLICE)
        yield SLICE


def shrink(problem: Problem, goal: int, random: Random, work: int = SLICE) -> Steps:
    """Search for ever smaller plans, down to the goal or to a proof.

    Attempts aim at the goal, or part of the way, and grow longer. The tightest is not always the
    hardest: it prunes the most.
    """
    search = Search(problem, random.getrandbits(64))
    reported = halvings = 0
    while True:
        size, lowest = problem.size, max(goal, problem.bound)
        if size <= lowest:
            return
        capacity = size - max((size - lowest) >> halvings, 1)
        patience = search.failures + max(100 + len(problem) // 4, search.failures // 16)
        search.aim(capacity)
        while problem.bound <= capacity < problem.size and search.failures < patience:
            search.advance(work)
            yield search.work - reported
            reported = search.work
        if problem.size > capacity:
            halvings = (halvings + 1) % 5 if problem.bound <= capacity else 1


def shrink_windows(problem: Problem, goal: int, random: Random) -> Steps:
    """Shrink a large plan by searching again in small windows of it."""
    count = len(problem)
    while unsolved(problem, goal):
        size = problem.size
        target = size - max((size - max(goal, problem.bound)) >> below(random, 5), 1)
        width = spread(random, *WIDTHS)
        height = min(count, spread(random, width.bit_length() - 1, count.bit_length() + 2))
        first = min(max(below(random, count + height) - height, 0), count - height)
        band = Band(problem, target, first, first + height)
        yield 20 * count
        band.squeeze()
        yield 20 * count
        while window := band.next_window(width):
            budget = WINDOW_WORK * len(window)
            for work in shrink(window, target, random, budget // 8):
                yield work
                if (budget := budget - work) <= 0:
                    break
            band.paste(window)
            yield 100 * len(window)
        band.finish()
        yield 20 * count


def reorder(problem: Problem, goal: int, random: Random) -> Steps:
    """Repeat the greedy pass, learning from each. This suits traces too deep for any search."""
    skyline = Skyline(problem)
    while True:
        skyline.run(below(random, RULE_COUNT))
        by_section, percent = bool(below(random, 2)), 20 + below(random, 80)
        for _ in range(24):
            yield PASS_WORK * len(problem)
            if not unsolved(problem, goal):
                return
            skyline.promote(by_section, percent, random.getrandbits(64))


def in_turns(*strategies: Steps) -> Steps:
    """Share the work evenly between strategies, until one of them is done."""
    spent = [0] * len(strategies)
    while True:
        turn = spent.index(min(spent))
        work = next(strategies[turn], None)
        if work is None:
            return
        spent[turn] += work
        yield work


def largest_first(problems: list[Problem], goal: int, start: Callable[[Problem], Steps]) -> Steps:
    """Keep working on the problem that sets the plan's size, until that one is solved."""
    queue = [(-problem.size, index) for index, problem in enumerate(problems)]
    heapq.heapify(queue)
    started: dict[int, Steps] = {}
    while queue:
        negated_size, index = queue[0]
        problem = problems[index]
        if problem.size < -negated_size:
            heapq.heapreplace(queue, (-problem.size, index))
            if not unsolved(problem, goal):
                started.pop(index, None)
        elif unsolved(problem, goal):
            if index not in started:
                started[index] = start(problem)
            if (work := next(started[index], None)) is not None:
                yield work
            elif problem.size == -negated_size:
                return
        else:
            return


def below(random: Random, limit: int) -> int:
    # Only the generator's raw bits are the same in every version of Python.
    return random.getrandbits(64) % limit


def spread(random: Random, low: int, high: int) -> int:
    """A number from 2**low up to 2**high, with each power of two as likely as any other."""
    power = 1 << low + below(random, max(high - low, 1))
    return power + below(random, power)
