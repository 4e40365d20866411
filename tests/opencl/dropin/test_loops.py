"""A loop that repeats itself soon needs nothing more from the driver, and holds little."""

import pickle

import pytest

import armalloc as am
from bench.dropin_loops import play, random_script, settle
from bench.dropin_memory import transformer
from tests.dropin.blocks import KIB, MIB

cl = pytest.importorskip("pyopencl")
from armalloc.opencl import Pool  # noqa: E402
from armalloc.opencl._driver import sub_buffers  # noqa: E402
from armalloc.opencl._dropin.core import PoolBase  # noqa: E402

pytestmark = pytest.mark.parametrize("route", ["quick"], indirect=True)


def phases(*volumes):
    """For each size and count, so many blocks are allocated and then all freed."""
    return [(name, each) for size, count in volumes for each in (size, 0) for name in range(count)]


def sliding(count, window):
    """Blocks of many sizes, each freed `window` allocations later."""
    script = [(step % window, (32 + step * 37 % 50) * KIB) for step in range(count)]
    return script + [(name, 0) for name in range(window)]


LOOPS = {
    "small and large in turns": phases((8 * KIB, 258), (128 * KIB, 14)),
    "two large sizes in turns": phases((8 * MIB, 2), (2 * MIB + KIB, 6)),
    "three sizes in turns": phases((128 * KIB, 64), (4 * MIB, 2), (700 * KIB, 10)),
    "many equal regions": phases((MIB, 40), (300 * KIB, 100), (200 * KIB, 170)),
    "hundreds of places": sliding(300, 10) + phases((MIB, 1)),
    **{f"random {seed}": random_script(seed) for seed in range(6)},
}


@pytest.mark.parametrize("like_nvidia", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_settles(queue, monkeypatch, name, like_nvidia):
    if like_nvidia:
        monkeypatch.setattr(sub_buffers, "tracks_overlaps", lambda context: True)
    last_growth, held, live = settle(LOOPS[name], Pool(queue), passes=16)
    assert last_growth <= 10 and held <= 1.35 * live


@pytest.mark.parametrize("name", [name for name in LOOPS if "random" not in name])
def test_every_pass_gets_the_same_places(queue, name):
    pool = Pool(queue)
    settle(LOOPS[name], pool, passes=10)
    calls = pool.stats().driver_calls
    for _ in range(3):
        play(LOOPS[name], pool)
    assert pool.stats().driver_calls == calls


def test_regions_that_outgrew_the_peak_shrink_once_they_are_empty(queue):
    pool = Pool(queue)
    halves = [pool(2 * MIB) for _ in range(4)]
    del halves
    pins = [pool(MIB) for _ in range(8)][::2]  # one in each region
    large = pool(4 * MIB)
    assert pool.managed_bytes == 12 * MIB
    del pins, large
    pool(4 * MIB)
    assert pool.managed_bytes <= 1.35 * 8 * MIB


def test_shapes_that_vary_for_long_do_not_pass_for_a_loop(queue):
    pool = Pool(queue)
    transformer(pool, requests=600)
    stats = pool.stats()
    assert stats.peak_managed_bytes <= 1.35 * stats.peak_active_bytes


def test_trim_leaves_no_claim_to_the_old_peak(queue):
    pool = Pool(queue)
    settle(LOOPS["two large sizes in turns"], pool, passes=10)
    pool.trim()
    assert pool(8 * MIB).size == pool.managed_bytes


def test_growth_looks_at_only_a_few_of_the_blocks_whose_parts_live(queue):
    pool = Pool(queue)
    parts = [pool(40_000)[:128] for _ in range(300)]
    held = pool.managed_bytes
    del parts[:150]
    kept = [pool(40_000) for _ in range(150)]
    assert pool.active_blocks == len(kept) and pool.managed_bytes <= 1.15 * held
    del parts
    assert pool.stats().waiting_bytes == 0


def test_exhaustion_is_also_pyopencl_s_error(queue):
    with pytest.raises(cl.MemoryError) as caught:
        Pool(queue, limit=MIB)(2 * MIB)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, am.OutOfMemoryError) and isinstance(error, cl.MemoryError)
        assert str(error).startswith("cannot allocate 2,097,152 bytes")
        assert error.code == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE and error.routine


def test_every_way_to_call_a_pool(queue):
    class Doubling(Pool):
        def __call__(self, size):
            return super().__call__(2 * size)

    bare = PoolBase()  # which has the vectorcall protocol in every version of Python
    bare._allocate_from(Pool(queue)._core)
    for pool in Pool(queue), bare:
        assert pool(8).size == pool(size=8).size == pool(*[8]).size == 8
        for arguments, names in ((), {}), ((8, 8), {}), ((8,), {"size": 8}), ((), {"bytes": 8}):
            with pytest.raises(TypeError):
                pool(*arguments, **names)
    assert Doubling(queue)(8).size == 16
