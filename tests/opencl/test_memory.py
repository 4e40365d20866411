"""What is particular to OpenCL: queues, kernels that still run, and sharing."""

import contextlib
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import address, blocked, new_manager, populated, read, write
from tests.support import eventually, run_python


@pytest.fixture
def cl(queue):
    import pyopencl

    return pyopencl


@pytest.fixture(params=["host", "device"])
def allocator(request, queue):
    from armalloc.opencl import ClAllocator

    return ClAllocator(queue, request.param)


@pytest.fixture(scope="module")
def add(context):
    import pyopencl as cl

    source = "__kernel void add(__global uchar *a, uchar n) { a[get_global_id(0)] += n; }"
    kernel = cl.Kernel(cl.Program(context, source).build(), "add")
    return lambda queue, buffer, n: kernel(queue, (buffer.size,), None, buffer, np.uint8(n))


def test_kernels_and_the_host_see_each_others_writes(allocator, queue, add):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    a, b = group.tensor(1000, np.uint8), group.tensor(3000, np.uint8)
    manager.populate(allocator)
    for value in range(3):
        with group:
            write(a, value)
            write(b, 100)
            add(queue, a.buffer, 10)
            assert (read(a) == value + 10).all() and (b.cl_array.get() == 100).all()
            assert a.buffer is a.buffer and a.cl_array is a.cl_array
            with pytest.raises(am.StateError, match="mapped"):
                _ = a.array


def test_zero_copy_is_what_the_driver_really_does(allocator, queue, add):
    from armalloc.opencl._memory import mechanisms

    region = allocator.make_region(1 << 16)
    view = region.map(queue)
    view[:] = 1
    region.unmap(queue)
    add(queue, region.buffer, 1)
    queue.finish()
    assert region.zero_copy == allocator.zero_copy
    mechanism = region.zero_copy and mechanisms.for_regions(allocator._device)
    if not mechanism or mechanism.terms(allocator._device).coherent:
        assert region.zero_copy == (view == 2).all()
    assert address(region.map(queue)) == address(view) and (view == 2).all()


def test_a_new_queue_waits_for_the_pools_last(allocator, cl, context, add):
    _, group, tensor = populated(allocator)
    first, second = cl.CommandQueue(context), cl.CommandQueue(context)
    early, late = group.clone(first), group.clone(second)
    with early:
        write(early[tensor], 0)
        add(first, early[tensor].buffer, 0).wait()  # compiled now, so that it would run at once
    with blocked(first):
        with early:
            add(first, early[tensor].buffer, 1)
        with late:
            assert late[tensor].cl_array.queue == second
            overwritten = cl.enqueue_fill_buffer(second, late[tensor].buffer, np.uint8(7), 0, 256)
            second.flush()
            time.sleep(0.1)
            assert overwritten.command_execution_status > 0
    with late:
        assert (read(late[tensor]) == 7).all()


def test_a_queue_may_have_ended_its_with_block(cl, context, recwarn):
    from armalloc.opencl import ClAllocator

    with cl.CommandQueue(context) as brief:
        _, group, tensor = populated(ClAllocator(brief))
    with group:
        write(tensor, 1)
    with group.clone(cl.CommandQueue(context)):
        assert not recwarn.list


def test_queues_that_cannot_keep_order_are_refused(allocator, cl, context):
    manager, group, _ = populated(allocator)
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    foreign = cl.Context(context.devices)
    for queue, error, reason in (
        (cl.CommandQueue(context, properties=unordered), am.StateError, "out-of-order"),
        (cl.CommandQueue(foreign), am.StateError, "context"),
        ("queue", am.TraceError, "CommandQueue"),
    ):
        with pytest.raises(error, match=reason):
            group.clone(queue).acquire()
    with group:
        assert manager.pool_bytes == 256


def test_host_memory_outlives_a_kernel_that_has_not_run(cl, context, add):
    from armalloc.opencl import ClCustomAllocatorWrapper

    class Mine(am.ICustomAllocator):
        host, live = am.HostAllocator(), 0

        def allocate(self, size, alignment):
            self.live += 1
            return self.host.allocate(size, alignment)

        def free(self, handle):
            self.host.free(handle)
            self.live -= 1

    mine, queue = Mine(), cl.CommandQueue(context)
    manager = new_manager()
    group = am.MemoryGroup(manager)
    tensors = [group.tensor(1 << 20, np.uint8) for _ in range(2)]
    manager.populate(ClCustomAllocatorWrapper(mine, queue))
    with blocked(queue):
        with group:
            add(queue, tensors[1].buffer, 1)
        manager.clear()
        del manager, group, tensors
        gc.collect()
        time.sleep(0.05)
        assert mine.live == 1
    add(queue, cl.Buffer(context, cl.mem_flags.READ_WRITE, 1), 0)  # a kernel may hold its arguments
    queue.finish()
    assert eventually(lambda: mine.live == 0)


def test_a_buffer_outlives_its_pool_and_cannot_be_released(allocator, cl, queue):
    manager, group, tensor = populated(allocator)
    with group:
        write(tensor, 3)
        buffer = tensor.buffer
    with pytest.raises(am.StateError, match="belongs to a region"):
        buffer.release()
    manager.clear()
    copy = np.empty(256, np.uint8)
    cl.enqueue_copy(queue, copy, buffer)
    assert (copy == 3).all()


def test_an_allocator_may_pass_opencl_regions_on(allocator, queue, add):
    class Passing(am.IAllocator):
        def make_region(self, size, alignment=0):
            return allocator.make_region(size, alignment)

    manager = new_manager()
    group = am.MemoryGroup(manager)
    tensors = [group.tensor(10, np.uint8) for _ in range(4)]
    manager.populate(Passing())
    with group:
        for tensor in tensors:
            write(tensor, 1)
            add(queue, tensor.buffer, 1)
        assert all((read(tensor) == 2).all() for tensor in tensors)


def test_a_subclass_may_make_its_own_buffers(cl, queue):
    from armalloc.opencl import ClAllocator

    class Own(ClAllocator):
        def allocate(self, size, alignment=0):
            buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
            live[buffer.int_ptr] = buffer
            return buffer.int_ptr

        def free(self, handle):
            del live[handle]

    live = {}
    manager, group, tensor = populated(Own(queue))
    with group:
        write(tensor, 6)
        assert len(live) == 1 and (read(tensor) == 6).all()
    manager.clear()
    assert not live


def test_buffers_and_arrays_are_imported(allocator, cl, queue):
    import pyopencl.array as cla

    tensor = am.Tensor((24, 16, 4), np.float32, allocator=allocator)
    with pytest.raises(am.MemoryImportError, match="4,608"):
        tensor.import_memory(cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4608))
    whole = cla.zeros(queue, 4096, np.float32)
    for unfit, reason in ((whole[1:], "misaligned"), (whole[::2], "strided")):
        with pytest.raises(am.MemoryImportError, match=reason):
            tensor.import_memory(unfit)
    tensor.import_memory(whole[1024:])
    write(tensor, 1)
    tensor.free()
    assert list(np.flatnonzero(whole.get())) == list(range(1024, 1024 + 1536))


def test_host_memory_is_imported_only_where_it_is_shared(allocator, queue, add):
    from armalloc.opencl._memory import mechanisms

    tensor = am.Tensor(8192, np.uint8, allocator=allocator)
    memory = am.HostAllocator().make_region(8192, 1 << 16).map()
    memory[:] = 1
    if not mechanisms.for_imports(allocator._device):
        with pytest.raises(am.MemoryImportError, match="would copy"):
            tensor.import_memory(memory)
        return
    tensor.import_memory(memory)
    add(queue, tensor.buffer, 1)
    tensor.free()
    assert (memory == 2).all()


def test_waiting_for_the_queue_hears_ctrl_c(allocator, cl, context):
    queue = cl.CommandQueue(context)
    region = allocator.make_region(4096)
    with blocked(queue):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            region.map(queue)
    queue.finish()
    assert region.map(queue).size == 4096


def test_bad_arguments(allocator, cl, queue):
    from armalloc.opencl import ClAllocator

    for arguments in ((queue, "gpu"), (queue.context,)):
        with pytest.raises(am.TraceError):
            ClAllocator(*arguments)
    with pytest.raises(am.OutOfMemoryError, match="largest region"):
        allocator.make_region(allocator.max_region_size + 1)
    foreign = cl.Context(queue.context.devices)
    with pytest.raises(am.StateError, match="no queue"):
        allocator.make_region(8).map(cl.CommandQueue(foreign))
    with pytest.raises(am.StateError, match="ClAllocator"):
        _ = am.HostAllocator().make_region(8).buffer


def test_a_full_device_raises_from_populate_and_recovers(cl, queue):
    from armalloc.opencl import ClAllocator

    if queue.device.host_unified_memory or "llvmpipe" in queue.device.name:  # Zink denies it
        pytest.skip("this device's memory is the host's, which overcommits")
    allocator = ClAllocator(queue, "device")
    size = allocator.max_region_size // 2
    with pytest.raises(am.OutOfMemoryError):
        populated(allocator, num_pools=queue.device.global_mem_size // size + 2, size=size)
    _, group, tensor = populated(allocator, size=size)
    with group:
        last = np.zeros(1, np.uint8)
        cl.enqueue_copy(queue, tensor.buffer, last + 1, dst_offset=size - 1)
        cl.enqueue_copy(queue, last, tensor.buffer, src_offset=size - 1)
        assert last == 1


@pytest.mark.parametrize("placement", ["host", "device"])
def test_exit_with_live_pools_maps_and_running_kernels(queue, placement):
    output = run_python(f"""
        import pyopencl as cl
        from armalloc.opencl import ClAllocator
        from tests.planned.helpers import populated

        context = cl.create_some_context(interactive=False)
        queue = cl.CommandQueue(context)
        allocator = ClAllocator(queue, {placement!r})
        view = allocator.make_region(4096).map()
        region = allocator.make_region(4096)
        region.map()
        manager, group, tensor = populated(allocator, size=16 << 20)
        source = "__kernel void add(__global uchar *a) {{ a[get_global_id(0)] += 1; }}"
        add = cl.Kernel(cl.Program(queue.context, source).build(), "add")
        group.acquire()
        add(queue, tensor.shape, None, tensor.buffer).wait()
        for _ in range(100):
            add(queue, tensor.shape, None, tensor.buffer)
        queue.flush()
        print("leaving")
    """)
    assert output == "leaving\n"


@pytest.mark.parametrize("pending", [False, True])
def test_overlapping_buffers_may_be_dropped_in_any_order(allocator, cl, context, pending):
    """NVIDIA's driver crashes here unless they are destroyed youngest first."""
    rng, queue = np.random.default_rng(1), cl.CommandQueue(context)
    for _ in range(30):
        lower = rng.integers(0, 12, 30)
        trace = am.Trace(lower, lower + rng.integers(1, 4, 30), rng.integers(1, 9000, 30))
        manager = new_manager()
        group = am.MemoryGroup.from_trace(manager, trace, queue)
        manager.populate(allocator)
        with group:
            buffers = [tensor.buffer for tensor in group.tensors]
            write(group.tensors[0], 0)
        with blocked(queue) if pending else contextlib.nullcontext():
            for index in rng.integers(0, 30, 80):
                cl.enqueue_fill_buffer(queue, buffers[index], np.uint8(1), 0, 1)
            last = np.zeros(1, np.uint8)
            copied = cl.enqueue_copy(queue, last, buffers[index], is_blocking=False)
            manager.clear()
            while buffers:
                buffers.pop(rng.integers(len(buffers)))
        copied.wait()
        assert last == 1


def test_chained_sub_buffers_wait_for_their_queue_and_go_youngest_first(cl, context):
    from armalloc.memory._host_bytes import Lease
    from armalloc.opencl._driver.deferred_release import DeferredRelease
    from armalloc.opencl._driver.sub_buffers import ChainedFactory

    factory = ChainedFactory(cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096))
    parts, destroyed = [factory.window(0, size) for size in (1, 2, 3, 4)], []
    for size in (1, 2, 3, 4):
        DeferredRelease(parts[size - 1], Lease(destroyed.append, size))
    third, queue = parts[2], cl.CommandQueue(context)
    factory.tracker.add(queue)
    with blocked(queue):
        del factory, parts
        time.sleep(0.05)
        assert destroyed == []
    assert eventually(lambda: destroyed == [4])
    time.sleep(0.05)
    assert destroyed == [4]
    del third
    assert eventually(lambda: len(destroyed) == 4)


def test_threads_that_come_at_once_get_one_private_queue(context, monkeypatch):
    """With two, a thread could enqueue on one and wait for the other."""
    from armalloc.opencl._driver import device as module

    device, make, seen = module.Device(context, context.devices[0]), module.new_private_queue, []

    def let_another_thread_in(*arguments):
        monkeypatch.setattr(module, "new_private_queue", make)
        seen.append(device.queue)
        return make(*arguments)

    monkeypatch.setattr(module, "new_private_queue", let_another_thread_in)
    assert device.queue is seen[0]


def test_a_custom_block_may_wait_behind_another_thread_s_set_up(context):
    """NVIDIA's driver runs a command that has to wait on its own thread, after the call's end."""
    from armalloc.opencl import ClCustomAllocatorWrapper
    from armalloc.opencl._driver.device import Device, new_queue

    class Mine(am.ICustomAllocator):
        host = am.HostAllocator()
        allocate, free = host.allocate, host.free

    queue = new_queue(context)
    allocator = ClCustomAllocatorWrapper(Mine(), queue)
    allocator.make_region(4096)  # so that the probes have run
    with ThreadPoolExecutor(1) as thread:
        with blocked(Device.of(queue).queue):
            region = thread.submit(allocator.make_region, 4096)
            time.sleep(0.05)
        assert region.result().size == 4096


def test_a_full_device_is_tried_again_after_a_collection(queue, monkeypatch):
    from armalloc.opencl import ClAllocator

    class Cycle:
        def __del__(self):
            garbage.clear()

    def new_buffer(size):
        if garbage:
            raise am.OutOfMemoryError("full")
        return real(size)

    allocator, garbage, cycle = ClAllocator(queue, "device"), [True], Cycle()
    real, cycle.itself = allocator._device.new_buffer, cycle
    monkeypatch.setattr(allocator._device, "new_buffer", new_buffer)
    with pytest.raises(am.OutOfMemoryError, match="full"):
        allocator.make_region(64)
    del cycle
    assert allocator.make_region(64).size == 64
