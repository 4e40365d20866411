"""Each rule of the stand-in driver can fire, and each of its pretences holds."""

import contextlib
import ctypes
import mmap
import os

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.deferred_release import DeferredRelease
from armalloc.opencl._driver.entry_points import loader
from tests.opencl.standin.inside.kit import (
    COUNT,
    INFO,
    RAMP,
    contents,
    dma_buf,
    eventually,
    host_array,
    in_modes,
    overwrite,
)

FLAGS, MAP = cl.mem_flags, cl.map_flags
SIZE, HALF = INFO.nbytes, 4096


@pytest.fixture
def breaking(driver):
    @contextlib.contextmanager
    def breaking(rule):
        with pytest.raises((cl.Error, am.MemoryImportError)):
            yield
        assert driver.take_broken_rules() == [rule]

    return breaking


def plain(context, size=2 * HALF):
    return cl.Buffer(context, FLAGS.READ_WRITE, size)


def over(context, array):
    return cl.Buffer(context, FLAGS.READ_WRITE | FLAGS.USE_HOST_PTR, hostbuf=array)


def arm_host(context, array, flags=FLAGS.READ_WRITE):
    return extensions.arm_import_host(context, flags, array.ctypes.data, array.nbytes)


def khr(context, memory, flags=FLAGS.READ_WRITE):
    return extensions.khr_import_dma_buf(context, flags, memory.fd, SIZE)


@contextlib.contextmanager
def mapped(queue, buffer, flags=MAP.READ | MAP.WRITE):
    array, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, COUNT, np.int32)
    with array.base:
        yield array
    queue.finish()


def test_commands_on_mapped_memory(context, queue, kernels, breaking):
    parent = plain(context)
    first, second, alias = parent[:HALF], parent[HALF:], parent[:SIZE]
    with mapped(queue, first):
        kernels.ramp(queue, second)
        with breaking("buffer is mapped"):
            kernels.add(queue, first, second)
        with breaking("sub-buffer is mapped"):
            cl.enqueue_copy(queue, np.empty(1), parent, src_offset=HALF)
        with breaking("overlapping sub-buffer is mapped"):
            kernels.ramp(queue, alias)
        with breaking("overlapping maps"), mapped(queue, alias, MAP.READ):
            pass
    with mapped(queue, parent, MAP.READ):
        kernels.read(queue, second)
        with breaking("parent is mapped"):
            kernels.ramp(queue, second)


def test_maps_and_unmaps_must_pair(context, queue, driver):
    buffer, status = plain(context), ctypes.c_int()
    handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(buffer.int_ptr)
    assert loader.clEnqueueUnmapMemObject(*handles, ctypes.c_void_p(64), 0, None, None) == -30
    flags_and_range = ctypes.c_uint64(MAP.READ), ctypes.c_size_t(0), ctypes.c_size_t(1)
    map_buffer = loader["clEnqueueMapBuffer"]
    map_buffer.restype = ctypes.c_void_p
    address = map_buffer(*handles, 1, *flags_and_range, 0, None, None, ctypes.byref(status))
    buffer.release()
    # PoCL keeps a mapped buffer alive.
    loader.clRetainMemObject(handles[1])
    loader.clEnqueueUnmapMemObject(*handles, ctypes.c_void_p(address), 0, None, None)
    loader.clReleaseMemObject(handles[1])
    assert driver.take_broken_rules() == ["unmap without map", "released while mapped"]


def test_aliases_in_one_kernel(context, queue, kernels, breaking):
    parent, array = plain(context), host_array()
    with breaking("overlapping sub-buffers read and written"):
        kernels.add(queue, parent, parent[:HALF])
    with breaking("buffers over the same host memory"):
        kernels.add(queue, over(context, array), over(context, array))


def test_kernel_arguments_hold_no_reference(context, queue, kernels, breaking):
    kernels.add_kernel.set_args(plain(context), plain(context), np.int32(0))
    with breaking("released buffer"):
        cl.enqueue_nd_range_kernel(queue, kernels.add_kernel, (1,), None)


def test_host_memory_must_outlive_its_buffer(context, queue, kernels, driver):
    pages = mmap.mmap(-1, SIZE)
    raw = (ctypes.c_char * SIZE).from_address(np.frombuffer(pages, np.uint8).ctypes.data)
    buffer = over(context, raw)
    kernels.ramp(queue, buffer).wait()
    pages.close()
    buffer.release()
    eventually(lambda: not driver["live_buffers"])
    assert driver.take_broken_rules() == ["host memory freed before its buffer"]


def test_wait_needs_a_flush(queue, other_queue, breaking):
    marker = cl.enqueue_marker(queue)
    cl.enqueue_barrier(queue, wait_for=[marker])
    assert marker.command_execution_status == cl.command_execution_status.QUEUED
    with breaking("wait without flush"):
        cl.enqueue_barrier(other_queue, wait_for=[marker])
    queue.flush()
    cl.enqueue_barrier(other_queue, wait_for=[marker]).wait()


@in_modes("arm_1_0")
def test_arm_import_shares_but_its_old_version_has_no_transfers(
    context, queue, kernels, driver, breaking
):
    array = host_array()
    buffer = arm_host(context, array)
    kernels.ramp(queue, buffer).wait()
    assert (array == RAMP).all()
    target = plain(context)
    transfers = [
        lambda: cl.enqueue_copy(queue, np.empty(1), buffer),
        lambda: cl.enqueue_copy(queue, buffer, np.empty(1)),
        lambda: cl.enqueue_copy(queue, target, buffer, byte_count=8).wait(),
        lambda: cl.enqueue_fill_buffer(queue, buffer, np.uint8(0), 0, 1).wait(),
        lambda: cl.enqueue_map_buffer(queue, buffer, MAP.READ, 0, 1, np.uint8)[0].base.release(),
    ]
    for transfer in transfers:
        with breaking("transfer on an old Arm import"):
            transfer()
    driver["arm_minor_version"] = 1
    for transfer in transfers:
        transfer()
    queue.finish()
    DeferredRelease(buffer, array)


@in_modes("arm_1_1")
def test_arm_host_rules(context, queue, kernels, breaking):
    pages = np.frombuffer(mmap.mmap(-1, 2 * HALF), np.uint8)
    with breaking("import off a cache line"):
        arm_host(context, pages[4:])
    first = arm_host(context, pages[128:256])
    with breaking("imports share a page"):
        arm_host(context, pages[256:384])
    with breaking("import arguments"):
        arm_host(context, pages, FLAGS.COPY_HOST_PTR)
    whole, read_only = arm_host(context, pages), arm_host(context, pages, FLAGS.READ_ONLY)
    with breaking("parts of one Arm import read and written"):
        kernels.add(queue, whole[:HALF], whole[HALF:])
    with breaking("kernel writes a read-only import"):
        kernels.ramp(queue, read_only)
    for buffer in (first, whole, read_only):
        DeferredRelease(buffer, pages)


@in_modes("arm_1_1")
def test_protected_rules(context, queue, kernels, breaking):
    memory = dma_buf()
    buffer = extensions.arm_import_dma_buf(context, FLAGS.READ_WRITE, memory.fd, SIZE, True, False)
    DeferredRelease(buffer, memory)
    kernels.ramp(queue, buffer)
    with breaking("host access to protected memory"):
        cl.enqueue_copy(queue, np.empty(1), buffer)
    with breaking("host access to protected memory"), mapped(queue, buffer):
        pass
    profiling = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    with breaking("protected memory on a profiling queue"):
        kernels.ramp(profiling, buffer)


def test_an_extension_that_is_not_listed_does_not_work(context, breaking):
    with breaking("import properties"):
        arm_host(context, host_array())
    with breaking("import properties"):
        khr(context, dma_buf())
    with breaking("import arguments"):
        extensions.nv_host_buffer(context, SIZE)


@in_modes("khr")
def test_khr_acquire_and_release(context, queue, kernels, driver, breaking):
    memory = dma_buf()
    with breaking("import arguments"):
        khr(context, memory, FLAGS.ALLOC_HOST_PTR)
    with breaking("no such dma-buf"):
        extensions.khr_import_dma_buf(context, FLAGS.READ_WRITE, memory.fd, SIZE + 1)
    with breaking("not external memory"):
        extensions.khr_transfer(queue, plain(context), acquire=True)
    buffer = khr(context, memory)
    with breaking("used without acquire"):
        kernels.ramp(queue, buffer)
    with breaking("released twice"):
        extensions.khr_transfer(queue, buffer, acquire=False)
    extensions.khr_transfer(queue, buffer, acquire=True)
    with breaking("acquired twice"):
        extensions.khr_transfer(queue, buffer, acquire=True)
    kernels.ramp(queue, buffer).wait()
    assert not contents(memory).any()
    overwrite(memory, -RAMP)
    extensions.khr_transfer(queue, buffer, acquire=False)
    queue.finish()
    assert (contents(memory) == RAMP).all()
    assert driver.take_broken_rules() == ["written from outside while acquired"]


@in_modes("khr")
def test_khr_driver_owns_the_descriptor(context, queue, driver, monkeypatch):
    memory = dma_buf()
    handed_over = os.dup(memory.fd)
    monkeypatch.setattr(os, "dup", lambda fd: handed_over)
    buffer = khr(context, memory)
    extensions.khr_transfer(queue, buffer, acquire=True)
    queue.finish()
    os.close(handed_over)
    buffer.release()
    eventually(lambda: not driver["live_buffers"])
    expected = ["descriptor closed under the driver", "destroyed while acquired"]
    assert driver.take_broken_rules() == expected


@in_modes("nvidia")
def test_card_works_on_a_copy_of_host_pointers(context, queue, kernels, driver, breaking):
    assert not queue.device.host_unified_memory
    array = host_array()
    buffer = over(context, array)
    DeferredRelease(buffer, array)
    kernels.ramp(queue, buffer).wait()
    assert not array.any()
    with driver.growing("bytes_moved", 2 * SIZE), mapped(queue, buffer) as view:
        assert (array == RAMP).all()
        view += 1
    assert (kernels.read(queue, buffer) == RAMP + 1).all()
    with breaking("sub-buffer alignment"):
        buffer[128:256]

    located = extensions.nv_host_buffer(context, 2 * HALF)
    with driver.growing("bytes_moved", 0), mapped(queue, located):
        pass
    with driver.growing("bytes_moved", SIZE), mapped(queue, located[HALF:]):
        pass


def test_limits_and_failures(context, queue, kernels, driver, breaking):
    driver["largest_buffer"] = driver["capacity"] = HALF
    assert queue.device.max_mem_alloc_size == HALF
    with breaking("buffer size"):
        plain(context, HALF + 1)
    with driver.growing("live_buffers", 2), driver.growing("calls", 2):
        first, second = plain(context, HALF), plain(context, HALF)
    kernels.ramp(queue, first)
    with pytest.raises(cl.MemoryError):
        kernels.ramp(queue, second)
    with driver.failing(nth=1, count=10):
        cl.enqueue_marker(queue)
        with pytest.raises(cl.MemoryError):
            cl.enqueue_marker(queue)


@in_modes("adreno")
def test_non_coherent_memory_agrees_only_through_maps(context, queue, kernels, driver):
    buffer = cl.Buffer(context, FLAGS.READ_WRITE | FLAGS.ALLOC_HOST_PTR, SIZE)
    with driver.growing("bytes_moved", 0), mapped(queue, buffer) as view:
        view[:] = RAMP
        kept = np.ctypeslib.as_array((ctypes.c_int32 * COUNT).from_address(view.ctypes.data))
    kept[:] = -1
    kernels.add(queue, buffer, buffer).wait()
    assert (kept == -1).all()
    with mapped(queue, buffer, MAP.READ) as view:
        assert (kept == RAMP + 1).all()


@in_modes("intel_arc")
def test_intel_shares_only_whole_lines_from_the_start_of_a_page(context, queue, kernels):
    force = FLAGS.READ_WRITE | FLAGS.USE_HOST_PTR | extensions.MEM_FORCE_HOST_MEMORY_INTEL
    for start, size, flags, shares in (
        (0, HALF, force, True),
        (0, HALF, FLAGS.READ_WRITE | FLAGS.USE_HOST_PTR, False),
        (0, SIZE, force, False),
        (512, HALF, force, False),
    ):
        array = np.frombuffer(mmap.mmap(-1, 2 * HALF), np.uint8, size, start)
        buffer = cl.Buffer(context, flags, hostbuf=array)
        DeferredRelease(buffer, array)
        kernels.ramp(queue, buffer).wait()
        assert array.any() == shares


@in_modes("mali")
def test_mali_refuses_an_odd_size_as_out_of_memory(context):
    with pytest.raises(am.OutOfMemoryError):
        arm_host(context, host_array())


def test_svm_must_outlive_its_buffer(context, driver):
    svm = cl.SVMAllocation(context, SIZE, 0, FLAGS.READ_WRITE)
    buffer = over(context, (ctypes.c_char * SIZE).from_address(svm.svm_ptr))
    svm.release()
    buffer.release()
    assert driver.take_broken_rules() == ["SVM freed before its buffer"]
