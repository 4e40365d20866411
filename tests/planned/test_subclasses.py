"""A subclass's overrides are called, and what goes wrong in them loses no pool."""

import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import populated


def spy(base, calls, *names):
    def wrap(name):
        def method(self, *arguments):
            calls.append(name)
            return getattr(base, name)(self, *arguments)

        return method

    return type("Spy", (base,), {name: wrap(name) for name in names})


def group_on(pools, num_pools=1, kind=am.MemoryGroup):
    manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(), pools)
    group = kind(manager)
    group.tensor(8, np.uint8)
    manager.populate(am.HostAllocator(), num_pools)
    return manager, group


def test_every_override_is_called_in_order(kind):
    calls = []
    lifetimes = spy(kind, calls, "start_lifetime", "end_lifetime", "create_pool")()
    pools = spy(am.PoolManager, calls, "register_pool", "lock_pool", "unlock_pool", "clear_pools")()
    manager = am.MemoryManagerOnDemand(lifetimes, pools)
    group = spy(am.MemoryGroup, calls, "manage", "acquire", "release")(manager)
    first, second = group.tensor(8, np.uint8), group.tensor(8, np.uint8)
    group.end(first)
    second.allocate()
    manager.populate(am.HostAllocator(), 2)
    for _ in range(2):
        with group:
            first.array[:] = 1
    manager.clear()
    assert group.tensors == [first, second]
    assert calls == [
        *["manage", "start_lifetime"] * 2,
        *["end_lifetime"] * 2,
        *["create_pool"] * 2,
        *["register_pool"] * 2,
        *["acquire", "lock_pool", "release", "unlock_pool"] * 2,
        "clear_pools",
    ]


def test_a_group_that_dies_unlocks_through_the_override():
    calls = []
    manager, group = group_on(spy(am.PoolManager, calls, "unlock_pool")())
    group.acquire()
    del group
    assert calls == ["unlock_pool"]
    manager.clear()


def test_an_override_without_a_timeout_serves_plain_acquires():
    class Plain(am.PoolManager):
        def lock_pool(self):
            return super().lock_pool()

    _, group = group_on(Plain())
    with group:
        assert group.tensors[0].array.nbytes == 8


@pytest.mark.parametrize("passes_on", [False, True])
def test_a_failing_unlock_returns_the_pool_once(passes_on):
    class Failing(am.PoolManager):
        def unlock_pool(self, pool):
            if passes_on:
                super().unlock_pool(pool)
            raise KeyError

    manager, group = group_on(Failing())
    with pytest.raises(KeyError), group:
        pass
    manager.pool_manager.lock_pool(0)
    with pytest.raises(am.PoolTimeoutError):
        manager.pool_manager.lock_pool(0)


def test_an_override_cannot_give_one_pool_to_two_groups():
    class Sharing(am.PoolManager):
        pool = None

        def lock_pool(self, timeout=None):
            self.pool = self.pool or super().lock_pool(timeout)
            return self.pool

    _, group = group_on(Sharing())
    with group, pytest.raises(am.StateError, match=r"Sharing\.lock_pool must return"):
        group.clone().acquire()


def test_a_failing_registration_leaves_no_pool():
    class Full(am.PoolManager):
        def register_pool(self, pool):
            if self.num_pools:
                raise KeyError
            super().register_pool(pool)

    pools = Full()
    with pytest.raises(KeyError):
        group_on(pools, 2)
    assert pools.num_pools == 0


@pytest.mark.parametrize("subclassed", [am.PoolManager, am.MemoryGroup])
def test_a_block_that_could_only_wait_for_itself_still_raises(subclassed):
    pools, kind = (
        type("Sub", (base,), {}) if base is subclassed else base
        for base in (am.PoolManager, am.MemoryGroup)
    )
    manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(), pools())
    outer, inner = kind(manager), kind(manager)
    outer.tensor(8, np.uint8), inner.tensor(8, np.uint8)
    manager.populate(am.HostAllocator())
    with outer, pytest.raises(am.StateError, match="for ever"), inner:
        pass
    manager.clear()


def test_threads_take_turns_through_overrides():
    calls = []
    manager, group = group_on(spy(am.PoolManager, calls, "lock_pool", "unlock_pool")(), 2)

    def work(_):
        mine = group.clone()
        for _ in range(100):
            with mine:
                pass

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert calls.count("lock_pool") == calls.count("unlock_pool") == 400
    manager.clear()


@pytest.mark.parametrize("way", ["allocate", "import", "pool"])
def test_a_region_s_maps_are_called_and_its_views_keep_it(way):
    class Allocator(am.IAllocator):
        def make_region(self, size, alignment=0):
            region = spy(am.Region, calls, "map", "unmap")(mmap.mmap(-1, size))
            made.append(weakref.ref(region))
            return region

    calls, made = [], []
    tensor = am.Tensor(8, np.uint8, allocator=Allocator())
    if way == "pool":
        group, tensor = populated(Allocator())[1:]
        group.acquire()
        del group
    elif way == "import":
        tensor.import_memory(Allocator().make_region(8))
    else:
        tensor.allocate()
    with tensor.mapped() as array, tensor.mapped():
        assert calls == ["map"]
    assert calls == ["map", "unmap"]
    del tensor
    assert made[0]() is not None
    del array
    assert made[0]() is None
