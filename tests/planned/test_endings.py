"""Ctrl-C, the collector, fork and exit, at the worst moments."""

import threading
import time

import pytest

import armalloc as am
from tests.planned.helpers import Counting, populated, read, write
from tests.support import interruptions, run_python


@pytest.mark.parametrize("placement", ["host", "device"])
def test_a_map_waits_for_the_queue_wherever_ctrl_c_cut_the_last_one(queue, placement):
    from armalloc.opencl import ClAllocator

    _, group, tensor = populated(ClAllocator(queue, placement))
    for step, _ in enumerate(interruptions(lambda: write(tensor, 0), within=group)):
        with group:
            view = tensor._view()
            assert not view.maps
            assert not hasattr(view.storage, "maps") or not view.storage.maps._spans
            tensor.cl_array.fill(step % 255 + 1)
            assert (read(tensor) == step % 255 + 1).all()


def test_ctrl_c_frees_no_handle_twice():
    class Strict(Counting):
        def free(self, handle):
            freed.append(handle)

    freed, allocator = [], Strict()
    for _ in interruptions(lambda: allocator.make_region(64)):
        assert len(freed) == len(set(freed))
    assert freed


def test_ctrl_c_during_clear_is_heard_and_skips_no_free():
    output = run_python("""
        import _thread, operator
        from tests.planned.helpers import Counting, populated

        allocator = Counting()
        manager = populated(allocator, num_pools=3)[0]
        steps = [_thread.interrupt_main, manager.pool_manager.clear_pools]
        try:
            list(map(operator.methodcaller("__call__"), steps))  # no bytecode runs in between
            allocator.allocate(1, 1)
        except KeyboardInterrupt:
            print("heard", len(allocator.live))
    """)
    assert output == "heard 0\n"


def test_the_collector_finds_the_base_of_a_view_in_a_cycle():
    output = run_python("""
        import gc
        from tests.planned.helpers import Counting

        allocator = Counting()
        gc.disable()
        base = allocator.make_region(64).map().base
        cycle = [base]
        cycle.append(cycle)
        del base, cycle
        gc.collect()
        print(len(allocator.live))
    """)
    assert output == "0\n"


def test_settling_waits_for_a_free_that_another_thread_has_begun(queue):
    from armalloc.opencl import ClCustomAllocatorWrapper

    class Slow(Counting, am.ICustomAllocator):
        def free(self, handle):
            begun.set()
            time.sleep(0.05)
            super().free(handle)

    begun, custom = threading.Event(), Slow()
    allocator = ClCustomAllocatorWrapper(custom, queue)
    threading.Thread(target=allocator.make_region, args=[64]).start()
    assert begun.wait(20)
    allocator._await_releases()
    assert not custom.live


def test_the_block_that_forked_is_still_waited_for():
    output = run_python("""
        import os, threading
        from tests.planned.helpers import populated
        from tests.support import eventually

        manager, group, _ = populated()

        def take_a_turn():
            with group.clone():
                print("served", flush=True)

        with group:
            if os.fork():
                os.wait()
                os._exit(0)
            thread = threading.Thread(target=take_a_turn)
            thread.start()
            eventually(lambda: manager.pool_manager._waiting or not thread.is_alive())
        thread.join()
    """)
    assert output == "served\n"
