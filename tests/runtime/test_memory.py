import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, Counting, chain, copy


def test_working_memory_comes_and_goes_on_request(load, no_collector):
    allocator = Counting()
    loaded = load(chain(), allocator)
    assert (loaded.pool_bytes, loaded.plan.size, len(loaded.trace)) == (1024, 1024, 1)
    assert allocator.calls == 0
    first = loaded.run({"x": DATA})["y"]
    held = set(allocator.live)
    load(chain()).run({"x": DATA})
    assert allocator.live == held != set()
    loaded.free_working_memory()
    assert not allocator.live
    assert (loaded.run({"x": -DATA})["y"] == -first).all()
    loaded.close()
    assert not allocator.live
    for call in (loaded.run, loaded.import_inputs):
        with pytest.raises(am.StateError, match="closed"):
            call({"x": DATA})


def test_a_layer_keeps_a_group_of_its_own(load):
    def layer(*arguments):
        *queue, x, out = arguments
        with group:
            between = spare.cl_array if queue else spare.array
            copy(*queue, x, between)
            copy(*queue, between, out)

    with load(chain(layer)) as loaded:
        group = am.MemoryGroup(loaded.memory_manager.intra_layer_manager)
        spare = group.tensor(INFO.shape, INFO.dtype)
        assert loaded.pool_bytes == 1024
        assert (loaded.run({"x": DATA})["y"] == DATA).all()


def test_a_manager_populates_the_intra_layer_pools_first():
    calls = []

    class Recording(Counting):
        def allocate(self, size, alignment):
            calls.append(size)
            return super().allocate(size, alignment)

    allocator = Recording()
    manager = am.NeonMemoryManager(am.CustomAllocatorWrapper(allocator))
    manager.inter_layer_group.tensor(1024, "u1")
    am.MemoryGroup(manager.intra_layer_manager).tensor(511, "u1")
    manager.acquire()
    assert calls == [512, 1024]
    with pytest.raises(am.StateError):
        manager.acquire()
    manager.release()
    assert not allocator.live


def test_imports_are_all_or_nothing_and_clear_once(load):
    with load(chain()) as loaded:
        with pytest.raises(am.TraceError):
            loaded.import_inputs({"x": loaded.empty("x"), "unknown": DATA})
        with pytest.raises(am.StateError):
            loaded.clear_imported_inputs(["x"])
        loaded.import_inputs({"x": loaded.empty("x")})
        with pytest.raises(am.TraceError):
            loaded.clear_imported_inputs(["x", "unknown"])
        loaded.clear_imported_inputs(["x"])
        with pytest.raises(am.StateError):
            loaded.clear_imported_inputs(["x"])


def test_imports_that_are_handed_over_by_mapping(queue, monkeypatch):
    monkeypatch.setattr("armalloc.opencl._driver.device.Device.is_host_cpu", False)
    with am.Runtime(queue=queue).load(chain(), "GpuAcc") as loaded:
        x = loaded.empty("x")
        loaded.import_inputs({"x": x})
        for step in range(3):
            x[:] = step
            assert (loaded.run({"x": x})["y"] == step).all()


@pytest.mark.parametrize("start", [0, 1, 128, 256])
def test_overlapping_inputs_and_outputs(load, start):
    class Foreign:
        def __dlpack__(self, **options):
            return whole[start : start + 256].__dlpack__(**options)

    net = am.Network()
    for name in "ab":
        net.add_output(name, net.add_layer(copy, [net.add_input(name, INFO)], INFO))
    net.add_input("whole", am.TensorInfo(1024, "i4"))
    with load(net) as loaded:
        whole = loaded.empty("whole")
        whole[:] = np.arange(1024)
        inputs = {"a": whole[:256], "b": Foreign(), "whole": whole}
        assert (loaded.run(inputs, {"a": whole[128:384]})["b"] == DATA + start).all()
        assert (whole[128:384] == DATA).all()


def test_a_read_only_opencl_output_raises(load, queue):
    import pyopencl as cl
    import pyopencl.array as cla

    y = cla.Array(queue, 256, "i4", data=cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 1024))
    with pytest.raises(am.TraceError, match="read-only"):
        load(chain()).run({"x": DATA}, {"y": y})


def test_protected_mode_refuses_plain_memory():
    with pytest.raises(am.StateError, match="protected"):
        am.Runtime({"CpuAcc": Counting()}, protected_mode=True)
    with pytest.raises(am.StateError, match="protected"):
        am.Runtime(protected_mode=True).load(chain())


def test_import_handles(load, request):
    loaded = load(chain())
    memory, handle = loaded.empty("x"), am.HostImportTensorHandle(INFO)
    if isinstance(loaded.memory_manager, am.ClMemoryManager):
        handle = am.ClImportTensorHandle(INFO, request.getfixturevalue("queue"))
    for call in (handle.can_be_imported, handle.import_memory):
        with pytest.raises(am.MemoryImportError):
            call(memory, am.MemorySource.UNDEFINED)
    for unfit in (None, memory[1:], np.zeros(1025, "u1")[1:]):
        assert not handle.can_be_imported(unfit)
        with pytest.raises(am.MemoryImportError):
            handle.import_memory(unfit)
    assert handle.can_be_imported(memory)
    handle.import_memory(memory)
    with handle.mapped() as view:
        view[:] = DATA
    handle.unimport()
    assert (memory == DATA).all()
    with pytest.raises(am.StateError):
        handle.mapped()
