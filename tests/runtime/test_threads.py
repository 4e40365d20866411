import gc
import logging
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import armalloc as am
from tests.runtime.conftest import DATA, Counting, chain, copy
from tests.support import eventually, skip_where_threads_deadlock, user_event


def test_as_many_runs_as_pools_proceed_at_once():
    meeting = threading.Barrier(3, timeout=20)
    net = chain(copy, lambda x, out: (meeting.wait(), copy(x, out)))
    with am.Runtime().load(net, num_pools=3) as loaded, ThreadPoolExecutor(3) as threads:
        for k, out in enumerate(threads.map(lambda k: loaded.run({"x": DATA + k}), range(3))):
            assert (out["y"] == DATA + k).all()


def test_bytes_copied_may_be_read_during_runs():
    with am.Runtime().load(chain(), import_memory=False) as loaded, ThreadPoolExecutor(1) as thread:
        runs = thread.submit(lambda: [loaded.run({"x": DATA}) for _ in range(500)])
        while not runs.done():
            assert loaded.bytes_copied % DATA.nbytes == 0
        assert loaded.bytes_copied == 2 * len(runs.result()) * DATA.nbytes


def test_opencl_runs_have_their_own_queues_and_take_turns_in_layers(queue):
    import pyopencl as cl

    gate, queues, inside = user_event(queue.context), set(), threading.Lock()

    def layer(queue, x, out):
        assert inside.acquire(blocking=False)
        time.sleep(0.02)
        queues.add(queue.int_ptr)
        cl.enqueue_barrier(queue, wait_for=[gate])
        copy(queue, x, out)
        if len(queues) == 3:
            gate.set_status(0)
        inside.release()

    loaded = am.Runtime(queue=queue).load(chain(layer), "GpuAcc", num_pools=3)
    x = loaded.empty("x")
    x[:] = DATA
    with loaded, ThreadPoolExecutor(3) as threads:
        for out in threads.map(loaded.run, [{"x": x}] * 3):
            assert (out["y"] == DATA).all()


def test_runtimes_of_one_context_take_turns_in_layers(context, queue):
    """pyopencl gives them the same kernel objects for arithmetic on Arrays."""
    import pyopencl as cl

    skip_where_threads_deadlock(queue)
    inside, meeting = threading.Lock(), threading.Barrier(2, timeout=20)

    def layer(queue, x, out):
        assert inside.acquire(blocking=False)
        time.sleep(0.05)
        copy(queue, x, out)
        inside.release()

    def run(_):
        with am.Runtime(queue=cl.CommandQueue(context)).load(chain(layer), "GpuAcc") as loaded:
            meeting.wait()
            return loaded.run({"x": DATA})["y"]

    with ThreadPoolExecutor(2) as threads:
        assert all((y == DATA).all() for y in threads.map(run, range(2)))


@pytest.mark.parametrize("wait", ["result", "exception"])
def test_a_layer_may_wait_for_a_run_that_it_submits(queue, wait):
    def layer(queue, x, out):
        getattr(inner.submit({"x": DATA}), wait)(20)
        copy(queue, x, out)

    with (
        am.Runtime(queue=queue).load(chain(copy), "GpuAcc") as inner,
        am.Runtime(queue=queue).load(chain(layer), "GpuAcc") as outer,
    ):
        for _ in range(2):  # a first run calls layers in its own way
            assert (outer.run({"x": DATA})["y"] == DATA).all()


@pytest.mark.parametrize("num_pools", [1, 2])
def test_waits_for_a_pool_and_for_the_layer_lock_end(load, num_pools):
    entered, leave = threading.Event(), threading.Event()

    def layer(*arguments):
        entered.set()
        while not leave.wait(0.01):
            pass
        copy(*arguments)

    with load(chain(layer), num_pools=num_pools) as loaded, ThreadPoolExecutor(1) as threads:
        first = threads.submit(loaded.run, {"x": DATA})
        try:
            entered.wait()
            for call in (loaded.close, loaded.free_working_memory):
                with pytest.raises(am.StateError, match="in progress"):
                    call()
            if num_pools == 1:
                with pytest.raises(am.PoolTimeoutError):
                    loaded.run({"x": DATA}, timeout=0.01)
            with pytest.raises(KeyboardInterrupt):
                press = [threading.get_ident(), signal.SIGINT]
                threading.Timer(0.1, signal.pthread_kill, press).start()
                loaded.run({"x": DATA})
        finally:
            leave.set()
        assert (first.result()["y"] == loaded.run({"x": DATA})["y"]).all()


def test_a_run_waits_for_the_queue_of_an_array(load, queue):
    import pyopencl as cl
    import pyopencl.array as cla

    other, gate = cl.CommandQueue(queue.context), user_event(queue.context)
    late, x = cla.to_device(other, DATA), cla.to_device(other, 0 * DATA)
    with load(chain()) as loaded:
        loaded.run({"x": x})
        cl.enqueue_barrier(other, wait_for=[gate])
        copy(other, late, x)
        threading.Timer(0.05, gate.set_status, [0]).start()
        assert (loaded.run({"x": x})["y"] == DATA).all()


@pytest.mark.parametrize("fails", [False, True])
def test_an_exception_leaves_the_block_and_the_last_run_frees_the_memory(load, fails):
    entered, leave, allocator = threading.Event(), threading.Event(), Counting()

    def layer(*arguments):
        entered.set()
        assert leave.wait(20) and not fails
        copy(*arguments)

    with ThreadPoolExecutor(1) as threads:
        try:
            with (
                pytest.raises(KeyboardInterrupt),
                load(chain(copy, layer), allocator, num_pools=2) as loaded,
            ):
                run = threads.submit(loaded.run, {"x": DATA})
                entered.wait()
                raise KeyboardInterrupt
            with pytest.raises(am.StateError, match="closed"):
                loaded.run({"x": DATA})
            assert allocator.live
        finally:
            leave.set()
    if fails:
        assert isinstance(run.exception(), am.LayerError)
        del run  # its traceback has the layer's arguments
        gc.collect()
    else:
        assert (run.result()["y"] == DATA).all()
    assert eventually(lambda: not allocator.live)


def test_a_failure_to_close_does_not_replace_the_exception(caplog):
    with pytest.raises(KeyError), am.Runtime().load(chain()) as loaded:
        group = am.MemoryGroup(loaded.memory_manager.intra_layer_manager)
        group.tensor(4, "f4")
        loaded.run({"x": DATA})
        group.acquire()
        raise KeyError
    assert "closing a network failed" in caplog.text
    group.release()
    loaded.close()


def test_a_copy_is_warned_of_once_though_another_run_comes_meanwhile(caplog):
    def run_meanwhile(record):
        if waiting:
            threads.submit(loaded.run, waiting.pop()).result()
        return True

    waiting, logger = [{"x": DATA[::-1]}], logging.getLogger("armalloc")
    with am.Runtime().load(chain(), num_pools=2) as loaded, ThreadPoolExecutor(1) as threads:
        logger.addFilter(run_meanwhile)
        try:
            loaded.run({"x": DATA[::-1]})
        finally:
            logger.removeFilter(run_meanwhile)
    assert not waiting and [each.levelname for each in caplog.records].count("WARNING") == 1
