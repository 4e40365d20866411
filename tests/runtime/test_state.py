"""What a network remembers from one run to the next."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, Counting, chain, copy
from tests.support import interruptions


def increment(*arguments):
    *queue, total, out = arguments
    # No kernel gets the state itself, since some drivers' kernels keep their arguments alive.
    copy(*queue, total.copy() + 1, out)


def counter(after=lambda *_: None, inplace=False):
    net = am.Network()
    total = net.add_state("total", DATA)
    net.set_state(total, net.add_layer(increment, [total], inplace=inplace))
    net.add_layer(after, [], [])
    return net


@pytest.mark.parametrize("inplace", [False, True])
def test_states_are_apart_outside_the_pool_and_never_copied(load, inplace, no_collector):
    allocator = Counting()
    with load(counter(inplace=inplace), allocator) as loaded:
        other = loaded.new_state()
        assert allocator.calls == 4
        for state in (None, other, loaded.state, None):
            loaded.run({}, state=state)
            loaded.free_working_memory()
        with pytest.raises(ValueError, match="read-only"):
            loaded.state["total"][:] = 0
        assert (loaded.state["total"] == DATA + 3).all() and (other["total"] == DATA + 1).all()
        loaded.state.reset()
        assert (loaded.state["total"] == DATA).all() and list(other) == ["total"]
        assert (loaded.pool_bytes, loaded.bytes_copied, len(allocator.live)) == (
            0,
            0,
            allocator.calls,
        )
    assert not allocator.live
    for call in (other.reset, lambda: other["total"], loaded.new_state, lambda: loaded.run({})):
        with pytest.raises(am.StateError, match="closed"):
            call()


def test_a_delay_line_passes_its_memory_on(load):
    net = am.Network()
    x = net.add_input("x", INFO)
    newer, older, left, right = (net.add_state(name, DATA * k) for k, name in enumerate("abcd"))
    net.set_state(newer, net.add_layer(copy, [x]))
    for state, source in ((older, newer), (left, right), (right, left)):
        net.set_state(state, source)
    net.add_output("y", net.add_layer(copy, [older]))
    with load(net) as loaded:
        x, y, seen = loaded.empty("x"), loaded.empty("y"), []
        for step in range(5, 10):
            x[:] = step
            seen.append(loaded.run({"x": x}, {"y": y})["y"][1])
        assert seen == [1, 0, 5, 6, 7]
        assert (loaded.state["c"][1], loaded.state["d"][1], loaded.bytes_copied) == (3, 2, 0)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_failed_run_leaves_the_state_as_it_was(load, inplace):
    fuses = []
    with load(counter(lambda *_: fuses.pop(), inplace)) as loaded:
        with pytest.raises(am.LayerError):
            loaded.run({})
        assert (loaded.state["total"] == DATA).all()
        fuses += [None] * 10_000
        loaded.run({})  # the checked run
        count = 1
        for _ in interruptions(lambda: loaded.run({})):
            total = loaded.state["total"]
            assert total[0] in (count, count + 1) and (total == DATA + total[0]).all()
            count = total[0]


def test_runs_on_one_state_take_turns_and_hold_no_pool_meanwhile():
    entered, leave = threading.Event(), threading.Event()

    def pause():
        if not entered.is_set():
            entered.set()
            leave.wait(20)
        time.sleep(0)

    with am.Runtime().load(counter(pause), num_pools=2) as loaded, ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(loaded.run, {}) for _ in range(100)]
        try:
            entered.wait()
            loaded.run({}, timeout=20, state=loaded.new_state())
            with pytest.raises(am.PoolTimeoutError, match="state"):
                loaded.run({}, timeout=0.01)
        finally:
            leave.set()
        assert [run.result() for run in runs] == [{}] * 100
        assert (loaded.state["total"] == DATA + 100).all()


@pytest.mark.parametrize("call", [lambda n: n.run({}), lambda n: n.state["total"]])
def test_a_layer_that_uses_its_own_runs_state(load, call):
    with load(counter(lambda *_: call(loaded)), num_pools=2) as loaded:
        with pytest.raises(am.LayerError, match="for ever"):
            loaded.run({})
        assert (loaded.state["total"] == DATA).all()


@pytest.mark.parametrize(
    ("call", "runs"),
    [(lambda n: n.run({}), 2), (lambda n: n.state["total"], 1), (lambda n: n.state.reset(), 0)],
)
def test_a_layer_that_waits_for_a_state_lets_its_run_go_on(queue, call, runs):
    def outer(*arguments):
        inner.submit({})
        call(inner)
        copy(*arguments)

    runtime = am.Runtime(queue=queue)
    with runtime.load(counter(), "GpuAcc", num_pools=2) as inner:
        runtime.load(chain(outer), "GpuAcc").run({"x": DATA})
        assert (inner.state["total"] == DATA + runs).all()


def test_mistakes_with_states_say_what_to_do():
    net, runtime = am.Network(), am.Runtime()
    x, total = net.add_input("x", INFO, resizable=True), net.add_state("total", DATA)
    with pytest.raises(am.TraceError, match=r"'total' is never set; .* set_state"):
        runtime.load(net)
    for state, value, reason in (
        (x, x, "no state"),
        (total, x[1:], r"shape \(256,\), and its next value would be .* \(255,\)"),
        (am.Network().add_state("total", DATA), x, "another network"),
    ):
        with pytest.raises(am.TraceError, match=reason):
            net.set_state(state, value)
    net.set_state(total, x)
    with pytest.raises(am.TraceError, match="already set"):
        net.set_state(total, x)
    with pytest.raises(am.TraceError, match="already a state"):
        net.add_state("total", 0)
    loaded = runtime.load(net)
    with pytest.raises(am.TraceError, match=r"state 'total' .* would be .* \(9,\).* add_layer"):
        loaded.run({"x": DATA[:9]})
    for stranger in (runtime.load(net).state, runtime.load(chain()).new_state()):
        with pytest.raises(am.TraceError, match=r"another network.* new_state\(\)"):
            loaded.run({"x": DATA}, state=stranger)
    with pytest.raises(am.TraceError, match=r"no state 'sum'; the network has \['total'\]"):
        loaded.state["sum"]
    loaded.run({"x": -DATA})
    assert np.array_equal(loaded.state["total"], -DATA)


def test_runs_tells_whether_an_interrupted_run_advanced_the_state(load):
    with load(counter()) as loaded:
        state, seen = loaded.new_state(), set()
        for _ in interruptions(lambda: loaded.run({}, state=state)):
            assert state["total"][0] == state.runs
            seen.add(state.runs)
        assert state["total"][0] == state.runs > 0 and 0 in seen and loaded.state.runs == 0
        state.reset()
        assert state.runs == 0


def test_one_stream_is_saved_and_restored(load):
    with load(counter()) as loaded:
        loaded.run({})  # so that its buffers have changed places
        saved, other = dict(loaded.state), loaded.new_state()
        assert list(saved) == ["total"] and (saved["total"] == DATA + 1).all()
        loaded.state["total"], other["total"] = DATA[::-1], saved["total"]
        for wrong in (DATA[1:], DATA.astype("f4"), 0, INFO):
            with pytest.raises(am.TraceError, match="state 'total' must be"):
                other["total"] = wrong
        with pytest.raises(am.TraceError, match="no state 'sum'"):
            other["sum"] = DATA
        loaded.run({}), loaded.run({}, state=other)
        assert (loaded.state["total"] == DATA[::-1] + 1).all()
        assert (other["total"] == DATA + 2).all()
        other.reset()
        assert (other["total"] == DATA).all()
    with pytest.raises(am.StateError, match="closed"):
        other["total"] = DATA


def test_a_delay_line_takes_work_in_proportion_to_its_length():
    def lines_run(count):
        def trace(*_):
            next(lines)
            return trace

        lines, net, outer = itertools.count(), am.Network(), sys.gettrace()
        sys.settrace(trace)
        try:
            value = net.add_input("x", INFO)
            for number in range(count):
                net.set_state(state := net.add_state(f"s{number}", DATA), value)
                value = state
            net.add_output("y", value)
            am.Runtime().load(net).close()
        finally:
            sys.settrace(outer)
        return next(lines)

    assert lines_run(800) < 10 * lines_run(100)


def test_a_run_that_waits_for_the_state_is_not_overtaken():
    def remember(last, frame, out):
        seen.append(int(frame))
        if frame == 0:
            waiter.start()
            time.sleep(0.2)
        out[...] = frame

    seen, net = [], am.Network()
    last = net.add_state("last", np.int64(0))
    net.set_state(last, net.add_layer(remember, [last, net.add_input("frame", last.info)]))
    with am.Runtime().load(net, num_pools=2) as loaded:
        waiter = threading.Thread(target=loaded.run, args=[{"frame": 1}])
        for frame in (0, 2, 3):
            loaded.run({"frame": frame})
        waiter.join()
    assert seen == [0, 1, 2, 3]
