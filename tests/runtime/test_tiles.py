"""Stages: what they give, what they take, and how they fail."""

import gc
import signal
import threading
import weakref
from functools import partial

import numpy as np
import pytest

import armalloc as am
from tests.runtime.tiled_networks import check_random_network, kernels, least_limit
from tests.tiles.functions import block, erode

SHAPE = (256, 64)
INFO = am.TensorInfo(SHAPE, np.float32)
IMAGE = np.random.default_rng(0).random(SHAPE, np.float32)
LIMIT = INFO.nbytes // 2


def smooth(x, out):
    padded = np.pad(x, ((1, 1), (0, 0)), "edge")
    out[...] = (padded[:-2] + x + padded[2:]) / 3


def sort(x, out):
    out[...] = np.sort(x, 0)


def whole(*functions, x=IMAGE):
    for fn in functions:
        fn(x, x := np.empty_like(x))
    return x


def chain(*layers, info=INFO, resizable=False):
    """Each layer is a function with its halo, or with its options."""
    net = am.Network()
    value = net.add_input("x", info, resizable=resizable)
    for fn, options in layers:
        options = options if isinstance(options, dict) else {"halo": options}
        value = net.add_layer(fn, [value], **options)
    net.add_output("y", value)
    return net


def tiled(net, pools=1, limit=LIMIT, **options):
    loaded = am.Runtime().load(net, num_pools=pools, memory_limit=limit, **options)
    assert "tiles" in repr(loaded)
    return loaded


def test_random_networks_on_the_host_give_the_whole_result():
    assert sum(map(check_random_network, range(30))) >= 10


def test_random_networks_on_a_device_give_the_whole_result(queue):
    assert sum(check_random_network(seed, queue) for seed in range(10)) >= 4


# What is cut.


def test_a_small_network_is_not_cut():
    assert "tiles" not in repr(am.Runtime().load(chain((smooth, 1), (np.sqrt, None))))


@pytest.mark.parametrize("limit", [1 << 20, 1 << 22])
def test_a_host_layer_beside_a_device_gets_tiles_that_use_the_limit(queue, limit):
    layers = [(smooth, {"halo": 1, "backend": "CpuAcc"})] * 3
    net = chain(*layers, info=am.TensorInfo((2000, 1000), np.float32))
    with am.Runtime(queue=queue).load(net, "GpuAcc", memory_limit=limit) as loaded:
        assert limit / 8 < loaded.pool_bytes < limit


@pytest.mark.parametrize("shape", [(1024, 1024), (1 << 20,), (3, 512, 1024), (1, 1 << 20)])
def test_large_arithmetic_is_cut_and_copies_nothing(shape):
    info = am.TensorInfo(shape, np.float32)
    x = np.random.default_rng(0).random(shape, np.float32)
    loaded = tiled(chain(*[(np.sqrt, None)] * 3, info=info), limit=None)
    assert np.array_equal(loaded.run({"x": x})["y"], np.sqrt(np.sqrt(np.sqrt(x))))
    assert loaded.pool_bytes <= info.nbytes // 2 and loaded.bytes_copied == 0


def test_a_layer_in_place_between_whole_tensors_stays_whole():
    info = am.TensorInfo((1024, 1024), np.float32)
    net = chain((sort, None), (np.sqrt, {"inplace": True}), (sort, None), info=info)
    assert am.Runtime().load(net, num_pools=2).pool_bytes == info.nbytes


def test_inputs_are_views_and_only_cores_are_copied():
    shares = []

    def first(x, out):
        shares.append(np.shares_memory(x, IMAGE))
        smooth(x, out)

    loaded = tiled(chain((first, 1), (smooth, 1)))
    assert np.array_equal(loaded.run({"x": IMAGE})["y"], whole(smooth, smooth))
    assert all(shares) and loaded.bytes_copied == INFO.nbytes


def test_a_device_is_cut_only_under_a_limit_and_reads_its_input_in_place(queue):
    info = am.TensorInfo((2048, 128, 2), np.uint32)
    net = am.Network()
    value = x = net.add_input("x", info)
    for _ in range(3):
        value = net.add_kernel(kernels(queue.context)["blend"], [value, x], halo=0)
    net.add_output("y", value)
    load = partial(am.Runtime(queue=queue).load, net, "GpuAcc")
    assert "tiles" not in repr(load())
    with load(2, memory_limit="512KiB") as loaded:
        assert "tiles" in repr(loaded)
        x = loaded.empty("x")
        x[...] = np.arange(x.size).reshape(x.shape)
        assert np.array_equal(loaded.run({"x": x})["y"], 156 * x)
        if queue.device.host_unified_memory:
            assert loaded.bytes_copied == info.nbytes


def test_small_arithmetic_does_not_end_a_stage():
    net = am.Network()
    x, gains = net.add_input("x", INFO), net.add_input("gains", am.TensorInfo(64, np.float32))
    y = net.add_layer(smooth, [x], halo=1)
    net.add_output("y", net.add_layer(np.multiply, [y, net.add_layer(np.sqrt, [gains])]))
    result = tiled(net).run({"x": IMAGE, "gains": IMAGE[0]})["y"]
    assert np.array_equal(result, whole(smooth) * np.sqrt(IMAGE[0]))


@pytest.mark.parametrize("gain", [2.0, IMAGE, IMAGE[:, :1], IMAGE[0]], ids=np.shape)
def test_a_ufuncs_parameter_is_cut_as_it_broadcasts(gain):
    net = am.Network()
    y = net.add_layer(np.multiply, [net.add_input("x", INFO), net.add_parameter("gain")])
    net.add_output("y", net.add_layer(np.sqrt, [y]))
    loaded = tiled(net)
    assert np.array_equal(loaded.run({"x": IMAGE, "gain": gain})["y"], np.sqrt(IMAGE * gain))
    with pytest.raises(am.LayerError, match="broadcast"):
        loaded.run({"x": IMAGE, "gain": IMAGE[:5]})


def test_a_resizable_input_may_broadcast():
    net = am.Network()
    a, b = (net.add_input(name, INFO, resizable=True) for name in "ab")
    total = net.add_layer(np.add, [a, root := net.add_layer(np.sqrt, [b])])
    net.add_output("y", net.add_layer(np.abs, [total]))
    net.add_output("root", root)
    loaded = tiled(net, 2, 8192)
    results = loaded.run({"a": IMAGE[:200], "b": IMAGE[:1]})
    assert np.array_equal(results["y"], IMAGE[:200] + np.sqrt(IMAGE[:1]))
    assert np.array_equal(results["root"], np.sqrt(IMAGE[:1]))
    with pytest.raises(am.TraceError, match="needs a length of"):
        loaded.run({"a": IMAGE[:200], "b": IMAGE[:100]})


def test_unrelated_inputs_may_have_different_lengths():
    net = am.Network()
    for name in "ab":
        x = net.add_input(name, INFO, resizable=True)
        net.add_output(name, net.add_layer(smooth, [net.add_layer(np.sqrt, [x])], halo=1))
    results = tiled(net).run({"a": IMAGE[:200], "b": IMAGE[:99]})
    assert np.array_equal(results["a"], whole(np.sqrt, smooth, x=IMAGE[:200]))
    assert np.array_equal(results["b"], whole(np.sqrt, smooth, x=IMAGE[:99]))


def test_an_axis_of_none_stays_whole():
    loaded = tiled(chain((sort, (None, 0)), (np.sqrt, None)))
    assert np.array_equal(loaded.run({"x": IMAGE})["y"], whole(sort, np.sqrt))


def test_tiles_start_at_a_multiple():
    def swap(x, out):
        out[0::2], out[1::2] = x[1::2], x[0::2]

    loaded = tiled(chain((smooth, 1), (swap, {"halo": 0, "multiple": 2}), (smooth, 1)))
    assert np.array_equal(loaded.run({"x": IMAGE})["y"], whole(smooth, swap, smooth))


def test_padded_scratch_of_a_fixed_shape_is_cut_too():
    def padded(x, out, wide):
        wide[1:-1], wide[0], wide[-1] = x, x[0], x[-1]
        out[...] = (wide[:-2] + x + wide[2:]) / 3

    options = {"halo": 1, "scratch": am.TensorInfo((258, 64), np.float32)}
    assert np.array_equal(tiled(chain((padded, options))).run({"x": IMAGE})["y"], whole(smooth))


def test_a_view_of_an_input_is_cut_and_one_of_a_result_ends_its_stage():
    net = am.Network()
    y = net.add_layer(smooth, [net.add_input("x", INFO)[3:]], halo=1)
    y = net.add_layer(smooth, [net.add_layer(np.sqrt, [y])[1:]], halo=1)
    net.add_output("y", net.add_layer(np.sqrt, [y]).reshape(-1))
    out = np.empty((252 * 64, 2), np.float32)[:, 0]
    tiled(net, limit=INFO.nbytes + LIMIT // 2).run({"x": np.asfortranarray(IMAGE)}, {"y": out})
    expected = whole(smooth, np.sqrt, x=whole(smooth, np.sqrt, x=IMAGE[3:])[1:])
    assert np.array_equal(out, expected.ravel())


def test_reductions_combine_in_order_and_are_never_cut():
    def describe(x, first, count):
        first[...], count[...] = x[0], np.histogram(x, 256, (0, 1))[0]

    def weigh(x, count, out):
        out[...] = count[(x * 255).astype(int)]

    net = am.Network()
    x = net.add_input("x", INFO)
    infos = [am.TensorInfo(64, np.float32), am.TensorInfo(256, np.int64)]
    y = net.add_layer(smooth, [x], halo=1)
    first, count = net.add_layer(describe, [y], infos, halo=0, reduce=(lambda a, b: a, np.add))
    net.add_output("first", first)
    net.add_output("y", net.add_layer(np.sqrt, [net.add_layer(weigh, [x, count], halo=0)]))
    results = tiled(net, 3).run({"x": IMAGE})
    counts = np.histogram(whole(smooth), 256, (0, 1))[0].astype(np.float32)
    assert np.array_equal(results["first"], whole(smooth)[0])
    assert np.array_equal(results["y"], np.sqrt(counts[(IMAGE * 255).astype(int)]))


def test_the_plot_and_the_repr_show_the_stages():
    pytest.importorskip("matplotlib")
    net = chain((sort, None), (smooth, 1), (np.sqrt, None), (smooth, 1))
    loaded = tiled(net, limit=2 * INFO.nbytes - 256)
    texts = [text.get_text() for text in loaded.plan.plot().axes[0].texts if "tiles" in str(text)]
    assert texts and all(text in repr(loaded) for text in texts)
    assert texts[-1].startswith("stage 'smooth#1' to 'smooth#3' in ")


# Limits.


@pytest.mark.parametrize("pools", [1, 3])
def test_the_least_limit_serves_and_no_lower_one(pools):
    net = chain((smooth, 1), (smooth, 1), (sort, None))
    load = partial(am.Runtime().load, net, num_pools=pools)
    least = least_limit(load)
    assert np.array_equal(
        load(memory_limit=least).run({"x": IMAGE})["y"], whole(smooth, smooth, sort)
    )
    with pytest.raises(am.OutOfMemoryError, match=r"'smooth#1'.* cut, since layer 'sort#2' has no"):
        load(memory_limit=least - 1)


def test_a_limit_below_the_smallest_tile_names_it():
    with pytest.raises(am.OutOfMemoryError, match=r"'smooth#0' to 'smooth#1' cannot .* \(6, 64\)"):
        am.Runtime().load(chain((smooth, 1), (smooth, 1)), memory_limit=100)


def hungry(x, out):
    out[...] = sum([x.astype(np.float64) for _ in range(8)]) / 8


@pytest.mark.parametrize("halo", [0, (1, 1)])
def test_a_layers_own_arrays_keep_to_the_limit(halo):
    x, limit = np.tile(IMAGE, (4, 8)), 1 << 20
    info, out = am.TensorInfo(x.shape, x.dtype), np.empty_like(x)
    sizes = []

    def layer(x, out):
        sizes.append(x.size)
        hungry(x, out)

    loaded = tiled(chain((layer, halo), (np.abs, None), info=info), 2, limit)
    planned = repr(loaded)
    for _ in range(3):
        sizes.clear()
        assert np.array_equal(loaded.run({"x": x}, {"y": out})["y"], x)
    assert 2 * (loaded.pool_bytes + 9 * 8 * max(sizes)) <= limit
    assert f"{len(sizes)} tiles" in repr(loaded) != planned


def test_a_layers_own_arrays_that_fit_no_tile_are_an_error():
    x = np.ones((16, 1 << 16), np.float32)
    info = am.TensorInfo(x.shape, x.dtype)
    loaded = tiled(chain((hungry, 0), (np.abs, None), info=info), limit="3MiB")
    for _ in range(2):
        with pytest.raises(am.OutOfMemoryError, match=r"stage 'hungry#0'.* temporary arrays"):
            loaded.run({"x": x})


@pytest.mark.parametrize("limit", [-1, "much", 1.5])
def test_a_limit_must_be_a_size(limit):
    with pytest.raises(am.TraceError):
        am.Runtime().load(chain((smooth, 1)), memory_limit=limit)


def test_shapes_that_no_halo_allows_are_refused_at_any_size():
    with pytest.raises(am.TraceError, match="whole factor"):
        am.Runtime().load(chain((smooth, {"halo": 1, "outputs": am.TensorInfo((254, 64), "f4")})))
    net = am.Network()
    net.add_layer(print, [net.add_input("x", INFO), net.add_constant(np.ones(16))], halo=0)
    with pytest.raises(am.TraceError, match=r"whole=\["):
        am.Runtime().load(net)


# Wrong halos.


def roll(x, out):
    out[...] = np.roll(x, 1, 0)


def normalize(x, out):
    out[...] = x - x.mean()


def position(x, out):
    out[...] = x + np.arange(len(x))[:, None]


@pytest.mark.parametrize("pools", [1, 2])
@pytest.mark.parametrize(("fn", "halo"), [(smooth, 0), (roll, 1), (normalize, 2), (position, 0)])
def test_a_wrong_halo_names_its_layer_in_every_run(fn, halo, pools):
    layers = [(smooth, 1)] * 2 + [(fn, halo)] + [(smooth, 1)] * 5
    loaded = tiled(chain(*layers), pools)
    for _ in range(2):
        with pytest.raises(am.LayerError, match=f"#2' reaches further than its halo of {halo}"):
            loaded.run({"x": IMAGE})


@pytest.mark.parametrize("row", [0, 37, 251])
@pytest.mark.parametrize("halo", [0, (0, 0)])
def test_a_wrong_reduction_shows_though_the_input_is_nearly_empty(halo, row):
    x = np.zeros_like(IMAGE)
    x[row : row + 5, 50:55] = IMAGE[:5, :5]
    options = {"halo": halo, "reduce": np.add, "returns": True, "outputs": am.TensorInfo((), "f4")}
    total, mean = (tiled(chain((np.abs, None), (fn, options))) for fn in (np.sum, np.mean))
    assert total.run({"x": x})["y"] == pytest.approx(x.sum())
    with pytest.raises(am.LayerError, match="another result"):
        mean.run({"x": x})


def test_scaling_by_the_maximum_shows_though_the_input_is_nearly_empty():
    x = np.zeros((4000, 64), np.float32)
    x[1013:1016, 7], x[3017:3020, 7] = (1, 2, 1), (5, 9, 5)
    scale = lambda x: x / max(x.max(), 1e-9), {"halo": 0, "returns": True}
    loaded = tiled(chain((np.abs, None), scale, info=am.TensorInfo(x.shape, x.dtype)), 1, 1 << 19)
    with pytest.raises(am.LayerError, match="reaches further"):
        loaded.run({"x": x})


@pytest.mark.parametrize("axes", [1, 2])
def test_an_erosion_shows_though_both_tiles_erase_their_seam(axes):
    x = block(2000, 1000)
    wrong, right = (
        tiled(chain((erode, options), info=am.TensorInfo(x.shape, x.dtype)), 1, 1 << 20)
        for options in ({"halo": (halo,) * axes, "returns": True} for halo in (1, 4))
    )
    with pytest.raises(am.LayerError, match="'erode#0' reaches further"):
        wrong.run({"x": x})
    assert np.array_equal(right.run({"x": x})["y"], erode(x))


@pytest.mark.parametrize("reduced", [False, True])
def test_seams_are_compared_after_the_first_run_too(reduced):
    last = (lambda x, out: x.sum(0, out=out), {"halo": 0, "reduce": np.add})
    last[1]["outputs"] = am.TensorInfo(64, np.float32)
    loaded = tiled(chain((smooth, 0), last if reduced else (np.sqrt, None)), 2)
    loaded.run({"x": np.zeros_like(IMAGE)})
    with pytest.raises(am.LayerError, match=r"'smooth#0' reaches further .* tiles that meet at"):
        loaded.run({"x": IMAGE})


@pytest.mark.parametrize("halo", [0, (1, 0)])
def test_a_kernels_wrong_halo_is_an_error(queue, halo):
    def launch(x, out):
        return (out.size,), None, x, out, *np.int32([*x.shape[:2], 1, 1, 1, 1]), np.uint32(1)

    x = np.random.default_rng(0).integers(0, 99, (64, 256, 2), np.uint32)
    net = am.Network()
    value = net.add_input("x", am.TensorInfo(x.shape, x.dtype))
    kernel = kernels(queue.context)["resample"]
    net.add_output("y", net.add_kernel(kernel, [value], launch=launch, halo=halo))
    with am.Runtime(queue=queue).load(net, "GpuAcc", 2, memory_limit="32KiB") as loaded:
        for data in (x, 0 * x, x):
            if data.any():
                with pytest.raises(am.LayerError, match="'resample#0' reaches further"):
                    loaded.run({"x": data})
            else:
                assert not loaded.run({"x": data})["y"].any()


def test_rounding_is_no_wrong_halo_however_it_is_magnified():
    def running(x, out):
        sums = np.cumsum(np.pad(x, ((2, 1), (0, 0)), "edge"), 0, np.float64)
        out[...] = sums[3:] - sums[:-3]

    def last_bit(x, out):
        out[...] = x.view(np.uint64) & 1

    x = np.random.default_rng(0).random(SHAPE)
    net = chain((running, 1), (last_bit, 0), (smooth, 1), info=am.TensorInfo(SHAPE, np.float64))
    result = tiled(net).run({"x": x})["y"]
    assert not np.array_equal(result, whole(running, last_bit, smooth, x=x))


def test_values_that_cancel_are_no_wrong_halo_after_an_input_of_integers():
    def variance(x, out):
        def mean(x):
            sums = np.cumsum(np.pad(x, ((2, 1), (0, 0)), "edge"), 0)
            return (sums[3:] - sums[:-3]) / 3

        out[...] = mean(x * x) - mean(x) ** 2

    x = np.random.default_rng(0).integers(254, 256, SHAPE, np.uint8)
    net = am.Network()
    scaled = net.add_input("x", am.TensorInfo(SHAPE, np.uint8)).astype(np.float64) / 255
    net.add_output("y", net.add_layer(variance, [scaled], halo=1))
    expected = whole(variance, x=x.astype(np.float64) / 255)
    assert np.allclose(tiled(net).run({"x": x})["y"], expected, atol=1e-12)


def test_a_reduce_that_does_not_suit_is_an_error():
    options = {"halo": 0, "reduce": np.add, "outputs": am.TensorInfo((), np.float32)}
    loaded = tiled(chain((np.sqrt, None), (lambda x, out: np.mean(x, out=out), options)))
    with pytest.raises(am.LayerError, match="reduce does not suit"):
        loaded.run({"x": IMAGE})


@pytest.mark.parametrize("debug", [False, True])
def test_layers_in_a_stage_are_checked_like_any_other(debug):
    def lazy(x, out):
        out[1:] = x[1:]

    with pytest.raises(am.LayerError, match=r"'lazy#0' left .* unwritten"):
        tiled(chain((lazy, 0), (smooth, 1)), debug=debug).run({"x": IMAGE})


# Threads and failures.


def test_tiles_run_at_once_in_all_pools():
    barrier, met = threading.Barrier(3), set()

    def meet(x, out):
        thread = threading.current_thread()
        if thread is not threading.main_thread() and thread not in met:
            met.add(thread)
            barrier.wait(20)
        out[...] = x

    loaded = tiled(chain((meet, 0), (smooth, 1)), 3)
    assert np.array_equal(loaded.run({"x": IMAGE})["y"], whole(smooth))
    assert len(met) == 3


def test_runs_at_once_share_the_pools():
    frames = [{"x": IMAGE + n} for n in range(12)]
    with tiled(chain((smooth, 1), (np.sqrt, None), (smooth, 1)), 3) as loaded:
        for frame, results in zip(frames, loaded.map(frames), strict=True):
            assert np.array_equal(results["y"], whole(smooth, np.sqrt, smooth, x=frame["x"]))


@pytest.mark.parametrize("pools", [1, 3])
@pytest.mark.parametrize("kind", [am.LayerError, KeyboardInterrupt])
def test_a_failure_stops_all_tiles_and_leaves_the_state(kind, pools, no_collector):
    calls = []

    def fail(x, out):
        calls.append(None)
        if np.isnan(x[0, 0]) and kind is KeyboardInterrupt and len(calls) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        elif np.isnan(x[0, 0]) and kind is am.LayerError:
            raise ValueError("no number")
        threading.Event().wait(0.01 * np.isnan(x[-1, -1]))
        out[...] = x

    net = am.Network()
    state = net.add_state("sum", np.zeros_like(IMAGE))
    y = net.add_layer(np.add, [net.add_layer(fail, [net.add_input("x", INFO)], halo=0), state])
    net.set_state(state, y)
    threads = threading.active_count()
    with tiled(net, pools, 2048 * pools) as loaded:
        loaded.run({"x": IMAGE})
        calls.clear()
        with pytest.raises(kind):
            loaded.run({"x": (bad := np.full_like(IMAGE, np.nan))})
        assert len(calls) < 20 and threading.active_count() == threads
        gone = weakref.ref(bad)
        del bad
        gc.collect()
        assert gone() is None
        loaded.run({"x": IMAGE})
        assert np.array_equal(loaded.state["sum"], 2 * IMAGE)


@pytest.mark.parametrize("shift", [0, 1])
def test_an_output_may_overlap_an_input(shift):
    memory = np.concatenate([IMAGE, IMAGE[:1]])
    x, out = memory[:-1], memory[shift:][:256]
    tiled(chain((smooth, 1), (smooth, 1)), 2).run({"x": x}, {"y": out})
    assert np.array_equal(out, whole(smooth, smooth))
