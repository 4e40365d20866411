import gc
import itertools
import random
import signal
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest

from armalloc._dropin import replay
from armalloc.planning import plan, read_trace
from tests.dropin.blocks import KIB, MIB, DeviceBlocks, assert_disjoint

SIZES = [3 * MIB, MIB, 2 * MIB, 100, 2 * MIB + 512]


def near(blocks, size):
    return pytest.approx(size, rel=0.002, abs=blocks.slack)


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
    assert pool.managed_bytes == near(blocks, 4 * MIB)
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


@pytest.mark.parametrize("last", [100, 2 * MIB + 512])
def test_a_survivor_is_safe_and_replay_goes_on(blocks, pool, last):
    sizes = [*SIZES[:-1], last]
    run(blocks, pool, sizes)
    with pool.planned():
        survivor = chain(blocks, pool, sizes)
    blocks.mark(survivor, 99)
    replayed, _ = run(blocks, pool, sizes, times=5)
    # Half of a device's arena is taken, and the heap makes do with the rest, not with a second.
    assert replayed == 25 or (last > MIB and isinstance(blocks, DeviceBlocks))
    assert pool.managed_bytes <= 5 * MIB + last + 64 * KIB + blocks.slack
    assert blocks.marks(survivor) == {99}
    del survivor
    assert run(blocks, pool, sizes) == (5, 0)
    assert pool.stats().plans == 1


def peak_held(blocks, one_pass, passes, planned, **options):
    """Of a new pool. `one_pass` gets an allocator and the pass's number; its result is kept."""
    pool, results = blocks.make_pool(**options), []
    for number in range(passes):
        with pool.planned() if planned else nullcontext():
            results.append(one_pass(lambda size: blocks.allocate(pool, size), number))
    pool.trim()
    return pool.stats().peak_managed_bytes, pool.managed_bytes


@pytest.mark.parametrize("every", [3, 20, 45])
@pytest.mark.parametrize("size", [16, 20 * KIB, 300 * KIB, 2 * MIB])
def test_results_that_survive_now_and_then_pin_no_arena(blocks, size, every):
    def one_pass(allocate, number):
        allocate(8 * MIB)
        temporaries = [allocate(3 * MIB), allocate(2 * MIB), allocate(size)]
        return temporaries[-1] if number % every == 2 else None

    (plain, _), (planned, trimmed) = (peak_held(blocks, one_pass, 140, each) for each in (0, 1))
    assert planned <= 1.15 * plain + blocks.slack
    assert trimmed <= 1.15 * plain - 8 * MIB


def test_a_rare_survivor_is_remembered_when_its_pass_is_forgotten(blocks, monkeypatch):
    monkeypatch.setattr(replay, "PASSES_TO_FORGET", 10)

    def one_pass(allocate, number):
        allocate(8 * MIB)
        temporaries = [allocate(5 * MIB), allocate(MIB)]
        return temporaries[-1] if number % 25 == 2 else None

    (plain, _), (planned, _) = (peak_held(blocks, one_pass, 150, each) for each in (0, 1))
    assert planned <= 1.15 * plain + blocks.slack


def test_survivors_from_ever_new_places_pin_no_more_arenas(blocks):
    def one_pass(allocate, number):
        allocate(16 * MIB)
        temporaries = [allocate(512 * KIB) for _ in range(20)]
        return temporaries[number // 3] if number % 3 == 2 else None

    (plain, _), (planned, _) = (peak_held(blocks, one_pass, 60, each) for each in (0, 1))
    # A region cannot shrink, so on a device the first two survivors keep theirs.
    assert planned <= plain + (blocks.slack or 2 * 16 * MIB + MIB)


def test_a_pass_that_differs_leaves_no_arena_behind(blocks, pool):
    run(blocks, pool, [20 * MIB, KIB], times=2)
    run(blocks, pool, [24 * MIB, KIB])
    assert pool.stats().peak_managed_bytes == near(blocks, 24 * MIB)


def test_a_planned_block_keeps_no_memory_from_a_much_larger_pass(blocks):
    def one_pass(allocate, number):
        first = allocate(MIB)
        allocate(63 * MIB if number == 3 else MIB)
        return first.size

    for planned in False, True:
        assert peak_held(blocks, one_pass, 6, planned, limit=64 * MIB + KIB)[1] == 0


@pytest.mark.parametrize("seed", range(6))
def test_passes_that_differ_fit_wherever_the_plain_pool_does(blocks, seed):
    def one_pass(allocate, number):
        usual, odd, live = random.Random(seed), random.Random(number), {}
        for _ in range(12):
            size, name = usual.randrange(1, 3 * MIB), usual.randrange(4)
            live.pop(name, None)
            live[name] = allocate(odd.randrange(1, 9 * MIB) if odd.random() < 0.05 else size)

    def fits(limit, planned):
        try:
            return bool(peak_held(blocks, one_pass, 12, planned, limit=limit))
        except MemoryError:
            return False

    gc.freeze()  # each refusal collects garbage, which is slow over all of pytest's objects
    try:
        limit = next(size for size in range(8 * MIB, 40 * MIB, MIB) if fits(size, False))
        assert fits(limit, True)
    finally:
        gc.unfreeze()


SHAPES = {
    "scaled": [[size * (8 + scale) // 4 for size in SIZES] for scale in range(8)],
    "unlike": [[12 * MIB // count + KIB] * count + [MIB] * (count - 1) for count in range(1, 9)],
    "beginning alike": [[200, MIB, 100, 5 * MIB + scale * MIB, 3 * MIB] for scale in range(8)],
    "alike in a large block": [[6 * MIB, 2 * MIB + scale, 8 * MIB, KIB] for scale in range(8)],
    "one the start of another": [SIZES[:length] for length in range(1, 6)],
}


@pytest.mark.parametrize("order", ["in turn", "in runs", "at random"])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_shapes_that_take_turns_are_all_replayed(blocks, pool, shapes, order):
    turns = [shape for shape in shapes for _ in range(3 if order == "in runs" else 1)] * 4
    if order == "at random":
        random.Random(0).shuffle(turns := turns * 2)
    for shape in turns + shapes:
        run(blocks, pool, shape)
    settled = pool.stats()
    assert bool(pool._replayer._layout.arena_sizes) == isinstance(blocks, DeviceBlocks)
    for shape in turns[:24]:
        assert run(blocks, pool, shape) == (len(shape), 0)
        assert pool.managed_bytes <= 1.15 * settled.peak_active_bytes + blocks.slack
    assert (pool.stats().plans, pool.stats().driver_calls) == (settled.plans, settled.driver_calls)


@pytest.mark.parametrize("seed", range(12))
def test_passes_that_part_anywhere_never_overlap(blocks, pool, seed):
    rng = random.Random(seed)

    def steps(count):
        return [(rng.randrange(5), int(2 ** rng.uniform(8, 22))) for _ in range(count)]

    scripts = [steps(14)]
    for _ in range(7):
        scripts.append(rng.choice(scripts)[: rng.randrange(14)] + steps(rng.randrange(1, 8)))
    for number, script in enumerate(scripts * 5):
        if number == 32:
            missed = pool.stats().missed
        with pool.planned():
            live = {}
            for name, size in script:
                live[name] = blocks.allocate(pool, size)
                assert_disjoint(map(blocks.span, live.values()))
            live.clear()
    assert pool.stats().missed == missed


def test_a_ninth_shape_does_not_unsettle_the_others(blocks, pool):
    shapes = [[40 * KIB + number] for number in range(9)]
    for shape in shapes * 6:
        run(blocks, pool, shape)
    plans = pool.stats().plans
    assert sum(run(blocks, pool, shape)[0] for shape in shapes * 3) == 24
    assert pool.stats().plans == plans


def test_a_shape_that_comes_no_more_stops_sizing_the_arenas(blocks, pool):
    run(blocks, pool, [30 * MIB])
    run(blocks, pool, [MIB], times=270)
    pool.trim()
    assert run(blocks, pool, [MIB]) == (1, 0)
    assert pool.managed_bytes <= MIB + blocks.slack


def test_an_idle_arena_serves_the_code_between_passes(blocks, pool):
    for _ in range(4):
        run(blocks, pool, [20 * MIB])
        blocks.allocate(pool, 20 * MIB)
    assert pool.stats().peak_managed_bytes == near(blocks, 20 * MIB)
    assert (pool.stats().replayed, pool.stats().missed) == (3, 0)


def test_a_lasting_change_is_planned_again(blocks, pool):
    for scale in (1, 2, 3):
        sizes = [size * scale for size in SIZES]
        run(blocks, pool, sizes, times=12)
        assert run(blocks, pool, sizes) == (5, 0)
        assert (pool.stats().plans, pool.managed_bytes) == (scale, near(blocks, 4 * MIB * scale))


def test_a_loop_that_never_repeats_is_planned_once_and_keeps_no_arena(blocks, pool):
    run(blocks, pool, [30 * MIB, 30 * MIB])
    for number in range(40):
        run(blocks, pool, [MIB + number, KIB])
    assert pool.stats().plans == 1
    assert pool.managed_bytes < 3 * MIB or not isinstance(blocks, DeviceBlocks)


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


def is_numpys_own_allocator():
    return np._core.multiarray.get_handler_name() == "default_allocator"


def test_ctrl_c_in_the_last_expression_ends_the_pass(blocks, pool):
    def interrupted_pass():
        with pool.planned():
            block = blocks.allocate(pool, MIB)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            return block, -1 in itertools.repeat(0, 10_000_000)  # checks for no signal

    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:  # as a REPL keeps it
            interrupted_pass()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert is_numpys_own_allocator()
    run(blocks, pool, times=3)
    assert run(blocks, pool) == (5, 0) and kept.value


def test_ctrl_c_at_any_line_of_a_review_only_puts_the_plan_off(blocks):
    def strike(frame, event, _):
        if event == "line" and next(lines) == 0:
            raise KeyboardInterrupt
        return strike if frame.f_code.co_filename == replay.__file__ else None

    for target in itertools.count():
        pool, lines, tracer = blocks.make_pool(), itertools.count(-target), sys.gettrace()
        run(blocks, pool, [MIB], times=2)
        run(blocks, pool, [MIB, KIB])
        try:
            with pool.planned():
                chain(blocks, pool, [MIB, KIB])
                sys.settrace(strike)
            break
        except KeyboardInterrupt:
            assert is_numpys_own_allocator()
        finally:
            sys.settrace(tracer)
        for sizes in [[MIB], [MIB, KIB]] * 5:
            outcome = run(blocks, pool, sizes)
        assert outcome == (2, 0)
    assert target > 20


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_generators_end_their_passes_in_any_order(blocks, pool, order):
    def stage(pool, mark):
        with pool.planned():
            block = blocks.allocate(pool, MIB)
            blocks.mark(block, mark)
            yield
            assert blocks.marks(block) == {mark}

    other = blocks.make_pool()
    for _ in range(3):
        stages = [stage(each, mark) for mark, each in enumerate([pool, other, pool])]
        for each in [*stages, *(stages[index] for index in order)]:
            next(each, None)
        assert is_numpys_own_allocator()
    for each in pool, other:
        run(blocks, each, times=8)
        assert run(blocks, each) == (5, 0)
        assert each.active_bytes == 0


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
    assert pool.trim() == near(blocks, 4 * MIB)
    assert run(blocks, pool) == (5, 0)
    assert pool.stats().plans == 1


def test_under_a_limit_the_heap_serves_the_plan(blocks):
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
