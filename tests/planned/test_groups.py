"""Groups and lifetime managers: Compute Library's behaviour, without its traps."""

import gc
import warnings
import weakref

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import Counting, address, new_manager, populated, read, write


def record_upstreams_case(manager):
    group = am.MemoryGroup(manager)
    a, b, c = (am.Tensor(n, np.uint8, align) for n, align in ((12, 8), (128, 16), (32, 0)))
    group.manage(a)
    group.manage(b)
    a.allocate()
    group.manage(c)
    b.allocate()
    c.allocate()
    return group, a, b, c


def test_blobs_are_shared_by_tensors_that_never_meet():
    manager = new_manager(am.BlobLifetimeManager)
    group, a, b, c = record_upstreams_case(manager)
    pool = manager.lifetime_manager.create_pool(am.HostAllocator())
    assert [region.size for region in pool.regions] == [128, 32]
    manager.pool_manager.register_pool(pool)
    with group:
        assert address(a.array) == address(c.array) != address(b.array)
    assert len(group.tensors) == 3
    assert manager.lifetime_manager.release_group(group)
    assert group.tensors == []


def test_offsets_take_no_more_than_the_live_bytes():
    manager = new_manager()
    record_upstreams_case(manager)
    manager.populate(am.HostAllocator())
    assert manager.pool_bytes == max(128, am.HostAllocator().alignment) + 32


def test_reuse_goes_by_size_and_not_by_the_last_freed_slot(kind):
    manager = new_manager(kind)
    group = am.MemoryGroup(manager)
    large, small = group.tensor(4096, np.uint8), group.tensor(256, np.uint8)
    group.end(large)
    group.end(small)
    group.tensor(4096, np.uint8)
    group.tensor(256, np.uint8)
    assert manager.pool_bytes == 4096 + 256


def test_interleaved_groups_keep_their_own_tensors_and_share_one_pool(kind, allocator):
    manager = new_manager(kind)
    first, second = am.MemoryGroup(manager), am.MemoryGroup(manager)
    a, b = first.tensor(1024, np.uint8), second.tensor(4096, np.uint8)
    first.end(a)
    second.end(b)
    manager.populate(allocator)
    assert (manager.pool_bytes, manager.pool_manager.num_pools) == (4096, 1)
    with second:
        write(b, 5)
        assert (read(b) == 5).all()
        with pytest.raises(am.StateError, match="only inside"):
            read(a)
    manager.clear()
    assert manager.pool_manager.num_pools == 0


def test_a_moment_with_no_open_life_does_not_close_the_plan(kind):
    manager = new_manager(kind)
    group = am.MemoryGroup(manager)
    group.end(group.tensor(64, np.uint8))
    late = group.tensor(8192, np.uint8)
    manager.populate(am.HostAllocator())
    with group:
        assert late.array.nbytes == manager.pool_bytes == 8192


def test_plans_grow_and_shrink_when_recorded_anew(kind):
    manager = new_manager(kind)
    group = am.MemoryGroup(manager)
    for shape in ((12, 11, 3), (67, 31, 15), (11, 2, 3)):
        tensor = group.tensor(shape, np.float32)
        manager.populate(am.HostAllocator())
        assert manager.pool_bytes == tensor.nbytes
        manager.clear()
        manager.lifetime_manager.release_group(group)
        tensor.allocate()  # it is in no group now
        assert tensor.array.shape == shape


def test_a_plan_cannot_change_under_its_pools():
    manager, group, tensor = populated()
    for change in (
        lambda: group.tensor(1, np.uint8),
        lambda: group.end(tensor),
        lambda: am.MemoryGroup(manager).tensor(1, np.uint8),
        lambda: am.MemoryGroup.from_trace(manager, group.trace),
    ):
        with pytest.raises(am.StateError, match="clear"):
            change()


@pytest.mark.parametrize("foreign", [False, True])
def test_a_stale_or_foreign_pool_is_refused_and_not_lost(foreign):
    manager, other = new_manager(), new_manager()
    group = am.MemoryGroup(manager)
    group.tensor(64, np.uint8)
    am.MemoryGroup(other).tensor(64, np.uint8)
    pool = (other if foreign else manager).lifetime_manager.create_pool(am.HostAllocator())
    if not foreign:
        group.tensor(1 << 20, np.uint8)
    manager.pool_manager.register_pool(pool)
    with pytest.raises(am.StateError, match="not planned"):
        group.acquire()
    assert manager.pool_manager.lock_pool(0) is pool


def test_a_second_acquire_raises_and_loses_no_pool():
    manager, group, _ = populated(num_pools=2)
    with group, pytest.raises(am.StateError, match="already acquired"):
        group.acquire()
    manager.clear()


def test_views_are_made_once_for_each_pool():
    allocator = Counting()
    _, group, tensor = populated(allocator, num_pools=2)
    twin = group.clone()
    with group, twin:
        mine = weakref.ref(tensor.array)
        assert not np.shares_memory(mine(), twin[tensor].array)
    with group:
        assert tensor.array is mine()
    assert allocator.calls == 2


def test_a_clone_follows_its_group():
    manager = new_manager()
    group = am.MemoryGroup(manager)
    twin = group.clone()
    tensor = group.tensor(8, np.int32, name="late")
    assert twin[tensor] is twin.tensors[0] is not tensor
    assert (twin[tensor].name, group[twin[tensor]]) == ("late", tensor)
    with pytest.raises(am.StateError, match="neither"):
        am.MemoryGroup(manager)[tensor]
    manager.lifetime_manager.release_group(group)
    assert not manager.lifetime_manager.release_group(twin)
    with pytest.raises(am.StateError, match="released"):
        twin.acquire()
    with pytest.raises(am.StateError, match="released"):
        twin.tensor(1, np.uint8)


def test_a_view_keeps_its_memory_past_clear_and_del():
    allocator = Counting()
    manager, group, tensor = populated(allocator)
    with group:
        kept = tensor.array[10:]
    manager.clear()
    del manager, group, tensor
    gc.collect()
    kept[:] = 3
    assert len(allocator.live) == 1
    del kept
    assert not allocator.live


def test_a_group_that_dies_gives_its_pool_back():
    _, group, _ = populated()
    group.clone().acquire()
    group.acquire(timeout=0)


def test_debug_reports_kept_views_once(allocator):
    _, group, tensor = populated(allocator, debug=True)
    with pytest.warns(RuntimeWarning, match="'only'"), group, tensor.mapped() as array:
        kept = array[1:]
        del array
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with group:
            write(tensor, 1)
    assert kept.size == 255


def test_a_mapped_tensor_holds_its_group(allocator):
    _, group, tensor = populated(allocator)
    group.acquire()
    with tensor.mapped(), pytest.raises(am.StateError, match="mapped"):
        group.release()
    tensor.mapped().__enter__()  # dropped at once, which unmaps
    group.release()
    group.clone().acquire(timeout=0)


def test_from_trace_keeps_order_ids_and_fixed_offsets():
    trace = am.Trace([0, 3, 0], [3, 9, 9], [64, 64, 100], ids=["a", "b", "c"], fixed=[-1, -1, 1024])
    manager = new_manager()
    group = am.MemoryGroup.from_trace(manager, trace)
    manager.populate(am.HostAllocator())
    assert [(t.name, t.shape, t.dtype) for t in group.tensors][2] == ("c", (100,), np.uint8)
    assert manager.pool_bytes == 1124
    assert list(group.trace.upper) == [3, 9, 9]

    blobs = new_manager(am.BlobLifetimeManager)
    am.MemoryGroup.from_trace(blobs, trace)
    with pytest.raises(am.TraceError, match="OffsetLifetimeManager"):
        blobs.populate(am.HostAllocator())
    with pytest.raises(am.TraceError, match="power of two"):
        am.MemoryGroup.from_trace(blobs, am.Trace([0], [1], [3], alignment=3))


def test_tensors_may_share_a_name():
    group = am.MemoryGroup(new_manager())
    for name in ("1", None, "1"):
        group.tensor(1, np.uint8, name=name)
    assert len(set(group.trace.ids)) == 3


def test_a_plan_is_spread_over_regions_that_the_allocator_can_give(kind):
    class Small(Counting):
        max_region_size = 4096

    allocator, manager = Small(), new_manager(kind)
    group = am.MemoryGroup(manager)
    tensors = [group.tensor(size, np.uint8) for size in (4096, 3072, 1024, 2048, 2048, 0)]
    manager.populate(allocator)
    assert manager.pool_bytes == 3 * 4096 and len(allocator.live) >= 3
    with group:
        for value, tensor in enumerate(tensors):
            tensor.array[:] = value
        assert all((tensor.array == value).all() for value, tensor in enumerate(tensors))
    manager.clear()
    group.tensor(4097, np.uint8, name="huge")
    with pytest.raises(am.OutOfMemoryError, match="'huge'"):
        manager.populate(allocator)


def test_empty_groups_and_empty_tensors(kind, allocator):
    manager = new_manager(kind)
    idle, hollow = am.MemoryGroup(manager), am.MemoryGroup(manager)
    with idle:
        assert idle.tensors == []
    tensor = hollow.tensor((0, 3), np.float32)
    manager.populate(allocator)
    with idle, hollow:
        assert read(tensor).shape == (0, 3)
    assert manager.pool_bytes == 0


def test_without_a_manager_each_tensor_has_its_own_memory():
    group = am.MemoryGroup()
    a, b = group.tensor(4, np.int32), am.Tensor(4, np.int32)
    group.end(a)
    group.manage(b)
    b.allocate()
    with group:
        assert not np.shares_memory(a.array, b.array)


def test_a_lifetime_manager_works_alone(kind):
    lifetimes = kind()
    for size in (100, 300):
        tensor = am.Tensor(size, np.uint8)
        lifetimes.start_lifetime(tensor)
        lifetimes.end_lifetime(tensor)
    assert lifetimes.create_pool(am.HostAllocator()).size == 300
    with pytest.raises(am.StateError, match="no life here"):
        kind().end_lifetime(tensor)


def test_a_time_limit_reaches_the_planner_which_runs_once(monkeypatch):
    limits = []

    def watched_plan(trace, time_limit):
        limits.append(time_limit)
        return am.plan(trace, time_limit=time_limit)

    monkeypatch.setattr("armalloc._planned.placement.plan", watched_plan)
    manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(time_limit=7), am.PoolManager())
    am.MemoryGroup(manager).tensor(64, np.uint8)
    manager.populate(am.HostAllocator(), 3)
    assert (limits, manager.pool_bytes) == ([7], 64)


@pytest.mark.parametrize("failure", [MemoryError, KeyError])
@pytest.mark.parametrize("fail_at", range(1, 7))
def test_an_allocator_that_fails_halfway_leaks_nothing(fail_at, failure):
    allocator, manager = Counting(fail_at, failure), new_manager(am.BlobLifetimeManager)
    group = am.MemoryGroup(manager)
    tensors = [group.tensor(100, np.uint8) for _ in range(3)]
    with pytest.raises(am.OutOfMemoryError if failure is MemoryError else failure) as caught:
        manager.populate(allocator, 2)
    assert "injected" in str(caught.value)
    assert not allocator.live and not manager.pool_manager.num_pools
    manager.populate(allocator, 2)
    with group:
        assert tensors[0].array.size == 100


def test_an_allocator_may_call_back_into_the_manager():
    class Curious(Counting):
        def free(self, handle):
            manager.clear()
            super().free(handle)

    allocator = Curious()
    manager, _, _ = populated(allocator, num_pools=2)
    manager.clear()
    assert not allocator.live
