from typing import final

from armalloc.planning._solvers.problem import Problem

@final
class FirstFit:
    def __new__(cls, problem: Problem, rule: int) -> FirstFit: ...
    def advance(self, work: int) -> int: ...
