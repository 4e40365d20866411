"""Seeded random programs in which every array carries a tag on each of its pages."""

import gc
import random
from contextlib import nullcontext, suppress

import numpy as np

from armalloc.numpy import Pool
from tests.dropin.blocks import KIB, MIB, assert_disjoint

STRIDE = 4093  # under a page, and at odds with every alignment
SIZES = [(1, 5 * KIB), (8 * KIB, 9 * KIB), (KIB, MIB), (MIB, 6 * MIB), (4 * MIB, 18 * MIB)]
OPTIONS = [
    {},
    {},
    {"limit": 40 * MIB + 1},
    {"limit": 3 * MIB},
    {"max_idle": 0},
    {"max_idle": 20 * MIB},
    {"debug": True, "limit": 24 * MIB},
]


def tagged_bytes(array):
    """Memoryviews, since NumPy's own calls would allocate."""
    data = memoryview(array)
    return data[::STRIDE], data[-1:]


def tag(array, value):
    for part in tagged_bytes(array):
        part[:] = bytes([value]) * len(part)


def tags(array):
    return set(b"".join(map(bytes, tagged_bytes(array))))


class TaggedProgram:
    def __init__(self, pool, seed, may_fail):
        self.pool, self.rng, self.may_fail, self.live = pool, random.Random(seed), may_fail, {}
        self.script = [(self.size(), self.rng.randrange(4)) for _ in range(6)]

    def size(self):
        return self.rng.randrange(*self.rng.choice(SIZES))

    def allocate(self, name, size):
        self.free(name)
        zeroed = self.rng.random() < 0.3
        with suppress(MemoryError) if self.may_fail else nullcontext():
            array = self.live[name] = (np.zeros if zeroed else np.empty)(size, np.uint8)
            assert not zeroed or tags(array) == {0}, "zeros are not"
            tag(array, name + 1)

    def free(self, name):
        if name in self.live:
            assert tags(self.live.pop(name)) == {name + 1}, "an array was overwritten"

    def resize(self, name):
        array = self.live[name]
        old, new = array.size, self.rng.choice([self.size(), array.size * 5 // 4 + 1])
        with suppress(MemoryError) if self.may_fail else nullcontext():
            array.resize(new, refcheck=False)
        assert set(memoryview(array)[:old:STRIDE]) == {name + 1}, "a resize lost the contents"
        tag(array, name + 1)

    def one_pass(self):
        """Mostly the same as before."""
        with self.pool.planned():
            for size, name in self.script:
                self.allocate(100 + name, self.size() if self.rng.random() < 0.03 else size)
                if 100 + name in self.live and self.rng.random() < 0.02:
                    self.resize(100 + name)
            for name in range(100, 104):
                if self.rng.random() < 0.95:
                    self.free(name)

    def step(self):
        name, choice = self.rng.randrange(12), self.rng.random()
        if choice < 0.5:
            self.allocate(name, self.size())
        elif choice < 0.7:
            self.free(name)
        elif choice < 0.88 and name in self.live:
            self.resize(name)
        elif choice > 0.99:
            self.pool.trim()
        elif choice > 0.88:
            self.one_pass()

    def run(self, steps):
        with self.pool:
            for _ in range(steps):
                self.step()
                self.pool.check()
        assert_disjoint((0, array.ctypes.data, array.size) for array in self.live.values())

    def finish(self):
        for name in list(self.live):
            self.free(name)


def run_programs(seeds, steps=120, flaky=False, shared_with=None):
    gc.freeze()  # each refusal collects garbage, which is slow over many objects
    try:
        for seed in seeds:
            options = OPTIONS[seed % len(OPTIONS)]
            pool = Pool(**options, shared_with=shared_with)
            program = TaggedProgram(pool, seed, flaky or "limit" in options)
            program.run(steps)
            assert pool.stats().peak_managed_bytes <= options.get("limit", 1 << 40)
            program.finish()
            pool.trim()
            assert pool.active_bytes == 0 and (flaky or pool.managed_bytes == 0)
    finally:
        gc.unfreeze()
