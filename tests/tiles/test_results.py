"""What `map_tiles` takes and gives."""

import operator
import threading
from collections import Counter, namedtuple

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import armalloc as am
from tests.tiles.functions import Watched, assert_same, blur, box, noise

IMAGE = noise(1200, 400)
IMAGE.flags.writeable = False
Pair = namedtuple("Pair", "low high")


def block_means(factor):
    return lambda x: x.reshape(len(x) // factor, factor, -1).mean(1, np.float64)


def at_least_40_rows(x):
    if len(x) < 40:
        raise ValueError("too short")
    return blur(x)


@pytest.mark.parametrize(
    "fn",
    [
        blur,
        at_least_40_rows,
        lambda x: x,
        lambda x: x.sum(1, np.float64),
        lambda x: np.stack([x, blur(x)], -1) > 50,
        lambda x: Pair(x - 1, blur(x)[::3]),
        lambda x: [x, x.repeat(4, 0)],
        lambda x: np.where(x > 50, np.nan, np.inf),
        lambda x: x[:, :9].astype(int).astype(object),
        lambda x: x.astype(np.int64).astype("datetime64[s]"),
        lambda x: x.view([("a", "f4"), ("b", "f4")]),
        lambda x: x[:, :0],
        *map(block_means, (2, 3, 5, 10, 16)),
    ],
)
def test_results_of_every_kind(fn):
    watched = Watched(fn)
    assert_same(am.map_tiles(watched, IMAGE, halo=2, threads=3), fn(IMAGE))
    assert max(watched.shapes) <= (600, 400)


@pytest.mark.parametrize(("factor", "multiple"), [(7, 1), (100, 1), (441, 1), (10_000, 10_000)])
def test_a_long_signal_is_decimated(factor, multiple):
    signal, watched = noise(3_000_001), Watched(lambda x: x[::factor])
    assert_same(am.map_tiles(watched, signal, halo=0, multiple=multiple), signal[::factor])
    assert max(watched.shapes) < (1_000_000,)


@pytest.mark.parametrize("shape", [(100, 100), (0, 7), (7, 0), (3, 200_000), (12, 50_000)])
def test_a_small_or_short_input_is_one_plain_call(shape):
    watched, x = Watched(np.sqrt), noise(*shape)
    assert_same(am.map_tiles(watched, x, halo=1), np.sqrt(x))
    assert watched.shapes == [shape]


def doubled_in_place(x):
    x *= 2
    return x


def mends_large_values(x):
    if (x > 100).any():
        x[x > 100] = 0
    return x + 1


def ignores_the_flag(x):
    x.flags.writeable = True
    return doubled_in_place(x)


def demands_a_writable_array(x):
    if not x.flags.writeable:
        raise TypeError("No matching signature found")
    return x + 1


@pytest.mark.parametrize("rows", [3, 20, 1200])
@pytest.mark.parametrize(
    "fn", [doubled_in_place, mends_large_values, ignores_the_flag, demands_a_writable_array]
)
def test_a_function_may_write_to_its_inputs_which_stay_as_they_were(fn, rows):
    x = IMAGE[:rows].copy() if rows > 3 else IMAGE.reshape(rows, -1).copy()
    x[rows // 2] = 200
    before = x.copy()
    assert_same(am.map_tiles(fn, x, halo=0), fn(x.copy()))
    assert_same(x, before)


def test_tiles_are_views_and_temporaries_are_pooled():
    seen = []

    def fn(x):
        seen.append((np.shares_memory(x, IMAGE), get_handler_name(x + 1)))
        return x + 1

    result = am.map_tiles(fn, IMAGE, halo=0, threads=2)
    assert seen[-1] == (True, "armalloc")
    assert get_handler_name(result) == get_handler_name()


def test_the_callers_error_state_holds_in_every_thread():
    x = IMAGE + 1
    x[600] = 0
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        am.map_tiles(np.reciprocal, x, halo=0, threads=4)


@pytest.mark.parametrize("rows", [20, 1200])
def test_out_is_filled_and_returned(rows):
    x, wide = IMAGE[:rows], np.zeros((rows, 400, 2))
    out = wide[..., 1]
    first, second = am.map_tiles(lambda x: (blur(x), x > 5), x, halo=2, out=(out, None))
    assert first is out and (out == blur(x)).all() and not wide[..., 0].any()
    assert_same(second, x > 5)


def test_out_may_be_another_channel_of_the_input():
    both = np.stack([IMAGE, IMAGE], -1)
    am.map_tiles(blur, both[..., 0], halo=2, out=both[..., 1])
    assert_same(both[..., 1], blur(IMAGE))


@pytest.mark.parametrize(
    ("fn", "reduce"),
    [
        (lambda x: np.histogram(x, 16, (0, 100))[0], np.add),
        (lambda x: (x.size, (x > 50).sum(0)), np.add),
        (lambda x: Pair(x.min(), x.max(0)), (min, np.maximum)),
        (lambda x: x[x > 99], lambda a, b: np.concatenate([a, b])),
        (lambda x: Counter(x[:, 0].astype(int).tolist()), operator.add),
    ],
)
def test_reductions(fn, reduce):
    np.testing.assert_equal(am.map_tiles(fn, IMAGE, halo=0, reduce=reduce, threads=3), fn(IMAGE))


@pytest.mark.parametrize("limit", [None, "1MiB", "20MiB"])
def test_a_sum_of_floats_is_the_same_on_any_number_of_threads(limit):
    x = noise(3000, 700) - 50
    sums = {
        am.map_tiles(
            lambda x: x.sum(0), x, halo=0, reduce=np.add, threads=threads, memory_limit=limit
        ).tobytes()
        for threads in (1, 2, 3, 16, 100)
    }
    assert len(sums) == 1
    np.testing.assert_allclose(np.frombuffer(sums.pop(), np.float32), x.sum(0), atol=0.1)


@pytest.mark.parametrize("width", [399, 400, 411, 1001])
def test_a_sum_that_cancels_is_no_error(width):
    x = np.sin(np.linspace(0, 2 * np.pi, width, dtype=np.float32)) * noise(1201, 1)
    assert abs(am.map_tiles(lambda x: x.sum(0).sum(), x, halo=0, reduce=np.add)) < 10


def through_fourier(x):
    size = len(x) + 4
    kernel = np.fft.rfft(np.full(5, 0.2, x.dtype), size)[:, None]
    return np.fft.irfft(np.fft.rfft(x, size, axis=0) * kernel, size, axis=0)[2:-2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_no_seam(dtype):
    x = IMAGE.astype(dtype)
    np.testing.assert_allclose(am.map_tiles(through_fourier, x, halo=2), through_fourier(x), 1e-4)


def test_rounding_is_no_seam_where_large_values_cancel():
    def detail(x):
        return x - through_fourier(np.pad(x, ((2, 2), (0, 0)), "edge"))[2:-2]

    x = IMAGE / 100 + 1000
    np.testing.assert_allclose(am.map_tiles(detail, x, halo=2), detail(x), atol=0.002)
    with pytest.raises(am.LayerError):
        am.map_tiles(detail, x, halo=1)


@pytest.mark.parametrize("rows", [20, 1200])
def test_progress_counts_every_tile_in_the_calling_thread(rows):
    calls = []

    def note(done, count):
        calls.append((done, count, threading.current_thread()))

    am.map_tiles(blur, IMAGE[:rows], halo=2, threads=3, progress=note)
    count = calls[0][1]
    assert calls == [(done, count, threading.current_thread()) for done in range(count + 1)]


def test_a_bar_is_shown_only_when_asked_for_and_leaves_no_thread(capsys):
    threads = threading.enumerate()
    am.map_tiles(blur, IMAGE, halo=2)
    assert capsys.readouterr().err == ""
    am.map_tiles(blur, IMAGE, halo=2, progress=True)
    assert "blur: 100%" in capsys.readouterr().err
    assert threading.enumerate() == threads


def test_a_volume_is_cut_along_the_axes_that_have_a_halo():
    x, watched = noise(4, 300, 300, 2), Watched(lambda x: box(x, (1, 1, 1, 1)))
    ours = am.map_tiles(watched, x, halo=(None, 1, 1), memory_limit="1MiB")
    assert_same(ours, watched.fn(x))
    assert {(shape[0], shape[3]) for shape in watched.shapes} == {(4, 2)}
