"""The pool costs no more memory than NumPy's allocator, by what the system says is resident."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest

from armalloc.numpy import Pool
from tests.dropin.blocks import KIB, MIB
from tests.support import SANITIZED, run_python

PAGE = resource.getpagesize()
unsanitized = pytest.mark.skipif(SANITIZED, reason="the sanitizer has memory of its own")


def resident(*arrays):
    """The bytes of these arrays' pages that are the process's own, by /proc/self/pagemap."""
    total = 0
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for array in arrays:
            first, last = array.ctypes.data // PAGE, (array.ctypes.data + array.nbytes - 1) // PAGE
            entries = os.pread(pagemap.fileno(), 8 * (last + 1 - first), 8 * first)
            total += sum(flags & 0x81 == 0x81 for flags in entries[7::8])  # present and exclusive
    return total * PAGE


def mappings(flag):
    """The start and end of each mapping that has this flag."""
    found = []
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            span = [int(end, 16) for end in first.split("-")]
        elif first == "VmFlags:" and flag in rest:
            found.append(span)
    return found


def overlap(spans, start, size):
    return sum(max(0, min(high, start + size) - max(low, start)) for low, high in spans)


def faults_of(action):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    action()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.parametrize("make", [np.zeros, np.empty])
@pytest.mark.parametrize("size", [200 * KIB, MIB, 3 * MIB, 6 * MIB])
@pytest.mark.parametrize("earlier", [0, 20 * MIB, 100 * MIB], ids=["new", "hole", "large hole"])
def test_barely_touched_arrays_are_barely_resident(make, size, earlier):
    with Pool():
        np.empty(earlier, np.uint8)
        for _ in range(2):
            arrays = None
            arrays = [make(size, np.uint8) for _ in range(16)]
            for array in arrays:
                array[0] = 1
    assert 16 * PAGE <= resident(*arrays) <= 48 * PAGE


def test_zeros_clears_every_byte_of_partly_written_memory():
    with Pool():
        for step in 1, PAGE - 1, PAGE, 3 * PAGE + 1, MIB - 1:
            np.empty(MIB + 100, np.uint8)[::-step] = 7
            assert bytes(np.zeros(MIB + 100, np.uint8)) == bytes(MIB + 100)


def test_huge_pages_are_asked_for_only_inside_large_live_arrays():
    """The kernel's daemon fills every granule that asks for them, even after `trim()`."""
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no huge pages")
    with Pool() as pool:
        freed, shrunk, moved, small = (np.empty(size * MIB, np.uint8) for size in (9, 9, 9, 3))
        spans = [(each.ctypes.data, each.size) for each in (freed, shrunk, moved, small)]
        moved.resize(20 * MIB, refcheck=False)
        shrunk.resize(5 * MIB, refcheck=False)
        del freed
    for _ in range(2):
        asking = mappings("hg")
        live = [(each.ctypes.data, each.ctypes.data + each.size) for each in (shrunk, moved)]
        assert all(overlap(asking, *span) <= overlap(live, *span) + PAGE for span in spans)
        pool.trim()
    assert overlap(mappings("nh"), small.ctypes.data, small.size) == small.size


def test_untouched_arrays_earn_no_room_for_idle_pages():
    run_python("""
        import numpy as np
        from armalloc.numpy import Pool

        with Pool() as pool:
            table = np.zeros(1 << 30, np.uint8)
            for mebibytes in range(6, 16):
                array = np.empty(mebibytes << 20, np.uint8)
                fence = np.empty(1 << 20, np.uint8)
                assert pool.managed_bytes < pool.stats().peak_active_bytes + (12 << 20)
    """)


def test_a_large_untouched_array_is_given_back_unless_it_comes_again():
    with Pool() as pool:
        np.empty(40 * MIB, np.uint8)
        assert pool.managed_bytes == 0
        np.empty(40 * MIB, np.uint8)
        assert pool.managed_bytes >= 40 * MIB
    with Pool() as pool:
        np.ones(40 * MIB, np.uint8)
        assert pool.managed_bytes >= 40 * MIB


@unsanitized
@pytest.mark.parametrize("record", [5000, 100_000])
def test_old_holes_make_way_for_a_loops_temporaries(record):
    def loop():
        for _ in range(50):
            (x * x + x) * (x - 1)

    with Pool(max_idle=4 * MIB):
        x = np.ones(1 << 14)
        records = [np.empty(record, np.uint8) for _ in range(20 * MIB // record)]
        del records[::2]
        loop()
        assert faults_of(loop) < 10


def test_equal_arrays_start_in_different_cache_sets():
    with Pool():
        arrays = [np.empty(MIB, np.uint8) for _ in range(16)]
    assert len({array.ctypes.data % 4096 for array in arrays}) >= 4


@unsanitized
def test_results_that_outlive_their_pools_share_mappings():
    def serve(number):
        with Pool():
            work = [np.empty(400_000) for _ in range(number % 3)]  # noqa: F841
            np.empty(900_000)
            return np.empty(1000)

    before = Path("/proc/self/maps").read_text().count("\n")
    results = [serve(number) for number in range(500)]
    assert Path("/proc/self/maps").read_text().count("\n") - before < len(results) // 10


@unsanitized
def test_fork_succeeds_beside_untouched_arrays_that_exceed_the_memory():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this system refuses such arrays")
    program = """
        import os, numpy as np
        from armalloc.numpy import Pool

        rows = [row.split() for row in open("/proc/meminfo")]
        memory = sum(int(row[1]) << 10 for row in rows if row[0] in ("MemTotal:", "SwapTotal:"))
        with Pool():
            tables = [np.zeros(memory // 3, np.uint8) for _ in range(4)]
        if os.fork() == 0:
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_python(program, env={"NUMPY_MADVISE_HUGEPAGE": "0", "OPENBLAS_NUM_THREADS": "1"})


@unsanitized
def test_few_addresses_are_mapped_beyond_those_held():
    """They would count against a limit on addresses that is set later."""

    def mapped():
        return int(Path("/proc/self/statm").read_text().split()[0]) * PAGE

    before, kept = mapped(), []
    with Pool() as pool:
        for mebibytes in range(100, 700, 100):
            array = np.empty(mebibytes * MIB, np.uint8)
            kept.append(np.empty(1000))
            assert mapped() - before < pool.managed_bytes + 64 * MIB
    assert array.size


@unsanitized
def test_a_move_of_idle_pages_unlocks_no_array_beside_them():
    output = run_python("""
        import ctypes, numpy as np
        from armalloc.numpy import Pool
        from tests.numpy.test_residence import MIB, mappings, overlap

        with Pool():
            idle, kept = np.empty(3 * MIB, np.uint8), np.empty(2 * MIB, np.uint8)
            if ctypes.CDLL(None).mlock(ctypes.c_void_p(idle.ctypes.data), 5 * MIB):
                raise SystemExit(print("refused"))
            del idle
            larger = np.empty(20 * MIB, np.uint8)
        assert overlap(mappings("lo"), kept.ctypes.data, MIB) == MIB
    """)
    if output:
        pytest.skip("this user may not lock so much")
