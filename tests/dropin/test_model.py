"""Random programs against a model: no overlap, no lost contents, and counters that add up."""

import gc
import itertools
from contextlib import ExitStack, suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.dropin.blocks import KIB, MIB, DeviceBlocks, HostBlocks, assert_disjoint

sizes = st.one_of(
    st.integers(1, 1100),
    st.integers(1, 70 * KIB),
    st.integers(60 * KIB, 5 * MIB),
    st.sampled_from([128, 32 * KIB - 1, 32 * KIB, 512 * KIB, MIB]),
)
# A pass is a list of steps: allocate that many bytes, or free the n-th of its own live blocks.
steps = st.one_of(sizes, st.integers(-4, 0))


class Program(RuleBasedStateMachine):
    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.live, self.names = blocks, {}, itertools.count()

    @initialize(
        limit=st.sampled_from([None, None, 3 * MIB + 1, 12 * MIB]),
        debug=st.sampled_from([False, False, False, True]),
        script=st.lists(steps, min_size=3, max_size=12),
    )
    def start(self, limit, debug, script):
        self.pool = self.blocks.make_pool(limit=limit, debug=debug)
        self.limit, self.script = limit, script

    def take(self, size):
        try:
            block = self.blocks.allocate(self.pool, size)
        except MemoryError:
            assert self.limit is not None
            assert self.live or size > self.limit - KIB, "an idle pool refused what fits its limit"
            return []
        name = next(self.names)
        self.blocks.mark(block, name % 251)
        self.live[name] = block
        self.metadata_matches()
        return [name]

    def drop(self, name):
        assert self.blocks.marks(self.live.pop(name)) == {name % 251}
        self.metadata_matches()

    @rule(size=sizes)
    def allocate(self, size):
        self.take(size)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 100))
    def free(self, index):
        self.drop(list(self.live)[index % len(self.live)])

    @rule()
    def trim(self):
        self.blocks.finish()
        self.pool.trim()
        assert self.live or self.pool.managed_bytes == 0

    @rule(
        change=st.none() | st.tuples(st.integers(0, 12), steps | st.sampled_from(["trim", "stop"])),
        keep=st.sampled_from([0, 0, 0, 1, 2]),
        times=st.integers(1, 3),
    )
    def run_passes(self, change, keep, times):
        script = list(self.script)
        if change:
            script.insert(*change)
        for _ in range(times):
            with ExitStack() as stack:
                stack.enter_context(suppress(InterruptedError))
                stack.enter_context(self.pool.planned())
                self.play(script, keep)

    def play(self, script, keep):
        own = []
        for step in script:
            if step == "stop":
                raise InterruptedError
            if step == "trim":
                self.pool.trim()
            elif step > 0:
                own += self.take(step)
            elif own:
                self.drop(own.pop(step % len(own)))
        for name in own[keep:]:
            self.drop(name)

    @invariant()
    def metadata_matches(self):
        spans = [self.blocks.span(block) for block in self.live.values()]
        assert_disjoint(spans)
        assert all(start % 128 == 0 for _, start, _ in spans)
        stats = self.pool.stats()  # runs the heap's self-check
        assert stats.active_blocks == len(spans)
        assert stats.active_bytes == sum(size for _, _, size in spans)
        assert stats.active_bytes <= stats.managed_bytes <= (self.limit or stats.managed_bytes)

    def teardown(self):
        if hasattr(self, "pool"):
            for name in list(self.live):
                self.drop(name)
            self.pool.check()
            self.trim()


@pytest.mark.parametrize("queues", [0, 1, 2], ids=["numpy", "one queue", "two queues"])
def test_random_programs(request, queues):
    blocks, examples = HostBlocks(), settings().max_examples
    if queues:
        import pyopencl as cl

        context = request.getfixturevalue("context")
        blocks = DeviceBlocks(*(cl.CommandQueue(context) for _ in range(queues)))
        examples //= 4
    options = settings(max_examples=examples, stateful_step_count=25)
    gc.freeze()  # each refusal collects garbage, which is slow over all of pytest's objects
    try:
        run_state_machine_as_test(lambda: Program(blocks), settings=options)
    finally:
        gc.unfreeze()
