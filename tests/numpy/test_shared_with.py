"""Arrays that are born shared, on the real driver. The stand-in's checks play the other kinds."""

import numpy as np
import pytest

import armalloc as am
from armalloc.numpy import Pool
from tests.dropin.blocks import MIB
from tests.numpy.tagged import run_programs
from tests.support import run_python


def doubling(queue, count):
    def double(queue, source, target):
        source._axpbz(target, np.float32(2), source, np.float32(0), queue=queue)

    network = am.Network()
    network.add_output(
        "y", network.add_layer(double, [network.add_input("x", am.TensorInfo(count, np.float32))])
    )
    return am.Runtime(queue=queue).load(network, "GpuAcc")


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("count", [1, 1001, MIB + 3])
def test_a_network_uses_them_in_place(queue, count, debug, caplog):
    with doubling(queue, count) as loaded, Pool(shared_with=queue, debug=debug) as pool:
        for frame in range(6):
            with pool.planned():
                x = np.arange(count, dtype=np.float32) + frame
                assert (loaded.run({"x": x})["y"] == 2 * x).all()
                y = np.empty_like(x)
                loaded.run({"x": x * 3}, {"y": y})
                assert (y == 6 * x).all()
        assert (loaded.bytes_copied, caplog.messages) == (0, [])
    pool.check()


def test_unchanged_pyopencl_code_works(queue):
    from pyopencl.array import to_device

    with Pool(shared_with=queue) as pool:
        for count in 1, 5000, 4 * MIB:
            x = np.arange(count, dtype=np.float32)
            y = (to_device(queue, x) * 2).get()
            assert (y == 2 * x).all() and pool.active_bytes >= x.nbytes + y.nbytes


def test_random_programs(queue):
    run_programs(range(7), 40, shared_with=queue)


def test_an_absurd_request_is_refused_without_a_warning(queue, caplog):
    with pytest.raises(am.OutOfMemoryError), Pool(shared_with=queue):
        np.empty(1 << 55, np.uint8)
    assert caplog.messages == []


def test_only_a_queue_will_do(context):
    with pytest.raises(am.TraceError, match="CommandQueue"):
        Pool(shared_with=context)


FORK = """
import gc, multiprocessing, os, warnings
import numpy as np, pyopencl as cl, pyopencl.array
from armalloc.numpy import Pool

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside the driver's threads
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
pool = Pool(shared_with=queue)
pool.install()
small, large = np.full(9, 1.0), np.full(1 << 20, 1.0)
np.empty(1 << 22)  # which leaves idle memory

def use_and_drop():
    global small, large
    os.read(changed, 1)
    assert (small == 1).all() and (large == 1).all(), "the parent's writes show"
    small[:] = large[:] = 7
    assert np.ones(1 << 22).all() and np.ones(1 << 23).all()
    if (grandchild := os.fork()) == 0:
        os._exit(int(large.min() != 7))
    assert os.waitpid(grandchild, 0)[1] == 0
    del small, large
    gc.collect()
    pool.trim()
    pool.check()

changed, tell = os.pipe()
child = multiprocessing.get_context("fork").Process(target=use_and_drop)
child.start()
small[:] = large[:] = 2
os.write(tell, b"!")
child.join()
assert child.exitcode == 0
assert (small == 2).all() and (cl.array.to_device(queue, large).get() == 2).all()
"""


def test_a_forked_child_has_arrays_of_its_own(context):
    run_python(FORK)
