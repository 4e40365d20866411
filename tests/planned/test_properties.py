"""For any lifetimes, live tensors never meet."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import armalloc as am
from tests.planned.helpers import Counting, address, new_manager, read, write

lives = st.lists(
    st.tuples(
        st.integers(0, 12),  # birth
        st.integers(1, 8),  # length
        st.one_of(st.integers(0, 70), st.integers(0, 5000)),  # elements
        st.sampled_from(["u1", "i2", "f4", "c16"]),
        st.sampled_from([0, 1, 8, 256, 4096]),
    ),
    max_size=14,
)


def events_of(specs):
    """(index, is_birth) in time order. At one moment, deaths come first."""
    events = [(spec[0], True, i) for i, spec in enumerate(specs)]
    events += [(spec[0] + spec[1], False, i) for i, spec in enumerate(specs)]
    return [(index, is_birth) for _, is_birth, index in sorted(events)]


def place_of(tensor, allocator):
    """The space that a tensor lies in, and its start there."""
    if isinstance(allocator, am.HostAllocator):
        assert tensor.array.nbytes == tensor.nbytes
        return None, address(tensor.array)
    assert tensor.buffer.size == tensor.cl_array.nbytes == tensor.nbytes
    return (tensor.buffer.associated_memobject or tensor.buffer).int_ptr, tensor.buffer.offset


@given(st.lists(lives, min_size=1, max_size=2))
def test_live_tensors_never_overlap(kind, allocator, groups):
    manager = new_manager(kind)
    recorded = []
    for specs in groups:
        group, tensors = am.MemoryGroup(manager), {}
        for index, is_birth in events_of(specs):
            if is_birth:
                tensors[index] = group.tensor(*specs[index][2:])
            else:
                group.end(tensors[index])
        recorded.append((specs, group, tensors))
    manager.populate(allocator)

    for specs, group, tensors in recorded:
        with group:
            live = {}
            for index, is_birth in events_of(specs):
                tensor = tensors[index]
                if not is_birth:
                    assert np.array_equal(read(tensor), np.full(tensor.shape, index + 1))
                    live.pop(index, None)
                    continue
                write(tensor, index + 1)
                if tensor.nbytes:
                    space, start = place_of(tensor, allocator)
                    if space is None or allocator.placement == "device":
                        assert start % max(tensor.alignment, allocator.alignment) == 0
                    else:
                        with tensor.mapped() as array:
                            assert address(array) % max(tensor.alignment, allocator.alignment) == 0
                    for other_space, low, high in live.values():
                        assert other_space != space or high <= start or start + tensor.nbytes <= low
                    live[index] = (space, start, start + tensor.nbytes)


class AnyOrder(RuleBasedStateMachine):
    """Every call, in any order, either works or raises StateError, as a simple model says."""

    kind = am.OffsetLifetimeManager
    groups = st.integers(0, 1)

    def __init__(self):
        super().__init__()
        self.allocator = Counting()
        self.manager = new_manager(self.kind)
        self.group = [am.MemoryGroup(self.manager) for _ in range(2)]
        self.lives = [[], []]  # of [tensor, birth, death]
        self.held = [False, False]
        self.pools = 0
        self.clock = itertools.count()

    @staticmethod
    def allowed(condition, error=am.StateError):
        return contextlib.nullcontext() if condition else pytest.raises(error)

    def pools_in_use(self):
        return sum(held and bool(lives) for held, lives in zip(self.held, self.lives, strict=True))

    @rule(g=groups, size=st.integers(0, 300))
    def manage(self, g, size):
        tensor = am.Tensor(size, np.uint8)
        with self.allowed(not self.pools and not self.held[g]):
            self.group[g].manage(tensor)
            self.lives[g].append([tensor, next(self.clock), None])

    @precondition(lambda self: any(self.lives))
    @rule(data=st.data())
    def allocate(self, data):
        life = data.draw(st.sampled_from(self.lives[0] + self.lives[1]))
        with self.allowed(not self.pools and life[2] is None):
            life[0].allocate()
            life[2] = next(self.clock)

    @rule(count=st.integers(0, 2))
    def populate(self, count):
        with self.allowed(not self.pools):
            self.manager.populate(self.allocator, count)
            self.pools = count or 1

    @rule(g=groups)
    def acquire(self, g):
        if self.held[g] or (self.lives[g] and not self.pools):
            outcome = pytest.raises(am.StateError)
        else:
            free = not self.lives[g] or self.pools_in_use() < self.pools
            outcome = self.allowed(free, am.PoolTimeoutError)
        with outcome:
            self.group[g].acquire(timeout=0)
            self.held[g] = True

    @rule(g=groups)
    def release(self, g):
        self.group[g].release()
        self.held[g] = False

    @rule(g=groups)
    def release_group(self, g):
        with self.allowed(not self.held[g]):
            assert self.manager.lifetime_manager.release_group(self.group[g])
            self.lives[g] = []

    @rule()
    def clear(self):
        with self.allowed(not self.pools_in_use()):
            self.manager.clear()
            self.pools = 0

    @invariant()
    def agrees_with_the_model(self):
        assert self.manager.pool_manager.num_pools == self.pools
        assert self.pools or not self.allocator.live
        usable = []
        for g in (0, 1):
            for tensor, birth, death in self.lives[g]:
                with self.allowed(self.held[g]):
                    usable.append((g, birth, np.inf if death is None else death, tensor.array))
        for a, b in itertools.combinations(usable, 2):
            if a[0] != b[0] or max(a[1], b[1]) < min(a[2], b[2]):
                assert not np.shares_memory(a[3], b[3])


class AnyOrderWithBlobs(AnyOrder):
    kind = am.BlobLifetimeManager


TestOffsetsInAnyOrder = AnyOrder.TestCase
TestBlobsInAnyOrder = AnyOrderWithBlobs.TestCase
