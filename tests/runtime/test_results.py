import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import armalloc as am
from tests.runtime.conftest import DATA, INFO, chain, copy


def subtract(*arguments):
    a, b, out, spare = arguments[-4:]
    copy(*arguments[:-4], a, spare)
    copy(*arguments[:-4], spare - b, out)


@given(st.data(), st.sampled_from(am.MemoryAffinity), st.booleans(), st.booleans())
def test_random_graphs_match_numpy(load, data, affinity, imports, in_place):
    net = am.Network()
    values = [(net.add_input("x", INFO), DATA), (net.add_constant(DATA**2), DATA**2)]
    for _ in range(data.draw(st.integers(0, 8))):
        (a, p), (b, q) = (values[data.draw(st.integers(0, len(values) - 1))] for _ in "ab")
        values.append((net.add_layer(subtract, [a, b], INFO, [INFO]), p - q))
    picks = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=3))
    for name, pick in enumerate(picks):
        net.add_output(str(name), values[pick][0])
    with load(net, affinity=affinity, import_memory=imports) as loaded:
        x = loaded.empty("x")
        for _ in range(2):
            x[:] = DATA
            out = loaded.run({"x": x}, {"0": x} if in_place else None)
            assert [y.tolist() for y in out.values()] == [values[p][1].tolist() for p in picks]


@pytest.mark.parametrize("dtype", ["f4", ">i2", "M8[s]", "i1,f8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
@pytest.mark.parametrize("wrap", [np.asarray, np.ndarray.tobytes, lambda a: a.copy("F")])
def test_kinds_of_argument(load, dtype, shape, wrap):
    info = am.TensorInfo(shape, dtype)
    x = np.arange(info.nbytes + 1, dtype="u1")[1:].view(dtype).reshape(shape)  # misaligned
    with load(chain(info=info)) as loaded:
        assert loaded.run({"x": wrap(x)})["y"].tobytes() == x.tobytes()


@pytest.mark.parametrize("ahead", [False, True])
def test_borrowed_memory_closes_at_once(load, ahead):
    with load(chain()) as loaded:
        for _ in range(10):
            with mmap.mmap(-1, 1024) as x, mmap.mmap(-1, 1024) as y:
                if ahead:
                    loaded.import_inputs({"x": x})
                x[:] = DATA.tobytes()
                loaded.run({"x": x}, {"y": y})
                assert y[:] == x[:]
                loaded.clear_imported_inputs()


def test_only_copies_are_counted_and_logged_once(load, caplog):
    with load(chain()) as loaded:
        x, y = loaded.empty("x"), loaded.empty("y")
        assert loaded.import_inputs({"x": x}) + loaded.import_outputs({"y": y}) == ["x", "y"]
        for step in range(3):
            x[:] = step
            assert (loaded.run({"x": x}, {"y": y})["y"] == step).all()
        assert loaded.bytes_copied == 0
        for _ in range(2):
            assert (loaded.run({"x": DATA[::-1]}, {"y": y})["y"] == DATA[::-1]).all()
        assert loaded.bytes_copied == 2048
        assert ["strided" in record.message for record in caplog.records] == [True]
        for inputs, outputs in [({}, {}), ({"x": x[1:]}, {}), ({"x": x}, {"y": bytes(1024)})]:
            with pytest.raises(am.TraceError):
                loaded.run(inputs, outputs)


PARTS = st.sampled_from([slice(256), slice(128, 384), slice(256, 512), slice(None, None, 2)])


@given(PARTS, PARTS, st.booleans(), st.booleans())
def test_parts_of_one_opencl_array(load, queue, source, target, sub_buffers, ahead):
    import pyopencl.array as cla

    from armalloc.opencl._driver.sub_buffers import SubBufferFactory

    def sub_buffer(where):
        return factory.window(whole[where].offset, 1024)  # NVIDIA's driver needs a factory's care

    def part(where):
        if where.step or not sub_buffers:
            return whole[where]
        return cla.Array(queue, 256, "i4", data=sub_buffer(where))

    expected = np.arange(512, dtype="i4")
    whole = cla.to_device(queue, expected)
    factory = SubBufferFactory.of(whole.data, [queue])
    expected[target] = expected[source].copy()
    with load(chain(copy)) as loaded:
        if ahead:  # the same bytes as the offset Array, but usable in place
            loaded.import_inputs({"x": cla.Array(queue, 256, "i4", data=sub_buffer(source))})
        loaded.run({"x": part(source)}, {"y": part(target)})
    assert (whole.get() == expected).all()


@pytest.mark.parametrize("shape", [(9 << 20) + 1, (1, 3, 3 << 20)])
def test_large_copies_are_split_over_cores(monkeypatch, shape):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16))
    info, net = am.TensorInfo(shape, np.uint8), am.Network()
    net.add_output("y", net.add_layer(np.invert, [net.add_input("x", info)], info))
    x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with am.Runtime().load(net, import_memory=False) as loaded:
        assert np.array_equal(loaded.run({"x": x})["y"], ~x)
