"""Arithmetic on values gives what it gives on arrays."""

import copy
import gc
import operator
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import armalloc as am

INFO = am.TensorInfo((6, 5), np.float32)
DATA = np.linspace(-2, 3, 30, dtype=np.float32).reshape(6, 5)
TYPES = ["?", "u1", "i1", "i4", "u8", "f2", "f4", "f8", "c8"]
NUMBERS = [0, 1, 2, -1, 300, 0.5, -2.5, 1j, True, np.float32(3), np.int64(2), np.array(2.0)]
NAMES = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
OPERATIONS = [
    *((2, getattr(operator, name)) for name in NAMES.split()),
    *((2, each) for each in (np.maximum, np.hypot, np.logical_and, lambda a, b: divmod(a, b)[1])),
    *((1, each) for each in (abs, operator.neg, operator.invert, np.sqrt, np.isnan)),
    (1, lambda a: np.modf(a)[0]),
    (1, lambda a: a.astype(np.float32)),
    (1, lambda a: np.astype(a, bool)),
    (2, lambda a, b: np.add(a, b, dtype=np.float64)),
    (2, lambda a, b: np.clip(a, None, b)),
    (3, np.clip),
    (3, np.where),
]


def run(function, *arrays, **options):
    net = am.Network()
    values = [net.add_input(str(k), am.TensorInfo(x.shape, x.dtype)) for k, x in enumerate(arrays)]
    net.add_output("y", function(*values))
    with am.Runtime().load(net, **options) as loaded:
        return loaded.run({str(k): x for k, x in enumerate(arrays)})["y"]


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def random_array(rng, shape, dtype):
    return np.asarray(rng.integers(0, 9, shape) / 2).astype(dtype)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_expressions_at_changing_shapes(seed):
    rng, net, resizable = np.random.default_rng(seed), am.Network(), seed % 2

    def pick(items):
        return items[rng.integers(len(items))]

    def shapes(rows):
        return (rows, 4), (rows, 4), (rows, 1), (4,), ()

    types = [pick(TYPES) for _ in shapes(0)]
    frames = [
        [random_array(rng, *each) for each in zip(shapes(rows), types, strict=True)]
        for rows in ((7, 3, 1, 0) if resizable else (7, 7))
    ]
    values = [
        net.add_input(str(k), am.TensorInfo(x.shape, x.dtype), resizable=resizable and x.ndim == 2)
        for k, x in enumerate(frames[0])
    ]
    for _ in range(14):
        (count, operation), constant = pick(OPERATIONS), pick([*NUMBERS, np.arange(4, dtype="i2")])
        places = [int(rng.integers(-4, 0))] + [pick([None, -1, -2, 0, 1, 2]) for _ in range(count)]
        places = rng.permutation(np.array(places[:count], object)).tolist()

        def apply(pool, places=places, operation=operation, constant=constant):
            return operation(*(constant if at is None else pool[at] for at in places))

        try:
            expected = [np.asarray(apply(frame)) for frame in frames]
        except (TypeError, OverflowError):
            with pytest.raises(am.TraceError, match="cannot take"):
                apply(values)
            continue
        except ValueError:  # a negative power of an integer, which depends on the data
            continue
        values.append(apply(values))
        for frame, result in zip(frames, expected, strict=True):
            frame.append(result)
    kept = {len(values) - 1, int(rng.integers(len(values)))}
    for at in kept:
        net.add_output(str(at), values[at])
    with am.Runtime().load(net, reorder=seed % 3 == 0) as loaded:
        for frame in frames:
            results = loaded.run({str(k): x for k, x in enumerate(frame[:5])})
            for at in kept:
                assert_same(results[str(at)], frame[at])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 - (2 / (x * x + 1)) ** 2,
        lambda x: np.float32(2) * x - DATA[0] + [1, 2, 3, 4, 5],
        lambda x: DATA * x[2] + x[:1].reshape(5),
        lambda x: (t := x + 1)[1:] - t[:-1],
        lambda x: (t := x + 1) * t[0] + 1,
        lambda x: np.where(x > 0, np.sqrt(abs(x)), 0).astype(np.float16),
        lambda x: x.clip(0) + np.clip(x, a_min=-1, a_max=1) + np.clip(DATA, 0, x + 5),
        lambda x: x.astype(np.float32),
    ],
)
def test_formulas(function):
    assert_same(run(function, DATA), function(DATA))


@pytest.mark.parametrize("shape", [(200_000,), (700, 300), (2, 1, 70_000)])
def test_where_on_more_than_a_block(shape, monkeypatch):
    monkeypatch.setattr("armalloc.runtime._elementwise.WHERE_BLOCK", 1 << 16)
    x = random_array(np.random.default_rng(0), shape, np.float32)

    def function(x):
        return np.where(x > 1, x + 1, np.where(x[:1] > 2, 7, x)) - 1

    assert_same(run(function, x), function(x))


def test_a_chain_takes_one_buffer_whichever_side_its_results_are_on():
    net = am.Network()
    x = net.add_input("x", am.TensorInfo(1024, np.float32))
    t = x - (1 / (x + 1)) ** 2
    net.add_output("y", np.where(x, x, t * t).clip(0, 1) + 1)
    with am.Runtime().load(net) as loaded:
        assert loaded.pool_bytes == 4096
        assert "not in place" not in loaded.report()


def test_augmented_assignment_names_a_new_value_of_the_same_type():
    def function(x):
        top, bottom = x[:3], x[3:]
        top += np.float64(1)
        bottom *= top
        return bottom

    assert_same(run(function, DATA), function(DATA.copy()))
    with pytest.raises(am.TraceError, match=r"write x = x \+ y"):
        run(lambda x: operator.itruediv(x, 2), np.arange(3))


def test_astype_gives_a_value_that_can_change_apart_from_its_source():
    def function(x):
        y = x.astype(x.dtype)
        y += 1
        return x * y

    assert_same(run(function, DATA), function(DATA))


@pytest.mark.parametrize("part", [slice(None), slice(2, 4), 3])
def test_a_value_that_numpy_would_have_changed_is_refused(part):
    net = am.Network()
    state = net.add_state("total", DATA)
    changed = operator.iadd(state[part], 1)
    for use in (np.sqrt, lambda x: net.add_output("y", x[3:]), lambda x: net.set_state(x, x)):
        with pytest.raises(am.TraceError, match=r"is used after \+="):
            use(state)
    net.set_state(state, DATA + changed[:1])


def test_arithmetic_runs_on_the_host_in_a_load_on_the_device(context):
    assert_same(run(lambda x: 2 * x + 1, DATA, backend="GpuAcc"), 2 * DATA + 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (bool, "neither true nor false.*add_layer"),
        (np.sum, "numpy.sum.*add_layer"),
        (np.asarray, "add_layer"),
        (np.where, "add_layer"),
        (np.add.reduce, "add.reduce.*add_layer"),
        (lambda x: x @ DATA.T, "matmul.*add_layer"),
        (lambda x: np.clip(x, 0, 1, out=DATA.copy()), "add_layer"),
        (lambda x: np.add(x, 1, out=x), "takes no out="),
        (lambda x: operator.iadd(DATA.copy(), x), "takes no out="),
        (lambda x: x + np.ones(4), r"'x' \(float32, \(6, 5\)\).*broadcast"),
        (lambda x: x & DATA, "bitwise_and cannot take"),
        (lambda x: x + None, "add cannot take"),
        (lambda x: x.astype(object), "not plain data"),
        (lambda x: x + np.ma.masked_less(DATA, 0), "masked"),
        (lambda x: x / x.shape[0], "changes from run to run"),
        (lambda x: x * am.Network().add_input("x", INFO), "another network"),
        (lambda x: x * am.Network().add_parameter("gain"), r"an input of shape \(\)"),
    ],
)
def test_mistakes_add_nothing(mistake, message):
    net = am.Network()
    with pytest.raises(am.TraceError, match=message):
        mistake(net.add_input("x", INFO, resizable=True))
    assert not net._layers and not net._constants


def test_values_still_serve_as_keys():
    net = am.Network()
    x, y = net.add_input("x", INFO), net.add_input("y", INFO)
    assert {x: 1, y: 2}[y] == 2
    assert (x == None) is False  # noqa: E711
    with pytest.raises(AttributeError, match="add_layer"):
        x.sum()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_network_grows_apart(clone):
    net = am.Network()
    twin, y = clone((net, np.where(net.add_input("x", INFO)[1:] > 0, 1.5, 2).clip(0, 3)))
    twin.add_output("y", y * 2)
    assert len(twin._layers) == len(net._layers) + 1
    with am.Runtime().load(twin) as loaded:
        assert_same(loaded.run({"x": DATA})["y"], np.where(DATA[1:] > 0, 3.0, 4))


def test_values_do_not_keep_their_network_alive():
    gc.disable()
    try:
        net = am.Network()
        x, reference = net.add_input("x", INFO) + DATA, weakref.ref(net)
        del net
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(am.TraceError, match="is gone"):
        x + 1


@pytest.mark.parametrize(
    ("fn", "numbers"), [(np.flipud, []), (np.sort, []), (np.round, []), (lambda x, n: x * n, [2])]
)
def test_a_function_that_takes_no_output_is_told_of_returns(fn, numbers):
    net = am.Network()
    x = net.add_input("x", am.TensorInfo(DATA.shape, DATA.dtype))
    net.add_output("y", net.add_layer(fn, [x, *numbers]))
    with pytest.raises(am.LayerError, match="give returns=True"):
        am.Runtime().load(net).run({"x": DATA})
