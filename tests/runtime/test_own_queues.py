"""A layer may enqueue on a queue of its own, as a library that was built with one does."""

import threading

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, chain, copy
from tests.support import user_event


def late_copy(on):
    """A layer that copies on that queue, or else on the run's, behind 30 ms of earlier work."""
    import pyopencl as cl

    def layer(queue, x, out):
        gate = user_event(queue.context)
        threading.Timer(0.03, gate.set_status, [0]).start()
        cl.enqueue_copy(on or queue, out.data, x.data, byte_count=x.nbytes, wait_for=[gate])
        (on or queue).flush()

    return layer


@pytest.mark.parametrize("memory", ["shared", "copied", "pyopencl"])
@pytest.mark.parametrize("layers", ["own", "own, run's", "run's, own at once"])
@pytest.mark.parametrize("start", ["run", "submit"])
def test_its_commands_keep_their_place_in_the_run(queue, memory, layers, start):
    import pyopencl as cl
    import pyopencl.array as cla

    from armalloc.opencl._driver.interception import is_intercepted

    if not is_intercepted(queue.context):
        pytest.skip("this driver has no dispatch table")
    own = cl.CommandQueue(queue.context)
    net = {
        "own": chain(late_copy(own)),
        "own, run's": chain(late_copy(own), copy),
        "run's, own at once": chain(late_copy(None), lambda _, x, out: copy(own, x, out)),
    }[layers]
    with am.Runtime(queue=queue).load(net, "GpuAcc", import_memory=memory != "copied") as loaded:
        for step in range(3):  # the first is checked, and waits after each layer
            x, y = loaded.empty("x"), loaded.empty("y")
            x[:], y[:] = DATA + step, 0
            if memory == "pyopencl":
                x, y = cla.to_device(queue, x), cla.to_device(queue, y)
            arguments = {"x": x}, {"y": y}
            loaded.run(*arguments) if start == "run" else loaded.submit(*arguments).result()
            assert np.array_equal(y.get() if memory == "pyopencl" else y, DATA + step)
