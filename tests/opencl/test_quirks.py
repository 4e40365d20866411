"""What real drivers get wrong, or do in their own way. `make drivers` runs these on each."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import blocked, new_manager
from tests.support import eventually, run_python, skip_where_threads_deadlock, user_event

cl = pytest.importorskip("pyopencl")
import pyopencl.array as cla  # noqa: E402

from armalloc.opencl import ClAllocator, Pool  # noqa: E402
from armalloc.opencl._driver import device, quirks  # noqa: E402
from armalloc.opencl._driver.fence import finish  # noqa: E402
from armalloc.opencl._driver.quirks import corrupts_sub_buffers, misreads_images_of_parts  # noqa: E402
from armalloc.opencl._dropin import core  # noqa: E402

PICTURE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
READ_WRITE = cl.mem_flags.READ_WRITE
ROWS = {"region": (256, 64), "src_pitches": (256,), "dst_pitches": (256,)}


def read(queue, buffer):
    found = np.empty_like(PICTURE)
    cl.enqueue_copy(queue, found, buffer)
    return found


def copy_rect(queue, source, target):
    cl.enqueue_copy(queue, target, source, src_origin=(0, 0), dst_origin=(0, 0), **ROWS)


def copy_through_image(queue, source, target):
    if not queue.device.image_support:
        pytest.skip("the device has no images")
    pixel = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
    image = cl.create_image(queue.context, cl.mem_flags.READ_WRITE, pixel, shape=PICTURE.shape)
    cl.enqueue_copy(queue, image, source, offset=0, origin=(0, 0), region=PICTURE.shape)
    cl.enqueue_copy(queue, target, image, offset=0, origin=(0, 0), region=PICTURE.shape)


def copy_with_unequal_pitches(queue, source, target):
    for half in (0, 128):
        for row in range(0, 64, 32):
            start = row * 256 + half
            cl.enqueue_copy(
                queue, target, source, src_origin=(start, 0), dst_origin=(start, 0),
                region=(128, 32), src_pitches=(256, 32 * 256), dst_pitches=(256, 64 * 256),
            )  # fmt: skip


def copy_through_the_host(queue, source, target):
    host = np.empty_like(PICTURE)
    where = {"buffer_origin": (0, 0), "host_origin": (0, 0), "region": (256, 64)}
    cl.enqueue_copy(queue, host, source, **where)
    cl.enqueue_copy(queue, target, host, **where)


COPIES = pytest.mark.parametrize(
    "copy", [copy_rect, copy_with_unequal_pitches, copy_through_the_host, copy_through_image]
)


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


@COPIES
@pytest.mark.parametrize("short", ["source", "target"])
def test_a_copy_may_not_leave_its_buffer(queue, copy, short):
    pool, size = Pool(queue), PICTURE.nbytes
    whole = pool(3 * size)
    cl.enqueue_fill_buffer(queue, whole, b"1", 0, whole.size)
    ends = {"source": pool(size), "target": pool(size), short: whole[size : 2 * size - 4]}
    with pytest.raises(cl.LogicError, match="INVALID_VALUE"):
        copy(queue, **ends)
    assert read(queue, whole[2 * size - 1024 * 4 :]).view(np.uint8)[15, -1] == ord("1")


@pytest.mark.parametrize("placement", ["pool", "host", "device"])
def test_an_image_over_a_buffer_shows_and_keeps_its_bytes(queue, placement):
    if not queue.device.image_support:
        pytest.skip("the device has no images")
    manager, pool = new_manager(), Pool(queue)
    group = am.MemoryGroup(manager)
    tensors = [group.tensor(PICTURE.shape, PICTURE.dtype) for _ in range(3)]
    manager.populate(ClAllocator(queue, "auto" if placement == "pool" else placement))
    pixel = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)

    def image_over(buffer):
        return cl.create_image(queue.context, READ_WRITE, pixel, (PICTURE.size,), buffer=buffer)

    with group:
        buffers = [pool(each.nbytes) if placement == "pool" else each.buffer for each in tensors]
        for scale, buffer in enumerate(buffers):
            cl.enqueue_copy(queue, buffer, scale * PICTURE)
        if misreads_images_of_parts(queue.device):
            with pytest.raises(cl.LogicError, match="INVALID_OPERATION"):
                image_over(buffers[1])
            return
        image = image_over(buffers.pop(1))
        cl.enqueue_copy(queue, pool(PICTURE.nbytes), -PICTURE)
        seen = np.empty_like(PICTURE)
        cl._cl._enqueue_read_image(queue, image, (0, 0, 0), (PICTURE.size, 1, 1), seen)
    assert (seen == PICTURE).all()
    assert pool.stats().waiting_bytes == (PICTURE.nbytes if placement == "pool" else 0)
    del image
    assert pool.stats().waiting_bytes == 0


@pytest.fixture
def image_over(queue):
    """Makes an image over a pooled buffer of 4,096 bytes."""
    if not queue.device.image_support or misreads_images_of_parts(queue.device):
        pytest.skip("the device has no images over sub-buffers")
    pixel = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
    return lambda block: cl.create_image(queue.context, READ_WRITE, pixel, (1024,), buffer=block)


def test_a_buffer_at_a_dead_image_s_address_is_not_taken_for_it(queue, image_over):
    pool = Pool(queue)
    for _ in range(20):
        block = pool(4096)
        image_over(block).release()
        for plain in [cl.Buffer(queue.context, READ_WRITE, 64) for _ in range(4)]:
            cl.Buffer.from_int_ptr(plain.int_ptr).release()
        handle = cl.Buffer.from_int_ptr(block.int_ptr)
        del block
        assert pool.stats().waiting_bytes == 4096
        del handle
        assert pool.stats().waiting_bytes == 0


def test_the_buffer_that_an_image_gives_keeps_the_block(queue, image_over):
    pool = Pool(queue)
    block = pool(4096)
    image = image_over(block)
    held = image.get_image_info(cl.image_info.BUFFER)
    is_substitute = held != block
    del block, image
    assert pool.stats().waiting_bytes == 4096
    if is_substitute:
        held = held.get_sub_region(0, 64)
        assert pool.stats().waiting_bytes == 4096
    del held
    assert pool.stats().waiting_bytes == 0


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


def test_a_migration_outlives_its_caller_s_list(context):
    """NVIDIA's driver reads the list only when the command's turn comes."""
    queue, loader = cl.CommandQueue(context), ctypes.CDLL(cl._cl.__file__)
    array = cla.to_device(queue, np.arange(64), Pool(queue))
    handles, no_flags = (ctypes.c_void_p * 1)(array.data.int_ptr), ctypes.c_uint64(0)
    with blocked(queue):
        handle = ctypes.c_void_p(queue.int_ptr)
        assert not loader.clEnqueueMigrateMemObjects(handle, 1, handles, no_flags, 0, None, None)
        handles[0] = 8
        event = cl.enqueue_migrate_mem_objects(queue, [array.data])
    event.wait()
    assert array.get().tolist() == list(range(64))


def test_a_migration_that_is_split_keeps_its_order(context):
    user_event(context)
    code = """
        import time, numpy as np, pyopencl as cl, pyopencl.array as cla, armalloc.opencl
        from armalloc.opencl._driver import quirks
        quirks.keeps_migration_lists = lambda platform: True
        context = cl.create_some_context(interactive=False)
        queue, gate = cl.CommandQueue(context), cl.UserEvent(context)
        pool = armalloc.opencl.Pool(queue)
        arrays = [cla.to_device(queue, np.full(8, number), pool) for number in range(3)]
        moved = cl.enqueue_migrate_mem_objects(queue, [x.data for x in arrays], wait_for=[gate])
        time.sleep(0.05)
        is_held = moved.command_execution_status > 0
        gate.set_status(0)
        moved.wait()
        print(is_held, *(x.get()[0] for x in arrays))
    """
    assert run_python(code) == "True 0 1 2\n"


def test_array_code_does_not_grow_the_pool(queue, monkeypatch):
    monkeypatch.setattr(core, "SHORT_WAIT_SECONDS", 60)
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


def test_a_network_keeps_to_the_callers_thread_where_threads_deadlock(queue, monkeypatch):
    monkeypatch.setattr("armalloc.runtime._backends.opencl.runs_commands_at_once", lambda _: True)
    threads = set()

    def scale(queue, x, factor, out):
        threads.add(threading.current_thread())
        time.sleep(0.001)  # for another thread to take a tile
        out[:] = x * (1 / factor)

    net, ones = am.Network(), np.ones(1 << 16, np.float32)
    x = net.add_input("x", am.TensorInfo(ones.shape, ones.dtype))
    factor = net.add_parameter("factor")
    for _ in range(2):
        x = net.add_layer(scale, [x, factor], halo=0)
    net.add_output("y", x)
    with am.Runtime(queue=queue).load(net, "GpuAcc", 3, memory_limit="200KiB") as loaded:
        assert "tiles" in repr(loaded)
        results = loaded.map({"x": ones, "factor": factor} for factor in (1, 2, 4))
        assert [set(result["y"]) for result in results] == [{1}, {1 / 4}, {1 / 16}]
        assert isinstance(loaded.submit({"x": ones, "factor": 0}).exception(), am.LayerError)
    assert threads == {threading.current_thread()}


def test_no_command_overtakes_a_blocking_one_where_queues_race(context, monkeypatch):
    monkeypatch.setattr(quirks, "races_across_queues", lambda _: True)
    context = cl.Context(context.devices)  # since a context remembers its quirks
    home, first, second = (cl.CommandQueue(context) for _ in range(3))
    pool, gate = Pool(home), user_event(context)
    pool(8192).release()
    blocks = pool(1024), pool(1024)
    cl.enqueue_fill_buffer(home, blocks[0], b"0", 0, 1024).wait()
    references = first.reference_count
    with ThreadPoolExecutor() as thread:
        thread.submit(cl.enqueue_copy, first, blocks[0], bytes(1024), wait_for=[gate])
        eventually(lambda: first.reference_count > references)  # the call has begun
        time.sleep(0.1)
        threading.Timer(0.5, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
        cl.enqueue_copy(second, blocks[1], bytes(1024))
        assert gate.command_execution_status == cl.command_execution_status.COMPLETE


def test_launches_on_two_regions_run_in_one_order_where_queues_race(context, queue, monkeypatch):
    """Threads name the regions in opposite orders, and call the driver without the GIL."""
    skip_where_threads_deadlock(queue)
    monkeypatch.setattr(quirks, "races_across_queues", lambda _: True)
    context = cl.Context(context.devices)
    home = cl.CommandQueue(context)
    source = """__kernel void count(volatile __global float *a, volatile __global float *b) {
        float x = a[0], y = b[0];
        for (int i = 0; i < 20000; i++) a[1] += i;
        a[0] = x + 1, b[0] = y + 1;
    }"""
    program = cl.Program(context, source).build()
    blocks = [Pool(home)(PICTURE.nbytes) for _ in range(2)]
    kernels = [cl.Kernel(program, "count") for _ in range(4)]
    for index, kernel in enumerate(kernels):
        kernel.set_args(blocks[index % 2], blocks[1 - index % 2])
    for block in blocks:
        cl.enqueue_copy(home, block, PICTURE)
    enqueue, meeting = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel, threading.Barrier(4)

    def launch(kernel):
        own, one = cl.CommandQueue(context), ctypes.byref(ctypes.c_size_t(1))
        handles = ctypes.c_void_p(own.int_ptr), ctypes.c_void_p(kernel.int_ptr)
        meeting.wait(20)
        for _ in range(100):
            assert not enqueue(*handles, 1, None, one, None, 0, None, None)
        finish(own)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(launch, kernels))
    assert [read(home, block)[0, 0] for block in blocks] == [400, 400]


def test_commands_on_one_queue_are_not_flushed_where_queues_race(context, monkeypatch):
    monkeypatch.setattr(quirks, "races_across_queues", lambda _: True)
    context = cl.Context(context.devices)
    queue = cl.CommandQueue(context)

    def stays_queued(buffer):
        first, _ = (cl.enqueue_fill_buffer(queue, buffer, b"0", 0, 1024) for _ in range(2))
        time.sleep(0.05)
        status = first.command_execution_status
        queue.finish()
        return status == cl.command_execution_status.QUEUED

    if not stays_queued(cl.Buffer(context, READ_WRITE, 1024)):
        pytest.skip("this driver starts commands without a flush")
    assert stays_queued(Pool(queue)(1024))


def test_a_driver_that_corrupts_sub_buffers_is_refused(context, monkeypatch):
    def pocl(release, version):
        platform = SimpleNamespace(version=f"OpenCL 3.0 PoCL {release}  Linux, Release, REMOTE")
        return SimpleNamespace(platform=platform, version=f"OpenCL 3.0 PoCL HSTR: {version}")

    assert corrupts_sub_buffers(pocl("6.0", "cpu-x86_64 HSTR: pocl-remote: cpu"))
    assert not corrupts_sub_buffers(pocl("7.1", "cpu-x86_64 HSTR: pocl-remote: cpu"))
    assert not corrupts_sub_buffers(pocl("6.0", "cpu-x86_64"))
    monkeypatch.setattr(device, "corrupts_sub_buffers", lambda _: True)
    fresh = cl.Context(context.devices[:1])
    for make in (Pool, ClAllocator):
        with pytest.raises(am.StateError, match="upgrade PoCL"):
            make(cl.CommandQueue(fresh))
