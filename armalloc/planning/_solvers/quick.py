"""The quick plan. It is bounded by work, not by the clock, so one trace always gives one plan."""

from collections.abc import Callable
from random import Random

from armalloc.planning._solvers import strategy
from armalloc.planning._solvers.priorities import RULE_COUNT
from armalloc.planning._solvers.problem import Problem
from armalloc.planning._solvers.skyline import Skyline

POLISH_WORK = 6_000_000  # for a small trace, after its greedy passes
POLISH_WORK_PER_BUFFER = 20_000  # so that tiny traces stay quick
EVICTION_WORK_PER_FIXED = 60_000  # for each fixed buffer, up to a tenth of all
HUGE = 400_000  # buffers; a second pass is then only worth its time if the first wasted much


def quick_plan(problems: list[Problem], goal: int, in_time: Callable[[], bool]) -> None:
    """Give every problem a plan, and improve those above the goal while `in_time` allows."""
    count = sum(map(len, problems))
    passes = RULE_COUNT if count <= 10_000 else min(max(400_000 // count, 2), 5)
    if count > HUGE:
        goal += goal // 32
    for problem in problems:
        skyline = Skyline(problem)
        for rule in range(passes):
            skyline.run(rule)
            if not (strategy.unsolved(problem, goal) and in_time()):
                break

    if not any(strategy.unsolved(problem, goal) for problem in problems):
        return
    random, budget = Random(0), min(POLISH_WORK, POLISH_WORK_PER_BUFFER * count)
    small = count * strategy.PASS_WORK <= POLISH_WORK // 2

    def improve(
        some: list[Problem], goal: int, start: Callable[[Problem], strategy.Strategy], budget: int
    ) -> None:
        above = [problem for problem in some if strategy.unsolved(problem, goal)]
        for work in strategy.largest_first(above, goal, start):
            budget -= work
            if budget <= 0 or not in_time():
                break

    def polish(problem: Problem) -> strategy.Strategy:
        # A search takes about this much work to place every buffer once; it needs several tries.
        if 8 * (len(problem) ** 2 // 2 + problem.pairs) > POLISH_WORK:
            return strategy.repeat_greedy(problem, goal, random)
        return strategy.shrink(problem, goal, random, budget // 16)

    if fixed := sum(problem.fixed for problem in problems):
        near = goal if small else goal + goal // 32  # the last percent would take most of the time
        improve(
            [problem for problem in problems if problem.fixed],
            near,
            lambda problem: strategy.evict(problem, near, random),
            budget + EVICTION_WORK_PER_FIXED * min(fixed, count // 10),
        )
    if small:
        improve(problems, goal, polish, budget)
