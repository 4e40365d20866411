"""The timed search: one worker on each core, each with its own seed, sharing the best plan."""

import threading
import time
from collections.abc import Callable
from random import Random

from armalloc._threads import Thread
from armalloc.planning._solvers import strategy
from armalloc.planning._solvers.problem import Problem
from armalloc.planning._solvers.search import footprint

POLL_SECONDS = 0.05
SMALL = 600  # buffers; a problem with more also gets repeated greedy passes
TABLE_BYTES = 1 << 30  # for all searches of whole problems together
MAX_TABLE_BYTES = 400 << 20  # for one


class Workers:
    """Threads that bring problems down to a goal. They look for a stop between steps."""

    def __init__(self, problems: list[Problem], goal: int, only_goal: bool) -> None:
        self._problems, self._goal = problems, goal
        self._search = strategy.fit if only_goal else strategy.shrink
        self._stopped = False
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()  # guards the next field
        self._spare_bytes = TABLE_BYTES

    def run(self, threads: int, seed: int, deadline: float, poll: Callable[[], None]) -> None:
        """Work until the goal, a proof or the deadline, calling `poll` now and then."""
        workers = []
        try:
            for number in range(threads):
                random = Random(seed << 32 | number)
                worker = Thread(
                    target=self._work, args=(random,), name="armalloc-search", daemon=True
                )
                worker.start()
                workers.append(worker)
                if self._stopped or time.monotonic() >= deadline:
                    break
            while not self._stopped and (left := deadline - time.monotonic()) > 0:
                workers[0].join(min(left, POLL_SECONDS))
                poll()
        finally:
            self._stopped = True
            for worker in workers:
                worker.join()
        if self._errors:
            raise self._errors[0]

    def _work(self, random: Random) -> None:
        started: dict[Problem, strategy.Strategy] = {}
        try:
            for _ in strategy.largest_first(
                self._problems, self._goal, lambda each: self._solve(each, random, started), started
            ):
                if self._stopped:
                    break
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._stopped = True
            started.clear()  # break the reference cycle, so that the tables are freed now

    def _solve(
        self, problem: Problem, random: Random, started: dict[Problem, strategy.Strategy]
    ) -> strategy.Strategy:
        """Run the strategies that suit a problem. Its tables are given back when this is closed."""
        claimed = self._claim_tables(problem, started)
        try:
            strategies = [self._search] if claimed else []
            if problem.fixed:
                strategies.append(strategy.evict)
            if len(problem) > SMALL or not claimed:
                strategies.append(strategy.repeat_greedy)
            yield from strategy.interleave(
                *(run(problem, self._goal, random) for run in strategies)
            )
        finally:
            with self._lock:
                self._spare_bytes += claimed

    def _claim_tables(self, problem: Problem, started: dict[Problem, strategy.Strategy]) -> int:
        """Return the bytes claimed for a search, or 0. This thread's other problems make room."""
        needed = footprint(problem)
        if needed > MAX_TABLE_BYTES:
            return 0
        while True:
            with self._lock:
                if needed <= self._spare_bytes:
                    self._spare_bytes -= needed
                    return needed
            oldest = next(iter(started))
            if oldest is problem:  # which was added last
                return 0
            started.pop(oldest).close()
