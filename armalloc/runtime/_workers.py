"""Runs in flight: the threads behind `submit`, and the iterator of `map`."""

import atexit
import contextvars
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from armalloc._threads import SIGNAL_SECONDS, Thread
from armalloc.errors import StateError
from armalloc.runtime._arguments import Request
from armalloc.runtime._context import Runner
from armalloc.runtime._future import RunFuture
from armalloc.runtime._refills import Overwritten, RefillGuard

Results = dict[str, Any]


class _Job(NamedTuple):
    future: RunFuture
    request: Request
    deadline: float
    variables: contextvars.Context  # the caller's, such as np.errstate


class Workers:
    """At most `count` threads take jobs in order. A thread ends as soon as it finds none.

    With a `count` of 0, or in a finalizer at exit, `submit` does the job itself.
    """

    def __init__(self, runner: Runner, count: int) -> None:
        self._runner, self.count = runner, count
        self._lost: set[RunFuture] = set()  # those that were unfinished at a fork
        self._start_empty()
        _all_workers.add(weakref.ref(self, _all_workers.discard))

    def _start_empty(self) -> None:
        self._idents: set[int] = set()  # of the threads, while they work
        self._lock = threading.RLock()  # guards the three fields below
        self._jobs: deque[_Job] = deque()
        self._threads: list[threading.Thread] = []  # all that may be alive
        # The threads that will look for another job, each with its last one.
        self._running: dict[threading.Thread, RunFuture] = {}

    def forget_parents_runs(self) -> None:
        """In the child of a fork. Their threads are gone, and the parent runs those that wait."""
        self._lost.update(self._running.values(), (job.future for job in self._jobs))
        self._start_empty()

    def submit(self, request: Request, timeout: float) -> RunFuture:
        if not self.count or sys.is_finalizing():
            return self._run_now(request, timeout)
        future = RunFuture(self._runner.layer_lock)
        job = _Job(future, request, time.monotonic() + timeout, contextvars.copy_context())
        try:
            with self._lock:  # so that jobs queue for a state in their own order
                self._jobs.append(job)
                self._runner.enqueue(request, self._idents)
                if self._count_running() < self.count:
                    thread = Thread(target=self._work, name="armalloc-run")
                    self._threads = [*self._threads, thread]
                    thread.start()
        except BaseException:
            if future.cancel():
                self._runner.withdraw(request)
            raise
        return future

    def cancel_waiting(self) -> None:
        with self._lock:
            jobs, self._jobs = self._jobs, deque()
        for job in reversed(jobs):  # the newest first, so that no run follows a cancelled one
            self._runner.withdraw(job.request)
        for job in jobs:  # only now, since a callback may wait for the state
            job.future.cancel()
            job.future.set_running_or_notify_cancel()  # or `as_completed` would wait for ever

    def join(self) -> None:
        """Wait for all jobs and threads. On one of those threads it does nothing."""
        while threads := [thread for thread in self._threads if thread.is_alive()]:
            if threading.current_thread() in threads:
                return
            # Futures first, since Ctrl-C in `Thread.join` can mark a live thread as ended.
            if busy := self._unfinished():
                self._runner.without_layer_lock(busy[0].wait, SIGNAL_SECONDS)
            else:
                self._runner.without_layer_lock(threads[0].join, SIGNAL_SECONDS)

    def holds_up_exit(self) -> bool:
        return any(thread.is_alive() and not thread.daemon for thread in self._threads)

    def join_if_idle(self, futures: list[RunFuture]) -> None:
        """Wait for `futures`, and for the threads too unless they have other work."""
        for future in futures:
            if future not in self._lost:
                self.wait(future)
        if not self._unfinished():
            self.join()

    def wait(self, future: RunFuture) -> None:
        while not future.done():
            if future in self._lost:
                raise StateError("this run was lost in a fork; call map() again in this process")
            self._runner.without_layer_lock(future.wait, SIGNAL_SECONDS)

    def _run_now(self, request: Request, timeout: float) -> RunFuture:
        future, runner = RunFuture(None), self._runner
        try:
            future.set_result(runner.without_layer_lock(runner.execute, request, timeout))
        except Exception as error:
            future.set_exception(error)
        try:
            return future
        finally:
            del future, request  # a traceback has this frame, which would close a cycle

    def _unfinished(self) -> list[RunFuture]:
        with self._lock:
            futures = [*self._running.values(), *(job.future for job in self._jobs)]
        return [future for future in futures if not future.done()]

    def _count_running(self) -> int:
        return sum(thread.is_alive() for thread in self._running)

    def _work(self) -> None:
        self._idents.add(threading.get_ident())
        # Dropping an ended Thread runs a callback, which in `submit` could swallow a Ctrl-C.
        with self._lock:
            self._threads = [*filter(threading.Thread.is_alive, self._threads)]
        try:
            while self._run_next():
                pass
        finally:
            self._idents.discard(threading.get_ident())

    def _run_next(self) -> bool:
        thread = threading.current_thread()
        with self._lock:
            self._running.pop(thread, None)
            if not self._jobs or self._count_running() >= self.count:
                return False
            future, request, deadline, variables = self._jobs.popleft()
            self._running[thread] = future
        if not future.set_running_or_notify_cancel():
            self._runner.withdraw(request)
            return True
        timeout = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
        try:
            results = variables.run(self._runner.execute, request, timeout)
        except BaseException as error:
            del request
            future.set_exception(error)
            del future  # the traceback has this frame, which would close a cycle
        else:
            del request  # first: the caller may free its memory as soon as the future is done
            future.set_result(results)
        return True


def _living_workers() -> list[Workers]:
    return [workers for reference in _all_workers.copy() if (workers := reference()) is not None]


def _after_fork() -> None:
    for workers in _living_workers():
        workers.forget_parents_runs()


def _at_exit() -> None:
    """Ctrl-C may have ended Python's wait for the threads. Killing one inside pyopencl aborts."""
    busy = [workers for workers in _living_workers() if workers.holds_up_exit()]
    for workers in busy:
        workers.cancel_waiting()
    for workers in busy:
        workers.join()


# No WeakSet, whose callback is Python code, where a Ctrl-C would be dropped.
_all_workers: set[weakref.ref[Workers]] = set()
os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)


def in_order(
    read: Callable[[Any], Request],
    frames: Iterator[Any],
    guard: RefillGuard | None,
    workers: Workers,
) -> Iterator[Results]:
    """Submit `frames`, one more than can run, and yield their results."""
    pending: deque[RunFuture] = deque()
    # The garbage collector clears this before it closes the iterator. A plain drop does not.
    uncollected = weakref.ref(pending, id)

    def oldest() -> Results:
        workers.wait(pending[0])
        return pending.popleft().result()

    try:
        while True:
            unfinished = [not future.done() for future in pending]
            try:
                request = read(next(frames))
                is_safe = guard is None or guard.protect(request, unfinished)
                pending.append(workers.submit(request, math.inf))
            except Overwritten as error:
                raise StateError(*error.args) from None
            except Exception as error:  # the frames before it come first
                while pending:
                    yield oldest()
                if isinstance(error, StopIteration):
                    return
                raise
            del request
            while pending and (len(pending) > workers.count or pending[0].done() or not is_safe):
                yield oldest()
    finally:
        for future in reversed(pending):  # the newest first: no run follows a cancelled one
            future.cancel()
        # The collector may have interrupted one of those very runs, so it must not wait for them.
        if uncollected() is not None:
            workers.join_if_idle(list(pending))
