"""Each mistake gets an error that names it."""

import numpy as np
import pytest

import armalloc as am
from tests.tiles.functions import assert_same, block, blur, erode, noise

IMAGE = noise(1200, 400)


def mosaic(x):
    x = x.copy()
    x[1::2] *= 2
    return x


@pytest.mark.parametrize(
    ("fn", "halo"),
    [
        (blur, 1),
        (blur, (2, 1)),
        (lambda x: x - x.mean(), 3),
        (lambda x: x / len(x), 0),
        (lambda x: x.cumsum(0), 9),
        (lambda x: np.roll(x, 1, 0), 1),
        (lambda x: x[::-1], 0),
        (lambda x: x * np.hanning(len(x))[:, None], 0),
        (lambda x: (x, blur(x)[::2]), 0),
        (lambda x: blur(x).astype(object), 1),
        (lambda x: blur(np.where(x > 90, np.nan, 0)), 1),
    ],
)
def test_a_function_that_reaches_further_than_its_halo(fn, halo):
    with pytest.raises(am.LayerError, match=f"{fn.__name__} reaches further than its halo"):
        am.map_tiles(fn, IMAGE[:1199], halo=halo)


@pytest.mark.parametrize("threads", [1, 3])
def test_seams_show_what_empty_corners_hide(threads):
    x = np.pad(IMAGE, ((300, 300), (0, 0)))
    with pytest.raises(am.LayerError, match=r"the tiles that meet at [\d,]+ along axis 0"):
        am.map_tiles(blur, x, halo=1, threads=threads)
    assert (am.map_tiles(blur, x, halo=1, threads=threads, check=False) != blur(x)).any()


def specks(ground=0.0, dtype=np.float32):
    """Two spots of different heights, far from the corners and too small to meet a seam."""
    x = np.full((4001, 601), ground, dtype)
    x[1014, 200:205], x[2918, 300:305] = np.arange(1, 6), 90
    return x


@pytest.mark.parametrize("limit", [None, "2MiB"])
@pytest.mark.parametrize(
    ("fn", "halo", "x"),
    [
        (lambda x: x / max(x.max(), 1e-9), 0, specks()),
        (lambda x: x / max(x.max(), 1), (0, 0), specks(dtype=np.uint16)),
        (lambda x: x / np.fmax.reduce(x, None), 0, specks(np.nan)),
        (lambda x: (x, blur(x) / max(x.max(), 1e-9)), 2, specks()),
        (lambda x: x[::2] / max(x.max(), 1e-9), 0, specks()),
    ],
)
def test_scaling_by_the_maximum_shows_though_corners_and_seams_are_empty(fn, halo, x, limit):
    with pytest.raises(am.LayerError, match="reaches further"):
        am.map_tiles(fn, x, halo=halo, memory_limit=limit)


@pytest.mark.parametrize(
    ("fn", "axes", "x"),
    [
        (erode, 1, block(2000, 1000)),
        (erode, 2, block(2000, 1000)),
        (erode, 1, block(96, 300, 300)),  # its tiles are so thin that nothing is left of it
        (lambda x: erode(x < 5), 2, 9 * ~block(1000, 500)),
        (lambda x: (x, x * erode(x > 0.5) / 3), 1, block(1000, 500).astype(np.float32)),
    ],
)
def test_an_erosion_shows_though_both_tiles_erase_their_seam(fn, axes, x):
    with pytest.raises(am.LayerError, match="reaches further"):
        am.map_tiles(fn, x, halo=(1,) * axes, threads=2)
    assert_same(am.map_tiles(fn, x, halo=(4,) * axes, threads=2), fn(x))


def joined(one, other):
    return np.concatenate([one, other])


@pytest.mark.parametrize(
    ("fn", "reduce", "x"),
    [
        (np.mean, np.add, specks()),
        (np.argmax, max, specks()),
        (np.median, max, np.pad(IMAGE, ((1000, 1000), (0, 0)))),
        (lambda x: np.histogram(x)[0], np.add, specks()),
        (lambda x: np.argwhere(x > 80), joined, specks() + noise(4001, 601) / 100),
    ],
)
def test_a_wrong_reduction_shows_though_the_corners_are_empty(fn, reduce, x):
    with pytest.raises(am.LayerError, match="another result"):
        am.map_tiles(fn, x, halo=0, reduce=reduce)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.complex64])
def test_empty_corners_are_no_error_and_bring_no_new_extremes(dtype):
    x, seen = specks(dtype=dtype), []

    def total(x):
        seen.extend([x.real.min(), x.real.max()])
        return x.sum()

    assert am.map_tiles(total, x, halo=0, reduce=np.add) == x.sum()
    assert (min(seen), max(seen)) == (0, x.real.max())
    assert_same(am.map_tiles(lambda x: blur(x.real / 2), x, halo=(2, 2)), blur(x.real / 2))


def test_a_function_may_refuse_what_the_corners_are_sprinkled_with():
    x, names = specks(dtype=np.int32), dict.fromkeys([0, 1, 2, 3, 4, 5, 90], 1)
    x[1014, 205] = 90

    def count(x):
        return sum(names[each] for each in x[x > 0])

    assert am.map_tiles(count, x, halo=0, reduce=np.add) == 11


def test_tiles_of_two_axes_would_select_in_another_order():
    x = np.pad(noise(600, 600), 400)
    with pytest.raises(am.LayerError, match="another result"):
        am.map_tiles(lambda x: x[x > 90], x, halo=(0, 0), reduce=joined)


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: x + 1e-9 * len(x), "magnifies its rounding"),
        (lambda x: np.where(x > 99, np.nan, 0).cumsum(0), "fill those first"),
    ],
)
def test_a_difference_that_no_halo_mends_gets_other_advice(fn, advice):
    with pytest.raises(am.LayerError, match=advice):
        am.map_tiles(fn, IMAGE.astype(float), halo=0)


def test_pythons_max_cannot_combine_a_nan():
    x = IMAGE.copy()
    x[700, 3] = np.nan
    with pytest.raises(am.TraceError, match=r"np\.maximum to keep it"):
        am.map_tiles(np.max, x, halo=0, reduce=max)
    with pytest.raises(am.TraceError, match=r"np\.fmin to skip it"):
        am.map_tiles(lambda x: (x.size, x.min()), x, halo=0, reduce=(np.add, min))
    assert np.isnan(am.map_tiles(np.max, x, halo=0, reduce=np.maximum))


def test_a_dot_on_a_seam_shows_though_the_function_is_symmetric():
    x = np.zeros((800, 4096), np.float32)
    x[100:700, :600] = np.eye(600)

    def spread(x):
        p = np.pad(x, ((1, 1), (0, 0)), "edge")
        return x * (p[2:] + p[:-2])

    with pytest.raises(am.LayerError, match="the tiles that meet"):
        am.map_tiles(spread, x, halo=0)


def test_wrapping_around_shows_though_the_first_rows_are_empty():
    x = np.zeros_like(IMAGE)
    x[-1, 7] = 1
    with pytest.raises(am.LayerError, match="a corner"):
        am.map_tiles(lambda x: np.roll(x, 1, 0), x, halo=1)


def test_multiple_mends_a_mosaic():
    with pytest.raises(am.LayerError, match="multiple= if it works on blocks"):
        am.map_tiles(mosaic, noise(32, 20_000), halo=0)
    assert_same(am.map_tiles(mosaic, IMAGE[:1199], halo=0, multiple=2), mosaic(IMAGE[:1199]))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (np.sum, "returned a float32.*reduce="),
        (lambda x: None, "must return its result"),
        (lambda x: x.tolist(), "returned a list"),
        (lambda x: x.sum(0), "must keep its place"),
        (lambda x: x[2:] - x[:-2], 'whole factor.*mode="same"'),
        (lambda x: (x, 3), "Return only such arrays"),
        (lambda x: np.stack([x, x, x]), "must keep its place.*the last axis"),
        (lambda x: x.T, "must keep its place"),
        (lambda x: x[x > 50], "whole factor"),
        (lambda x: np.emath.sqrt(x + 1), "float32 for one tile and complex64 for another"),
    ],
)
def test_results_that_cannot_be_put_together(fn, message):
    x = noise(40_000, 50)
    x[20_000, 0] = -9
    with pytest.raises(am.LayerError, match=message):
        am.map_tiles(fn, x, halo=1)


@pytest.mark.parametrize(
    ("fn", "reduce", "message"),
    [
        (np.mean, np.add, "for a mean, return the sum"),
        (np.median, np.maximum, "reduce does not suit it"),
        (np.histogram, np.add, "histogram"),
        (lambda x: np.abs(np.diff(x.astype(int), axis=0)).sum(), np.add, "reaches further"),
        (np.sum, np.sum, "not np.sum"),
    ],
)
def test_reductions_that_differ_from_the_whole_call(fn, reduce, message):
    with pytest.raises(am.LayerError, match=message):
        am.map_tiles(fn, IMAGE, halo=0, reduce=reduce)


@pytest.mark.parametrize("rows", [20, 1200])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"halo": -1}, "halo must be 0 or more"),
        (lambda x: {"halo": 1.5}, "halo must be an integer"),
        (lambda x: {"halo": None}, "no axis to cut"),
        (lambda x: {"halo": (1, 1, 1)}, "halo is for 3 axes"),
        (lambda x: {"multiple": 0}, "multiple must be 1 or more"),
        (lambda x: {"multiple": (2, 2)}, "one entry for each"),
        (lambda x: {"threads": 0}, "threads must be 1 or more"),
        (lambda x: {"memory_limit": "plenty"}, "is not a size"),
        (lambda x: {"progress": "yes"}, "progress must be"),
        (lambda x: {"reduce": "sum"}, "reduce must be a function"),
        (lambda x: {"reduce": np.add, "halo": 1}, "needs a halo of 0"),
        (lambda x: {"reduce": np.add, "out": np.zeros(1)}, "takes no out"),
        (lambda x: {"out": "result.npy"}, "out must be an array"),
        (lambda x: {"out": x}, "out overlaps input 1"),
        (lambda x: {"out": x[::-1]}, "out overlaps input 1"),
        (lambda x: {"out": np.broadcast_to(0.0, x.shape)}, "out is read-only"),
        (lambda x: {"out": x[1:].copy()}, "out has the shape"),
        (lambda x: {"out": x.astype(np.uint8)}, "holds uint8, but sqrt gives float32"),
        (lambda x: {"out": (x.copy(), x.copy())}, "out has 2 arrays"),
        (lambda x: {"out": (x.copy(),) * 2}, r"out\[0\] overlaps out\[1\]"),
        (lambda x: {"out": np.ma.masked_array(x.copy())}, "masked array"),
    ],
)
def test_bad_options(rows, change, message):
    x = IMAGE[:rows]
    with pytest.raises(am.TraceError, match=message):
        am.map_tiles(np.sqrt, x, **{"halo": 0} | change(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGE, np.sqrt), "must be a function"),
        ((np.sqrt,), "needs an input"),
        ((np.sqrt, [1.0, 2.0]), "needs an input"),
        ((np.take, IMAGE, np.arange(256)), "differ along axis 0.*lambda"),
        ((np.sqrt, np.ma.masked_less(IMAGE, 5)), "input 1 is a masked array"),
        ((np.sqrt, IMAGE.view(np.matrix)), "input 1 is a matrix"),
        ((lambda x: np.ma.masked_less(x, 5), IMAGE), "result of <lambda> is a masked array"),
    ],
)
def test_bad_inputs(arguments, message):
    with pytest.raises(am.TraceError, match=message):
        am.map_tiles(*arguments, halo=0)


def test_a_limit_that_nothing_fits_names_what_is_not_cut():
    message = r"at least [\d,]+ bytes, not 1,024.*smaller than \(\d+, 400\); a halo for more"
    with pytest.raises(am.OutOfMemoryError, match=message):
        am.map_tiles(blur, IMAGE, halo=2, memory_limit="1KiB")


def test_a_smallest_tile_of_terabytes_is_refused_unread():
    x = np.broadcast_to(np.float32(0), (100, 1 << 40))
    with pytest.raises(am.OutOfMemoryError, match="cannot be cut"):
        am.map_tiles(np.sqrt, x, halo=0, memory_limit="1MiB")


def fill_holes(mask):
    """Whatever the background cannot reach from the edge, along rows and columns."""
    walls = (np.maximum.accumulate(mask, axis) for axis in (0, 1))
    back = (np.flip(np.maximum.accumulate(np.flip(mask, axis), axis), axis) for axis in (0, 1))
    return np.logical_and.reduce([*walls, *back])


@pytest.mark.parametrize("halo", [0, 20, (3, 3)])
@pytest.mark.parametrize(
    "fn", [lambda x: fill_holes(x > 5), lambda x: fill_holes(x < 7).astype(np.float32)]
)
@pytest.mark.parametrize("ground", [0, 9])
def test_a_function_that_follows_shapes_larger_than_any_tile(fn, halo, ground):
    x = np.full((3000, 1000), ground, np.uint8)
    x[200:-200, 100:-100] = 9 - ground
    x[210:-210, 110:-110] = ground
    with pytest.raises(am.LayerError, match="reaches further"):
        am.map_tiles(fn, x, halo=halo)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_rounding_is_no_seam_where_a_flat_area_cancels(dtype):
    def high_pass(x):
        padded = np.pad(x, ((2, 2), (0, 0)), "edge")
        kernel = np.fft.rfft(np.array([-1, -2, 6, -2, -1], (x / 1).dtype) / 7, len(padded))
        return np.fft.irfft(np.fft.rfft(padded, axis=0) * kernel[:, None], len(padded), 0)[4:]

    x = np.full((3001, 401), 101, dtype)
    x[1400:1600] = noise(200, 401)
    np.testing.assert_allclose(am.map_tiles(high_pass, x, halo=2), high_pass(x), atol=1e-3)
    with pytest.raises(am.LayerError, match="reaches further"):
        am.map_tiles(high_pass, np.pad(noise(1800, 401).astype(dtype), 600), halo=1)


def test_rounding_is_no_seam_where_long_running_sums_cancel():
    def mean(x):
        sums = np.cumsum(np.pad(x, ((2, 1), (0, 0)), "edge"), 0)
        return (sums[3:] - sums[:-3]) / 3

    def variance(x):
        return mean(x * x) - mean(x) ** 2

    x = np.random.default_rng(0).uniform(0.6, 1, (2048, 512)).astype(np.float32)
    np.testing.assert_allclose(am.map_tiles(variance, x, halo=1), variance(x), atol=1e-3)
    with pytest.raises(am.LayerError, match="reaches further"):
        am.map_tiles(variance, x, halo=0)
