"""What the pool does with pages, on this kernel and on harsher ones."""

import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from armalloc.numpy import Pool
from tests.dropin.blocks import KIB, MIB
from tests.numpy.tagged import TaggedProgram, run_programs, tag, tags
from tests.support import SANITIZED, run_python

unsanitized = pytest.mark.skipif(SANITIZED, reason="the sanitizer maps terabytes")


def assert_tight(pool):
    stats = pool.stats()
    assert stats.peak_managed_bytes <= 1.15 * stats.peak_active_bytes + 4 * MIB


def test_random_programs():
    run_programs(range(7))


def test_random_programs_in_threads():
    pool = Pool()
    programs = [TaggedProgram(pool, seed, may_fail=False) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(TaggedProgram.run, programs, [80] * 3))
    for program in programs:
        program.finish()
    assert pool.active_bytes == 0


def test_a_random_program_goes_on_in_both_halves_of_a_fork():
    run_python("""
        import os
        from armalloc.numpy import Pool
        from tests.numpy.tagged import TaggedProgram

        program = TaggedProgram(Pool(), 0, may_fail=False)
        program.run(60)
        child = os.fork()
        program.rng.seed(child == 0)
        program.run(60)
        program.finish()
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """)


def test_idle_pages_between_survivors_serve_a_larger_array():
    with Pool() as pool:
        pairs = [(np.empty(8 * MIB, np.uint8), np.empty(5 * KIB, np.uint8)) for _ in range(8)]
        kept = [small for _, small in pairs]
        del pairs
        large = np.empty(60 * MIB, np.uint8)
    assert pool.active_bytes == large.size + sum(small.size for small in kept)
    assert_tight(pool)


def test_holes_smaller_than_a_huge_page_are_given_back_too():
    with Pool() as pool:
        parts = [np.empty(300 * KIB, np.uint8) for _ in range(200)]
        del parts[::2]
        large = np.empty(40 * MIB, np.uint8)
    assert pool.active_bytes == large.size + 100 * 300 * KIB
    assert_tight(pool)


@pytest.mark.parametrize("limit", [MIB, 5 * MIB, 64 * MIB])
def test_resize_needs_no_room_for_both_sizes(limit):
    with Pool(limit=limit) as pool:
        array = np.empty(limit * 6 // 10, np.uint8)
        in_the_way = np.ones(5 * KIB, np.uint8)
    tag(array, 7)
    kept = bytes(memoryview(array)[:: 4 * KIB])
    array.resize(limit * 8 // 10, refcheck=False)
    assert bytes(memoryview(array)[:: 4 * KIB]).startswith(kept) and in_the_way.all()
    array.resize(limit // 10, refcheck=False)
    with pool:
        assert np.empty(limit * 7 // 10, np.uint8).size
    pool.check()


def test_a_shrinking_array_stays_where_it_is():
    with Pool() as pool:
        array = np.empty(20 * MIB, np.uint8)
    address = array.ctypes.data
    array.resize(MIB, refcheck=False)
    pool.trim()
    assert (array.ctypes.data, pool.managed_bytes) == (address, MIB)


def test_what_no_machine_has_is_refused():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "1":
        pytest.skip("this system promises any amount")
    with Pool() as pool:
        kept = np.full(4 * MIB, 7, np.uint8)
        for make in np.empty, np.zeros, lambda size, _: kept.resize(size, refcheck=False):
            with pytest.raises(MemoryError):
                make(1 << 44, np.uint8)
    assert tags(kept) == {7} and pool.managed_bytes < 8 * MIB


@pytest.mark.parametrize("switch", ["0", "1"])
def test_numpys_switch_for_huge_pages_is_obeyed(switch):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists() or resource.getpagesize() > 4096:
        pytest.skip("no huge pages of 2 MiB")
    program = """
        import re, numpy as np, armalloc.numpy
        with armalloc.numpy.Pool():
            address = (array := np.empty(1 << 22)).ctypes.data + (1 << 20)
        pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
        for start, end, flags in re.findall(pattern, open("/proc/self/smaps").read()):
            if int(start, 16) <= address < int(end, 16):
                print(int("hg" in flags))
    """
    assert run_python(program, env={"NUMPY_MADVISE_HUGEPAGE": switch}).strip() == switch


@pytest.fixture(scope="module")
def under(tmp_path_factory):
    """Runs a program on the kernel that hostile_kernel.c plays, which it knows as `kernel`."""
    library = tmp_path_factory.mktemp("kernel") / "hostile_kernel.so"
    source = Path(__file__).with_name("hostile_kernel.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", source, "-o", library, "-ldl"], check=True)

    def run(program, **settings):
        prelude = f"""
        import ctypes, numpy as np
        from armalloc.numpy import Pool
        from tests.numpy.tagged import run_programs
        kernel = lambda name: ctypes.c_long.in_dll(ctypes.CDLL("{library}"), name).value
        """
        environment = {name: str(value) for name, value in settings.items()}
        run_python(prelude + program, env=environment | {"LD_PRELOAD": str(library)})

    if SANITIZED:
        pytest.skip("the sanitizer takes these calls for itself")
    return run


def test_large_pages(under):
    under("run_programs(range(7), 60); assert kernel('moves') > 1", PAGE=64 * KIB)


def test_a_kernel_that_cannot_move_pages(under):
    under("run_programs(range(7), 60)", OLD=1)


@pytest.mark.parametrize("deaf", [1, 2])
def test_an_emulator_that_ignores_discards(under, deaf):
    program = """
        run_programs(range(3), 60)
        with Pool():
            np.ones(40 << 20, np.uint8)
            assert not np.zeros(40 << 20, np.uint8).any()
        assert kernel("moves") < 10
        """
    under(program, DEAF=deaf)


def test_a_steady_loop_makes_no_system_call(under):
    under("""
        def loop():
            for size in 128 << 10, 1 << 20, 3 << 20, 8 << 20:
                np.zeros(size, np.uint8) + np.ones(size, np.uint8)
            return kernel("calls")

        with Pool():
            calls = [loop() for _ in range(8)]
        assert 0 < calls[3] == calls[-1]
        """)


def test_calls_that_fail(under):
    under("run_programs(range(14), 60, flaky=True); assert kernel('failures') > 50", FLAKY=9)


def test_a_large_array_grows_by_moving_its_pages(under):
    under("""
        with Pool():
            array, in_the_way = np.empty(40 << 20, np.uint8), np.empty(1 << 20, np.uint8)
        before = kernel("moves")
        array.resize(50 << 20, refcheck=False)
        assert kernel("moves") - before >= 19
        """)


def test_a_move_that_could_fail_halfway_loses_nothing(under):
    under("""
        import mmap, os
        with Pool():
            array, in_the_way = np.full(12 << 20, 7, np.uint8), np.empty(1 << 20, np.uint8)
        seam = (array.ctypes.data + (8 << 20) >> 21 << 21) - (1 << 20)
        advice = ctypes.c_void_p(seam), ctypes.c_size_t(1 << 16), mmap.MADV_DONTDUMP
        assert ctypes.CDLL(None).madvise(*advice) == 0
        os.environ["SEAM"] = str(seam)
        array.resize(20 << 20, refcheck=False)
        assert (array[: 12 << 20] == 7).all()
        """)


def test_20000_pools_in_39_bits_of_addresses(under):
    program = """
        kept = []
        for number in range(20_000):
            with Pool() as pool:
                kept.append((pool, np.empty(9), np.empty(1 << 18 if number % 20 == 0 else 1000)))
        assert len(open("/proc/self/maps").readlines()) < 5000 and kernel("mapped") < 1 << 35
        del kept, pool
        assert kernel("mapped") < 1 << 20
        """
    under(program, ADDRESSES=1 << 39)


def test_an_array_may_take_most_of_the_addresses(under):
    program = """
        with Pool():
            parts = [np.empty(20 << 20, np.uint8) for _ in range(20)][::10]
            assert np.empty(900 << 20, np.uint8).size
        """
    under(program, ADDRESSES=1 << 30)


@unsanitized
def test_under_strict_overcommit_little_is_committed_beyond_what_is_held():
    """Such a kernel counts every writable page, touched or not, as VmData does."""
    run_python("""
        import numpy as np
        from armalloc.numpy import Pool, _pool
        from tests.numpy.tagged import run_programs

        def committed():
            lines = open("/proc/self/status").readlines()
            return next(int(line.split()[1]) for line in lines if "VmData" in line) << 10

        _pool.never_overcommits = lambda: True
        run_programs(range(2), 60)
        before, kept = committed(), []
        with Pool() as pool:
            for mebibytes in range(10, 200, 10):
                kept += [np.empty(mebibytes << 20, np.uint8), np.empty(9000)][1:]
                assert committed() - before < pool.managed_bytes + (2 << 20) * (len(kept) + 4)
    """)


@unsanitized
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_limit_on_addresses_leaves_as_much_as_numpy_has(limit):
    """RLIMIT_DATA counts what strict overcommit does: every writable page, touched or not."""
    run_python(f"""
        import resource, numpy as np
        from armalloc.numpy import Pool
        from tests.numpy.tagged import run_programs

        MIB = 1 << 20
        field = dict(RLIMIT_AS="VmSize", RLIMIT_DATA="VmData")["{limit}"]
        used = next(int(line.split()[1]) for line in open("/proc/self/status") if field in line)
        resource.setrlimit(resource.{limit}, ((used << 10) + 400 * MIB,) * 2)
        run_programs(range(2), 60)
        with Pool():
            parts = [(np.empty(30 * MIB, np.uint8), np.empty(9000)) for _ in range(11)]
            kept = [small for _, small in parts]
            del parts
            array = np.empty(250 * MIB, np.uint8)
            array[-1], in_the_way = 7, np.empty(MIB)
            array.resize(300 * MIB, refcheck=False)
            assert array[250 * MIB - 1] == 7
            try:
                np.empty(200 * MIB, np.uint8)
            except MemoryError:
                assert bytes(40 * MIB)
            else:
                raise AssertionError("the limit is not in force")
    """)


@unsanitized
@pytest.mark.parametrize("spare", [0, 12])
def test_at_the_kernels_limit_on_mappings(spare):
    """With none to spare the kernel refuses malloc too, and the pool has only to stay whole."""
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 1 << 17:
        pytest.skip("the limit is too high to reach quickly")
    run_python(f"""
        import contextlib, mmap, sys
        from tests.numpy.tagged import run_programs

        def report(failure):
            # Free-threaded Python's collector needs memory of its own, and says so if it gets none.
            if failure.exc_type is not MemoryError or "garbage collection" not in failure.err_msg:
                sys.__unraisablehook__(failure)

        if {spare == 0}:
            sys.unraisablehook = report
        run_programs([0], 30)  # so that Python has imported all that it needs
        room = [bytes(200) for _ in range(100_000)][::100]
        taken = [None] * (1 << 17)
        with contextlib.suppress(OSError, MemoryError):
            for count in range(len(taken)):
                taken[count] = mmap.mmap(-1, 1)
        del taken[:{spare}]
        run_programs(range(2), 60, flaky={spare == 0})
    """)
