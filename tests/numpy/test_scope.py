"""Leaving a `with` block always works."""

import _thread
import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import operator
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import armalloc as am
from armalloc.numpy import Pool
from tests.support import run_python


def serving(*pools):
    """The pool from which an array now comes, or None."""
    _array = np.empty(100)
    return next((pool for pool in pools if pool.active_bytes), None)


def inside(block):
    """A generator that is suspended in the block."""

    def generate():
        with block:
            yield

    next(generator := generate())
    return generator


def test_with_nests_and_restores():
    outer, inner = Pool(), Pool()
    with outer:
        with inner, inner:
            first = np.empty(100, np.uint8)
        second = np.empty(200, np.uint8)
    assert (inner.active_bytes, outer.active_bytes) == (first.size, second.size)
    assert (get_handler_name(first), get_handler_name()) == ("armalloc", "default_allocator")


def test_leaving_without_entering_is_refused():
    with pytest.raises(am.StateError), Pool():
        Pool().__exit__(None, None, None)


def test_tasks_that_interleave_keep_their_own_pools():
    async def work(size):
        with Pool() as pool:
            await asyncio.sleep(0)
            array = np.empty(size, np.uint8)
            await asyncio.sleep(0)
        return pool.active_bytes - array.size, get_handler_name()

    async def both():
        return await asyncio.gather(work(100), work(200))

    assert asyncio.run(both()) == [(0, "default_allocator")] * 2


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_generators_end_in_any_order(order, planned):
    one, other = Pool(), Pool()
    pools = dict(enumerate([one, other, one]))
    generators = [inside(pool.planned() if planned else pool) for pool in pools.values()]
    for number in order:
        generators[number].close()
        del pools[number]
        assert serving(one, other) is [None, *pools.values()][-1]
    assert get_handler_name() == "default_allocator"


@pytest.mark.parametrize("inherits", [False, True])  # as threads do on free-threaded Python
def test_a_generator_may_end_in_another_thread(inherits):
    pool, own = Pool(), Pool()
    generator = inside(pool.planned())

    def end_it():
        with own:
            generator.close()
            return serving(pool, own)

    with ThreadPoolExecutor(1) as worker:
        context = contextvars.copy_context() if inherits else contextvars.Context()
        assert worker.submit(context.run, end_it).result() is own
    for _ in range(2):
        with pool.planned():
            np.empty(100)
    assert (get_handler_name(), pool.stats().replayed) == ("default_allocator", 1)


@pytest.mark.parametrize("module", ["solver", None])
def test_ctrl_c_is_heard_while_a_debugging_pool_notes_an_origin(module):
    steps = [_thread.interrupt_main, functools.partial(np.empty, 9)]
    calls = map(operator.methodcaller("__call__"), steps)  # no Python runs between them
    with pytest.raises(KeyboardInterrupt), Pool(debug=True):
        exec("list(calls); (lambda: 0)()", {"__name__": module, "calls": calls})


def test_the_collector_may_end_a_generator_at_any_moment():
    abandoned, pool = Pool(), Pool()

    def collect_after(objects):
        gc.collect(0)
        cycle = [inside(abandoned)]
        cycle.append(cycle)
        del cycle
        gc.set_threshold(gc.get_count()[0] + objects)
        with pool:
            served = serving(abandoned, pool)
        gc.set_threshold(*thresholds)
        gc.collect(1)
        return served, get_handler_name()

    thresholds = gc.get_threshold()
    for objects in range(40):
        assert contextvars.Context().run(collect_after, objects) == (pool, "default_allocator")
    assert gc.isenabled()


def test_an_exit_stack_leaves_the_right_pool():
    first, second = Pool(), Pool()
    with contextlib.ExitStack() as stack:
        stack.enter_context(first)
        with second:
            stack.close()
            assert serving(first, second) is second
    assert get_handler_name() == "default_allocator"


def test_install_outlasts_the_block_that_it_is_in():
    first, second, third = Pool(), Pool(), Pool()

    def install():
        with first:
            third.install()
            second.install()
        with third:
            assert serving(first, second, third) is third
        return serving(first, second, third)

    assert contextvars.Context().run(install) is second


def test_install_in_a_task_serves_the_whole_thread():
    pool, other, seen = Pool(), Pool(), []

    async def look(started=None):
        if started:
            await started.wait()
        seen.append(serving(pool, other))

    async def in_a_block(started):
        with other:
            await look(started)
        await look()

    async def start_up(started):
        pool.install()
        started.set()

    async def main():
        started = asyncio.Event()
        await asyncio.gather(look(started), in_a_block(started), start_up(started))
        await asyncio.create_task(look())

    def in_thread():
        asyncio.run(main())
        seen.append(serving(pool, other))

    thread = threading.Thread(target=in_thread)
    thread.start()
    thread.join()
    assert seen == [pool, other, pool, pool, pool]


def test_planned_decorates_a_function():
    pool = Pool()
    step = pool.planned()(lambda size: np.empty(size).size)
    assert [step(10), step(10)] == [10, 10] and pool.stats().replayed == 1


@pytest.mark.parametrize("planned", [False, True])
def test_ctrl_c_in_the_middle_of_an_expression(planned):
    class Interrupting(int):
        # All in C, as an operation on arrays is: Python hears the signal only at its next check.
        __neg__ = staticmethod(
            itertools.starmap(_thread.interrupt_main, [[signal.SIGINT]]).__next__
        )

    pool, operand = Pool(), Interrupting()
    with pytest.raises(KeyboardInterrupt) as _kept:
        with pool.planned() if planned else pool:
            _ = -operand
        serving()
    assert get_handler_name() == "default_allocator"
    for _ in range(3):
        with pool.planned():
            np.empty(100)
    assert pool.stats().replayed > 0


def test_a_child_forked_while_the_planner_loads_can_plan():
    run_python("""
        import os, signal, sys, threading, time, warnings
        import armalloc.numpy
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
        loading = threading.Event()

        class Slow:
            def find_spec(self, name, *_):
                if name == "armalloc.planning" and not loading.is_set():
                    loading.set()
                    time.sleep(0.3)

        sys.meta_path.insert(0, Slow())
        threading.Thread(target=armalloc.numpy.Pool().planned).start()
        assert loading.wait(20)
        if not os.fork():
            signal.alarm(20)
            with armalloc.numpy.Pool().planned():
                os._exit(0)
        assert os.wait()[1] == 0
    """)
