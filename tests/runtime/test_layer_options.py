"""What `add_layer` takes beside a function, and the mistakes in that."""

import pickle
from functools import partial

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, copy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda x: {"halo": -1}, "halo must be 0 or more"),
        (lambda x: {"halo": 1.5}, "halo must be an integer"),
        (lambda x: {"halo": (None,)}, "no axis to cut"),
        (lambda x: {"halo": 1, "multiple": 0}, "multiple must be 1 or more"),
        (lambda x: {"halo": 1, "multiple": (2, 2)}, "one entry for each"),
        (lambda x: {"multiple": 2}, "need a halo"),
        (lambda x: {"reduce": np.add}, "need a halo"),
        (lambda x: {"whole": [x]}, "need a halo"),
        (lambda x: {"halo": 0, "reduce": "sum"}, "reduce must be a function"),
        (lambda x: {"halo": 1, "reduce": np.add}, "needs a halo of 0"),
        (lambda x: {"halo": 0, "reduce": (np.add, np.add)}, "2 functions, for 1 outputs"),
        (lambda x: {"halo": 0, "whole": [x[:3]]}, "among its inputs"),
        (lambda x: {"halo": 0, "whole": True}, "whole must be"),
    ],
)
def test_bad_options_name_the_layer_and_add_nothing(options, message):
    net = am.Network()
    x = net.add_input("x", INFO)
    with pytest.raises(am.TraceError, match=f"layer 'copy#0'.*{message}"):
        net.add_layer(copy, [x], **options(x))
    assert "0 layers" in repr(net)


def test_a_network_with_a_halo_survives_pickling():
    net = am.Network()
    x, table = net.add_input("x", INFO), net.add_constant([1, 2])
    net.add_output("y", net.add_layer(copy, [table, x], INFO, halo=2, whole=[table], multiple=2))
    with am.Runtime().load(pickle.loads(pickle.dumps(net))) as loaded:
        assert np.array_equal(loaded.run({"x": DATA})["y"], DATA)


def run(add, backend="CpuAcc", runtime=None):
    net = am.Network()
    results = add(net, net.add_input("x", INFO))
    for number, value in enumerate(results if isinstance(results, list) else [results]):
        net.add_output(str(number), value)
    with (runtime or am.Runtime()).load(net, backend) as loaded:
        first, second = (list(loaded.run({"x": DATA}).values()) for _ in range(2))
    assert np.array_equal(first, second)
    return first if isinstance(results, list) else first[0]


@pytest.mark.filterwarnings("error")
def test_numbers_and_arrays_among_the_inputs():
    def scale(gain, x, table, shift, out):
        assert type(gain) is int
        out[...] = gain * table[x] + shift

    def add(net, x):
        table = DATA[::-1].copy()
        y = net.add_layer(scale, [2, x, table, np.int8(1)])
        table[:] = 0
        return net.add_layer(np.maximum, [net.add_layer(np.subtract, [300, y]), 0])

    assert np.array_equal(run(add), np.maximum(299 - 2 * DATA[::-1], 0))


def test_a_numpy_scalar_reaches_a_kernel_by_value(queue):
    import pyopencl as cl

    source = """__kernel void scale(long k, __global const int *x, __global int *out) {
        out[get_global_id(0)] = k * x[get_global_id(0)]; }"""
    scale = cl.Kernel(cl.Program(queue.context, source).build(), "scale")

    def add(net, x):
        with pytest.raises(am.TraceError, match="needs the type of 3"):
            net.add_kernel(scale, [3, x])
        y = net.add_kernel(scale, [np.int64(3), x]) + 1
        y = net.add_kernel(scale, [2, y], launch=lambda k, *xs: ((256,), None, np.int64(k), *xs))
        return net.add_layer(lambda queue, x, k: x + k, [y, 5], returns=True)

    assert np.array_equal(run(add, "GpuAcc", am.Runtime(queue=queue)), 6 * DATA + 7)


def test_a_layer_that_returns_may_write_to_its_input_or_give_views_of_it():
    def doubled(x):
        x *= 2
        return x

    def add(net, x):
        y = net.add_layer(np.roll, [net.add_layer(doubled, [x], returns=True), 1], returns=True)
        pair = net.add_layer(
            lambda y: (y + 1, y[::-1]), [y], [INFO] * 2, inplace=True, returns=True
        )
        return [each + 0 for each in pair]

    rolled = np.roll(2 * np.arange(256), 1)
    assert np.array_equal(run(add), [rolled + 1, rolled[::-1]])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: None, "returned a NoneType"),
        (lambda x: x[:1], r"shape \(1,\), and its output"),
        (lambda x: x / 2, "returned float64"),
        (lambda x: (x, x), "2 results, for 1 outputs"),
        (lambda x: x.astype(np.int64) << 40, "a wider type"),
        (lambda x: np.ma.masked_less(x, 5), "masked"),
    ],
)
def test_a_result_that_does_not_fit(fn, message):
    with pytest.raises(am.LayerError, match=message):
        run(lambda net, x: net.add_layer(fn, [x], returns=True))


def branches(calls):
    """Written so that all four large values are alive at once."""

    def note(name, *arguments):
        calls.append(name)
        if isinstance(arguments[-1], np.ndarray) and arguments[-1].flags.writeable:
            arguments[-1][...] = arguments[0].sum()

    net = am.Network()
    x, log = net.add_input("x", INFO), net.add_parameter("log")
    large = [x * np.full((16, 1), k, np.int32) for k in range(4)]
    sums = [net.add_layer(partial(note, k), [large[k], log], INFO) for k in (2, 0, 3, 1)]
    for k in (1, 0):
        net.add_layer(partial(note, f"show {k}"), [sums[k]], [])
    net.add_output("y", sum(sums))
    return net


def test_reordering_needs_less_and_keeps_the_order_of_effects():
    calls, sizes = [], []
    net = branches(calls)
    for reorder in (True, False):
        with am.Runtime().load(net, reorder=reorder) as loaded:
            assert (loaded.run({"x": DATA, "log": None})["y"] == 96 * DATA.sum()).all()
            sizes.append(loaded.pool_bytes)
        assert [each for each in calls if isinstance(each, int)] == [2, 0, 3, 1]
        assert [each for each in calls if isinstance(each, str)] == ["show 1", "show 0"]
        calls.clear()
    assert sizes[0] <= 20 * INFO.nbytes and sizes[1] >= 64 * INFO.nbytes
