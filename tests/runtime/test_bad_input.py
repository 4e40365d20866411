"""Mistakes in describing, loading and feeding a network."""

import os

import numpy as np
import pytest

import armalloc as am

INFO = am.TensorInfo(4, np.float32)


def identity():
    net = am.Network()
    x = net.add_input("x", INFO)
    net.add_output("y", net.add_layer(np.positive, [x], INFO))
    return net, x


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda net, x: net.add_input("x", INFO), "already an input"),
        (lambda net, x: net.add_output("y", x), "already an output"),
        (lambda net, x: net.add_constant([[1], [1, 2]]), "must be an array"),
        (lambda net, x: net.add_constant([None]), "plain data"),
        (lambda net, x: net.add_layer(None, [x], INFO), "callable"),
        (lambda net, x: net.add_layer(np.sin, None, INFO), "list of Value"),
        (lambda net, x: net.add_layer(np.sin, [x], (4,)), r"not \(4,\); .* TensorInfo\(shape"),
        (lambda net, x: net.add_layer(np.sin, [x], np.float64), r"TensorInfo\(shape"),
        (lambda net, x: net.add_state("s", INFO), r"initial value .* np\.zeros"),
        (lambda net, x: net.add_layer(np.sin, [identity()[1]], INFO), "another network"),
        (lambda net, x: net.add_layer(np.sin, [identity()[1][1:]]), "another network"),
        (lambda net, x: net.add_layer(np.add, [x, am.Network().add_parameter("p")]), "another"),
        (lambda net, x: net.add_layer(np.add, [x, "gain"]), "add_parameter"),
        (lambda net, x: net.add_layer(np.sin, []), "give an info"),
        (lambda net, x: net.add_layer(np.sin, [x], lambda x: x.shape), "TensorInfo"),
        (lambda net, x: net.add_layer(np.sin, [x], scratch=lambda: 1), "raised TypeError"),
        (lambda net, x: net.add_layer(np.sin, [x], [], inplace=True), "in place"),
        (lambda net, x: net.add_layer(np.sin, [x], backend=1), "backend"),
        (lambda net, x: net.add_parameter("x"), "already an input"),
        (lambda net, x: x[::2], "contiguous"),
        (lambda net, x: x[:, 0], "contiguous"),
        (lambda net, x: x[4], "outside"),
        (lambda net, x: x[0][:1], "outside"),
        (lambda net, x: x.reshape(3, -1), "does not fit"),
        (lambda net, x: x.reshape(-1, -1), "does not fit"),
        (lambda net, x: x.reshape(2.0, 2), "integers"),
    ],
)
def test_a_refused_step_leaves_the_network_as_it_was(mistake, reason):
    net, x = identity()
    with pytest.raises(am.TraceError, match=reason):
        mistake(net, x)
    with am.Runtime().load(net) as loaded:
        assert list(loaded.run({"x": np.ones(4, np.float32)})) == ["y"]
        assert len(loaded.trace) == 0


def test_the_registry_refuses_a_second_backend_and_a_false_factory():
    registry = am.Runtime().registry
    with pytest.raises(am.StateError, match="already registered"):
        registry.register("CpuAcc", registry.get_factory("CpuAcc"))
    for factory in (None, lambda queue: "backend"):
        with pytest.raises(am.TraceError, match="factory"):
            registry.register("Mine", factory)
    registry.deregister_allocator("CpuAcc")
    assert registry.backend_ids == ["CpuAcc", "GpuAcc"]


def test_what_is_no_array_is_named():
    with am.Runtime().load(identity()[0]) as loaded:
        with pytest.raises(am.TraceError, match="input 'x': a list"):
            loaded.run({"x": [1, 2, 3, 4]})
        with pytest.raises(am.TraceError, match=r"input 'x' must be .* shape \(4,\)"):
            loaded.run({"x": np.float32(1)})


def test_a_name_with_two_shapes_has_no_empty_array():
    net, x = identity()
    net.add_output("x", net.add_layer(lambda x, out: None, [x], am.TensorInfo(2, np.float32)))
    with am.Runtime().load(net) as loaded, pytest.raises(am.TraceError, match="both named"):
        loaded.empty("x")


def test_bad_dma_bufs_are_refused_and_keep_no_descriptor(tmp_path):
    with (tmp_path / "frame").open("w+b") as file, am.Runtime().load(identity()[0]) as loaded:
        file.truncate(16)
        before = len(os.listdir("/proc/self/fd"))
        for arguments, reason in (
            ((-1, 16), "not an open"),
            ((file.fileno(), 17), "16 bytes"),
            ((file.fileno(), 8, 8), "pass offset="),
        ):
            with pytest.raises(am.TraceError, match=reason):
                am.DmaBuf(*arguments)
        assert len(os.listdir("/proc/self/fd")) == before
        with pytest.raises(am.TraceError, match="needs 16 bytes"):
            loaded.run({"x": am.DmaBuf(file.fileno(), 8)})
        protected = am.DmaBuf(file.fileno(), 16, protected=True)
        with pytest.raises(am.StateError, match="protected"):
            loaded.run({"x": protected})
        assert not am.HostImportTensorHandle(INFO).can_be_imported(protected)


def test_a_plain_buffer_is_told_to_be_an_array(load, queue):
    import pyopencl as cl

    with load(identity()[0]) as loaded, pytest.raises(am.TraceError, match="pyopencl Array"):
        loaded.run({"x": cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 16)})


def passing_on(shape, dtype, resizable=True):
    net = am.Network()
    net.add_output("y", net.add_input("x", am.TensorInfo(shape, dtype), resizable=resizable))
    return net


@pytest.mark.parametrize("dtype", ["u1", "i2", "f8"])
def test_bytes_give_the_length_of_one_axis(load, dtype):
    with load(passing_on(100, dtype)) as loaded:
        for length in (100, 60, 1, 0):
            chunk = np.arange(length, dtype=dtype)
            out = bytearray(chunk.nbytes)
            result = loaded.run({"x": chunk.tobytes()}, {"y": out})["y"]
            assert result.dtype == dtype and np.array_equal(result, chunk)
            assert out == chunk.tobytes()


@pytest.mark.parametrize(
    ("net", "nbytes", "reason"),
    [
        (passing_on(100, "i2"), 7, "7 bytes, which is no whole number of int16"),
        (passing_on(100, "i2"), 202, r"shape \(101,\), beyond its maximum \(100,\)"),
        (passing_on((10, 10), "u1"), 20, r"20 bytes, .* takes 100; .* np\.frombuffer"),
        (passing_on(100, "i2", resizable=False), 100, "100 bytes, .* takes 200$"),
    ],
)
def test_bytes_of_a_wrong_length_are_counted_as_bytes(net, nbytes, reason):
    with pytest.raises(am.TraceError, match=reason):
        am.Runtime().load(net).run({"x": bytes(nbytes)})
