"""Runs numbered tiles on threads. Each thread takes the next tile, with state of its own."""

import contextvars
import sys
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from armalloc._threads import SIGNAL_SECONDS, Thread

Worker = Callable[[int], Any]
Combine = Callable[[Any, Any], Any]
Progress = Callable[[int, int], object]

# For each thread, so many results may wait for an earlier tile's before they can be combined.
RESULTS_AHEAD = 2


def run_tiles(
    count: int,
    workers: Sequence[Worker],
    *,
    combine: Combine | None = None,
    progress: Progress | None = None,
) -> Any:
    """Call one of `workers` with each number below `count`. Each worker has a thread to itself.

    With `combine`, return ``combine(combine(result_0, result_1), result_2)`` and so on, in that
    order. `progress(done, count)` is called in this thread. An exception or Ctrl-C lets no further
    tile start, and is raised once every thread has ended. A lone worker runs in this thread.
    """
    if progress:
        progress(0, count)
    if len(workers) > 1 and count > 1 and not sys.is_finalizing():  # then no thread can start
        return _Run(count, workers[:count], combine, progress).run()
    total = None
    for index in range(count):
        result = workers[0](index)
        if combine:
            total = combine(total, result) if index else result
        del result
        if progress:
            progress(index + 1, count)
    return total


class _Run:
    def __init__(
        self,
        count: int,
        workers: Sequence[Worker],
        combine: Combine | None,
        progress: Progress | None,
    ) -> None:
        self._count, self._workers = count, workers
        self._combine, self._progress = combine, progress
        # The caller sleeps on this, since Ctrl-C in `Thread.join` can mark a live thread as ended.
        self._news: SimpleQueue[bool] = SimpleQueue()  # True for a tile done, False for an exit
        self._stopped = False  # never cleared, so it may be set without the lock
        self._lock = threading.Lock()  # guards all below
        self._advanced = threading.Condition(self._lock)
        self._running = 0
        self._taken = 0
        self._errors: dict[int, BaseException] = {}
        self._waiting: dict[int, Any] = {}  # results that are not yet in the total
        self._combined = 0
        self._total: Any = None  # belongs to the thread that took result number `_combined`

    def run(self) -> Any:
        # A copy of the context carries settings such as `np.errstate` into each thread.
        threads = [
            Thread(
                target=contextvars.copy_context().run,
                args=(self._work, worker),
                name=f"armalloc-tiles-{number}",
            )
            for number, worker in enumerate(self._workers)
        ]
        try:
            for thread in threads:
                thread.start()
            self._watch(len(threads))
        finally:
            self._stopped = True
            self._end(threads)
        if self._errors:
            try:
                raise self._errors[min(self._errors)]
            finally:
                self._errors.clear()  # or a cycle would keep the failed tiles' arrays alive
        return self._total

    def _watch(self, threads: int) -> None:
        done = 0
        while threads:
            try:
                is_tile = self._news.get(timeout=SIGNAL_SECONDS)
            except Empty:
                continue
            if not is_tile:
                threads -= 1
            elif self._progress and not self._stopped:
                done += 1
                self._progress(done, self._count)

    def _end(self, threads: list[Thread]) -> None:
        """Wait for the tiles under way, even through Ctrl-C: they write to the caller's arrays."""
        interrupt = None
        while True:
            try:
                while self._running:
                    self._news.get()
                for thread in threads:
                    if thread.is_alive():
                        thread.join()
                break
            except (KeyboardInterrupt, SystemExit) as again:  # the second from a signal's handler
                interrupt = again
        if interrupt:
            raise interrupt

    def _work(self, worker: Worker) -> None:
        index: int | None = -1
        with self._lock:
            self._running += 1
        try:
            while (index := self._take()) is not None:
                if self._combine:
                    self._add(index, worker(index), self._combine)
                else:
                    worker(index)
                if self._progress:
                    self._news.put(True)
        except BaseException as error:
            self._stopped = True
            self._errors[index or 0] = error
        finally:
            with self._lock:
                self._running -= 1
                self._advanced.notify_all()
            self._news.put(False)

    def _take(self) -> int | None:
        ahead = RESULTS_AHEAD * len(self._workers)
        with self._lock:
            # Some other thread has the tile that this waits for, and notifies when it ends.
            while self._combine and self._taken >= self._combined + ahead and not self._stopped:
                self._advanced.wait()
            if self._stopped or self._taken == self._count:
                return None
            self._taken += 1
            return self._taken - 1

    def _add(self, index: int, result: Any, combine: Combine) -> None:
        """Combine this result and those that waited for it, or leave it to wait."""
        with self._lock:
            if index != self._combined:
                self._waiting[index] = result
                return
        while True:
            self._total = combine(self._total, result) if index else result
            index += 1
            with self._lock:
                self._combined = index
                self._advanced.notify_all()
                if index not in self._waiting:
                    return
                result = self._waiting.pop(index)
