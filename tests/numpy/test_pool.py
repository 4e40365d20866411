import ctypes
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import armalloc as am
from armalloc.numpy import Pool
from tests.dropin.blocks import KIB, MIB, assert_disjoint


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_install_serves_worker_threads():
    pool = Pool()
    with ThreadPoolExecutor(2, initializer=pool.install) as workers:
        arrays = list(workers.map(np.ones, [1000] * 6))
    assert pool.active_bytes == sum(array.nbytes for array in arrays)
    assert get_handler_name() == "default_allocator"


def test_planned_activates_the_pool_and_the_planner_takes_nothing_from_it():
    pool, y = Pool(), np.ones(10_000)
    with pool:
        for _ in range(4):
            with pool.planned():
                y = np.sqrt(y * y + y) - np.sqrt(2.0) + y
    assert pool.active_bytes == y.nbytes
    assert pool.stats().replayed > 0 == pool.stats().missed
    assert np.allclose(y, 1)


def test_arrays_are_aligned_for_devices():
    with Pool():
        arrays = [np.empty(int(1.4**power), np.uint8) for power in range(45) for _ in range(3)]
    assert all(a.ctypes.data % (512 if a.size >= 32 * KIB else 128) == 0 for a in arrays)


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("size", [0, 1, 1000, MIB, 33 * MIB + 5])
def test_zeros_is_zero_in_used_memory(size, debug):
    with Pool(debug=debug) as pool:
        for _ in range(3):
            with pool.planned():
                np.empty(size, np.uint8).fill(7)
                assert not np.zeros(size, np.uint8).any()


def test_lazy_zeros_spare_the_neighbours():
    with Pool():
        np.empty(80 * MIB, np.uint8).fill(7)
        before = np.empty(4 * MIB + 64 * KIB, np.uint8)
        zeros = np.zeros(33 * MIB + 5, np.uint8)
        after = np.empty(8 * MIB, np.uint8)
    assert before.ctypes.data < zeros.ctypes.data < after.ctypes.data
    assert (before.min(), zeros.max(), after.min()) == (7, 0, 7)


def test_huge_zeros_stay_untouched_even_when_reused():
    before = resident_bytes()
    with Pool() as pool:
        for _ in range(3):
            np.zeros(400 * MIB, np.uint8)[0] = 1
    assert pool.stats().hits >= 1
    assert resident_bytes() - before < 100 * MIB


def test_offsets_pass_32_bits():
    gib = 1 << 30
    with Pool(max_idle=None) as pool:
        try:
            for _ in range(2):  # the second stays, as a hole
                np.empty(6 * gib + MIB, np.uint8)
        except MemoryError:
            pytest.skip("no room for 6 GiB of untouched memory")
        parts = [np.empty(gib, np.uint8) for _ in range(6)]
    assert_disjoint((0, part.ctypes.data, gib) for part in parts)
    assert pool.stats().regions == 1


@pytest.mark.parametrize("debug", [False, True])
def test_resize_keeps_the_contents(debug):
    with Pool(debug=debug) as pool:
        array = np.arange(10)
    for count in (11, 16, 1000, 1001, 300_000, 299_000, 10):
        array.resize(count, refcheck=False)
        assert array[:10].tolist() == list(range(10)) and not array[10:].any()
        assert pool.active_bytes == array.nbytes
    pool.check()


def test_resize_in_a_replayed_pass():
    pool = Pool()
    for _ in range(3):
        with pool.planned():
            assert np.fromiter(iter(range(5000)), np.int64).sum() == 5000 * 4999 // 2
    assert pool.stats().replayed > 0 == pool.stats().missed


def test_a_failed_resize_keeps_the_array():
    with Pool(limit=MIB):
        array = np.arange(10)
    with pytest.raises(MemoryError):
        array.resize(MIB, refcheck=False)
    assert array.tolist() == list(range(10))


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("count", [0, 50_000])
def test_realloc_without_the_gil(count, debug):
    with Pool(debug=debug) as pool:
        assert np.fromstring("1 " * count, sep=" ").sum() == count
    assert pool.active_bytes == 0


def test_idle_memory_is_bounded():
    with Pool() as pool:
        arrays = [np.empty(20 * MIB, np.uint8) for _ in range(60)]
    del arrays
    assert 0 < pool.managed_bytes <= 512 * MIB
    with Pool(max_idle=0) as pool:
        np.ones(10), np.ones(MIB)
    assert pool.managed_bytes == 0


def test_an_unrelated_memory_error_passes_unchanged():
    with pytest.raises(MemoryError, match="mine"), Pool(limit=MIB):
        with pytest.raises(MemoryError):
            np.empty(MIB)
        raise MemoryError("mine")


def handler_of(pool):
    """Its calls hold the GIL where NumPy's do."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t

    class Handler(ctypes.Structure):
        _fields_ = (
            ("name_and_version", ctypes.c_char * 128),
            ("context", pointer),
            ("malloc", ctypes.PYFUNCTYPE(pointer, pointer, size)),
            ("calloc", ctypes.PYFUNCTYPE(pointer, pointer, size, size)),
            ("realloc", ctypes.CFUNCTYPE(pointer, pointer, pointer, size)),
            ("free", ctypes.PYFUNCTYPE(None, pointer, pointer, size)),
        )

    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(pool._handler, b"mem_handler")
    return Handler.from_address(address)


@pytest.mark.parametrize("size", [100, 9000])
@pytest.mark.parametrize("stated_size", [0, 100, 9000, MIB])
def test_a_double_free_is_caught(capfd, size, stated_size):
    pool = Pool()
    handler = handler_of(pool)
    assert handler.calloc(handler.context, 2**33, 2**33) is None
    block = handler.malloc(handler.context, size)
    handler.free(handler.context, block, size)
    handler.free(handler.context, block, stated_size)
    assert handler.realloc(handler.context, block, 200) is None
    assert "not live" in capfd.readouterr().err
    with pytest.raises(am.ArmallocError, match="2 frees named no live block"):
        pool.check()
    with pool:
        assert_disjoint((0, a.ctypes.data, size) for a in [np.empty(size, np.uint8) for _ in "ab"])


@pytest.mark.parametrize("sizes", [(1, 1200), (3500, 7000), (63 * KIB, 65 * KIB)])
def test_small_blocks_are_counted_cleared_and_given_back(sizes):
    rng, live = random.Random(0), {}
    with Pool() as pool:
        for _ in range(min(20_000, 100 * MIB // sizes[1])):
            name, size = rng.randrange(600), rng.randrange(*sizes)
            if name in live and rng.random() < 0.1:
                live[name].resize(size, refcheck=False)
            else:
                assert bytes(live.pop(name, b"")).strip(bytes([name % 255 + 1])) == b""
                live[name] = np.zeros(size, np.uint8)
                assert bytes(live[name]) == bytes(size)
            live[name].fill(name % 255 + 1)
    assert pool.active_bytes == sum(array.size for array in live.values())
    live.clear()
    pool.check()
    pool.trim()
    pool.check()
    assert pool.managed_bytes == 0


@pytest.mark.parametrize("size", [500, 9000])
def test_idle_small_blocks_make_way_at_the_limit(size):
    with Pool(limit=64 * KIB):
        [np.empty(size, np.uint8) for _ in range(50_000 // size)]
        assert np.empty(64 * KIB, np.uint8).size == 64 * KIB


def test_small_arrays_stay_apart_while_a_thread_reallocates_without_the_gil():
    pool, stop = Pool(), threading.Event()
    handler = handler_of(pool)

    def churn():
        block = None
        while not stop.is_set():
            for size in (100, 500, 64):
                block = handler.realloc(handler.context, block, size)
                ctypes.memset(block, 255, size)
        handler.free(handler.context, block, 64)

    with ThreadPoolExecutor(1) as worker, pool:
        churning = worker.submit(churn)
        try:
            for _ in range(3000):
                assert not any(array.any() for array in [np.zeros(8) for _ in range(20)])
        finally:
            stop.set()
        churning.result()
    pool.check()
    assert pool.active_bytes == 0


def test_a_pass_too_long_to_record_still_runs():
    pool = Pool()
    with pool.planned():
        for _ in range(2**20 + 1):
            np.empty(1)
    assert len(pool.trace) == pool.active_bytes == 0


FORK = """
import os, signal, threading
import numpy as np
from armalloc.numpy import Pool

pool, stop = Pool(), threading.Event()
with pool:
    kept = [np.ones(1) for _ in range(50_000)]

def churn():
    # This reallocates without the GIL.
    with pool:
        while not stop.is_set():
            np.fromstring("1 " * 100_000, sep=" ")

threading.Thread(target=churn).start()
for _ in range(20):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        with pool:
            kept[0] += np.ones(100_000).sum()
        pool.check()
        os._exit(int(kept[0][0] != 100_001))
    assert os.waitpid(child, 0)[1] == 0
stop.set()
assert kept[0][0] == 1
"""

# A thread without the GIL holds a lock, until it reads zeros into it from a slow pipe.
HELD_LOCK = """
import ctypes, os, subprocess, threading, time
from armalloc._native import spinlock

capsule = spinlock.__pyx_capi__["assign_lock"]
api, pointer, anything = ctypes.pythonapi, ctypes.c_void_p, ctypes.py_object
name = ctypes.PYFUNCTYPE(pointer, anything)(("PyCapsule_GetName", api))(capsule)
assign = ctypes.PYFUNCTYPE(pointer, anything, pointer)(("PyCapsule_GetPointer", api))(capsule, name)
word = ctypes.c_int.from_address(ctypes.PYFUNCTYPE(pointer)(assign)())

slow = subprocess.Popen("sleep 1; head -c 4 /dev/zero", shell=True, stdout=subprocess.PIPE)
word.value = 1
arguments = slow.stdout.fileno(), ctypes.byref(word), ctypes.c_size_t(4)
threading.Thread(target=ctypes.CDLL(None).read, args=arguments).start()
time.sleep(0.3)
if (child := os.fork()) == 0:
    os._exit(word.value)
assert os.waitpid(child, 0)[1] == 0
slow.communicate()
"""

EXIT = """
import numpy as np
from armalloc.numpy import Pool

pool = Pool(debug=True)
pool.install()
cycle = [np.ones(100_000), pool]
cycle.append(cycle)
for _ in range(2):
    unfinished = pool.planned()
    unfinished.__enter__()
    kept = np.ones(1000) + 1
"""


@pytest.mark.parametrize("program", [FORK, HELD_LOCK, EXIT], ids=["fork", "held lock", "exit"])
def test_endings(program):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_share_one_pool():
    pool, wrong = Pool(), []

    def work(number):
        with pool:
            for size in range(1, 200_000, 997):
                if not (np.full(size, number) * 2 == 2 * number).all():
                    wrong.append(size)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, pool.active_bytes) == ([], 0)
