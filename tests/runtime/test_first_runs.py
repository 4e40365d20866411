"""With default settings, a layer's mistake gives the right result or a clear error."""

import mmap
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import armalloc as am
from tests.runtime.conftest import DATA, INFO, chain, copy
from tests.support import interruptions


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: (array,)])
def test_a_returned_result_is_copied_to_the_output(load, wrap, inplace, caplog):
    net = am.Network()
    made = net.add_layer(copy, [net.add_input("x", INFO)])
    made = net.add_layer(lambda *a: wrap(a[-2] + 1), [made], name="odd", inplace=inplace)
    net.add_output("y", net.add_layer(copy, [made]))
    with load(net) as loaded:
        x, y = loaded.empty("x"), loaded.empty("y")
        for step in range(3):
            x[:] = DATA * step
            assert (loaded.run({"x": x}, {"y": y})["y"] == DATA * step + 1).all()
        assert loaded.bytes_copied >= 3 * INFO.nbytes
    assert sum("'odd' returns its result" in message for message in caplog.messages) == 1


def test_a_result_that_is_returned_beside_a_written_output_is_ignored(load):
    with load(chain(lambda *a: (copy(*a), a[-2] + 1)[1])) as loaded:
        for _ in range(3):
            assert (loaded.run({"x": DATA})["y"] == DATA).all()


@pytest.mark.parametrize(
    ("first", "later"), [(copy, lambda *a: a[-2] + 1), (lambda *a: a[-2] + 1, lambda *a: a[-2][1:])]
)
def test_a_layer_that_changes_what_it_returns_raises(load, first, later):
    bodies = [later, first]
    with load(chain(lambda *a: bodies.pop()(*a))) as loaded:
        loaded.run({"x": DATA})
        with pytest.raises(am.LayerError, match="first run"):
            loaded.run({"x": DATA})


@pytest.mark.parametrize("dtype", ["?", "f2", ">f4", "f8", "c8", "i4", "u8", "M8[s]", "i1,f8"])
def test_one_unwritten_element_raises_in_every_run(load, dtype):
    def all_but_the_last(*arguments):
        copy(*arguments[:-2], arguments[-2][:-1], arguments[-1][:-1])

    with load(chain(all_but_the_last, copy, info=am.TensorInfo(256, dtype))) as loaded:
        for _ in range(2):
            with pytest.raises(am.LayerError, match=r"left 1 of the 256 .* first at \(255,\)"):
                loaded.run({"x": np.ones(256, dtype)})


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize("part", [np.s_[1:], np.s_[:, :-1], np.s_[::2, ::2]])
def test_unwritten_parts_of_a_picture_of_narrow_integers_raise(dtype, part):
    def layer(x, out):
        out[part] = x[part]

    loaded = am.Runtime().load(chain(layer, info=am.TensorInfo((700, 500), dtype)))
    with pytest.raises(am.LayerError, match="unwritten"):
        loaded.run({"x": np.ones((700, 500), dtype)})


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "f4"])
@pytest.mark.parametrize("shape", [(), (3,), (1 << 10, 2), (1 << 20,)])
def test_no_data_is_taken_for_a_marker(dtype, shape):
    net, size = chain(copy, info=am.TensorInfo(shape, dtype)), int(np.prod(shape))
    for data in (np.zeros(size), np.full(size, 255), np.arange(size) % 256):
        x = data.astype(dtype).reshape(shape)
        assert np.array_equal(am.Runtime().load(net).run({"x": x})["y"], x)


@pytest.mark.parametrize("dtype", ["f4", "i4", "u8"])
def test_adding_to_an_unwritten_output_raises(dtype):
    loaded = am.Runtime().load(
        chain(lambda x, out: out.__iadd__(x), info=am.TensorInfo(256, dtype))
    )
    with pytest.raises(am.LayerError, match=r"unwritten|held before"):
        loaded.run({"x": DATA.astype(dtype) + 1})


def test_an_output_that_nothing_reads_may_stay_unwritten(load):
    net = am.Network()
    x = net.add_input("x", INFO)
    net.add_layer(lambda *_: None, [x])
    net.add_output("y", x)
    assert (load(net).run({"x": DATA})["y"] == DATA).all()


def test_each_run_calls_a_layer_once_and_only_the_first_shapes_are_checked():
    def layer(x, out):
        marked.append(np.isnan(out).all())
        out[...] = x

    marked, net, y = [], am.Network(), np.zeros(8, "f4")
    net.add_output(
        "y", net.add_layer(layer, [net.add_input("x", am.TensorInfo(8, "f4"), resizable=True)])
    )
    with am.Runtime().load(net) as loaded:
        for size in (8, 8, 4, 4, 2, 8):
            loaded.run({"x": np.ones(size, "f4")}, {"y": y[:size]})
    assert marked == [True, False, True, False, False, False]


@pytest.mark.parametrize("kind", ["input", "constant", "state"])
def test_a_changed_input_raises_and_is_restored(queue, kind):
    from pyopencl.array import to_device

    def layer(queue, x, out):
        copy(queue, x, out)
        if mistakes.pop():
            x.fill(7)

    net, mistakes = am.Network(), [False, True]
    values = {"input": net.add_input("x", INFO), "constant": net.add_constant(DATA)}
    values["state"] = net.add_state("s", DATA)
    net.set_state(values["state"], values["state"])
    net.add_output("y", net.add_layer(layer, [values[kind]]))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        x = to_device(queue, DATA)
        with pytest.raises(am.LayerError, match="changed its input"):
            loaded.run({"x": x})
        assert (loaded.run({"x": x})["y"] == DATA).all()


@pytest.mark.parametrize("keep", [lambda a: a[-2][:4], lambda a: a[-1]])
def test_a_kept_argument_raises(load, keep):
    kept = []
    loaded = load(chain(copy, lambda *a: (copy(*a), kept.append(keep(a))), copy))
    with pytest.raises(am.LayerError, match="kept its argument"):
        loaded.run({"x": DATA})


def test_a_mistake_holds_none_of_the_callers_memory():
    loaded = am.Runtime().load(chain(lambda x, out: None))
    with mmap.mmap(-1, INFO.nbytes) as memory:
        try:
            loaded.run({"x": DATA}, {"y": memory})
        except am.LayerError as error:
            assert "unwritten" in str(error)
    assert memory.closed


def test_ctrl_c_in_a_checked_run_leaves_the_network_usable():
    with am.Runtime().load(chain()) as loaded:
        for _ in interruptions(lambda: loaded.run({"x": DATA}, timeout=0)):
            pass
        assert (loaded.run({"x": DATA}, timeout=0)["y"] == DATA).all()


def test_an_in_place_layer_gets_a_copy_of_an_input_that_shrinks(load):
    def repeat(*arguments):
        row, rows, out = arguments[-3:]
        for at in range(len(rows)):
            out[at] = row[at % len(row)] + rows[at]

    net, info = am.Network(), am.TensorInfo((4, 64), np.int32)
    row = net.add_layer(copy, [net.add_input("row", info, resizable=True)])
    total = net.add_layer(repeat, [row, net.add_input("rows", info)], info, inplace=True)
    net.add_output("y", net.add_layer(copy, [total]))
    with load(net) as loaded:
        assert loaded.pool_bytes == info.nbytes
        for count in (4, 1, 1, 4):
            row, rows = DATA.reshape(4, 64)[:count], np.ones((4, 64), np.int32)
            assert (loaded.run({"row": row, "rows": rows})["y"] == row + rows).all()


def test_the_report_says_why_a_layer_is_not_in_place():
    net = am.Network()
    x, total = net.add_input("x", INFO), net.add_state("total", DATA)
    a = net.add_layer(np.negative, [x], name="a", inplace=True)
    b = net.add_layer(np.negative, [a], name="b", inplace=True)
    c = net.add_layer(np.add, [b, b], name="c", inplace=True)
    d = net.add_layer(np.positive, [c], am.TensorInfo(256, "i8"), name="d", inplace=True)
    e = net.add_layer(np.add, [d, a], name="e", inplace=True)
    net.add_output("y", net.add_layer(np.negative, [e], name="f", inplace=True))
    net.set_state(total, net.add_layer(np.negative, [total], name="g", inplace=True))
    assert am.Runtime().load(net).report().splitlines()[-6:] == [
        "a is not in place: its input is an input of the network",
        "b is not in place: a later layer reads its input",
        "c is not in place: its input is passed to it twice",
        "d is not in place: its input and its output differ in size",
        "f is not in place: its output is an output of the network",
        "g is not in place: its input is a state",
    ]


def test_a_mask_is_never_dropped(load):
    masked, net = np.ma.masked_equal(DATA, 5), am.Network()
    for call in (net.add_constant, lambda array: net.add_state("s", array)):
        with pytest.raises(am.TraceError, match="mask"):
            call(masked)
    with load(chain()) as loaded:
        for inputs, outputs in (({"x": masked}, None), ({"x": DATA}, {"y": masked})):
            with pytest.raises(am.TraceError, match="mask"):
                loaded.run(inputs, outputs)
        assert (loaded.run({"x": np.ma.array(DATA)})["y"] == DATA).all()


@pytest.mark.parametrize("source", ["memmap", "as_strided", "mmap", "dma-buf"])
@pytest.mark.parametrize(("start", "copied"), [(0, True), (128, True), (2048, False)])
def test_two_mappings_of_one_file_are_known_to_overlap(source, start, copied, tmp_path):
    def mirror(x, out):
        for at in range(len(x)):
            out[at] = x[-1 - at]

    path = tmp_path / "data"
    np.resize(DATA, 4096).tofile(path)
    with path.open("r+b") as file, am.Runtime().load(chain(mirror)) as loaded:
        x = {
            "memmap": lambda: np.memmap(path, np.int32, "r", shape=256),
            "as_strided": lambda: as_strided(np.memmap(path, np.int32, "r", shape=256)),
            "mmap": lambda: mmap.mmap(file.fileno(), INFO.nbytes),
            "dma-buf": lambda: am.DmaBuf(file.fileno(), INFO.nbytes),
        }[source]()
        y = np.memmap(path, np.int32, "r+", offset=4 * start, shape=256)
        loaded.run({"x": x}, {"y": y})
        assert (y == DATA[::-1]).all() and loaded.bytes_copied == copied * INFO.nbytes


@pytest.mark.parametrize(
    "view_of",
    [
        lambda x, table: x[x.shape[0] // 2 :],
        lambda x, table: x[x.shape[0] - 1],
        lambda x, table: x[1:][: -(x.shape[0] % 4 + 1)],
        lambda x, table: x.reshape(x.shape[0] * x.shape[1]),
        lambda x, table: x.reshape(-1, x.shape[1])[x[1:].shape[0] >> 1],
        lambda x, table: table[: 2 * x.shape[1]],
    ],
)
def test_a_view_that_is_made_from_a_shape_follows_each_run(load, view_of):
    net = am.Network()
    x = net.add_input("x", am.TensorInfo((8, 32), np.int32), resizable=True)
    net.add_output("y", net.add_layer(copy, [view_of(x, net.add_constant(DATA))]))
    with load(pickle.loads(pickle.dumps(net))) as loaded:
        for rows, columns in ((8, 32), (6, 32), (5, 3)):
            x = DATA[: rows * columns].reshape(rows, columns)
            assert np.array_equal(loaded.run({"x": x})["y"], view_of(x, DATA))


def test_a_long_chain_of_views():
    net = am.Network()
    rest = net.add_input("x", am.TensorInfo(3000, np.int32), resizable=True)
    for _ in range(2000):
        rest = rest[1:]
    net.add_output("y", rest)
    y = am.Runtime().load(net).run({"x": np.arange(2002, dtype=np.int32)})["y"]
    assert y.tolist() == [2000, 2001]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", [np.maximum, np.minimum])
def test_maximum_and_minimum_are_layers_like_other_ufuncs(function):
    net = am.Network()
    inputs = [net.add_input("x", INFO), net.add_constant(np.int32(9))]
    net.add_output("y", net.add_layer(function, inputs))
    with am.Runtime().load(net) as loaded:
        for _ in range(2):
            assert (loaded.run({"x": DATA})["y"] == function(DATA, 9)).all()


def test_an_output_that_keeps_the_largest_shape_is_found_unwritten_in_a_smaller_run():
    def double(x, out):
        out[: x.size] = 2 * x

    net = am.Network()
    x = net.add_input("x", INFO, resizable=True)
    net.add_output("y", net.add_layer(double, [x], x.info))
    with am.Runtime().load(net) as loaded:
        loaded.run({"x": DATA})
        with pytest.raises(am.LayerError, match="left 156 of the 256"):
            loaded.run({"x": DATA[:100]})


def test_empty_runs_do_not_use_up_the_checks():
    net = am.Network()
    x = net.add_input("x", am.TensorInfo((8, 32), np.int32), resizable=True)
    net.add_output("y", net.add_layer(lambda x, out: x + 1, [x]))
    with am.Runtime().load(net) as loaded:
        for shape in ((0, 3), (0, 4), (0, 4), (2, 4), (2, 4)):
            assert np.array_equal(loaded.run({"x": np.ones(shape, "i4")})["y"], np.full(shape, 2))


def test_a_check_copies_neither_constants_nor_intermediates(queue):
    def last(queue, made, constant, out):
        copy(queue, made[:256], out)

    net = am.Network()
    constant = net.add_constant(np.ones(8 << 20, np.uint8).view(np.int32))
    made = net.add_layer(copy, [constant])
    for name in "yz":
        net.add_output(name, net.add_layer(last, [made, constant], INFO))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        tracemalloc.start()  # sees NumPy's arrays, and not the pool
        try:
            assert (loaded.run({})["z"] == 0x01010101).all()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 4 << 20
