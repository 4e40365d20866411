"""Stages, on devices that share memory in every way."""

import numpy as np
import pytest

import armalloc as am
from tests.opencl.standin.inside.kit import in_modes
from tests.opencl.standin.modes import MODES
from tests.runtime import tiled_networks


@pytest.fixture(scope="module", autouse=True)
def built(context):
    return tiled_networks.kernels(context)


@in_modes()
def test_random_networks(mode, queue, ordinary_arrays):
    first = 100 * list(MODES).index(mode)
    for seed in range(first, first + (6 if mode in ("card", "nvidia", "mali") else 2)):
        tiled_networks.check_random_network(seed, queue)


@in_modes("card", "nvidia")
def test_an_input_may_be_larger_than_the_device(driver, queue, built):
    x = np.arange(1 << 21, dtype=np.uint32)
    net = am.Network()
    value = first = net.add_input("x", am.TensorInfo(x.shape, x.dtype))
    for _ in range(2):
        value = net.add_kernel(built["blend"], [value, first], halo=0)
    net.add_output("y", value)
    driver["capacity"] = x.nbytes // 4
    with am.Runtime(queue=queue).load(net, "GpuAcc", 2, memory_limit=x.nbytes // 8) as loaded:
        assert np.array_equal(loaded.run({"x": x})["y"], 31 * x)
