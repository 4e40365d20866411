"""Changing shapes, views, state and host layers, on devices that share memory in every way."""

import itertools
import signal
import threading

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from tests.opencl.standin.inside.kit import (
    ARM,
    COUNT,
    DMA_BUF,
    INFO,
    RAMP,
    Custom,
    contents,
    dma_buf,
    in_modes,
)
from tests.opencl.standin.modes import MODES
from tests.runtime.random_networks import Mixer, check_random_network

SHARED = ("strict", "mali", "adreno", "arm_1_0", "intel_gpu")
DISCRETE = ("card", "nvidia")


@pytest.fixture(scope="module")
def mixer(context):
    return Mixer(context)


@in_modes()
def test_random_networks(mode, queue, mixer, ordinary_arrays):
    first = 100 * list(MODES).index(mode)
    for seed in range(first, first + (12 if mode in ("card", "nvidia", "mali", "adreno") else 3)):
        check_random_network(seed, queue, mixer)


@pytest.mark.parametrize(
    ("mode", "source"),
    [("card", "MALLOC"), ("arm_1_0", "MALLOC"), ("mali", "DMA_BUF"), ("khr", "DMA_BUF")],
)
def test_random_networks_in_a_custom_allocators_memory(source, queue, mixer, ordinary_arrays):
    custom = Custom(am.MemorySource[source])
    for seed in range(4):
        check_random_network(seed, queue, mixer, {"GpuAcc": custom})
    assert custom.allocations and not custom.live


def plus_one(kernels):
    return lambda queue, x, out: kernels.add(queue, x.data, out.data, count=out.size)


def sandwich(kernels, resizable=False):
    """Two kernels, three host layers and two kernels: y is x + 4 - 3."""
    net = am.Network()
    value = net.add_input("x", INFO, resizable=resizable)
    for on_host in (0, 0, 1, 1, 1, 0, 0):
        if on_host:
            value = net.add_layer(lambda x, out: np.subtract(x, 1, out), [value], backend="CpuAcc")
        else:
            value = net.add_layer(plus_one(kernels), [value])
    net.add_output("y", value)
    return net


@in_modes(*SHARED, *DISCRETE)
def test_only_what_crosses_to_a_host_layer_is_copied_and_only_on_a_card(
    mode, queue, kernels, driver
):
    import pyopencl.array as cla

    with am.Runtime(queue=queue).load(sandwich(kernels, resizable=True), "GpuAcc") as loaded:
        for count in (COUNT, 10):
            x, y = cla.to_device(queue, RAMP[:count]), cla.empty(queue, count, np.int32)
            crossing, before = 2 * x.nbytes * (mode in DISCRETE), loaded.bytes_copied
            loaded.run({"x": x}, {"y": y})
            with driver.growing("bytes_moved", crossing):
                loaded.run({"x": x}, {"y": y})
            assert loaded.bytes_copied - before == 2 * crossing
            assert (y.get() == RAMP[:count] + 1).all()


@in_modes("card")
def test_a_small_shape_moves_only_its_own_bytes(queue, kernels, driver):
    net = am.Network()
    net.add_output(
        "y", net.add_layer(plus_one(kernels), [net.add_input("x", INFO, resizable=True)])
    )
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        loaded.run({"x": RAMP}), loaded.run({"x": RAMP[:20]})  # the checked runs
        with driver.growing("bytes_moved", 80):
            assert (loaded.run({"x": RAMP[:10]})["y"] == RAMP[:10] + 1).all()


@in_modes("strict", "mali", *DISCRETE)
@pytest.mark.parametrize("ahead", [False, True])
def test_new_shapes_take_no_more_buffers(ahead, queue, kernels, driver, monkeypatch):
    from armalloc.opencl._driver import sub_buffers

    monkeypatch.setattr(sub_buffers, "tracks_overlaps", lambda context: True)  # as on NVIDIA
    net = am.Network()
    x = net.add_input("x", am.TensorInfo(2 * COUNT, np.int32), resizable=True)
    first = net.add_layer(plus_one(kernels), [x[128:]])
    second = net.add_layer(plus_one(kernels), [first[128:]])
    net.add_output("y", net.add_layer(plus_one(kernels), [second[-COUNT:]]))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        x, y = loaded.empty("x"), loaded.empty("y")
        x[:] = np.arange(x.size)
        if ahead:
            loaded.import_inputs({"x": x}), loaded.import_outputs({"y": y})
        counts = []
        for count in range(300, 450):
            loaded.run({"x": x[:count]}, {"y": y[: count - 256]})
            assert (y[: count - 256] == x[256:count] + 3).all()
            counts.append(driver["live_buffers"])
        assert max(counts) <= counts[0] + 4  # the driver destroys a run's imports a little later


@in_modes("nvidia")
@pytest.mark.parametrize("kind", ["pooled", "import"])
def test_new_shapes_of_memory_that_outlives_runs_take_a_bounded_number_of_buffers(
    kind, queue, kernels, driver, monkeypatch
):
    """This driver's sub-buffers last for as long as any other of the same buffer does."""
    import pyopencl.array as cla

    from armalloc.opencl import Pool
    from armalloc.opencl._driver import sub_buffers
    from armalloc.runtime._backends import opencl

    monkeypatch.setattr(sub_buffers, "tracks_overlaps", lambda context: True)
    monkeypatch.setattr(opencl, "_MOST_SUB_BUFFERS", 16)
    net = am.Network()
    x = net.add_input("x", INFO, resizable=True)
    net.add_output("y", net.add_layer(plus_one(kernels), [x[128:]]))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        if kind == "import":
            x = loaded.empty("x")
            x[:] = RAMP
            loaded.import_inputs({"x": x[:200]})  # and not its largest shape
        else:
            x = cla.to_device(queue, RAMP, allocator=Pool(queue))
        counts = []
        for count in range(300, 360):
            y = cla.empty(queue, count - 128, np.int32)
            loaded.run({"x": x[:count]}, {"y": y})
            assert (y.get() == RAMP[128:count] + 1).all()
            counts.append(driver["live_buffers"])
        assert max(counts) <= counts[0] + 20


@in_modes("card")
def test_ctrl_c_is_heard_while_an_input_waits_to_be_copied(queue, kernels):
    with am.Runtime(queue=queue).load(kernels.chain(), "GpuAcc") as loaded:
        loaded.run({"x": RAMP})
        gate = cl.UserEvent(queue.context)
        cl.enqueue_barrier(queue, wait_for=[gate])
        rescue = threading.Timer(5, gate.set_status, [0])
        rescue.start()
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            loaded.run({"x": RAMP})
        assert gate.command_execution_status
        rescue.cancel(), rescue.join()
        gate.set_status(0)


@in_modes("strict", "mali", "card", "arm_1_0")
@pytest.mark.parametrize("inplace", [False, True])
def test_state_is_never_moved(inplace, queue, kernels, driver):
    net = am.Network()
    total = net.add_state("total", RAMP)
    net.set_state(total, net.add_layer(kernels.layer, [total], inplace=inplace))
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        loaded.run({})  # the checked run
        with driver.growing("bytes_moved", 0):
            for _ in range(2):
                loaded.run({})
        assert (loaded.state["total"] == RAMP + 3).all()


@in_modes(*DMA_BUF)
def test_both_sides_use_the_same_dma_bufs(queue, kernels):
    net = am.Network()
    x = net.add_input("x", INFO)
    made = net.add_layer(kernels.layer, [x])
    net.add_output("made", made)
    net.add_output("sum", net.add_layer(np.add, [x, made], backend="CpuAcc"))
    outputs = {"made": dma_buf(), "sum": dma_buf()}
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        loaded.run({"x": dma_buf(RAMP)}, outputs)
    assert (contents(outputs["made"]) == RAMP + 1).all()
    assert (contents(outputs["sum"]) == 2 * RAMP + 1).all()


@in_modes(*ARM)
def test_protected_state_stays_from_the_host(queue, kernels):
    runtime = am.Runtime({"GpuAcc": Custom(am.MemorySource.DMA_BUF_PROTECTED)}, queue)
    net, y = am.Network(), dma_buf(protected=True)
    total = net.add_state("total", RAMP)
    net.set_state(total, net.add_layer(kernels.layer, [total]))
    net.add_output("y", total)
    with runtime.load(net, "GpuAcc") as loaded:
        for _ in range(3):
            loaded.run({}, {"y": y})
        with pytest.raises(am.StateError, match="protected"):
            loaded.state["total"]
    assert (contents(y) == RAMP + 2).all()
    for network, debug, reason in ((net, True, "debug"), (sandwich(kernels), False, "on the host")):
        with pytest.raises(am.StateError, match=reason):
            runtime.load(network, "GpuAcc", debug=debug)


@in_modes("mali", "card")
def test_the_next_run_is_right_wherever_the_driver_failed(queue, kernels, driver):
    net = sandwich(kernels)
    total = net.add_state("total", RAMP)
    on_device = net.add_layer(kernels.layer, [total])
    net.set_state(total, net.add_layer(np.positive, [on_device], backend="CpuAcc"))
    with am.Runtime(queue=queue).load(net, "GpuAcc", import_memory=False) as loaded:
        loaded.run({"x": RAMP})
        for nth in itertools.count():
            before = loaded.state["total"]
            try:
                with driver.failing(nth, 1):
                    loaded.run({"x": RAMP})
                    is_past_the_end = driver["fallible_calls"] <= driver["fail_from"]
                before = before + 1
            except (am.ArmallocError, cl.Error):
                is_past_the_end = False
            assert (loaded.run({"x": -RAMP})["y"] == 1 - RAMP).all()
            assert (loaded.state["total"] == before + 1).all()
            if is_past_the_end:
                break
        assert nth > 10
