"""What real drivers get wrong, or do in their own way. `make drivers` runs these on each."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import new_manager
from tests.support import run_python, user_event

cl = pytest.importorskip("pyopencl")
from armalloc.opencl import ClAllocator, Pool  # noqa: E402
from armalloc.opencl._driver.fence import finish  # noqa: E402
from armalloc.opencl._driver.quirks import crashes_in_rect_copies  # noqa: E402
from armalloc.opencl._driver.rect_copies import misplaces_rect_copies  # noqa: E402
from armalloc.opencl._dropin import core, probe  # noqa: E402

PICTURE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
ROWS = {"region": (256, 64), "src_pitches": (256,), "dst_pitches": (256,)}


def read(queue, buffer):
    found = np.empty_like(PICTURE)
    cl.enqueue_copy(queue, found, buffer)
    return found


def copy_rect(queue, source, target):
    if misplaces_rect_copies(queue.device):
        pytest.skip("this driver copies a rectangle to the wrong part of a sub-buffer, by itself")
    cl.enqueue_copy(queue, target, source, src_origin=(0, 0), dst_origin=(0, 0), **ROWS)


def copy_through_image(queue, source, target):
    if not queue.device.image_support:
        pytest.skip("the device has no images")
    if not reads_images_from_sub_buffers(queue):
        pytest.skip("this driver fills an image from the wrong part of a sub-buffer, by itself")
    through_image(queue, source, target)


def reads_images_from_sub_buffers(queue):
    if crashes_in_rect_copies(queue.context):
        return True  # it cannot be tried, and armalloc makes none there
    whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 3 * PICTURE.nbytes)
    cl.enqueue_copy(queue, whole, np.stack([-PICTURE, PICTURE, -PICTURE]))
    through_image(queue, whole[PICTURE.nbytes : 2 * PICTURE.nbytes], whole)
    return (read(queue, whole) == PICTURE).all()


def through_image(queue, source, target):
    pixel = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
    image = cl.create_image(queue.context, cl.mem_flags.READ_WRITE, pixel, shape=PICTURE.shape)
    cl.enqueue_copy(queue, image, source, offset=0, origin=(0, 0), region=PICTURE.shape)
    cl.enqueue_copy(queue, target, image, offset=0, origin=(0, 0), region=PICTURE.shape)


COPIES = pytest.mark.parametrize("copy", [copy_rect, copy_through_image])


def assert_copies(queue, copy, source, target, bystander):
    cl.enqueue_copy(queue, source, PICTURE)
    cl.enqueue_copy(queue, bystander, -PICTURE)
    copy(queue, source, target)
    assert (read(queue, target) == PICTURE).all() and (read(queue, bystander) == -PICTURE).all()


@COPIES
@pytest.mark.parametrize("parts", [False, True])
def test_copies_of_pooled_buffers(queue, copy, parts):
    pool, size = Pool(queue), PICTURE.nbytes
    buffers = [pool(2 * size)[size:] if parts else pool(size) for _ in range(3)]
    assert_copies(queue, copy, *buffers)


@COPIES
@pytest.mark.parametrize("placement", ["host", "device"])
def test_copies_of_planned_tensors(queue, copy, placement):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    tensors = [group.tensor(PICTURE.shape, PICTURE.dtype) for _ in range(3)]
    manager.populate(ClAllocator(queue, placement))
    with group:
        assert_copies(queue, copy, *(tensor.buffer for tensor in tensors))
        with tensors[1].mapped() as array:
            assert (array == PICTURE).all()


@COPIES
def test_copies_of_a_network_s_tensors(queue, copy):
    net = am.Network()
    value = net.add_input("x", info := am.TensorInfo(PICTURE.shape, PICTURE.dtype))
    for _ in range(4):
        value = net.add_layer(lambda queue, x, y: copy(queue, x.data, y.data), [value], info)
    net.add_output("y", value)
    with am.Runtime(queue=queue).load(net, "GpuAcc") as loaded:
        assert (loaded.run({"x": PICTURE})["y"] == PICTURE).all()


def test_a_pooled_buffer_is_imported_at_its_own_place(queue):
    pool = Pool(queue)
    buffers = [pool(2 * PICTURE.nbytes) for _ in range(2)]
    for memory in (*buffers, buffers[1][PICTURE.nbytes :]):
        cl.enqueue_fill_buffer(queue, memory, np.float32(0), 0, memory.size)
        tensor = am.Tensor(PICTURE.shape, PICTURE.dtype, allocator=ClAllocator(queue))
        tensor.import_memory(memory)
        cl.enqueue_copy(queue, tensor.buffer, PICTURE)
        tensor.free()
        assert (read(queue, memory) == PICTURE).all()


def test_a_misaligned_part_is_refused_as_the_driver_would(queue):
    whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 64)
    try:
        whole.get_sub_region(1, 8)
    except cl.Error as error:
        with pytest.raises(type(error), match="MISALIGNED"):
            Pool(queue)(64).get_sub_region(1, 8)
    else:
        assert Pool(queue)(64).get_sub_region(1, 8).size == 8


@pytest.mark.parametrize("hides_maps", [False, True], ids=["as probed", "as on Rusticl"])
def test_array_code_does_not_grow_the_pool(queue, hides_maps, monkeypatch):
    import pyopencl.array as cla

    if hides_maps:
        lending = probe.lending_on(queue.device)._replace(counts_commands=True, counts_maps=False)
        monkeypatch.setattr(core, "lending_on", lambda device: lending)
    monkeypatch.setattr(core, "PATIENCE_SECONDS", 60)
    pool = Pool(queue)
    x = cla.zeros(queue, 1 << 18, np.float32, allocator=pool)
    for _ in range(100):
        x = x * 0.5 + 1
    assert np.allclose(x.get(), 2)
    assert pool.stats().peak_managed_bytes <= 8 * x.nbytes


@pytest.mark.parametrize("waiter", ["the program", "armalloc"])
def test_finish_still_waits_after_a_flush(context, waiter):
    """Rusticl 22's does not, and a pool flushes its queues when a block is freed."""
    queue, gate = cl.CommandQueue(context), user_event(context)
    pool = Pool(queue, [cl.CommandQueue(context)])
    write = cl.enqueue_fill_buffer(queue, pool(64), b"1", 0, 64, wait_for=[gate])
    threading.Timer(0.1, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    if waiter == "the program":
        queue.finish()
    else:
        queue.flush()
        with ThreadPoolExecutor() as thread:
            thread.submit(finish, queue).result()
    assert write.command_execution_status == cl.command_execution_status.COMPLETE


def test_a_pool_on_pocl_s_single_threaded_device(queue):
    if queue.device.platform.name != "Portable Computing Language":
        pytest.skip("only PoCL has that device")
    source = """
        import numpy as np, pyopencl as cl, pyopencl.array as cla, armalloc.opencl

        context = cl.create_some_context(interactive=False)
        queue = cl.CommandQueue(context)
        x = cla.to_device(queue, np.ones(8), allocator=armalloc.opencl.Pool(queue))
        print(x.get().sum())
    """
    assert run_python(source, env={"POCL_DEVICES": "basic"}, timeout=60) == "8.0\n"


def test_pools_warn_once_where_rectangles_go_astray(queue):
    said = run_python("""
        import logging, sys
        import pyopencl as cl
        from armalloc.opencl import Pool
        logging.basicConfig(stream=sys.stdout)
        context = cl.create_some_context(interactive=False)
        pools = [Pool(cl.CommandQueue(context)) for _ in range(2)]
    """)
    assert said.count("rectangular copies") == misplaces_rect_copies(queue.device)
