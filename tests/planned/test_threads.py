"""Waiting for a pool."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import armalloc as am
from tests.planned.helpers import populated, read, write
from tests.soak import ROUNDS, soak
from tests.support import (
    eventually,
    run_python,
    skip_where_kernels_hold_memory,
    skip_where_threads_deadlock,
)


def test_threads_never_share_a_pool(allocator):
    _, group, tensor = populated(allocator, num_pools=2)

    def work(value):
        mine = group.clone()
        for _ in range(40):
            with mine:
                write(mine[tensor], value)
                time.sleep(0)
                assert (read(mine[tensor]) == value).all()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))


def test_a_wait_times_out_and_leaves_the_line():
    manager, group, _ = populated()
    twin = group.clone()
    with group, pytest.raises(am.PoolTimeoutError, match=r"0\.06 s"):
        twin.acquire(timeout=0.06)
    manager.clear()


def test_waiters_are_served_in_order_and_not_overtaken_for_long():
    manager, group, _ = populated()
    served = []

    def wait(number):
        with group.clone():
            served.append(number)

    group.acquire()
    with ThreadPoolExecutor(4) as threads:
        for number in range(4):
            threads.submit(wait, number)
            assert eventually(lambda count=number + 1: manager.pool_manager._waiting == count)
        time.sleep(0.005)
        group.release()
        with group:
            assert served[:1] == [0]
    assert served == [0, 1, 2, 3]


def test_threads_that_never_pause_starve_nobody():
    _, group, _ = populated()
    turns = [0] * 4

    def work(number):
        mine = group.clone()
        while min(turns) < 20:
            mine.acquire(timeout=30)
            time.sleep(0)
            turns[number] += 1
            mine.release()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.parametrize("turns", [1, 2, 50])
def test_a_waiter_gets_the_pool_when_those_who_overtook_it_stop(turns):
    manager, group, _ = populated()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(20):
            twin = group.clone()
            group.acquire()
            waiting = thread.submit(lambda twin=twin: (twin.acquire(timeout=30), twin.release()))
            while not manager.pool_manager._waiting:
                time.sleep(0)
            for _ in range(turns):
                group.release()
                group.acquire()
            group.release()
            if manager.pool_manager._waiting:
                with contextlib.suppress(am.StateError):  # it would strand the waiter
                    manager.clear()
                    assert waiting.exception() is None
                    manager.populate(am.HostAllocator())
            waiting.result()


def test_a_block_that_could_only_wait_for_itself_raises():
    _, group, _ = populated(num_pools=2)
    with group, group.clone(), pytest.raises(am.StateError, match="for ever"), group.clone():
        pass


def test_a_plain_acquire_may_be_released_by_another_thread():
    manager, group, _ = populated()
    group.acquire()

    def release_once_awaited():
        assert eventually(lambda: manager.pool_manager._waiting)
        group.release()

    threading.Thread(target=release_once_awaited).start()
    with group.clone():
        assert not manager.pool_manager._waiting


def test_a_wait_hears_ctrl_c():
    manager, group, _ = populated()

    def interrupt():
        assert eventually(lambda: manager.pool_manager._waiting)
        signal.raise_signal(signal.SIGINT)

    with group:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            group.clone().acquire()
    manager.clear()


def test_a_forked_child_waits_for_no_lost_thread():
    output = run_python("""
        import os, threading, warnings
        import armalloc as am
        from tests.planned.helpers import populated
        from tests.support import eventually

        warnings.simplefilter("ignore", DeprecationWarning)
        (first, mine, _), (second, theirs, _) = populated(), populated()

        def hold_one_and_wait_for_the_other():
            with theirs:
                with mine.clone():
                    pass

        mine.acquire()
        thread = threading.Thread(target=hold_one_and_wait_for_the_other)
        thread.start()
        assert eventually(lambda: first.pool_manager._waiting)
        if os.fork() == 0:
            mine.release()
            mine.acquire(timeout=0)
            try:
                with theirs.clone():
                    pass
            except am.StateError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        mine.release()
    """)
    assert "lost in a fork" in output


def test_a_short_soak(queue):
    skip_where_kernels_hold_memory(queue)
    skip_where_threads_deadlock(queue)
    assert len(soak(4000, ["CpuAcc", "GpuAcc"])) == ROUNDS
