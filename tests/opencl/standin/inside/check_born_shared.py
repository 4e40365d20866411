"""A NumPy pool with `shared_with`, on each vendor's kind of memory."""

import ctypes
import mmap
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import armalloc as am
from armalloc.numpy import Pool
from armalloc.opencl._memory.shared_host import SharedHost
from tests.numpy.tagged import TaggedProgram, run_programs
from tests.opencl.standin.inside.kit import COUNT, RAMP, UNSHARED, in_modes
from tests.opencl.standin.modes import MODES

MIB = 1 << 20
UNPOOLED = (*UNSHARED, "discarding")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def run_frames(queue, kernels, watch=nullcontext):
    """Returns the bytes that the network copied."""
    with am.Runtime(queue=queue).load(kernels.chain(), "GpuAcc") as loaded:
        # The first run's checks read what each layer wrote.
        loaded.run({"x": loaded.empty("x")}, {"y": loaded.empty("y")})
        with watch(), Pool(shared_with=queue) as pool:
            for frame in range(5):
                with pool.planned():
                    x, neighbour, y = RAMP + frame, np.full(3, frame), np.empty_like(RAMP)
                    assert (loaded.run({"x": x})["y"] == x + 4).all()
                    loaded.run({"x": x + 1}, {"y": y})
                    assert (y == x + 5).all() and (neighbour == frame).all()
        pool.check()
        return loaded.bytes_copied


@in_modes(*(mode for mode in MODES if mode not in UNPOOLED))
def test_a_network_uses_them_in_place(queue, kernels, driver, caplog):
    run_frames(queue, kernels)  # the probes copy
    assert run_frames(queue, kernels, lambda: driver.growing("bytes_moved", 0)) == 0
    assert caplog.messages == []


@in_modes(*UNPOOLED)
def test_where_nothing_is_shared_the_pool_works_and_says_why_once(queue, kernels, caplog):
    assert run_frames(queue, kernels) > 0
    (message,) = (message for message in caplog.messages if "pool's arrays" in message)
    assert "the driver copies" in message or "only while it is mapped" in message


@in_modes("nvidia", "adreno", "mali")
def test_random_programs(queue):
    run_programs(range(7), 40, shared_with=queue)


@in_modes("nvidia")
def test_threads_grow_one_pool_at_once(queue):
    pool = Pool(shared_with=queue, max_idle=0)
    programs = [TaggedProgram(pool, seed, may_fail=False) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(TaggedProgram.run, programs, [40] * 3))
    for program in programs:
        program.finish()
    assert pool.active_bytes == 0


@in_modes("nvidia", "adreno")
def test_what_the_driver_refuses_comes_from_ordinary_pages(queue, driver, caplog):
    driver["largest_buffer"] = 16 * MIB
    with Pool(shared_with=queue):
        arrays = [np.full(17 * MIB, 0, np.uint8)]
        with driver.failing(0, 1000):
            arrays += [np.full(MIB, number, np.uint8) for number in (1, 2)]
    assert [(array.min(), array.max()) for array in arrays] == [(0, 0), (1, 1), (2, 2)]
    assert len(caplog.messages) == 1 and "largest buffer" in caplog.text


@in_modes("nvidia")
@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit, TimeoutError, GeneratorExit])
def test_a_signal_that_strikes_while_the_pool_grows_is_heard(queue, monkeypatch, ending, caplog):
    new_region, signals = SharedHost.new_region, [ending]

    def struck(host, size):
        if signals:
            raise signals.pop()
        return new_region(host, size)

    monkeypatch.setattr(SharedHost, "new_region", struck)
    with pytest.raises(ending), Pool(shared_with=queue):
        np.ones(COUNT).sum()
    assert caplog.messages == []


@in_modes("nvidia")
def test_an_error_that_recurs_is_a_refusal(queue, monkeypatch, caplog):
    def broken(host, size):
        raise OSError("out of order")

    monkeypatch.setattr(SharedHost, "new_region", broken)
    with Pool(shared_with=queue):
        assert np.ones(COUNT).sum() == COUNT
    assert "out of order" in caplog.text


def mark_pages(array, how):
    """Make a fork treat them as it does a real driver's: leave them out, or share them."""
    libc, place = ctypes.CDLL(None), (ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(MIB))
    if how == "absent":
        assert libc.madvise(*place, mmap.MADV_DONTFORK) == 0
    else:
        fixed = 0x10
        flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | fixed
        libc.mmap.restype = ctypes.c_void_p
        access = mmap.PROT_READ | mmap.PROT_WRITE
        assert libc.mmap(*place, access, flags, -1, ctypes.c_long(0)) == array.ctypes.data


def status_of_child(work):
    if (child := os.fork()) == 0:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@in_modes("adreno")
@pytest.mark.parametrize("how", ["absent", "shared"])
def test_a_forked_child_gets_a_copy_of_a_network_s_empty_array(queue, how):
    net = am.Network()
    net.add_output("y", net.add_input("x", am.TensorInfo(MIB, np.uint8)))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        array = loaded.empty("x")
        mark_pages(array, how)
        array[:] = 1

        def overwrite():
            assert (array == 1).all()
            array[:] = 2

        assert status_of_child(overwrite) == 0
        assert (array == 1).all()


@in_modes("adreno")  # whose pages the stand-in maps itself, so that they may be tampered with
@pytest.mark.parametrize("how", ["absent", "shared"])
def test_a_forked_child_gets_a_copy_and_leaves_the_driver_alone(queue, driver, how):
    with Pool(shared_with=queue) as pool:
        kept = [np.empty(MIB, np.uint8)]
    mark_pages(kept[0], how)
    kept[0][:] = 1

    def use_and_drop():
        with driver.growing("fallible_calls", 0), driver.growing("live_buffers", 0), pool:
            assert (kept[0] == 1).all() and np.ones(4 * MIB).all()
            kept.pop()[:] = 2
            pool.trim()

    assert status_of_child(use_and_drop) == 0
    assert (kept[0] == 1).all()


@in_modes("adreno")
def test_a_child_that_gets_no_copy_is_warned_and_cannot_harm_its_parent(queue, capfd):
    with Pool(shared_with=queue):
        array = np.empty(64 * MIB, np.uint8)
    mark_pages(array, "shared")
    array[0] = 1

    def write():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        array[0] = 2

    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 16 * MIB, limits[1]))
    try:
        status = status_of_child(write)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert (status, array[0]) == (-signal.SIGSEGV, 1)
    assert "no memory to copy the arrays" in capfd.readouterr().err
