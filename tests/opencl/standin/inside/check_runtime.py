"""Networks on GpuAcc."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array as cla
import pytest

import armalloc as am
from tests.opencl.standin.inside.kit import (
    ARM,
    CUSTOM_SOURCES,
    DMA_BUF,
    IMPORTABLE,
    INFO,
    RAMP,
    UNSHARED,
    Custom,
    contents,
    dma_buf,
    host_array,
    in_modes,
    overwrite,
)


def load(network, queue, custom=None, **options):
    allocators = custom and {"GpuAcc": custom}
    protected = custom is not None and custom.memory_source is am.MemorySource.DMA_BUF_PROTECTED
    return am.Runtime(allocators, queue, protected).load(network, "GpuAcc", **options)


@IMPORTABLE
@pytest.mark.parametrize("ahead", [False, True])
def test_runs_in_place(new_memory, ahead, queue, kernels, driver):
    x, y = new_memory(), new_memory()
    with load(kernels.chain(), queue) as loaded:
        if ahead:
            assert loaded.import_inputs({"x": x}) + loaded.import_outputs({"y": y}) == ["x", "y"]
        loaded.run({"x": x}, {"y": y})  # the checked run, which reads what layers write
        imports = driver["imports"]
        with driver.growing("bytes_moved", 0):
            for frame in range(3):
                overwrite(x, RAMP * frame)
                loaded.run({"x": x}, {"y": y})
                assert (contents(y) == RAMP * frame + 4).all()
        assert loaded.bytes_copied == 0
        assert not ahead or driver["imports"] == imports


@in_modes()
def test_empty_arrays_and_fresh_outputs(mode, queue, kernels, driver):
    with load(kernels.chain(), queue) as loaded:
        x, y = loaded.empty("x"), loaded.empty("y")
        loaded.run({"x": x}, {"y": y})  # which sets up the staging
        x[:] = RAMP
        with driver.growing("bytes_moved", 2 * INFO.nbytes if mode in UNSHARED else 0):
            loaded.run({"x": x}, {"y": y})
        assert (y == RAMP + 4).all()
        assert (loaded.run({"x": x})["y"] == RAMP + 4).all()


@IMPORTABLE
def test_concurrent_runs_share_an_import(new_memory, queue, kernels):
    x = new_memory(RAMP)

    def serve(y):
        for _ in range(10):
            overwrite(y, -RAMP)
            loaded.run({"x": x}, {"y": y})
            assert (contents(y) == RAMP + 4).all()

    with load(kernels.chain(), queue, num_pools=3) as loaded, ThreadPoolExecutor(3) as threads:
        loaded.import_inputs({"x": x})
        list(threads.map(serve, [new_memory() for _ in range(3)]))
        assert loaded.bytes_copied == 0


@IMPORTABLE
@pytest.mark.parametrize("ahead", [False, True])
def test_one_memory_as_input_and_output(new_memory, ahead, queue, kernels):
    memory = new_memory(RAMP)
    with load(kernels.chain(), queue) as loaded:
        if ahead:
            loaded.import_inputs({"x": memory})
        for _ in range(2):
            loaded.run({"x": memory}, {"y": memory})
    assert (contents(memory) == RAMP + 8).all()


@IMPORTABLE
def test_the_owner_has_its_input_back_after_a_layer_raised(new_memory, queue, kernels):
    def layer(queue, source, target):
        kernels.layer(queue, source, target)
        if len(errors) < 1:
            raise ValueError

    network, errors = am.Network(), []
    network.add_output("y", network.add_layer(layer, [network.add_input("x", INFO)], INFO))
    x, y = new_memory(), new_memory()
    with load(network, queue) as loaded:
        with pytest.raises(am.LayerError) as caught:
            loaded.run({"x": x}, {"y": y})
        errors.append(caught.value)  # its frames keep the imports alive
        overwrite(x, RAMP)
        loaded.run({"x": x}, {"y": y})
    assert (contents(y) == RAMP + 1).all()


@in_modes(*DMA_BUF)
def test_one_dma_buf_as_two_inputs_of_different_shapes(queue, kernels):
    network, x = kernels.chain(), dma_buf(RAMP)
    network.add_output("half", network.add_input("half", am.TensorInfo((500,), np.int32)))
    with load(network, queue) as loaded:
        assert loaded.import_inputs({"x": x, "half": x}) == ["x", "half"]
        results = loaded.run({"x": x, "half": x})
        assert loaded.bytes_copied == results["half"].nbytes  # to the output, on the device
    assert (results["y"] == RAMP + 4).all()
    assert (results["half"] == RAMP[:500]).all()


@in_modes("khr")
def test_a_refused_run_leaves_its_input_with_the_owner(queue, kernels):
    x = dma_buf()
    with load(kernels.chain(), queue) as loaded:
        with pytest.raises(am.StateError) as caught:
            loaded.run({"x": x}, {"y": dma_buf(protected=True)})
        overwrite(x, RAMP)
        assert (loaded.run({"x": x})["y"] == RAMP + 4).all()
    del caught  # its frames kept the import alive


@in_modes(*DMA_BUF)
def test_a_read_only_dma_buf_is_an_input(queue, kernels):
    with load(kernels.chain(), queue) as loaded:
        assert (loaded.run({"x": dma_buf(RAMP, writable=False)})["y"] == RAMP + 4).all()
        assert loaded.bytes_copied == 0


@pytest.mark.parametrize(
    ("mode", "new_memory", "reason"),
    [
        ("card", host_array, "would copy"),
        ("nvidia", host_array, "would copy"),
        ("strict", dma_buf, "imports no dma-buf"),
        ("card", dma_buf, "imports no dma-buf"),
        ("arm_1_0", lambda values: host_array(values, offset=4), "misaligned"),
    ],
)
def test_what_cannot_be_imported_is_logged_and_copied(new_memory, reason, queue, kernels, caplog):
    x, y = new_memory(RAMP), new_memory(0)
    with load(kernels.chain(), queue) as loaded:
        assert loaded.import_inputs({"x": x}) == []
        loaded.run({"x": x}, {"y": y})
        assert loaded.bytes_copied == 2 * INFO.nbytes
    assert (contents(y) == RAMP + 4).all()
    assert [reason in message for message in caplog.messages] == [True, True]


def with_constant_and_echo(kernels):
    """The echoes are copied by the runtime itself, which an old Arm import makes hard."""
    network = kernels.chain()
    network.add_output("constant", network.add_constant(-RAMP))
    network.add_output("echo", network._inputs["x"])
    return network


@pytest.mark.parametrize(("mode", "source"), CUSTOM_SOURCES)
@pytest.mark.parametrize("import_memory", [True, False])
def test_custom_allocators(mode, source, import_memory, queue, kernels):
    custom, network = Custom(source), with_constant_and_echo(kernels)
    with load(network, queue, custom, num_pools=2, import_memory=import_memory) as loaded:
        expected = am.MemoryAffinity.BUFFER if mode in ARM else am.MemoryAffinity.OFFSET
        assert loaded.memory_manager.affinity is expected
        for x in (host_array(RAMP), cla.to_device(queue, RAMP), dma_buf(RAMP)):
            results = loaded.run({"x": x})
            assert (results["y"] == RAMP + 4).all()
            assert (results["constant"] == -RAMP).all()
            assert (results["echo"] == RAMP).all()
            loaded.free_working_memory()
            assert len(custom.live) == 1  # the constant
    assert not custom.live


@in_modes("arm_1_1")
def test_offsets_are_the_default_on_arm_but_refused_in_an_import(queue, kernels):
    assert load(kernels.chain(), queue).memory_manager.affinity is am.MemoryAffinity.OFFSET
    custom = Custom(am.MemorySource.MALLOC)
    with pytest.raises(am.MemoryImportError, match="BUFFER"):
        load(kernels.chain(), queue, custom, affinity=am.MemoryAffinity.OFFSET)


@in_modes(*ARM)
def test_protected_mode(queue, kernels, monkeypatch):
    custom, x = Custom(am.MemorySource.DMA_BUF_PROTECTED), dma_buf(RAMP, protected=True)
    outputs = {name: dma_buf(protected=True) for name in ("y", "constant", "echo")}
    exposed = [np.zeros_like(RAMP), dma_buf(), cla.to_device(queue, RAMP)]
    monkeypatch.delattr("mmap.mmap")  # the host's way into a dma-buf
    with load(with_constant_and_echo(kernels), queue, custom) as loaded:
        loaded.run({"x": x}, outputs)
        for memory in exposed:
            with pytest.raises(am.StateError, match="protected"):
                loaded.run({"x": x}, outputs | {"y": memory})
        with pytest.raises(am.MemoryImportError, match="overlaps"):
            loaded.run({"x": x}, outputs | {"y": x})
    assert not custom.live
    for name, expected in {"y": RAMP + 4, "constant": -RAMP, "echo": RAMP}.items():
        assert (contents(outputs[name]) == expected).all()
    with load(kernels.chain(), queue) as loaded, pytest.raises(am.StateError, match="protected"):
        loaded.run({"x": x})
