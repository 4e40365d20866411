"""Random shapes, halos, scales, limits and threads, against the whole call."""

import re
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import armalloc as am
from armalloc._tiles.geometry import Axis, Grid, Reach
from armalloc._tiles.sizing import Cost, choose_tiles
from tests.tiles.functions import assert_same, box, noise

SCALES = ["same", "same", "up 2", "up 3", "floor 2", "floor 3", "ceil 2", "ceil 5"]
MORE = settings(max_examples=3 * settings().max_examples)


def scaled(x, axis, scale):
    way, _, factor = scale.partition(" ")
    if way == "same":
        return x
    if way == "up":
        return x.repeat(int(factor), axis)
    sums = np.add.reduceat(x, np.arange(0, x.shape[axis], int(factor)), axis)
    return sums if way == "ceil" else sums.take(np.arange(x.shape[axis] // int(factor)), axis)


def alternate(x, axis, period):
    """Right only on a tile that starts at a multiple of `period`."""
    shape = [-1 if each == axis else 1 for each in range(x.ndim)]
    return x + (np.arange(x.shape[axis]) % period).astype(x.dtype).reshape(shape)


def within_least_limit(call, limit):
    """Tight limits make many tiles. A refusal must name a limit that does."""
    try:
        return call(limit)
    except am.OutOfMemoryError as error:
        return call(int(re.search(r"at least ([\d,]+) bytes", str(error))[1].replace(",", "")))


@given(st.integers(0, 2**32))
def test_tiles_give_what_the_whole_call_gives(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    shape = rng.integers(*[(1, 9000), (20, 200), (10, 50)][rank - 1], rank).tolist()
    halos = [None if rng.random() < 0.2 else int(rng.integers(4)) for _ in shape]
    halos[rng.integers(rank)] = int(rng.integers(4))
    multiples = rng.choice([1, 1, 2, 3], rank).tolist()
    scales = rng.choice(SCALES, (rng.integers(1, 3), rank))
    a = noise(*shape, *[3][: rng.integers(2)], dtype=np.int32, seed=seed)
    b = noise(*(1 if rng.random() < 0.3 else n for n in a.shape), dtype=np.int16)
    a = np.asfortranarray(a) if rng.random() < 0.2 else a

    def fn(a, gain, b):
        x = box(a * gain + b, [2 if halo is None else halo for halo in halos])
        x = reduce(lambda x, axis: alternate(x, axis, multiples[axis]), range(rank), x)
        results = [
            reduce(lambda x, axis, each=each: scaled(x, axis, each[axis]), range(rank), x)
            for each in scales
        ]
        return results[0] if len(results) == 1 else (results[0], np.stack([results[1] / 2] * 2, -1))

    options = {"halo": halos, "multiple": multiples, "threads": int(rng.integers(1, 5))}
    limit = int(a.nbytes * 2 ** rng.uniform(-3, 4))
    ours = within_least_limit(lambda n: am.map_tiles(fn, a, 3, b, memory_limit=n, **options), limit)
    assert_same(ours, fn(a, 3, b))


@given(st.integers(0, 2**32))
def test_a_reduction_gets_each_element_once(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    shape = rng.integers(*[(1, 90_000), (20, 400), (10, 50)][rank - 1], rank).tolist()
    a = np.arange(np.prod(shape)).reshape(shape)
    cut = int(rng.integers(1, rank + 1))
    options = {"halo": [0] * cut, "multiple": rng.choice([1, 1, 2, 3], cut).tolist()}
    options |= {"reduce": np.add, "threads": int(rng.integers(1, 5))}
    ours = within_least_limit(
        lambda n: am.map_tiles(lambda x: (x.size, x.sum()), a, memory_limit=n, **options),
        int(a.nbytes * 2 ** rng.uniform(-3, 4)),
    )
    assert ours == (a.size, a.sum())


def test_a_reduction_counts_a_short_last_tile_once():
    for rows in range(880, 920):
        assert am.map_tiles(np.sum, np.ones((rows, 700), "f4"), halo=0, reduce=np.add) == rows * 700


@given(st.integers(0, 2**32))
def test_a_halo_that_is_one_short_is_an_error(seed):
    rng = np.random.default_rng(seed)
    halos = rng.integers(1, 5, 2).tolist()
    short = np.subtract(halos, np.eye(2, dtype=int)[rng.integers(2)]).tolist()
    a = noise(*rng.integers(100, 200, 2), seed=seed)
    with pytest.raises(am.LayerError, match="reaches further than its halo"):
        am.map_tiles(lambda x: box(x, halos), a, halo=short, memory_limit=a.nbytes)


reaches = st.builds(
    lambda halo, multiple, factor, grows: Reach(halo, multiple, *(1, factor)[:: 1 - 2 * grows]),
    *(st.integers(0, 5), st.integers(1, 3), st.integers(1, 4), st.booleans()),
)


@MORE
@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.none() | reaches, st.integers(1, 9), st.integers(1, 20)),
        min_size=1,
        max_size=2,
    ),
    st.booleans(),
)
def test_cores_cover_the_array_once_and_seams_pair_up(entries, seams):
    axes = [Axis(length, reach, least) for length, reach, _, least in entries]
    grid = Grid(axes, [steps * r.step if r else n for n, r, steps, _ in entries], seams)
    covered = np.zeros([axis.length for axis in axes], int)
    for index in range(grid.count):
        spans = grid.tile(index)
        covered[tuple(slice(span.start, span.stop) for span in spans)] += 1
        for span, axis, most in zip(spans, axes, grid.window, strict=True):
            assert min(axis.least, axis.length) <= span.window_stop - span.window_start <= most
            if axis.reach:
                assert span.window_start % axis.reach.step == 0
                assert span.window_start <= max(span.start - axis.reach.halo, 0)
                seam_stop = span.stop + axis.reach.step * seams
                assert span.window_stop >= min(seam_stop + axis.reach.halo, axis.length)
        for axis, other, position in grid.seams_of(index):
            assert (axis, index, position) in grid.seams_of(other)
            assert position == (spans[axis].stop if other > index else spans[axis].start)
    assert (covered == 1).all()


@given(st.integers(6, 14), st.integers(0, 8), st.integers(2, 128), st.booleans())
def test_many_threads_hold_at_most_a_quarter_of_the_array(bits, halo, threads, both):
    axes = [Axis(1 << bits, Reach(halo)), Axis(1 << bits, Reach(halo) if both else None)]
    choice = choose_tiles(axes, Cost(widest=4, working=24), threads)
    assert choice.threads == 1 or choice.threads * np.prod(choice.grid.window) <= 4**bits / 4
