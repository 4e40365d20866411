"""`install(all_threads=True)` is for good, so each test has a process of its own."""

import textwrap

from tests.support import run_python

PRELUDE = """
import sys, threading
import numpy as np
from armalloc.numpy import Pool

def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]

def pooled(*pools, start=in_thread):
    before = [pool.active_bytes for pool in pools]
    array = start(lambda: np.empty(1000, np.uint8))
    return [pool.active_bytes - bytes for pool, bytes in zip(pools, before)]
"""


def check(source):
    run_python(PRELUDE + textwrap.dedent(source))


def test_every_kind_of_thread_is_served():
    check("""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor
        from multiprocessing.pool import ThreadPool

        class Subclass(threading.Thread):
            def run(self):
                self.result = self.function()

        def in_subclass(function):
            thread = Subclass(daemon=True)
            thread.function = function
            thread.start()
            thread.join()
            return thread.result

        pool = Pool()
        pool.install(all_threads=True)
        with ThreadPoolExecutor() as executor, ThreadPool(2) as workers:
            for start in [
                lambda function: function(),
                in_thread,
                in_subclass,
                lambda function: in_thread(lambda: in_thread(function)),
                lambda function: executor.submit(function).result(),
                lambda function: asyncio.run(asyncio.to_thread(function)),
                workers.apply,
            ]:
                kept = start(lambda: np.empty(1000, np.uint8))
                assert np._core.multiarray.get_handler_name(kept) == "armalloc", start
    """)


def test_the_last_such_pool_serves_new_threads_and_a_thread_may_choose_another():
    check("""
        def in_block(function):
            with first:
                return function()

        first, second = Pool(), Pool()
        inherits = getattr(sys.flags, "thread_inherit_context", 0)  # as free-threaded Python does
        first.install()
        assert pooled(first) == [1000 * inherits]
        first.install(all_threads=True)
        assert pooled(first, second) == [1000, 0]
        second.install(all_threads=True)
        first.install()
        assert pooled(first, second) == ([1000, 0] if inherits else [0, 1000])
        assert pooled(first, second, start=lambda f: in_thread(lambda: in_block(f))) == [1000, 0]
    """)


def test_a_profiler_of_threads_still_works():
    check("""
        pool, events = Pool(), []
        pool.install(all_threads=True)
        threading.setprofile(lambda *event: events.append(event[1]))
        assert pooled(pool) == [1000]
        assert "call" in events
    """)


def test_a_running_thread_follows_the_pool_once_it_has_left_its_own():
    check("""
        from concurrent.futures import ThreadPoolExecutor

        def visit():
            with Pool(), Pool():
                pass

        with ThreadPoolExecutor(1) as executor:
            executor.submit(visit).result()
            pool = Pool()
            pool.install(all_threads=True)
            assert pooled(pool, start=lambda f: executor.submit(f).result()) == [1000]
    """)
