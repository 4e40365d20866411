"""Changing shapes, parameters, in-place layers, views, and a backend for each layer."""

import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, Counting, chain, copy
from tests.support import interruptions, user_event

FRAME = am.TensorInfo((40, 32), np.int32)


def frame(rows, columns):
    return np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)


def resizable(*layers, **options):
    net = am.Network()
    value = net.add_input("x", FRAME, resizable=True)
    for layer in layers:
        value = net.add_layer(layer, [value], **options)
    net.add_output("y", value)
    return net


@pytest.mark.parametrize("import_memory", [True, False])
def test_a_thousand_shapes_use_the_memory_of_the_first_run(load, import_memory):
    allocator = Counting()
    with load(resizable(copy, copy, copy), allocator, import_memory=import_memory) as loaded:
        x, y = (loaded.empty(name).reshape(-1) for name in "xy")
        x[:] = np.arange(x.size)
        loaded.import_inputs({"x": x.reshape(FRAME.shape)})
        loaded.import_outputs({"y": y.reshape(FRAME.shape)})
        calls = set()
        for rows, columns in np.ndindex(40, 25):
            source, target = (a[: rows * columns].reshape(rows, columns) for a in (x, y))
            target[...] = -1
            loaded.run({"x": source}, {"y": target})
            assert np.array_equal(target, source)
            calls.add(allocator.calls)
        assert calls == {1 if import_memory else 3}
        assert loaded.pool_bytes == 2 * FRAME.nbytes
        assert bool(loaded.bytes_copied) != import_memory


@pytest.mark.parametrize("shape", [(40, 32), (3, 1), (0, 5), (5, 0)])
def test_a_kernel_gets_the_array_that_pyopencl_would_make(queue, shape):
    from pyopencl.array import Array

    def layer(queue, *arrays):
        for array in arrays:
            assert vars(array) == vars(Array(queue, array.shape, array.dtype, data=array.data))
        assert [array.shape for array in arrays] == [shape, shape, ()]
        assert arrays[0].events is not arrays[2].events
        copy(queue, *arrays[:2])

    with am.Runtime(queue=queue).load(
        resizable(layer, scratch=am.TensorInfo((), "c8")), "GpuAcc"
    ) as loaded:
        for _ in range(2):
            assert loaded.run({"x": frame(*shape)})["y"].shape == shape


def test_info_functions_run_once_for_a_shape_that_was_seen_lately():
    def halved(x):
        asked.append(x.shape)
        return am.TensorInfo((x.shape[0] // 2, x.shape[1]), x.dtype)

    def shrink(x, step, out, spare):
        assert spare.shape == x.shape
        out[...] = x[::step][: len(out)]

    asked, net = [], am.Network()
    step, x = net.add_parameter("step"), net.add_input("x", FRAME, resizable=True)
    net.add_output("y", net.add_layer(shrink, [x, step], halved, scratch=[lambda x: x]))
    with am.Runtime().load(net) as loaded:
        for columns in range(32):
            for rows in range(8):
                for x in (frame(9, 3), frame(rows, columns)):
                    assert np.array_equal(loaded.run({"x": x, "step": 2})["y"], x[:-1:2])
    assert asked.count((9, 3)) == 1


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda x: am.TensorInfo(100 - x.shape[0], x.dtype), r"layer 'odd' would be .* \(90,\)"),
        (lambda x: am.TensorInfo(4, "i4" if x.shape[0] == 40 else "i1"), "layer 'odd' .* its type"),
        (lambda x: [x] * (x.shape[0] // 20), "layer 'odd' gave 0 infos"),
        (lambda x: x if x.shape[0] == 40 else x.shape, "infos of layer 'odd' must be"),
        (lambda x: [x][x.shape[0] != 40], "layer 'odd' raised IndexError"),
    ],
)
def test_an_info_function_that_misbehaves_at_a_smaller_shape_is_named(rule, reason):
    net = am.Network()
    net.add_layer(lambda *_: None, [net.add_input("x", FRAME, resizable=True)], rule, name="odd")
    with am.Runtime().load(net) as loaded:
        with pytest.raises(am.TraceError, match=reason):
            loaded.run({"x": frame(10, 32)})
        loaded.run({"x": frame(40, 32)})


def test_shapes_that_do_not_fit_say_what_to_do(load):
    with load(resizable(copy)) as loaded:
        for call in (loaded.run, loaded.import_inputs):
            with pytest.raises(am.TraceError, match=r"'x' .*\(1, 33\), beyond .* \(40, 32\); pass"):
                call({"x": frame(1, 33)})
            with pytest.raises(am.TraceError, match="must have 2 axes"):
                call({"x": DATA})
        with pytest.raises(am.TraceError, match="must be int32"):
            loaded.run({"x": np.zeros((2, 2))})
        with pytest.raises(am.TraceError, match=r"output 'y' must be .* \(2, 2\).* follows"):
            loaded.run({"x": frame(2, 2)}, {"y": loaded.empty("y")})
    with load(chain()) as loaded, pytest.raises(am.TraceError, match="resizable=True"):
        loaded.run({"x": DATA[:9]})
    with load(chain()) as loaded, pytest.raises(am.TraceError, match=r"'y' must be .* \(256,\)"):
        loaded.empty("y", 9)


def test_other_kinds_of_array_bring_their_shape_and_bytes_have_the_largest(load):
    with load(resizable(copy)) as loaded:
        assert np.array_equal(loaded.run({"x": memoryview(frame(3, 2))})["y"], frame(3, 2))
        assert np.array_equal(loaded.run({"x": frame(40, 32).tobytes()})["y"], frame(40, 32))


def test_an_output_may_lie_in_the_unused_part_of_an_import(load):
    with load(resizable(copy)) as loaded:
        ring = loaded.empty("x")
        loaded.import_inputs({"x": ring})
        ring[:4] = frame(4, 32)
        loaded.run({"x": ring[:4]}, {"y": ring[32:36]})
        assert np.array_equal(ring[32:36], frame(4, 32))


def test_a_parameter_arrives_as_it_was_given_and_is_not_kept(load):
    class Anything:
        pass

    seen, net = [], am.Network()
    inputs = [net.add_parameter("p"), net.add_input("x", INFO)]
    net.add_output("y", net.add_layer(lambda *a: (seen.append(id(a[-3])), copy(*a)), inputs))
    with load(net) as loaded:
        for given in (None, 0.5, DATA, Anything()):
            assert loaded.run({"x": DATA, "p": given})["y"].shape == INFO.shape
            assert seen.pop() == id(given)
        alive = weakref.ref(given)
        del given
        assert alive() is None
        with pytest.raises(am.TraceError, match="parameter 'p' is missing; pass it"):
            loaded.run({"x": DATA})


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [("f4", 0.5, 1e300), (">f8", 3, 1j), ("u1", 255, 256), ("i4", True, 0.5), ("?", True, 1)],
)
def test_a_python_number_serves_where_its_type_holds_it(load, dtype, good, bad, caplog):
    with load(chain(info=am.TensorInfo((), dtype))) as loaded:
        assert loaded.run({"x": good})["y"] == good
        assert not caplog.records
        with pytest.raises(am.TraceError, match="input 'x'"):
            loaded.run({"x": bad})
        with pytest.raises(am.TraceError, match="read-only"):
            loaded.run({"x": good}, {"y": good})


@pytest.mark.parametrize("affinity", am.MemoryAffinity)
def test_a_chain_of_in_place_layers_is_one_buffer_named_after_them_all(load, affinity):
    net = am.Network()
    value = net.add_input("x", INFO)
    for name in "abc":
        value = net.add_layer(lambda *_: None, [value], name=name, inplace=True)
    value = net.add_layer(lambda *_: None, [value.reshape(16, 16)], name="d", inplace=True)
    net.add_output("y", net.add_layer(lambda *_: None, [value], inplace=True))
    with load(net, affinity=affinity) as loaded:
        assert loaded.pool_bytes == INFO.nbytes
        assert list(loaded.trace.ids) == ["a = b = c = c.reshape(16, 16) = d"]


def test_the_picture_of_a_plan_names_the_layers_that_share_a_buffer(tmp_path):
    pytest.importorskip("matplotlib")
    am.Runtime().load(resizable(np.sqrt, np.square, np.abs, inplace=True)).plan.plot(
        tmp_path / "plan.svg"
    )
    assert "sqrt#0 = square#1" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("inputs_of", "later"),
    [
        (lambda x, h: [x], False),  # the caller's
        (lambda x, h: [h], True),
        (lambda x, h: [x, h], False),  # the promise is for the first alone
        (lambda x, h: [h, h], False),
        (lambda x, h: [h, h[:8]], False),
    ],
)
def test_an_in_place_layer_gets_other_memory_where_it_must(inputs_of, later):
    def layer(*arrays):
        assert not any(np.shares_memory(each, arrays[-1]) for each in arrays[:-1])
        copy(arrays[0], arrays[-1])

    net = am.Network()
    x = net.add_input("x", INFO)
    h = net.add_layer(copy, [x])
    made = net.add_layer(layer, inputs_of(x, h), inplace=True)
    net.add_layer(lambda *_: None, [made, h] if later else [made])
    am.Runtime().load(net).run({"x": DATA})


def test_an_in_place_layer_does_not_overwrite_a_view_that_may_move():
    """The view is all of its source at the largest shape, and starts inside it at a smaller one."""

    def longer_when_smaller(x):
        return am.TensorInfo((2, 8) if x.shape == (16,) else (4, 2), x.dtype)

    def backwards(x, out):
        for row in reversed(range(len(x))):
            out[row] = x[row]

    net = am.Network()
    x = net.add_input("x", am.TensorInfo(16, np.int32), resizable=True)
    made = net.add_layer(lambda x, out: copy(x.reshape(out.shape), out), [x], longer_when_smaller)
    flat = net.add_layer(backwards, [made[-3:].reshape(-1, 1)], inplace=True)
    net.add_output("y", net.add_layer(copy, [flat]))
    assert am.Runtime().load(net).run({"x": DATA[:8]})["y"].ravel().tolist() == [2, 3, 4, 5, 6, 7]


def test_views_are_copied_only_where_they_must_be(load):
    def copied(view_of, shape=(40, 32), as_output=False):
        net = am.Network()
        made = net.add_layer(copy, [net.add_input("x", FRAME, resizable=shape != (40, 32))])
        net.add_output("y", view_of(made) if as_output else net.add_layer(copy, [view_of(made)]))
        with load(net) as loaded:
            x, expected = loaded.empty("x", shape), view_of(frame(*shape))
            x[...], y = frame(*shape), loaded.empty("y", expected.shape)
            assert np.array_equal(loaded.run({"x": x}, {"y": y})["y"], expected)
            return loaded.bytes_copied

    on_device = isinstance(load(chain()).memory_manager, am.ClMemoryManager)
    assert copied(lambda a: a[32:].reshape(-1)) == copied(lambda a: a[:3], (9, 9)) == 0
    assert copied(lambda a: a.reshape(-1)[1:9]) == 32 * on_device  # misaligned
    assert copied(lambda a: a[32:], (33, 3)) == 12 * on_device  # it moves with the shape
    assert copied(lambda a: a.reshape(-1), (9, 9), as_output=True) == 0
    assert copied(lambda a: a[1], as_output=True) == 128


def test_a_view_that_a_smaller_shape_cannot_have_is_named():
    for view_of, reason in (
        (lambda x: x[20], r"'x\[20\]' lies outside the shape \(3, 3\)"),
        (lambda x: x.reshape(-1, 2), r"'x.reshape\(-1, 2\)' does not fit"),
        (lambda x: x[-8:4], r"'x\[-8:4\]' would be"),
    ):
        net = am.Network()
        net.add_output("y", view_of(net.add_input("x", FRAME, resizable=True)))
        with pytest.raises(am.TraceError, match=reason):
            am.Runtime().load(net).run({"x": frame(3, 3)})


def test_loads_on_the_host_share_one_copy_of_the_constants():
    addresses, net = set(), am.Network()
    net.add_layer(lambda w, out: addresses.add(w.ctypes.data), [net.add_constant(DATA)])
    loads = [am.Runtime().load(net, num_pools=count) for count in (1, 2)]
    for loaded in loads:
        loaded.run({})
    (address,) = addresses
    assert address % 64 == 0 and address != DATA.ctypes.data


def test_a_network_with_every_feature_survives_pickling():
    net = am.Network()
    x, gain = net.add_input("x", INFO, resizable=True), net.add_parameter("gain")
    scaled = net.add_layer(np.multiply, [x[1:], gain], inplace=True, backend="CpuAcc")
    total = net.add_state("total", np.int32(0))
    net.set_state(total, net.add_layer(np.add, [total, scaled[0]]))
    net.add_output("y", scaled)
    with am.Runtime().load(pickle.loads(pickle.dumps(net))) as loaded:
        assert loaded.run({"x": DATA[:4], "gain": 2})["y"].tolist() == [2, 4, 6]
        assert loaded.state["total"] == 2


def with_host_layer(on_host, before=copy):
    net = am.Network()
    value = net.add_layer(before, [net.add_input("x", INFO)], backend="GpuAcc")
    value = net.add_layer(on_host, [value], backend="CpuAcc")
    net.add_output("y", net.add_layer(copy, [value], backend="GpuAcc"))
    return net


@pytest.mark.parametrize("backend", ["CpuAcc", "GpuAcc"])
def test_two_pools_are_inside_a_host_layer_at_once(queue, backend):
    meeting = threading.Barrier(2, timeout=20)
    net = with_host_layer(lambda x, out: (meeting.wait(), np.negative(x, out)))
    loaded = am.Runtime(queue=queue).load(net, backend, num_pools=2)
    with loaded, ThreadPoolExecutor(2) as threads:
        for k, out in enumerate(threads.map(lambda k: loaded.run({"x": DATA + k}), range(2))):
            assert (out["y"] == -DATA - k).all()


def test_a_host_layer_gets_no_bytes_that_a_queued_kernel_has_yet_to_read(queue):
    import pyopencl as cl

    def late_copy(queue, x, out):
        gate = user_event(queue.context)
        cl.enqueue_barrier(queue, wait_for=[gate])
        copy(queue, x, out)
        threading.Timer(0.05, gate.set_status, [0]).start()

    net = am.Network()
    net.add_output("y", net.add_layer(late_copy, [net.add_layer(copy, [net.add_input("x", INFO)])]))
    net.add_layer(lambda out: out.fill(-1), [], INFO, backend="CpuAcc")
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        assert loaded.pool_bytes == INFO.nbytes
        assert (loaded.run({"x": DATA})["y"] == DATA).all()


def test_a_failed_host_layer_leaves_nothing_mapped(queue):
    def fails_once(x, out):
        np.negative(x, out)
        failures.pop()

    with am.Runtime(queue=queue).load(with_host_layer(fails_once), "GpuAcc") as loaded:
        failures = []
        with pytest.raises(am.LayerError):
            loaded.run({"x": DATA})
        failures = [None] * 10_000
        for _ in interruptions(lambda: loaded.run({"x": DATA})):
            assert (loaded.run({"x": -DATA}, timeout=0)["y"] == DATA).all()


def test_a_layer_names_a_backend_that_cannot_be_used(queue):
    runtime = am.Runtime(queue=queue)
    runtime.registry.register("Twin", runtime.registry.get_factory("GpuAcc"))
    for backend, reason in (("Npu", "layer 'odd': unknown backend 'Npu'"), ("Twin", "a second")):
        with pytest.raises(am.TraceError, match=reason):
            runtime.load(resizable(copy, backend=backend, name="odd"), "GpuAcc")


@pytest.mark.parametrize("count", [3, 40])
def test_overlaps_are_found_among_any_number_of_arguments(count):
    info, net = am.TensorInfo(4, np.int32), am.Network()
    for k in range(count):
        net.add_output(f"y{k}", net.add_layer(np.negative, [net.add_input(f"x{k}", info)]))
    rng = np.random.default_rng(count)
    with am.Runtime().load(net) as loaded:
        for _ in range(50):
            whole = np.arange(8 * count, dtype=np.int32)
            reads, writes = rng.integers(0, 8 * count - 4, count), 4 * rng.permutation(2 * count)
            inputs = {f"x{k}": whole[at : at + 4] for k, at in enumerate(reads)}
            outputs = {f"y{k}": whole[at : at + 4] for k, at in enumerate(writes[:count])}
            expected, before = [-x for x in inputs.values()], loaded.bytes_copied
            assert np.array_equal(list(loaded.run(inputs, outputs).values()), expected)
            clashes = (abs(writes[:count, None] - reads) < 4).any(axis=1).sum()
            assert loaded.bytes_copied - before == 16 * clashes


def test_reprs():
    net = resizable(copy, copy)
    net.add_parameter("gain")
    assert repr(net) == "<Network of 2 layers, inputs ['x'], parameters ['gain'], outputs ['y']>"
    runtime = am.Runtime({"CpuAcc": Counting()})
    assert repr(runtime) == "<Runtime of CpuAcc (from a Counting), GpuAcc>"
    with runtime.load(net, num_pools=2) as loaded:
        assert repr(loaded) == "<LoadedNetwork of 2 layers on CpuAcc, with 2 pools of 5,120 bytes>"
    assert repr(loaded) == "<LoadedNetwork of 2 layers on CpuAcc, closed>"


def test_the_picture_keeps_each_buffers_own_name_and_explains_aliases(queue):
    pytest.importorskip("matplotlib")
    net = am.Network()
    x = net.add_input("x", am.TensorInfo((64, 64), "f4"))
    own = net.add_layer(copy, [x], name="own")
    for view in (own[16:], own[1:-1].reshape(-1)[1:]):
        net.add_layer(copy, [view], [])
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        assert "#" not in "".join(loaded.trace.ids)
        texts = [text.get_text().split("\n")[0] for text in loaded.plan.plot().axes[0].texts]
    assert "own = own[16:]@4096 = ..." in texts and "own[1:-1].reshape(-1)[1:] (copy)" in texts
    assert any("b@8: b is a view" in text for text in texts)
