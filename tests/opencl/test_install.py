"""`install()` is for good, and so is watching a driver, so each test has a process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest

from armalloc.opencl._driver.observer import uses_host_memory
from armalloc.opencl._driver.quirks import _pocl_version, tracks_overlaps
from tests.support import SANITIZED, run_python

pytestmark = pytest.mark.usefixtures("context")
MIB = 1 << 20
PRELUDE = """
import ctypes, mmap, time
import numpy as np
import pyopencl as cl, pyopencl.array as cla
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
"""


def test_arrays_are_pooled_on_any_queue_and_context():
    source = """
        import armalloc.opencl, pyopencl.tools
        from armalloc.opencl._install import installed_pools
        armalloc.opencl.install(), armalloc.opencl.install()

        host = np.arange(1000, dtype=np.float32)
        a = cla.to_device(queue, host)
        other = cl.CommandQueue(context)
        b = a.with_queue(other) + cla.zeros(other, 1000, np.float32)
        no_queue = cla.Array(context, 1000, np.float32)
        (pool,) = installed_pools()
        assert (pool.active_bytes, a.allocator) == (12_000, None)
        assert (b.get() == host).all()

        named = cla.empty(queue, 9, "u1", allocator=cl.tools.ImmediateAllocator(queue))
        given = cla.Array(queue, 9, "u1", data=named.data)
        assert named.allocator and given.data is named.data
        assert cla.empty(queue, 0, "u1").data is None
        assert pool.active_bytes == 12_000

        def outcome(make):  # NVIDIA's driver refuses nothing before its first use
            try:
                make(1 << 50)
            except cl.Error as error:
                return error.code

        plain = outcome(lambda size: cl.Buffer(context, cl.mem_flags.READ_WRITE, size))
        print(outcome(lambda size: cla.empty(queue, size, "u1")) == plain)

        for _ in range(6):
            another = cl.Context(context.devices)
            assert cla.to_device(cl.CommandQueue(another), host).get()[7] == 7
        assert len(installed_pools()) == 4 and pool in installed_pools()
    """
    assert run_python(PRELUDE + textwrap.dedent(source)) == "True\n"


def test_run_reports_arrays_buffers_and_images_of_python_and_of_c(tmp_path):
    source = f"""
        cl.Buffer(context, cl.mem_flags.READ_WRITE, {20 * MIB})
        array = cla.empty(queue, {16 * MIB}, "u1")
        raw = cl.Buffer(context, cl.mem_flags.READ_WRITE, {8 * MIB}); part = raw[:{MIB}]
        form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNORM_INT8)
        image = cl.create_image(context, cl.mem_flags.READ_WRITE, form, (1024, 1024))
        create, word = ctypes.CDLL(cl._cl.__file__).clCreateBuffer, ctypes.c_void_p
        create(word(context.int_ptr), word(1), word({2 * MIB}), None, None)
        assert type(array.data).__name__ == "PooledBuffer"
        del array
    """
    (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(source))
    command = [sys.executable, "-m", "armalloc", "run", "--json=r.json", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "live at the device's peak:" in done.stderr, done.stderr
    device = json.loads((tmp_path / "r.json").read_text())["device"]
    lines = [(line["source"][:5], line["bytes"] // MIB) for line in device["lines"]]
    assert lines == [("array", 16), ("raw =", 8), ("image", 4), ("creat", 2)]
    assert (device["allocations"], device["live_bytes"] // MIB) == (5, 14)


@pytest.mark.parametrize("before", [PRELUDE, ""], ids=["an earlier context", "a later import"])
def test_profile_sees_the_device(before):
    inside = "" if before else PRELUDE
    source = f"""{before}
import armalloc
with armalloc.profile() as report:
    exec({inside!r})
    array = cla.empty(queue, {MIB}, "u1")
print(report.device_peak_bytes, type(array.data).__name__)
"""
    assert run_python(source) == f"{MIB} Buffer\n"


@pytest.mark.parametrize(
    ("other", "is_trimmed"),
    [
        (f"cl.Buffer(context, cl.mem_flags.READ_WRITE, {32 * MIB})", True),
        ("cl.create_image(context, cl.mem_flags.READ_WRITE, form, (2048, 1024))", True),
        (f"cla.empty(elsewhere, {32 * MIB}, 'u1')", True),
        (f"np.empty({32 * MIB}, 'u1')", "where the memory is the host's"),
        (f"cl.Buffer(context, cl.mem_flags.READ_WRITE, {2 * MIB})", False),
    ],
    ids=["buffer", "image", "context", "numpy", "small"],
)
def test_idle_memory_makes_way_for_what_would_raise_the_peak(other, is_trimmed, context):
    source = f"""
        import armalloc.opencl
        from armalloc.opencl._install import installed_pools
        armalloc.opencl.install()
        form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
        elsewhere = cl.CommandQueue(second := cl.Context(context.devices))
        def held_beside_other():
            cla.empty(queue, {32 * MIB}, "u1")
            other = {other}
            return installed_pools()[0].managed_bytes >> 20
        print(held_beside_other())
        both = cla.empty(queue, {32 * MIB}, "u1"), {other}  # a peak with room for both
        del both
        time.sleep(0.25)  # NVIDIA's driver frees a buffer later, on a thread of its own
        print(held_beside_other())
    """
    if is_trimmed not in (True, False):
        is_trimmed = uses_host_memory(context.devices[0])
    assert run_python(PRELUDE + textwrap.dedent(source)) == (
        "0\n32\n" if is_trimmed else "32\n32\n"
    )


def test_a_trim_inside_numpys_allocator_runs_no_python(context):
    """Else `np.array(samples)` would fail if another thread appended to the list meanwhile."""
    if not uses_host_memory(context.devices[0]) or tracks_overlaps(context):
        pytest.skip("NumPy's arrays trim no pool here, or its regions need a finalizer")
    source = f"""
        import sys, armalloc.opencl
        from armalloc.opencl._install import installed_pools
        armalloc.opencl.install()
        cla.zeros(queue, {32 * MIB}, "u1").finish()
        called = []
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        np.empty({64 * MIB}, "u1")
        sys.setprofile(None)
        print(called, installed_pools()[0].managed_bytes)
    """
    assert run_python(PRELUDE + textwrap.dedent(source)) == "[] 0\n"


@pytest.mark.skipif(SANITIZED, reason="the sanitizer replaces the C library's malloc")
def test_an_array_reuses_the_memory_that_its_trim_gives_to_the_c_library(context):
    if not 0 < (_pocl_version(context.devices[0]) or 0) < 7:
        pytest.skip("other drivers take their memory in other ways, or free it on a thread")
    source = f"""
        import armalloc.opencl
        armalloc.opencl.install()
        cl.enqueue_fill_buffer(queue, cla.empty(queue, {24 * MIB}, "u1").data, b"1", 0, {24 * MIB})
        queue.finish()
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        before = resident()
        array = np.ones({23 * MIB}, "u1")
        print(resident() - before < {12 * MIB})
    """
    keeps_all = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    assert run_python(PRELUDE + textwrap.dedent(source), env=keeps_all) == "True\n"


def test_a_forked_child_trims_no_pool():
    source = f"""
        import os, warnings, armalloc.opencl
        from armalloc.opencl._install import installed_pools
        warnings.filterwarnings("ignore", ".* is multi-threaded")  # the driver has threads
        armalloc.opencl.install()
        cla.empty(queue, {32 * MIB}, "u1")
        if not os.fork():
            np.empty({64 * MIB}, "u1")
            os._exit(installed_pools()[0].managed_bytes == 0)
        print(os.wait()[1])
    """
    assert run_python(PRELUDE + textwrap.dedent(source)) == "0\n"


def test_ctrl_c_during_a_trim_is_not_lost():
    source = f"""
        import signal, time, unittest.mock, armalloc.opencl
        from armalloc._recorder.trimming import set_device_pools
        armalloc.opencl.install()
        cla.empty(queue, 1, "u1")
        pool = unittest.mock.Mock()
        pool._core.count = lambda keep_gil: signal.raise_signal(signal.SIGINT)
        set_device_pools((pool,), False)
        try:
            cl.Buffer(context, cl.mem_flags.READ_WRITE, {64 * MIB})
            time.sleep(0)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(PRELUDE + textwrap.dedent(source)) == "interrupted\n"


def test_under_run_numpys_idle_memory_makes_way_for_a_device_that_shares_it():
    source = f"""
        cl.enqueue_fill_buffer(queue, cla.empty(queue, 4, "u1").data, np.uint32(1), 0, 4).wait()
        np.ones({64 * MIB}, "u1")
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        before = resident()
        array = cla.empty(queue, {64 * MIB}, "u1")
        cl.enqueue_fill_buffer(queue, array.data, np.uint32(1), 0, array.nbytes).wait()
        print(resident() - before < {32 * MIB})
    """
    command = [sys.executable, "-m", "armalloc", "run", "-c", PRELUDE + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
