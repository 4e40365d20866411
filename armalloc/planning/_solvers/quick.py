"""The quick plan. It is bounded by work, not by the clock, so one trace always gives one plan."""

from collections.abc import Callable
from random import Random

from armalloc.planning._solvers import strategy
from armalloc.planning._solvers.first_fit import FirstFit
from armalloc.planning._solvers.priorities import RULE_COUNT
from armalloc.planning._solvers.problem import Problem
from armalloc.planning._solvers.skyline import Skyline

POLISH_WORK = 6_000_000
POLISH_WORK_PER_BUFFER = 20_000  # so that tiny traces stay quick
HUGE = 400_000  # buffers; a second pass is then only worth its time if the first wasted much
FIRST_FITS = 50_000_000  # the pairs that all passes of first fit may compare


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
            if problem.fixed and (rule + 1) * (len(problem) - problem.fixed) * count <= FIRST_FITS:
                FirstFit(problem, strategy.FIRST_FIT_RULES[rule]).advance(FIRST_FITS)
            if not (strategy.unsolved(problem, goal) and in_time()):
                break

    above = [problem for problem in problems if strategy.unsolved(problem, goal)]
    if not above or count * strategy.PASS_WORK > POLISH_WORK // 2:
        return
    budget = min(POLISH_WORK, POLISH_WORK_PER_BUFFER * count)
    random, slice_work = Random(0), budget // 16

    def polish(problem: Problem) -> strategy.Steps:
        if 8 * (len(problem) ** 2 // 2 + problem.pairs) > POLISH_WORK:  # too few descents
            return strategy.reorder(problem, goal, random)
        return strategy.shrink(problem, goal, random, slice_work)

    for work in strategy.largest_first(above, goal, polish):
        budget -= work
        if budget <= 0 or not in_time():
            break
