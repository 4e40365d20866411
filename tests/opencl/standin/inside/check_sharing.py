"""Which mechanism each vendor's device gets, and what is shared by it."""

import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from armalloc.memory._host_bytes import new_host_bytes
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper
from armalloc.opencl._driver.device import Device
from armalloc.opencl._memory import mechanisms
from armalloc.opencl._memory.shared_host import SharedHost
from tests.opencl.standin.inside.check_failures import each_failure
from tests.opencl.standin.inside.check_regions import assert_round_trip
from tests.opencl.standin.inside.kit import (
    COUNT,
    INFO,
    RAMP,
    UNSHARED,
    Custom,
    dma_buf,
    eventually,
    host_array,
    in_modes,
)
from tests.support import interruptions

SIZE = INFO.nbytes
POINTER, ALLOC, SVM = "CL_MEM_USE_HOST_PTR", "CL_MEM_ALLOC_HOST_PTR", "a buffer over SVM"
ARM, FORCED = "clImportMemoryARM", "CL_MEM_FORCE_HOST_MEMORY_INTEL"
# For regions, whether that is coherent, and for imports.
CHOICES = {
    "strict": (POINTER, True, POINTER),
    "khr": (POINTER, True, POINTER),
    "arm_1_0": (SVM, True, ARM),
    "arm_1_1": (SVM, True, ARM),
    "nvidia": ("clCreateBufferNV", True, None),
    "mali": (SVM, False, ARM),
    "adreno": (ALLOC, False, None),
    "cached_pointers": (POINTER, False, POINTER),
    "discarding": (ALLOC, False, None),
    "intel_gpu": (POINTER, True, POINTER),
    "intel_arc": (FORCED, True, FORCED),
} | dict.fromkeys(UNSHARED, (None, None, None))


def load(kernels, queue, **options):
    return am.Runtime(queue=queue).load(kernels.chain(), "GpuAcc", **options)


def new_tensor(queue, shape=INFO.shape):
    return am.Tensor(shape, INFO.dtype, allocator=ClAllocator(queue))


@in_modes(*CHOICES)
def test_each_device_gets_its_mechanism(mode, queue):
    device = Device.of(queue)
    regions, importer = mechanisms.for_regions(device), mechanisms.for_imports(device)
    coherent = regions and regions.terms(device).coherent
    assert (regions and regions.name, coherent, importer and importer.name) == CHOICES[mode]


@pytest.mark.parametrize(
    ("mode", "reason"), [("moving", "moves"), ("vanishing", "vanishes"), ("panfrost", "copies")]
)
def test_an_unfit_mechanism_says_why_and_views_stay_valid(reason, queue):
    (alloc,) = (m for m in mechanisms.MECHANISMS if m.name == ALLOC)
    assert reason in alloc.finding(Device.of(queue))
    region = ClAllocator(queue).make_region(SIZE)
    view = region.map()
    view[:] = 3
    region.unmap()
    del region
    assert (view == 3).all()


@in_modes("mali", "adreno")
def test_a_view_outlives_its_region_and_a_write_to_it_is_not_seen(queue, kernels):
    region = ClAllocator(queue).make_region(SIZE)
    view = region.map().view(np.int32)
    view[:] = RAMP
    region.unmap()
    view[:] = -1
    assert (kernels.read(queue, region.buffer) == RAMP).all()
    del region
    assert (view == -1).all()


@in_modes("adreno")
@pytest.mark.parametrize("fault", ["mappings_move", "mappings_vanish"])
def test_a_region_whose_mapping_does_not_last_is_staged(fault, queue, kernels, driver):
    allocator = ClAllocator(queue)
    driver[fault] = 1  # after the probe
    region = allocator.make_region(SIZE)
    assert allocator.zero_copy and not region.zero_copy
    assert_round_trip(region, queue, kernels)


@in_modes("adreno")
def test_a_mapping_that_moves_later_is_an_error(queue, driver):
    region = ClAllocator(queue).make_region(SIZE)
    driver["mappings_move"] = 1
    with pytest.raises(am.ArmallocError, match="has moved"):
        region.map()


@in_modes("intel_gpu", "intel_arc")
@pytest.mark.parametrize("custom", [False, True])
def test_zero_copy_is_true_of_that_very_region(custom, queue, kernels, driver):
    allocator = ClAllocator(queue, "host")
    if custom:
        allocator = ClCustomAllocatorWrapper(Custom(am.MemorySource.MALLOC), queue)
    assert allocator.zero_copy
    driver["copies_above"] = 2 * SIZE
    small, large = allocator.make_region(SIZE), allocator.make_region(3 * SIZE)
    assert small.zero_copy and not large.zero_copy
    with driver.growing("bytes_moved", 0):
        assert_round_trip(small, queue, kernels)
    large.map().view(np.int32)[:COUNT] = RAMP
    large.unmap()
    assert (kernels.read(queue, large.buffer) == RAMP).all()


@in_modes("intel_gpu", "mali", "cached_pointers")
def test_only_what_armalloc_owns_is_rounded(queue, kernels, driver, caplog):
    with load(kernels, queue) as loaded:
        x = loaded.empty("x")
        x[:] = RAMP
        loaded.run({"x": x})  # its checks read what each layer wrote
        with driver.growing("bytes_moved", 0):
            assert (loaded.run({"x": x})["y"] == RAMP + 4).all()
        assert loaded.bytes_copied == 0
        assert (loaded.run({"x": host_array(RAMP)})["y"] == RAMP + 4).all()
        assert loaded.bytes_copied == SIZE and "multiples of 64 bytes" in caplog.text
    # The rest of its last cache line holds elements that the host may be writing.
    with pytest.raises(am.MemoryImportError, match="multiples"):
        new_tensor(queue, COUNT - 1).import_memory(x[:-1])


@pytest.mark.parametrize("status", [-4, -6, -30, -59, -1142])
@pytest.mark.parametrize(
    ("mode", "new_memory"),
    [("strict", host_array), ("arm_1_1", host_array), ("arm_1_1", dma_buf), ("khr", dma_buf)],
)
def test_an_import_that_is_refused_is_copied(new_memory, status, queue, kernels, driver):
    with load(kernels, queue) as loaded:
        x, y = new_memory(RAMP), host_array()
        loaded.run({"x": np.zeros(COUNT + 1, np.int32)[1:]}, {"y": y[::-1]})  # sets up the staging
        copied, driver["refuses_imports"] = loaded.bytes_copied, status
        assert loaded.import_inputs({"x": x}) == []
        loaded.run({"x": x}, {"y": y})
        assert (y == RAMP + 4).all() and loaded.bytes_copied - copied == 2 * SIZE


@in_modes("card")
def test_a_driver_that_refuses_as_if_it_were_full_is_not_taken_for_full(queue, driver, monkeypatch):
    monkeypatch.setattr("armalloc.opencl._driver.findings._findings", {})
    driver["refuses_imports"] = cl.status_code.OUT_OF_HOST_MEMORY
    assert mechanisms.for_imports(Device.of(queue)) is None


@in_modes("khr")
def test_read_only_pages_are_never_mapped(queue, kernels, driver, tmp_path, caplog):
    """A driver that has copied them writes to them in a map, which would crash."""
    RAMP.tofile(tmp_path / "ramp")
    with open(tmp_path / "ramp", "rb") as file:
        x = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.int32)
    with load(kernels, queue) as loaded:
        view = host_array(RAMP).view()
        view.flags.writeable = False  # of pages that are writable
        assert loaded.import_inputs({"x": view}) == ["x"]
        assert (loaded.run({"x": view})["y"] == RAMP + 4).all() and loaded.bytes_copied == 0
        driver["copies_above"] = 1
        assert loaded.import_inputs({"x": x}) == []
        assert (loaded.run({"x": x})["y"] == RAMP + 4).all() and "read-only" in caplog.text


@in_modes("adreno", "discarding", "cached_pointers")
@pytest.mark.parametrize("ahead", [False, True])
def test_empty_arrays_change_hands_by_maps(ahead, queue, kernels, driver):
    with load(kernels, queue, num_pools=2) as loaded:
        x, y = loaded.empty("x"), loaded.empty("y")
        if ahead:
            assert loaded.import_inputs({"x": x}) + loaded.import_outputs({"y": y}) == ["x", "y"]
        loaded.run({"x": x}, {"y": y})  # its checks read what each layer wrote
        with driver.growing("bytes_moved", 0), ThreadPoolExecutor(2) as threads:
            for frame in range(3):
                x[:] = RAMP * frame
                loaded.run({"x": x}, {"y": y})
                assert (y == RAMP * frame + 4).all()
                for results in threads.map(loaded.run, [{"x": y}] * 6):
                    assert (results["y"] == RAMP * frame + 8).all()
        assert loaded.bytes_copied == 0
        loaded.run({"x": x}, {"y": x})
        assert (x == RAMP * 2 + 4).all()


@in_modes("adreno")
def test_a_tensor_borrows_a_whole_empty_array(queue, kernels):
    with load(kernels, queue) as loaded:
        x = loaded.empty("x")
    with pytest.raises(am.MemoryImportError, match="as a whole"):
        new_tensor(queue, 64).import_memory(x[:64])
    tensor = new_tensor(queue)
    for _ in range(2):
        x[:] = RAMP
        tensor.import_memory(x)
        kernels.add(queue, tensor.buffer, tensor.buffer)
        with tensor.mapped() as array:
            array += 1
        kernels.add(queue, tensor.buffer, tensor.buffer)
        tensor.free()
        assert (x == RAMP + 3).all()


@in_modes("adreno")
def test_a_failed_hand_over_loses_no_later_write(queue, kernels, driver):
    def scenario(failure):
        with load(kernels, queue) as loaded:
            x, y = loaded.empty("x"), loaded.empty("y")
            with failure:
                loaded.run({"x": x}, {"y": y})
            x[:] = RAMP
            loaded.run({"x": x}, {"y": y})
            assert (y == RAMP + 4).all()

    ClAllocator(queue)  # probes
    for failure in each_failure(driver):
        scenario(failure)


@in_modes("adreno")
def test_ctrl_c_in_a_hand_over_loses_no_later_write(queue, kernels):
    with load(kernels, queue) as loaded:
        x, y = loaded.empty("x"), loaded.empty("y")
        loaded.import_inputs({"x": x})
        loaded.import_outputs({"y": y})
        for step, _ in enumerate(interruptions(lambda: loaded.run({"x": x}, {"y": y}))):
            x[:] = step
            loaded.run({"x": x}, {"y": y}, timeout=0)
            assert (y == step + 4).all()


def born_in(registered, offset):
    """An array such as a pool makes: nothing but its address leads to its region."""

    class Bare:
        def __init__(self):
            data = registered.address + offset, False
            self.__array_interface__ = {"shape": (1024,), "typestr": "<i4", "data": data}

    return np.asarray(Bare())


@in_modes("nvidia", "adreno")
def test_arrays_in_registered_memory_are_found_by_address(queue, kernels, driver):
    host = SharedHost(queue)
    registered = host.new_region(3 * 4096)
    assert registered.address % host.alignment == 0
    x, neighbour, y = (born_in(registered, 4096 * index) for index in range(3))
    source, target = new_tensor(queue, 1024), new_tensor(queue, 1024)
    with driver.growing("bytes_moved", 0):
        for frame in range(2):
            x[:COUNT], y[COUNT:] = RAMP + frame, frame
            source.import_memory(x)
            target.import_memory(y)
            kernels.add(queue, source.buffer, target.buffer)
            neighbour[:] = -frame  # while the others are with the device
            source.free()
            target.free()
            assert (y[:COUNT] == RAMP + frame + 1).all() and (y[COUNT:] == frame).all()
            assert (neighbour == -frame).all()


@in_modes("cached_pointers", "adreno", "mali", "nvidia")
@pytest.mark.parametrize("again", ["import_memory", "can_be_imported"])
def test_importing_the_same_memory_again_keeps_the_kernels_results(again, queue, kernels):
    host = SharedHost(queue)
    registered = new_host_bytes(4096, 4096) if host.takes_ordinary_pages else host.new_region(4096)
    array = born_in(registered, 0)
    array[:COUNT] = RAMP
    handle = am.ClImportTensorHandle(am.TensorInfo(1024, np.int32), queue)
    handle.import_memory(array)
    kernels.add(queue, handle.buffer, handle.buffer)
    queue.finish()
    getattr(handle, again)(array)
    kernels.add(queue, handle.buffer, handle.buffer)
    handle.unimport()
    assert (array[:COUNT] == RAMP + 2).all()


@in_modes("adreno")
def test_arrays_that_overlap_in_registered_memory_reach_the_device_without_loss(queue, kernels):
    registered = SharedHost(queue).new_region(2 * 4096)
    first, second = born_in(registered, 0), born_in(registered, 2048)
    first[:], second[:] = 1, 1
    early, late = new_tensor(queue, 1024), new_tensor(queue, 1024)
    early.import_memory(first)
    kernels.add(queue, early.buffer, early.buffer, count=1024)
    queue.finish()
    late.import_memory(second)
    kernels.add(queue, late.buffer, late.buffer, count=1024)
    late.free()
    early.free()
    assert (first == np.repeat([2, 3], 512)).all() and (second[512:] == 2).all()


@pytest.mark.parametrize(("mode", "reason"), [("card", "copies"), ("discarding", "while it is")])
def test_a_device_that_cannot_serve_a_pool_says_why(reason, queue):
    with pytest.raises(am.MemoryImportError, match=reason):
        SharedHost(queue)


@in_modes("nvidia", "adreno")
def test_an_array_keeps_its_place_in_registered_memory_until_its_kernels_end(
    context, queue, other_queue, kernels
):
    registered = SharedHost(queue).new_region(2 * 4096)
    array, tensor, gate = born_in(registered, 0), new_tensor(queue, 1024), cl.UserEvent(context)
    tensor.import_memory(array)
    alive = weakref.ref(array)
    try:
        buffer = tensor._view().bind(other_queue).data
        kernels.add(other_queue, buffer, buffer, wait_for=[gate])
        del array, tensor, buffer
        kernels.read(queue, cl.Buffer(context, cl.mem_flags.READ_WRITE, SIZE))  # a pause
        assert alive() is not None
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    eventually(lambda: alive() is None)


@in_modes("nvidia")
def test_places_in_registered_memory_are_limited_where_sub_buffers_pile_up(queue, monkeypatch):
    monkeypatch.setattr("armalloc.opencl._memory.registered.tracks_overlaps", lambda context: True)
    monkeypatch.setattr("armalloc.opencl._memory.registered._MOST_PLACES", 2)
    registered, tensor = SharedHost(queue).new_region(3 * 4096), new_tensor(queue, 1024)
    for offset in (0, 4096, 0):
        tensor.import_memory(born_in(registered, offset))
    with pytest.raises(am.MemoryImportError, match="2 other places"):
        tensor.import_memory(born_in(registered, 8192))
