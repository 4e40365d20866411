"""What layers get wrong is named, or cannot spread."""

import itertools
import warnings

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, chain, copy


@pytest.mark.parametrize(
    "returns", [lambda out: out, lambda out: out[1:], lambda out: (1, out), lambda out: object()]
)
@pytest.mark.filterwarnings("error")
def test_a_layer_may_return_its_output_or_anything_else(load, returns):
    with load(chain(lambda *a: (copy(*a), returns(a[-1]))[1])) as loaded:
        assert (loaded.run({"x": DATA})["y"] == DATA).all()


def describe(array):
    marks = getattr(array.flags, "writeable", True), getattr(array, "offset", 0), array.size
    return array.shape, array.dtype, array.strides, marks


@pytest.mark.parametrize(
    "spoil",
    [
        lambda array: setattr(array, "shape", (16, 16)),
        lambda array: setattr(array, "dtype", np.dtype("f4")),
        lambda array: setattr(array, "strides", (0,)),
        lambda array: isinstance(array, np.ndarray) or vars(array).update(offset=4, size=1),
        lambda array: isinstance(array, np.ndarray) or delattr(array, "shape"),
        lambda array: isinstance(array, np.ndarray) and array.setflags(write=False),
    ],
)
@pytest.mark.parametrize("kind", ["shared", "imported", "strided", "pyopencl", "subclass"])
def test_what_a_layer_does_to_an_array_object_reaches_no_one(load, spoil, kind, request):
    def layer(*arguments):
        seen.append([describe(array) for array in arguments[-6:]])
        copy(*arguments[:-6], *arguments[-3:-1])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            for array in arguments[-6:]:
                spoil(array)

    seen, net = [], am.Network()
    shared = [net.add_input("x", INFO), net.add_constant(DATA), net.add_state("s", DATA)]
    first = net.add_layer(copy, shared[:1])
    for _ in range(2):
        made = net.add_layer(layer, [*shared, first], scratch=[INFO])
    net.set_state(shared[2], net.add_layer(layer, [*shared, first], scratch=[INFO]))
    net.add_output("y", made)
    with load(net) as loaded:
        x, y = (loaded.empty(name)[:: -1 if kind == "strided" else 1] for name in "xy")
        if kind in ("pyopencl", "subclass"):
            from pyopencl.array import Array, to_device

            x, y = (to_device(request.getfixturevalue("queue"), array) for array in (x, y))
            x.__class__ = y.__class__ = type("Own", (Array,), {}) if kind == "subclass" else Array
        if kind == "imported":
            loaded.import_inputs({"x": x}), loaded.import_outputs({"y": y})
        before = describe(x), describe(y)
        for _ in range(3):
            loaded.run({"x": x}, {"y": y})
        assert (describe(x), describe(y)) == before
    assert seen == [seen[0]] * 9 and {each[:3] for each in seen[0]} == {describe(DATA)[:3]}


def debugged(load, layer, info=INFO):
    net = am.Network()
    made = net.add_layer(copy, [net.add_input("x", info)], name="made")
    net.add_output("y", net.add_layer(layer, [made], name="odd", inplace=True))
    return load(net, debug=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f4", "c16"])
def test_debug_finds_one_unwritten_element(load, dtype):
    def all_but_the_last(*arguments):
        copy(*arguments[:-2], arguments[-2][:-1], arguments[-1][:-1])

    loaded = debugged(load, all_but_the_last, am.TensorInfo(256, dtype))
    with pytest.raises(am.LayerError, match=r"'odd' left 1 of the 256 .* first at \(255,\)"):
        loaded.run({"x": DATA.astype(dtype)})


def test_debug_finds_a_layer_that_adds_to_what_was_there():
    def accumulate(x, out):
        out += x

    loaded = debugged(am.Runtime().load, accumulate, am.TensorInfo(256, "f4"))
    with pytest.raises(am.LayerError, match="left 256 of"):
        loaded.run({"x": DATA.astype("f4")})


def test_debug_accepts_every_byte_that_a_layer_may_write(load):
    x = DATA.astype("u1")
    with debugged(load, copy, am.TensorInfo(256, "u1")) as loaded:
        assert (loaded.run({"x": x})["y"] == x).all()


def test_debug_finds_a_changed_input(load):
    def layer(*arguments):
        x = arguments[-2]
        copy(*arguments)
        if isinstance(x, np.ndarray):
            x.flags.writeable = True  # as C code that ignores the flag does
        x.fill(0)

    loaded = debugged(load, layer)
    with pytest.raises(am.LayerError, match="layer 'odd' changed its input 'made'"):
        loaded.run({"x": DATA})


@pytest.mark.parametrize(
    ("keep", "name"), [(lambda a: a[-2], "made"), (lambda a: a[-1][3:].reshape(-1), "odd")]
)
def test_debug_finds_a_kept_argument(load, keep, name):
    kept = []
    loaded = debugged(load, lambda *a: (copy(*a), kept.append(keep(a))))
    with pytest.raises(am.LayerError, match=f"layer 'odd' kept its argument '{name}'"):
        loaded.run({"x": DATA})


def test_debug_does_not_take_garbage_for_a_kept_argument(load, no_collector):
    def layer(*arguments):
        cycle = [arguments]
        cycle.append(cycle)
        copy(*arguments)
        return arguments[-1]

    with debugged(load, layer) as loaded:
        assert (loaded.run({"x": DATA})["y"] == DATA).all()


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "u4", "i8"])
def test_debug_finds_integers_that_are_added_to(load, dtype):
    def accumulate(*arguments):
        x, out = arguments[-2:]
        out += x

    loaded = debugged(load, accumulate, am.TensorInfo(200, dtype))
    with pytest.raises(am.LayerError, match="depend on what its output 'odd' held before"):
        loaded.run({"x": DATA[1:201].astype(dtype)})


@pytest.mark.parametrize("dtype", ["i4", "f4"])
@pytest.mark.parametrize("read", [lambda a: a, lambda a: (a != 0).astype(a.dtype)])
def test_debug_names_the_scratch_that_is_read_unwritten(load, dtype, read):
    def layer(*arguments):
        *queue, x, out, sound, stale = arguments
        copy(*queue, x, sound)
        copy(*queue, read(stale) + sound, out)

    net, info = am.Network(), am.TensorInfo(256, dtype)
    x = net.add_input("x", info)
    net.add_output("y", net.add_layer(layer, [x], scratch=[info, info], name="odd"))
    with pytest.raises(am.LayerError, match="its scratch 'odd:scratch1' held before"):
        load(net, debug=True).run({"x": DATA.astype(dtype)})


@pytest.mark.parametrize("period", [2, 3, 4, 100, "coin"])
def test_debug_accepts_layers_that_are_random_or_count_their_calls(period):
    coins = np.random.default_rng(0).integers(0, 2, 997)
    values = itertools.cycle(coins if period == "coin" else range(period))
    with debugged(
        am.Runtime().load, lambda x, out: out.fill(next(values)), am.TensorInfo(1, "u1")
    ) as loaded:
        assert all(loaded.run({"x": b"0"})["y"][0] < 100 for _ in range(200))


def test_debug_calls_a_layer_once_where_nothing_is_suspect():
    frames = iter(range(3))
    with debugged(am.Runtime().load, lambda x, out: out.fill(next(frames))) as loaded:
        assert [loaded.run({"x": DATA})["y"][0] for _ in range(3)] == [0, 1, 2]


def test_debug_accepts_padding_that_is_left_unwritten():
    def layer(out, scratch):
        out["a"], out["b"] = 1, np.nan

    net, dtype = am.Network(), np.dtype([("a", "u1"), ("b", "g"), ("padding0", "f4")], align=True)
    net.add_output("y", net.add_layer(layer, [], am.TensorInfo(2, dtype), scratch=[INFO]))
    assert am.Runtime().load(net, debug=True).run({})["y"]["a"].tolist() == [1, 1]


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize(
    ("layer", "backend", "advice"),
    [
        (lambda x, out: None, "GpuAcc", 'backend="CpuAcc"'),
        (np.square, "GpuAcc", 'backend="CpuAcc"'),
        (lambda queue, x, out: None, "CpuAcc", 'load it on "GpuAcc"'),
        (lambda queue, x, out: len(1), "GpuAcc", r"has no len\(\)$"),
        (lambda x, out: len(1), "CpuAcc", r"has no len\(\)$"),
    ],
)
def test_a_layer_for_the_other_backend_is_told_so(queue, layer, backend, advice, debug):
    with pytest.raises(am.LayerError, match=advice):
        am.Runtime(queue=queue).load(chain(layer), backend, debug=debug).run({"x": DATA})
