"""What both pools promise, whichever heap they have."""

import copy
import gc
import pickle
import random
import resource
import threading

import pytest

import armalloc as am
from bench.dropin_memory import transformer
from tests.dropin.blocks import KIB, MIB


def about(size):
    """The NumPy pool leaves a gap after a large array, and holds whole pages."""
    return pytest.approx(size, abs=2 * resource.getpagesize())


def test_neighbours_merge_into_one_hole(blocks, pool):
    blocks.allocate(pool, 6 * MIB)
    parts = [blocks.allocate(pool, 2 * MIB) for _ in range(3)]
    assert pool.stats().regions == 1
    del parts[2], parts[0]
    assert pool.stats().largest_hole == about(2 * MIB)
    del parts[0]
    assert pool.stats().largest_hole == about(6 * MIB)


def test_idle_memory_is_not_kept_beside_growth(blocks, pool):
    for size in range(MIB, 20 * MIB, MIB // 3):
        blocks.allocate(pool, size)
        assert pool.managed_bytes <= size * 1.02 + blocks.slack


def test_many_small_blocks_make_way_for_a_large_one(blocks, pool):
    small = [blocks.allocate(pool, 4 * KIB) for _ in range(1000)]
    del small
    blocks.allocate(pool, 4 * MIB)
    assert 4 * MIB <= pool.managed_bytes <= 4 * MIB + blocks.slack // 2


@pytest.mark.parametrize("small", [8, 20 * KIB, 100 * KIB])
def test_a_small_block_pins_no_large_region(blocks, pool, small):
    blocks.allocate(pool, 64 * MIB)
    kept = blocks.allocate(pool, small)
    pool.trim()
    assert kept.size <= pool.managed_bytes < MIB


@pytest.mark.parametrize("seed", range(8))
def test_a_steady_loop_stops_calling_the_driver(blocks, pool, seed):
    def loop(times):
        for _ in range(times):
            rng, live = random.Random(seed), []
            for _ in range(30):
                live.append(blocks.allocate(pool, int(2 ** rng.uniform(3, 23))))
                while live and rng.random() < 0.45:
                    live.pop(rng.randrange(len(live)))
        return pool.stats().driver_calls

    assert loop(30) == loop(30)


def test_sizes_that_take_turns_do_not_evict_each_other(blocks, pool):
    for _ in range(50):
        for size in (100, 300 * KIB, 40 * MIB):
            blocks.allocate(pool, size)
    stats = pool.stats()
    assert stats.allocations - stats.hits <= 6


def test_stats_count(blocks, pool):
    kept = blocks.allocate(pool, MIB)
    for _ in range(3):
        blocks.allocate(pool, 2 * MIB)
    stats = pool.stats()
    assert (stats.active_bytes, stats.active_blocks) == (kept.size, 1)
    assert stats.managed_bytes == stats.peak_managed_bytes == about(3 * MIB)
    assert stats.peak_active_bytes == 3 * MIB
    assert (stats.allocations, stats.hits) == (4, 2) and 1 <= stats.regions <= 2
    assert pool.trim() == about(2 * MIB)
    assert "1,048,576 bytes live" in repr(pool)


def test_a_limit_is_refused_with_the_numbers_and_nothing_is_lost(blocks):
    pool = blocks.make_pool(limit=4 * MIB)
    blocks.allocate(pool, 4 * MIB)
    kept = blocks.allocate(pool, 3 * MIB)
    message = "2,097,152 bytes: 3,145,728 are live, 1,048,576 are idle.*hole is 1,048,576.*limit"
    with pytest.raises(am.OutOfMemoryError, match=message):
        blocks.allocate(pool, 2 * MIB)
    assert blocks.allocate(pool, 8).size == 8  # at the limit any hole will do
    del kept
    assert blocks.allocate(pool, 4 * MIB).size == 4 * MIB


@pytest.mark.parametrize("limit", [4096, 1_000_448, 3 * MIB + 512])
def test_all_of_a_limit_can_be_used_again_and_again(blocks, limit):
    pool = blocks.make_pool(limit=limit)
    blocks.allocate(pool, 8)
    for _ in range(5):
        blocks.allocate(pool, limit)
    assert pool.stats().hits >= 4


def test_garbage_is_collected_before_giving_up(blocks):
    pool = blocks.make_pool(limit=4 * MIB)
    gc.disable()
    try:
        cycle = [blocks.allocate(pool, 3 * MIB)]
        cycle.append(cycle)
        del cycle
        assert blocks.allocate(pool, 3 * MIB).size == 3 * MIB
    finally:
        gc.enable()


def test_a_finalizer_may_use_the_pool_inside_an_allocation(blocks):
    pool, made = blocks.make_pool(limit=4 * MIB), []

    class Garbage:
        def __del__(self):
            self.block = None
            made.append(blocks.allocate(pool, KIB))
            pool.trim()

    gc.disable()
    try:
        garbage = Garbage()
        garbage.block, garbage.cycle = blocks.allocate(pool, 3 * MIB), garbage
        del garbage
        block = blocks.allocate(pool, 3 * MIB)
    finally:
        gc.enable()
    assert pool.active_bytes == block.size + made[0].size


def test_an_impossible_size_is_refused(blocks, pool):
    with pytest.raises(am.OutOfMemoryError, match=f"{2**58:,} bytes"):
        blocks.allocate(pool, 2**58)


def test_another_thread_may_free(blocks, pool):
    live = [blocks.allocate(pool, size) for size in (8, MIB)]
    thread = threading.Thread(target=live.clear)
    thread.start()
    thread.join()
    assert pool.active_bytes == 0


def test_a_free_does_not_disturb_an_exception_on_its_way(blocks):
    pool = blocks.make_pool(debug=True)
    with pytest.raises(ZeroDivisionError):
        print(blocks.allocate(pool, KIB), 1 / pool.stats().replayed)
    assert pool.active_bytes == 0


def test_blocks_outlive_their_pool(blocks):
    pool = blocks.make_pool()
    block = blocks.allocate(pool, MIB)
    blocks.allocate(pool, 2 * MIB)
    blocks.mark(block, 7)
    core = pool._core
    del pool
    assert core.count()["managed_bytes"] == about(MIB)
    del core
    gc.collect()
    assert blocks.marks(block) == {7}


@pytest.mark.parametrize("limit", [-1, 1.5, "plenty"])
def test_a_bad_limit_is_refused(blocks, limit):
    with pytest.raises(am.TraceError, match=r"limit|plenty"):
        blocks.make_pool(limit=limit)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_pool_cannot_be_copied(pool, duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(pool)


def test_a_subclass_that_skips_init_gets_errors(blocks, pool):
    hollow = type("Hollow", (type(pool),), {"__init__": lambda self: None})()
    for use in (hollow.stats, hollow.trim, lambda: blocks.allocate(hollow, 8)):
        with pytest.raises(am.StateError, match="not set up"):
            use()
    assert "not set up" in repr(hollow)


def test_a_small_block_pins_no_region_that_the_peak_needs(blocks, pool):
    large = [blocks.allocate(pool, 8 * MIB) for _ in range(2)]
    del large[:]
    small = blocks.allocate(pool, 2 * MIB)
    large = [blocks.allocate(pool, 8 * MIB) for _ in range(2)]
    assert pool.managed_bytes - blocks.slack <= pool.active_bytes == 16 * MIB + small.size


@pytest.mark.parametrize("seed", range(3))
def test_sizes_that_never_settle_are_held_within_the_budget(blocks, pool, seed):
    transformer(lambda size: blocks.allocate(pool, size), seed, requests=60)
    stats = pool.stats()
    assert stats.peak_managed_bytes <= 1.3 * stats.peak_active_bytes + blocks.slack


def test_a_loop_stops_swapping_regions(blocks, pool):
    calls = []
    for _ in range(30):
        for size, count in (8 * MIB, 2), (2 * MIB + KIB, 6):
            [blocks.allocate(pool, size) for _ in range(count)]
        calls.append(pool.stats().driver_calls)
    assert calls[20] == calls[-1]
