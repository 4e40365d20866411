import copy
import pickle

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import new_manager, populated


@pytest.mark.parametrize(
    "arguments",
    [
        (-1, "u1"),
        ((2, -1), "u1"),
        (1.5, "u1"),
        ("ab", "u1"),
        (None, "u1"),
        (1 << 70, "u1"),
        ((1 << 40, 1 << 40), "u1"),
        ((0, 1 << 40, 1 << 40), "u1"),
        ((1,) * 65, "u1"),
        (4, object),
        (4, [("a", object)]),
        (4, "T"),
        (4, "U0"),
        (4, "no type"),
        (4, "u1", 3),
        (4, "u1", -8),
        (4, "u1", 1 << 63),
    ],
)
def test_a_bad_tensor_is_named_and_leaves_no_trace(arguments):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    with pytest.raises(am.TraceError, match="'bad'"):
        group.tensor(*arguments, name="bad")
    assert group.tensors == [] and manager.pool_bytes == 0


def test_shapes_may_be_spelled_as_numpy_spells_them():
    assert am.TensorInfo(np.array(3), "(2,)f4") == am.TensorInfo([3, np.int8(2)], np.float32)


def test_impossible_sizes_leave_the_manager_usable(kind, allocator):
    manager = new_manager(kind)
    group = am.MemoryGroup(manager)
    group.tensor(1 << 59, np.uint8)
    with pytest.raises(am.OutOfMemoryError):
        manager.populate(allocator)
    for _ in range(20):
        group.tensor(1 << 60, np.uint8)
    with pytest.raises(am.TraceError):
        manager.populate(allocator)
    manager.lifetime_manager.release_group(group)
    group.tensor(8, np.uint8)
    manager.populate(allocator)
    assert manager.pool_bytes == 8


@pytest.mark.parametrize(
    "call",
    [
        lambda m, g: m.populate(None),
        lambda m, g: m.populate(am.HostAllocator(), -1),
        lambda m, g: m.populate(am.HostAllocator(), 1 << 40),
        lambda m, g: m.pool_manager.register_pool(None),
        lambda m, g: m.pool_manager.lock_pool(float("nan")),
        lambda m, g: m.lifetime_manager.start_lifetime(None),
        lambda m, g: g.acquire(-1),
        lambda m, g: g.acquire("soon"),
        lambda m, g: g.manage(None),
        lambda m, g: g.end(None),
        lambda m, g: g[0],
        lambda m, g: g.tensors[0].mapped("x"),
        lambda m, g: am.MemoryGroup(g),
        lambda m, g: am.MemoryGroup.from_trace(m, None),
        lambda m, g: am.MemoryManagerOnDemand(m.pool_manager, m.lifetime_manager),
        lambda m, g: am.OffsetLifetimeManager(time_limit=-1),
        lambda m, g: am.HostAllocator().make_region(-1),
        lambda m, g: am.HostAllocator().allocate(8, 24),
        lambda m, g: am.set_global_allocator(m),
    ],
)
def test_bad_arguments(call):
    manager, group, _ = populated()
    manager.clear()
    with pytest.raises(am.TraceError):
        call(manager, group)
    manager.populate(am.HostAllocator())
    group.acquire(timeout=0)


def test_a_fixed_offset_that_the_allocator_cannot_serve_is_explained():
    manager = new_manager()
    am.MemoryGroup.from_trace(manager, am.Trace([0, 0], [1, 1], [4, 4], fixed=[0, 4]))
    with pytest.raises(am.TraceError, match="the allocator needs"):
        manager.populate(am.HostAllocator())


def test_the_pool_manager_refuses_calls_out_of_order():
    manager, group, _ = populated(num_pools=2)
    pools = manager.pool_manager
    first, second = pools.lock_pool(), pools.lock_pool()
    for call in (pools.release_pool, pools.clear_pools, lambda: pools.register_pool(first)):
        with pytest.raises(am.StateError, match="in use"):
            call()
    pools.unlock_pool(first)
    pools.unlock_pool(second)
    assert pools.lock_pool() is second
    pools.unlock_pool(second)
    for pool in (second, None):
        with pytest.raises(am.StateError, match="not locked"):
            pools.unlock_pool(pool)
    with group, pytest.raises(am.StateError, match="not locked"):
        pools.unlock_pool(second)
    with pytest.raises(am.StateError, match="already registered"):
        am.PoolManager().register_pool(first)
    assert [pools.release_pool() for _ in range(3)] == [second, first, None]
    with pytest.raises(am.StateError, match="no pools"):
        pools.lock_pool()


def test_objects_cannot_be_initialised_twice():
    manager, group, tensor = populated()
    with pytest.raises(am.StateError, match="again"):
        tensor.__init__(1 << 30, np.uint8)
    with pytest.raises(am.StateError, match="again"):
        group.__init__(manager)


def test_owners_of_memory_refuse_copying_and_pickling(allocator):
    manager, group, tensor = populated(allocator)
    pool = manager.pool_manager.lock_pool()
    parts = (manager.lifetime_manager, manager.pool_manager, pool, pool.regions[0])
    for owner in (manager, group, tensor, *parts):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError):
                duplicate(owner)
