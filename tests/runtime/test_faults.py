import contextlib
import itertools
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, Counting, chain, copy
from tests.support import interruptions, new_memfd, user_event


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (MemoryError, am.OutOfMemoryError),
        (KeyError, KeyError),
        (0, am.OutOfMemoryError),
        (4097, am.MemoryImportError),
    ],
)
def test_the_allocator_fails_at_each_call(load, no_collector, fault, raised):
    net = chain()
    net.add_output("constant", net.add_constant(DATA))
    for n in itertools.count(1):
        allocator = Counting(n, fault)
        try:
            with load(net, allocator, num_pools=2, import_memory=False) as loaded:
                with contextlib.suppress(raised):
                    loaded.run({"x": DATA})
                assert (loaded.run({"x": DATA})["y"] == DATA).all()
        except raised:
            assert n == 1
        assert not allocator.live
        if allocator.calls < n:
            break
    assert n == 7  # a constant, two pools, three copies


def test_a_layer_that_raises_gives_its_pool_back(load):
    with load(chain(lambda *_: 1 / 0)) as loaded:
        for _ in range(2):
            with pytest.raises(am.LayerError, match="<lambda>#0") as caught:
                loaded.run({"x": DATA}, timeout=0)
            assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("call", [lambda n: n.close(), lambda n: n.run({"x": DATA})])
def test_a_layer_that_calls_its_own_network(load, call):
    with load(chain(lambda *_: call(loaded))) as loaded, pytest.raises(am.LayerError) as caught:
        loaded.run({"x": DATA})
    assert isinstance(caught.value.__cause__, am.StateError)


def test_runs_against_freeing(load):
    def work(k):
        for _ in range(20):
            assert (loaded.run({"x": DATA + k})["y"] == DATA + k).all()
            with contextlib.suppress(am.StateError):
                loaded.free_working_memory()

    allocator = Counting()
    with load(chain(), allocator, num_pools=2) as loaded, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert not allocator.live


def test_a_nested_run_lets_the_run_that_it_waits_for_go_on(queue):
    def outer(queue, x, out):
        others.append(threads.submit(inner.run, {"x": -DATA}))
        assert has_the_pool.wait(20)
        inner.run({"x": x}, {"y": out})

    others, has_the_pool, runtime = [], threading.Event(), am.Runtime(queue=queue)
    runtime.registry.register("Twin", runtime.registry.get_factory("GpuAcc"))
    net = am.Network()
    net.add_layer(has_the_pool.set, [], [], backend="CpuAcc")
    net.add_output("y", net.add_layer(copy, [net.add_input("x", INFO)]))
    inner = runtime.load(net, "Twin")
    with ThreadPoolExecutor(1) as threads:
        assert (runtime.load(chain(outer), "GpuAcc").run({"x": DATA})["y"] == DATA).all()
    assert (others[0].result()["y"] == -DATA).all()


def test_ctrl_c_while_kernels_run(queue):
    import pyopencl as cl

    gate = user_event(queue.context)
    press = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])

    def stall(queue, *arrays):
        cl.enqueue_barrier(queue, wait_for=[gate])
        copy(queue, *arrays)
        press.start()

    loaded = am.Runtime(queue=queue).load(chain(stall), "GpuAcc")
    x, y = loaded.empty("x"), loaded.empty("y")
    x[:], y[:] = DATA, 0
    with pytest.raises(KeyboardInterrupt):
        loaded.run({"x": x}, {"y": y})
    threading.Timer(0.05, gate.set_status, [0]).start()
    loaded.close()  # waits, since the caller may now free x and y
    assert (y == DATA).all()


@pytest.mark.parametrize("last", ["barrier", "marker", "kernel", "copy", "fill", "read"])
@pytest.mark.parametrize("delay", ["user event", "other queue", "transfer"])
def test_a_run_returns_only_once_its_last_command_has_ended(queue, last, delay):
    import pyopencl as cl

    def layer(queue, x, out):
        events.clear()
        copy(queue, x, out)
        if delay == "transfer":
            before = [cl.enqueue_copy(queue, on_host, large, is_blocking=False)]
        else:
            before = [user_event(queue.context)]
            threading.Timer(0.02, before[0].set_status, [0]).start()
        if delay == "other queue":
            before = [cl.enqueue_marker(other, wait_for=before)]
            other.flush()
        commands = {
            "barrier": partial(cl.enqueue_barrier, queue),
            "marker": partial(cl.enqueue_marker, queue),
            "kernel": partial(kernel, queue, (1,), None, out.data),
            "copy": partial(cl.enqueue_copy, queue, out.data, x.data, byte_count=4),
            "fill": partial(cl.enqueue_fill_buffer, queue, out.data, DATA[:1], 0, 4),
            "read": partial(cl.enqueue_copy, queue, DATA[:1].copy(), x.data, is_blocking=False),
        }
        events.extend([*before, commands[last](wait_for=before)])

    source = "__kernel void one(__global int *out) { *out = 1; }"
    kernel = cl.Kernel(cl.Program(queue.context, source).build(), "one")
    events, other, on_host = [], cl.CommandQueue(queue.context), bytearray(4 << 20)
    large = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=on_host)
    with am.Runtime(queue=queue).load(chain(layer), "GpuAcc") as loaded:
        x, y = {"x": loaded.empty("x")}, {"y": loaded.empty("y")}
        loaded.import_inputs(x), loaded.import_outputs(y)  # so that nothing else waits
        for _ in range(2):  # the first is checked, which waits too
            loaded.run(x, y)
            assert [event.command_execution_status for event in events] == [0, 0]


def test_a_wait_for_one_interrupted_run_does_not_count_for_the_next(queue, monkeypatch):
    from armalloc.runtime._backends import opencl

    def interrupted_run():
        with pytest.raises(KeyboardInterrupt):
            loaded.run({"x": DATA})

    def press(*_):
        raise KeyboardInterrupt

    def overtaken(queue):
        """As if another thread made a whole run just as this wait returned."""
        monkeypatch.undo()
        opencl.finish(queue)
        interrupted_run()

    with am.Runtime(queue=queue).load(chain(press), "GpuAcc") as loaded:
        interrupted_run()
        monkeypatch.setattr(opencl, "finish", overtaken)
        loaded.clear_imported_inputs()
        assert loaded._backend.abandoned


def test_the_registry():
    first, second = am.Runtime({"CpuAcc": Counting()}).registry, am.Runtime().registry
    assert second.get_allocators() == {}
    with pytest.raises(am.StateError):
        first.register_allocator("CpuAcc", Counting())
    first.deregister("CpuAcc")
    assert first.get_allocators() == {}
    for allocators in ({"GpuAcc": None}, {"Npu": Counting()}):
        with pytest.raises(am.TraceError):
            am.Runtime(allocators)


@pytest.mark.parametrize("import_memory", [True, False])
def test_ctrl_c_is_heard_wherever_it_strikes_while_memory_is_freed(load, import_memory):
    """Much of the freeing is done by destructors, whose exceptions Python drops."""

    def press(frame, event, _):
        nonlocal left
        module = frame.f_globals.get("__name__", "")
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        is_freeing = module == "weakref" or not callers.isdisjoint({"__del__", "free"})
        if is_freeing and event in ("call", "c_return"):
            left -= 1
            if left < 0:
                raise KeyboardInterrupt

    def use(loaded):
        with open(new_memfd(DATA.nbytes), "rb") as file:
            loaded.run({"x": am.DmaBuf(file.fileno(), DATA.nbytes)})
        loaded.free_working_memory()

    with load(chain(copy, copy, copy), import_memory=import_memory) as loaded:
        use(loaded)
        for place in itertools.count():
            left, heard = place, False
            try:
                sys.setprofile(press)
                use(loaded)
                sys.setprofile(None)
            except KeyboardInterrupt:
                heard = True
            assert heard == (left < 0)
            if not heard:
                break
        assert place and (loaded.run({"x": DATA})["y"] == DATA).all()


def test_ctrl_c_while_the_pools_are_taken_stays_ctrl_c():
    with am.Runtime().load(chain(), num_pools=2) as loaded:
        for _ in interruptions(lambda: loaded.run({"x": DATA})):
            assert (loaded.run({"x": DATA}, timeout=0)["y"] == DATA).all()
            loaded.free_working_memory()
