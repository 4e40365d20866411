"""Runtimes are apart, managers keep their order, and unfit layers and Arrays are refused."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from armalloc.runtime._backends.host_copy import copy_array
from tests.runtime.conftest import DATA, INFO, Counting, chain, copy
from tests.support import interruptions, skip_where_threads_deadlock, user_event


def test_two_runtimes_keep_their_own_memory(load, no_collector):
    mine, theirs = Counting(), Counting()
    first, second = load(chain(), mine), load(chain(), theirs, import_memory=False)
    first.run({"x": DATA})
    assert mine.live and not theirs.calls
    second.run({"x": DATA})
    held, calls = set(theirs.live), theirs.calls
    first.close()
    load(chain()).run({"x": DATA})
    assert (second.run({"x": -DATA})["y"] == -DATA).all()
    assert (mine.live, theirs.live, theirs.calls) == (set(), held, calls)


@pytest.mark.parametrize("backend", ["CpuAcc", "GpuAcc"])
def test_two_runtimes_are_inside_their_layers_at_once(backend, request):
    def load(net):
        return am.Runtime().load(net, backend)  # each makes a context of its own

    if backend == "GpuAcc":
        skip_where_threads_deadlock(request.getfixturevalue("queue"))
    meeting = threading.Barrier(2, timeout=20)
    net = chain(copy, lambda *arguments: (meeting.wait(), copy(*arguments)))
    with load(net) as first, load(net) as second, ThreadPoolExecutor(1) as threads:
        other = threads.submit(second.run, {"x": -DATA})
        assert (first.run({"x": DATA})["y"] == DATA).all()
        assert (other.result()["y"] == -DATA).all()


@pytest.mark.parametrize("affinity", am.MemoryAffinity)
def test_a_manager_acquires_and_releases_in_order(affinity):
    class Recording(am.HostAllocator):
        def allocate(self, size, alignment=0):
            address = super().allocate(size, alignment)
            sizes[address] = size
            record("allocate", address)
            return address

        def free(self, handle):
            record("free", handle)
            super().free(handle)

    def record(call, address):
        with pytest.raises(am.StateError):  # the group is acquired last, and released first
            between.mapped()
        calls.append((call, sizes[address]))

    calls, sizes = [], {}
    manager = am.BaseMemoryManager(Recording(), affinity)
    between = manager.inter_layer_group.tensor(1024, "u1")
    am.MemoryGroup(manager.intra_layer_manager).tensor(512, "u1")
    manager.finalize()
    for _ in range(2):
        manager.acquire()
        between.array[:] = 1
        manager.release()
    assert calls == 2 * [("allocate", 512), ("allocate", 1024), ("free", 512), ("free", 1024)]


def generator(*_):
    yield


async def coroutine(*_):
    pass


async def asynchronous_generator(*_):
    yield


@pytest.mark.parametrize("layer", [generator, functools.partial(generator, 1), coroutine])
def test_a_layer_whose_body_would_not_run_is_refused(layer):
    with pytest.raises(am.TraceError, match="plain function"):
        chain(layer)


@pytest.mark.parametrize("hidden", [generator, coroutine, asynchronous_generator])
def test_a_wrapper_cannot_hide_such_a_layer(load, hidden):
    with load(chain(lambda *_: hidden())) as loaded, pytest.raises(am.LayerError, match="never"):
        loaded.run({"x": DATA})


@pytest.mark.parametrize(
    ("nbytes", "offset", "stride"),
    [(1020, 0, 4), (1024, 4, 4), (1024, 0, 8), (1024, 1016, -4), (1024, 0, 1 << 62)],
)
def test_an_array_that_reaches_outside_its_buffer_is_refused(load, queue, nbytes, offset, stride):
    import pyopencl as cl
    import pyopencl.array as cla

    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
    array = cla.Array(queue, INFO.shape, INFO.dtype, data=buffer, offset=offset, strides=(stride,))
    with load(chain()) as loaded:
        for call in (loaded.run, loaded.import_inputs):
            with pytest.raises(am.TraceError, match="input 'x' reaches outside"):
                call({"x": array})
        with pytest.raises(am.TraceError, match="output 'y' reaches outside"):
            loaded.run({"x": DATA}, {"y": array})


@pytest.mark.parametrize("import_memory", [True, False])
@pytest.mark.parametrize("port", ["x", "y"])
def test_a_run_waits_for_the_events_of_an_array(load, queue, port, import_memory):
    import pyopencl as cl
    import pyopencl.array as cla

    other, gate = cl.CommandQueue(queue.context), user_event(queue.context)
    x, y, late = (cla.to_device(queue, data) for data in (DATA, DATA, -DATA))
    with load(chain(), import_memory=import_memory) as loaded:
        loaded.run({"x": x}, {"y": y})
        target = x if port == "x" else y
        target.add_event(cl.enqueue_copy(other, target.data, late.data, wait_for=[gate]))
        threading.Timer(0.05, gate.set_status, [0]).start()
        loaded.run({"x": x}, {"y": y})
        other.finish()
        assert (y.get() == (-DATA if port == "x" else DATA)).all()


@pytest.mark.parametrize("import_memory", [True, False])
def test_the_next_run_is_right_wherever_ctrl_c_cut_the_last(load, import_memory, monkeypatch):
    with load(chain(), import_memory=import_memory) as loaded:
        if hands_over := import_memory and isinstance(loaded.memory_manager, am.ClMemoryManager):
            monkeypatch.setattr("armalloc.opencl._driver.device.Device.is_host_cpu", False)
        x, y = loaded.empty("x"), loaded.empty("y")
        hands_over &= loaded.import_outputs({"y": y}) == ["y"]
        loaded.run({"x": x}, {"y": y})  # the checked run, which has a test of its own
        for step, _ in enumerate(interruptions(lambda: loaded.run({"x": x}, {"y": y}))):
            x[:] = step
            loaded.run({"x": x}, {"y": y}, timeout=0)
            assert (y == step).all()
            if hands_over:
                (kept,) = loaded._outputs["y"].imports.values()
                assert kept.is_with_owner == kept.needs_handover


@pytest.mark.parametrize("sharers", [1, 5, 20])
def test_a_large_copy_on_many_cores_misses_no_byte(sharers, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16))
    data = np.random.default_rng(0).integers(1, 256, (15 << 20) + 5, np.uint8)
    for source in data, data[::-1], data[:-1].view(">u2"):
        target = np.zeros(source.size + 1, source.dtype.newbyteorder("="))
        copy_array(target[:-1], source, sharers)
        assert np.array_equal(target[:-1], source) and not target[-1]


def test_arrays_come_from_pyopencls_constructor_where_a_copy_would_differ(queue, monkeypatch):
    from pyopencl.array import Array

    class Newer(Array):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.rank = len(self.shape)

    monkeypatch.setattr("armalloc.runtime._backends.cl_arrays.Array", Newer)
    seen, data = [], DATA.reshape(4, 8, 8)
    net = chain(
        lambda *a: (seen.append(vars(a[-1]).get("rank")), copy(*a)),
        info=am.TensorInfo(data.shape, "i4"),
    )
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        for _ in range(2):
            assert (loaded.run({"x": data})["y"] == data).all()
    assert seen[-1] == 3
