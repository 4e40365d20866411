"""Planes of one dma-buf, and Arrays over an import."""

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from tests.dma_bufs import new_dma_buf
from tests.opencl.standin.inside.kit import (
    ARM,
    DMA_BUF,
    INFO,
    RAMP,
    contents,
    dma_buf,
    host_array,
    in_modes,
)


def planes_of(frame, offsets):
    return [am.DmaBuf(frame.fd, INFO.nbytes, offset=offset) for offset in offsets]


def values_in(frame, offset):
    return np.frombuffer(frame.read(), np.int32, len(RAMP), offset)


@in_modes(*DMA_BUF)
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("offsets", "copies"),
    [((0, 4096, 8192), 0), ((8192, 0, 4096), 0), ((4096, 8192, 0), 0), ((8196, 4096, 4), 2)],
)
def test_planes_of_one_dma_buf_are_inputs_and_outputs(offsets, copies, ahead, queue, kernels):
    network = am.Network()
    first = network.add_layer(kernels.layer, [network.add_input("x", INFO)], INFO)
    network.add_output("y", first)
    network.add_output("z", network.add_layer(kernels.layer, [first], INFO))
    with new_dma_buf(12288) as frame, am.Runtime(queue=queue).load(network, "GpuAcc") as loaded:
        x, y, z = planes_of(frame, offsets)
        if ahead:
            loaded.import_inputs({"x": x})
            loaded.import_outputs({"y": y, "z": z})
        for step in range(2):
            frame.write(bytes(offsets[0]) + (RAMP + step).tobytes())
            loaded.run({"x": x}, {"y": y, "z": z})
            for added, offset in enumerate(offsets):
                assert (values_in(frame, offset) == RAMP + step + added).all()
        assert loaded.bytes_copied == 2 * copies * INFO.nbytes


@in_modes(*DMA_BUF)
def test_padded_rows_are_copied(queue, kernels):
    with new_dma_buf(8000) as frame:
        frame.write(np.repeat(RAMP, 2))
        padded = am.DmaBuf(frame.fd, 8000, row_stride=8)
        with am.Runtime(queue=queue).load(kernels.chain(), "GpuAcc") as loaded:
            loaded.run({"x": padded}, {"y": padded})
        assert frame.read() == np.stack([RAMP + 4, RAMP], axis=1).tobytes()
        assert not am.ClImportTensorHandle(INFO, queue).can_be_imported(padded)


@in_modes(*DMA_BUF)
def test_a_handle_maps_its_own_plane(queue, kernels):
    handle, part = am.ClImportTensorHandle(INFO, queue), am.ClImportTensorHandle(INFO, queue)
    with new_dma_buf(8192) as frame:
        plane, misaligned = planes_of(frame, [4096, 4])
        with pytest.raises(am.MemoryImportError, match="offset is no multiple"):
            handle.import_memory(misaligned)
        handle.import_memory(plane)
        part.import_memory(handle.buffer)
        kernels.ramp(queue, handle.buffer)
        for reader in (handle, part):
            with reader.mapped() as array:
                assert (array == RAMP).all()
        part.unimport()
        handle.unimport()
        assert frame.read() == (bytes(4096) + RAMP.tobytes()).ljust(8192, b"\0")


@in_modes("arm_1_1")
def test_a_layer_may_read_an_arm_dma_buf_on_the_host(queue):
    seen, network = np.zeros_like(RAMP), am.Network()
    x = network.add_input("x", INFO)
    network.add_layer(lambda q, x: x.get(q, seen), [x], [])
    with am.Runtime(queue=queue).load(network, "GpuAcc") as loaded:
        loaded.run({"x": dma_buf(RAMP)})
    assert (seen == RAMP).all()


def negation():
    network = am.Network()
    network.add_output("y", network.add_layer(np.negative, [network.add_input("x", INFO)], INFO))
    return am.Runtime().load(network)


@in_modes(*ARM)
@pytest.mark.parametrize("new_memory", [host_array, dma_buf])
def test_an_array_over_an_arm_import_serves_the_host_backend(new_memory, context):
    memory, handle = new_memory(RAMP), am.ClImportTensorHandle(INFO, cl.CommandQueue(context))
    handle.import_memory(memory)
    negation().run({"x": handle.cl_array}, {"y": handle.cl_array})
    handle.unimport()
    assert (contents(memory) == -RAMP).all()


@in_modes(*ARM)
def test_an_array_over_protected_memory_is_kept_from_the_host(queue):
    handle = am.ClImportTensorHandle(INFO, queue)
    handle.import_memory(dma_buf(protected=True))
    with pytest.raises(am.StateError, match="protected"):
        negation().run({"x": handle.cl_array})
