import gc
import threading

import pytest

from armalloc.planning import plan, read_trace
from tests.dropin.blocks import KIB, MIB, assert_disjoint

SIZES = [3 * MIB, MIB, 2 * MIB, 100, 2 * MIB + 512]


def near(size):
    return pytest.approx(size, rel=0.002)


def chain(blocks, pool, sizes=SIZES):
    """One pass of a pipeline: each block is alive with the one before. Returns the last."""
    previous = None
    for number, size in enumerate(sizes):
        block = blocks.allocate(pool, size)
        blocks.mark(block, number)
        if previous is not None:
            assert blocks.marks(previous) == {number - 1}
        previous = block
    return previous


def run(blocks, pool, sizes=SIZES, times=1):
    """Returns how many allocations were replayed and missed."""
    before = pool.stats()
    for _ in range(times):
        with pool.planned():
            chain(blocks, pool, sizes)
    after = pool.stats()
    return after.replayed - before.replayed, after.missed - before.missed


def test_later_passes_replay_in_the_least_memory(blocks, pool):
    assert pool.trace is None
    assert run(blocks, pool) == (0, 0)
    assert run(blocks, pool) == (5, 0)
    calls = pool.stats().driver_calls
    assert run(blocks, pool, times=3) == (15, 0)
    assert pool.managed_bytes == near(4 * MIB)
    assert (pool.stats().driver_calls, pool.stats().plans) == (calls, 1)


def test_the_trace_is_like_any_other(blocks, pool, tmp_path):
    run(blocks, pool)
    assert pool.trace.size.tolist() == SIZES
    pool.trace.save(tmp_path / "pass.csv")
    assert plan(read_trace(tmp_path / "pass.csv")).size == 4 * MIB


def test_a_result_comes_from_the_heap_and_does_not_stop_replay(blocks, pool):
    results = []
    for _ in range(4):
        with pool.planned():
            results.append(chain(blocks, pool))
    assert len(pool.trace) == 4
    assert (pool.stats().replayed, pool.stats().missed) == (12, 0)
    assert_disjoint(map(blocks.span, results))


@pytest.mark.parametrize("at", range(len(SIZES)))
def test_a_pass_replays_up_to_its_first_difference(blocks, pool, at):
    run(blocks, pool)
    changed = [*SIZES[:at], 5 * MIB, *SIZES[at + 1 :]]
    assert run(blocks, pool, changed) == (at, len(SIZES) - at)
    assert run(blocks, pool) == (5, 0)
    assert pool.stats().plans == 1


def test_a_block_that_is_freed_late_is_not_overwritten(blocks, pool):
    with pool.planned():
        blocks.allocate(pool, MIB)
        blocks.allocate(pool, MIB)
    with pool.planned():
        both = [blocks.allocate(pool, MIB), blocks.allocate(pool, MIB)]
        assert_disjoint(map(blocks.span, both))
    assert pool.stats().replayed == 1


def test_a_survivor_suspends_its_arena_until_it_is_gone(blocks, pool):
    run(blocks, pool)
    with pool.planned():
        survivor = chain(blocks, pool)
    blocks.mark(survivor, 99)
    assert run(blocks, pool, times=5) == (0, 25)
    assert blocks.marks(survivor) == {99}
    del survivor
    assert run(blocks, pool) == (5, 0)
    assert pool.stats().plans == 1


def test_a_lasting_change_is_planned_again(blocks, pool):
    for scale in (1, 2, 3):
        sizes = [size * scale for size in SIZES]
        run(blocks, pool, sizes, times=12)
        assert run(blocks, pool, sizes) == (5, 0)
        assert (pool.stats().plans, pool.managed_bytes) == (scale, near(4 * MIB * scale))


def test_a_loop_that_never_repeats_is_planned_once_and_keeps_no_arena(blocks, pool):
    run(blocks, pool, [30 * MIB, 30 * MIB])
    for number in range(40):
        run(blocks, pool, [MIB + number, KIB])
    assert pool.stats().plans == 1
    assert pool.managed_bytes < 3 * MIB


def test_plans_that_do_not_pay_become_rare(blocks, pool):
    for number in range(40):
        run(blocks, pool, [KIB + number], times=2)
    assert pool.stats().plans <= 3


def test_a_failed_pass_is_not_planned(blocks, pool):
    with pytest.raises(KeyboardInterrupt), pool.planned():
        blocks.allocate(pool, MIB)
        raise KeyboardInterrupt
    assert pool.trace is None
    run(blocks, pool)
    assert run(blocks, pool) == (5, 0)


def test_empty_passes_delay_nothing(blocks, pool):
    run(blocks, pool, [], times=5)
    assert len(pool.trace) == 0
    run(blocks, pool)
    assert run(blocks, pool) == (5, 0)


def test_a_pass_inside_a_pass_is_part_of_it(blocks, pool):
    for _ in range(2):
        with pool.planned():
            run(blocks, pool, times=2)
    assert len(pool.trace) == pool.stats().replayed == 10


def test_other_threads_are_not_recorded(blocks, pool):
    for number in range(3):
        with pool.planned():
            thread = threading.Thread(target=run, args=(blocks, pool, [KIB + number] * 3))
            thread.start()
            thread.join()
            chain(blocks, pool)
    assert pool.trace.size.tolist() == SIZES
    assert (pool.stats().replayed, pool.stats().missed) == (10, 0)


def test_trim_gives_back_the_arena_and_keeps_the_plan(blocks, pool):
    run(blocks, pool, times=2)
    assert pool.trim() == near(4 * MIB)
    assert run(blocks, pool) == (5, 0)
    assert pool.stats().plans == 1


def test_at_the_limit_an_idle_arena_makes_way(blocks):
    pool = blocks.make_pool(limit=6 * MIB)
    run(blocks, pool, times=2)
    large = blocks.allocate(pool, 6 * MIB)
    with pool.planned():
        del large
        chain(blocks, pool)
    run(blocks, pool, times=4)
    assert run(blocks, pool) == (5, 0)


def test_a_planned_block_outlives_its_pool(blocks):
    pool = blocks.make_pool()
    run(blocks, pool)
    with pool.planned():
        survivor = chain(blocks, pool)
    del pool
    gc.collect()
    assert blocks.marks(survivor) == {4}
