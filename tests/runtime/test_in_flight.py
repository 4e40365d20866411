"""Frames in flight: `submit` and `map`."""

import asyncio
import concurrent.futures
import gc
import itertools
import mmap
import multiprocessing
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import armalloc as am
from tests.runtime.conftest import DATA, INFO, Counting, chain, copy
from tests.support import eventually, interruptions, run_python


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "armalloc-run"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not workers()


def frames(count=None):
    return ({"x": DATA + k} for k in itertools.islice(itertools.count(), count))


def history(before=copy):
    """The state is 3 * itself + a frame, so it tells the order of the frames."""
    net = am.Network()
    made = net.add_layer(before, [net.add_input("x", INFO)])
    total = net.add_state("total", 0 * DATA)
    result = net.add_layer(lambda a, b, out: np.add(3 * a % 1009, b, out), [total, made])
    net.set_state(total, result)
    net.add_output("y", result)
    return net


def totals(numbers):
    return list(itertools.accumulate(numbers, lambda total, k: 3 * total % 1009 + k))


def test_futures_give_results_and_errors(load):
    async def main():
        return await asyncio.gather(*(asyncio.wrap_future(loaded.submit(f)) for f in frames(5)))

    with load(chain(), num_pools=2) as loaded:
        assert [out["y"][0] for out in asyncio.run(main())] == list(range(5))
        with pytest.raises(am.TraceError, match="missing"):
            loaded.submit({})
        with pytest.raises(am.TraceError, match="not one dict"):
            loaded.map({"x": DATA})
        with mmap.mmap(-1, INFO.nbytes) as x:
            assert not loaded.submit({"x": x}).result()["y"].any()
        last = [loaded.submit(frame) for frame in frames(5)]
    assert [future.result(0)["y"][0] for future in last] == list(range(5))
    with pytest.raises(am.StateError, match="closed"):
        loaded.submit({"x": DATA})
    with load(chain(lambda *_: 1 / 0)) as loaded:
        assert isinstance(loaded.submit({"x": DATA}).exception(), am.LayerError)


def test_layers_before_the_state_overlap_and_the_state_keeps_its_order():
    def slow(x, out):
        meeting.wait()
        time.sleep(0.002 * (3 - x[0] % 4))  # later frames come first
        copy(x, out)

    meeting = threading.Barrier(4, timeout=20)
    with am.Runtime().load(history(slow), num_pools=4) as loaded:
        assert [out["y"][0] for out in loaded.map(frames(12))] == totals(range(12))


def test_a_layer_that_makes_the_next_value_does_not_wait_for_the_state():
    meeting, net = threading.Barrier(3, timeout=20), am.Network()
    made = net.add_layer(lambda *a: (meeting.wait(), copy(*a)), [net.add_input("x", INFO)])
    last = net.add_state("last", DATA - 5)
    net.set_state(last, made)
    net.add_output("y", net.add_layer(np.subtract, [made, last]))
    with am.Runtime().load(net, num_pools=3) as loaded:
        assert [out["y"][0] for out in loaded.map(frames(9))] == [5] + [1] * 8


@pytest.mark.parametrize("num_pools", [1, 3])
def test_runs_and_submits_advance_a_state_in_the_order_of_the_calls(num_pools):
    with am.Runtime().load(history(), num_pools=num_pools) as loaded:
        for k, frame in enumerate(frames(200)):
            (loaded.submit if k % 7 else loaded.run)(frame)
        assert loaded.state["total"][0] == totals(range(200))[-1]


def test_a_run_that_fails_is_cancelled_or_times_out_gives_up_its_turn():
    def layer(x, out):
        assert gate.wait(20) and x[0] != 1
        copy(x, out)

    gate = threading.Event()
    with am.Runtime().load(history(layer)) as loaded:
        futures = [loaded.submit(frame) for frame in frames(5)]
        assert futures[3].cancel()
        with pytest.raises(am.PoolTimeoutError):
            loaded.run({"x": DATA}, timeout=0.01)
        gate.set()
        assert futures[4].result()["y"][0] == totals([0, 2, 4])[-1]
        assert isinstance(futures[1].exception(), am.LayerError) and loaded.state.runs == 3


def test_map_takes_one_frame_more_than_it_has_pools():
    def counted():
        for frame in frames(20):
            taken.append(frame)
            yield frame

    taken = []
    with am.Runtime().load(chain(lambda *a: (time.sleep(0.002), copy(*a))), num_pools=3) as loaded:
        for k, out in enumerate(loaded.map(counted())):
            assert out["y"][0] == k and len(taken) <= k + 4


@pytest.mark.parametrize("culprit", ["layer", "iterable", "frame"])
def test_map_gives_the_results_before_a_failure(culprit):
    def source():
        yield from frames(3)
        yield {"layer": lambda: {"x": -DATA}, "frame": dict}[culprit]()

    def layer(x, out):
        assert x[1] > 0
        copy(x, out)

    seen, error = [], {"layer": am.LayerError, "iterable": KeyError, "frame": am.TraceError}
    with am.Runtime().load(chain(layer), num_pools=2) as loaded, pytest.raises(error[culprit]):
        for out in loaded.map(source()):
            seen.append(out["y"][0])
    assert seen == [0, 1, 2]


def slow_copy(*arguments):
    time.sleep(0.004)
    copy(*arguments)


def camera(buffers, count=9):
    """Its frames differ in one element, and it ends with a read that falls short."""
    for k, buffer in enumerate(itertools.islice(itertools.cycle(buffers), count + 1)):
        np.frombuffer(buffer, np.int32)[1] = k
        if k < count:
            yield {"x": buffer}


@pytest.mark.parametrize("num_pools", [1, 3])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_map_copies_from_a_ring_only_if_it_is_too_short(load, size, num_pools):
    with load(chain(slow_copy), num_pools=num_pools) as loaded:
        ring = [loaded.empty("x") for _ in range(size)]
        loaded.run({"x": ring[0]})
        transfer = loaded.bytes_copied  # on a card, of the output and of each copy that map makes
        assert [out["y"][1] for out in loaded.map(camera(ring))] == list(range(9))
        in_flight = loaded._workers.count  # none, on a driver that threads deadlock
        copies = in_flight if size > in_flight else 9
        assert loaded.bytes_copied == 10 * transfer + copies * (INFO.nbytes + transfer)


@pytest.mark.parametrize("kind", ["bytes", "windows", "rows", "too large"])
def test_map_is_right_for_any_views_of_a_refilled_buffer(kind, monkeypatch):
    def rows():
        for start in range(0, 18, 6):
            block[:, 1] = range(start, start + 6)
            yield from ({"x": row} for row in block)

    def windows():
        for k in range(18):
            block[:] = k
            yield {"x": block.reshape(-1)[k : k + 256]}

    block = np.zeros((6, 256), np.int32)
    if kind == "too large":
        monkeypatch.setattr("armalloc.runtime._refills._LARGEST_COPY", 1000)
    source = {"rows": rows, "windows": windows}.get(kind, lambda: camera([bytearray(1024)], 18))
    with am.Runtime().load(chain(slow_copy), num_pools=2) as loaded:
        assert [out["y"][1] for out in loaded.map(source())] == list(range(18))
        assert (loaded.bytes_copied == 0) == (kind == "too large")


@pytest.mark.parametrize("wrap", [as_strided, np.from_dlpack, np.ctypeslib.as_ctypes])
def test_map_is_right_for_refilled_rows_that_hide_their_array(wrap):
    def rows():
        for start in range(0, 18, 6):
            block[:, 1] = range(start, start + 6)
            yield from ({"x": wrap(row)} for row in block)

    block = np.zeros((6, 256), np.int32)
    with am.Runtime().load(chain(slow_copy), num_pools=2) as loaded:
        assert [out["y"][1] for out in loaded.map(rows())] == list(range(18))


def test_map_is_right_for_a_refilled_array_on_the_device(queue):
    def source():
        for k in range(6):
            x.set(DATA + k)
            yield {"x": x}

    x = pytest.importorskip("pyopencl.array").to_device(queue, DATA)
    with am.Runtime(queue=queue).load(chain(slow_copy), "GpuAcc", num_pools=2) as loaded:
        assert [out["y"][0] for out in loaded.map(source())] == list(range(6))


def test_map_follows_a_buffer_from_one_input_to_another():
    def pairs():
        old, new = 0 * DATA, 0 * DATA
        for k in range(1, 9):
            old, new = new, old
            new[:] = k * k
            yield {"old": old, "new": new}

    net = am.Network()
    old, new = (net.add_layer(slow_copy, [net.add_input(name, INFO)]) for name in ("old", "new"))
    net.add_output("y", new - old)
    with am.Runtime().load(net, num_pools=2) as loaded:
        assert [out["y"][0] for out in loaded.map(pairs())] == list(range(1, 17, 2))


def test_map_overlaps_runs_that_share_an_array_and_copies_no_list_or_imported_row():
    meeting, block = threading.Barrier(2, timeout=20), np.zeros((3, 256), np.int32)
    with am.Runtime().load(chain(lambda *a: (meeting.wait(), copy(*a))), num_pools=2) as loaded:
        assert len(list(loaded.map([{"x": DATA}] * 4))) == 4 and not loaded.bytes_copied
        for row in block:
            loaded.import_inputs({"x": row})
        assert [out["y"][1] for out in loaded.map(camera(block, 8))] == list(range(8))
        assert loaded.bytes_copied == 2 * INFO.nbytes
        assert [out["y"][1] for out in loaded.map({"x": DATA} for _ in range(8))] == [1] * 8


def test_map_refuses_a_source_that_starts_to_refill_later():
    def source():
        yield from frames(3)
        yield {"x": (x := -DATA)}
        refilled.set()
        yield {"x": x}

    def layer(x, out):
        assert x[1] > 0 or refilled.wait(20)
        copy(x, out)

    seen, refilled = [], threading.Event()
    with am.Runtime().load(chain(layer)) as loaded, pytest.raises(am.StateError, match="least 2"):
        for out in loaded.map(source()):
            seen.append(out["y"][1])
    assert seen == [1, 2, 3]


def test_map_takes_neither_a_new_array_at_an_old_address_nor_a_parameter_for_a_refill():
    def layer(x, seen, out):
        time.sleep(0.002)
        seen += 1
        copy(x, out)

    def slow_source():
        for k in range(6):
            time.sleep(0.01)  # the last run ends meanwhile, and drops its input
            yield {"x": np.full_like(DATA, k), "seen": seen}

    net, seen = am.Network(), np.zeros(1)
    net.add_output("y", net.add_layer(layer, [net.add_input("x", INFO), net.add_parameter("seen")]))
    with am.Runtime().load(net) as loaded:
        assert [out["y"][0] for out in loaded.map(slow_source())] == list(range(6))


def test_an_iterator_may_be_collected_within_one_of_its_own_runs(no_collector):
    def layer(x, out):
        if x[0] == 1:
            assert dropped.wait(20)
            gc.collect()
        copy(x, out)

    dropped = threading.Event()
    with am.Runtime().load(chain(layer), num_pools=2) as loaded:
        cycle = [loaded.map([{"x": DATA}, {"x": DATA + 1}, {"x": DATA + 2}])]
        cycle.append(cycle)
        assert next(cycle[0])["y"][0] == 0
        del cycle
        dropped.set()


def test_an_abandoned_iterator_leaves_nothing_behind(load, no_collector):
    allocator = Counting()
    loaded = load(chain(), allocator, num_pools=3)
    for _ in loaded.map(frames()):
        break
    assert not workers()
    loaded.free_working_memory()
    assert not allocator.live


@pytest.mark.parametrize("how", ["map", "submit", "close"])
def test_ctrl_c_cancels_the_runs_that_have_not_started(how, no_collector):
    def layer(x, out):
        started.append(x[0])
        time.sleep(0.03)  # so that the signal comes within a wait, and not between two
        if x[0] == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        copy(x, out)

    started, allocator = [], Counting()
    runtime = am.Runtime({"CpuAcc": allocator})
    with pytest.raises(KeyboardInterrupt), runtime.load(history(layer), num_pools=2) as loaded:
        if how == "map":
            list(loaded.map(frames()))
        futures = [loaded.submit(frame) for frame in frames(50)]
        if how == "submit":
            futures[-1].result()
    assert len(started) < 10 and not workers() and eventually(lambda: not allocator.live)


def test_ctrl_c_at_exit_lets_started_runs_finish_and_cancels_the_rest():
    source = """
        import atexit, signal, sys, threading, time

        atexit.register(lambda: print(*(f.done() and not f.cancelled() for f in futures)))
        sys.unraisablehook = lambda _: None

        import armalloc as am

        def layer(x, out):
            threading.main_thread().join()  # it ends as Python starts to wait for the others
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not futures[1].done():
                time.sleep(0.001)
            out[...] = x

        net = am.Network()
        net.add_output("y", net.add_layer(layer, [net.add_input("x", am.TensorInfo((), "f8"))]))
        loaded = am.Runtime().load(net)
        futures = [loaded.submit({"x": 1.0}) for _ in range(3)]
    """
    assert run_python(source, timeout=20) == "True False False\n"


def test_the_state_goes_on_wherever_ctrl_c_cut_a_submit():
    with am.Runtime().load(history()) as loaded:
        for _ in interruptions(lambda: list(loaded.map(frames(1)))):
            loaded.run({"x": DATA}, timeout=20)


def test_a_callback_that_reads_the_state_does_not_wait_for_its_own_thread(caplog):
    gate = threading.Event()
    with am.Runtime().load(history(lambda *a: (gate.wait(20), copy(*a)))) as loaded:
        futures, seen = [loaded.submit(frame) for frame in frames(3)], []
        for future in futures[0], futures[2]:
            future.add_done_callback(lambda _: seen.append(loaded.state["total"][0]))
        gate.set()
    assert seen == totals(range(3))[-1:] and "needs this thread" in caplog.text


def test_those_who_wait_hear_of_the_runs_that_an_exception_cancelled():
    with pytest.raises(KeyError), am.Runtime().load(history(slow_copy)) as loaded:
        futures = [loaded.submit(frame) for frame in frames(50)]
        futures[-2].cancel()
        futures[-1].add_done_callback(lambda _: loaded.state["total"])
        raise KeyError
    assert futures[-1].cancelled() and not concurrent.futures.wait(futures, 0).not_done


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_repeats_nor_awaits_its_parents_runs():
    def layer(x, out):
        seen.append(x[0])
        assert (gate if x[0] else taken).wait(20)
        copy(x, out)

    def source():
        yield {"x": DATA}
        taken.set()
        yield {"x": DATA + 1}

    def child():
        gate.set()
        with pytest.raises(am.StateError, match="lost in a fork"):
            next(results)
        loaded.submit({"x": DATA}, timeout=0).exception()
        assert 7 not in seen

    seen, gate, taken = [], threading.Event(), threading.Event()
    with am.Runtime().load(chain(layer)) as loaded:
        results = loaded.map(source())
        next(results)
        waiting = loaded.submit({"x": DATA + 7})
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(20)
        process.kill()
        gate.set()
    assert process.exitcode == 0 and waiting.result()["y"][0] == 7


def test_no_lock_is_taken_in_python_code_where_ctrl_c_would_leave_it_held():
    def watch(frame, event, function):
        if frame.f_code is threading.Condition.__enter__.__code__:
            callers.add(frame.f_back.f_code.co_name)

    callers = set()
    with am.Runtime().load(chain(slow_copy), num_pools=2) as loaded:
        sys.setprofile(watch)
        try:
            results = [*loaded.map(frames(3)), loaded.submit({"x": DATA}).result()]
        finally:
            sys.setprofile(None)
    assert [out["y"][0] for out in results] == [0, 1, 2, 0] and not callers


def test_no_thread_object_dies_in_submit_where_ctrl_c_would_be_dropped():
    """Its death calls back into Python code, from which no exception comes out."""
    died_in = []

    def watch_thread(x, out):
        weakref.finalize(threading.current_thread(), lambda: died_in.append(threading.get_ident()))
        copy(x, out)

    with am.Runtime().load(chain(watch_thread)) as loaded:
        for frame in frames(3):
            loaded.submit(frame).result()
            assert eventually(lambda: not workers())
        assert died_in and threading.get_ident() not in died_in
