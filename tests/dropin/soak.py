"""Many threads on one pool, with frees from other threads and failing allocations.

It fails on an overlap, on a hang, and where memory or file descriptors grow.
"""

import argparse
import faulthandler
import gc
import os
import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from unittest import mock

from armalloc import OutOfMemoryError
from tests.dropin.blocks import KIB, MIB, DeviceBlocks, HostBlocks
from tests.support import SANITIZED

THREADS = 8
ROUNDS = 5
LIMIT = 12 * MIB  # low enough to refuse some requests
HANG_SECONDS = 900


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


class Soak:
    def __init__(self, blocks, limit):
        self.blocks, self.pool = blocks, blocks.make_pool(limit=limit)
        self.exchange = deque()
        self.spans, self.spans_lock = set(), threading.Lock()
        self.refusals = []

    def take(self, size, rng):
        try:
            block = self.blocks.allocate(self.pool, size)
        except MemoryError:
            self.refusals.append(size)
            return None
        span = region, start, _ = self.blocks.span(block)
        with self.spans_lock:
            assert not any(
                region == other and start < begin + length and begin < start + size
                for other, begin, length in self.spans
            ), "two live blocks overlap"
            self.spans.add(span)
        mark = rng.randrange(256) if rng.random() < 0.05 else None
        if mark is not None:
            self.blocks.mark(block, mark)
        return block, span, mark

    def drop(self, taken, rng):
        if taken is None:
            return
        block, span, mark = taken
        assert mark is None or self.blocks.marks(block) == {mark}, "a live block was overwritten"
        with self.spans_lock:
            self.spans.remove(span)
        fate = rng.random()
        if fate < 0.02:
            cycle = [block]
            cycle.append(cycle)
        elif fate < 0.3 and hasattr(block, "release"):
            block.release()

    def work(self, seed, operations):
        rng = random.Random(seed)
        for _ in range(operations // 8):
            with self.pool.planned() if seed % THREADS < 2 else nullcontext():
                own = [self.take(size, rng) for size in (100, 200 * KIB)]
                for _ in range(2):
                    size = LIMIT // 2 if rng.random() < 0.001 else int(2 ** rng.uniform(0, 19))
                    if seed % THREADS < 2:  # a pass that mostly repeats
                        own.append(self.take(size if rng.random() < 0.05 else 5 * KIB, rng))
                    else:
                        self.exchange.append(self.take(size, rng))
                while own:
                    self.drop(own.pop(), rng)
            with suppress(IndexError):
                while len(self.exchange) > 40:
                    self.drop(self.exchange.popleft(), rng)
            if rng.random() < 0.005:
                rng.choice([self.pool.trim, self.pool.check])()

    def run_round(self, number, operations):
        """Returns the resident bytes and the open descriptors, once all is freed."""
        seeds = range(number * THREADS, (number + 1) * THREADS)
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(self.work, seeds, [operations // THREADS] * THREADS))
        assert self.take(self.pool._core.limit + 1, None) is None
        while self.exchange:
            self.drop(self.exchange.pop(), random.Random(number))
        gc.collect()
        self.blocks.finish()
        self.pool.check()
        self.pool.trim()
        assert (self.pool.active_bytes, self.pool.managed_bytes) == (0, 0), "blocks were lost"
        return resident_bytes(), len(os.listdir("/proc/self/fd"))


def failing_regions():
    from armalloc.opencl import ClAllocator

    make_region, rng = ClAllocator.make_region, random.Random(0)

    def unreliable(allocator, size):
        if rng.random() < 0.1:
            raise OutOfMemoryError("injected")
        return make_region(allocator, size)

    return mock.patch.object(ClAllocator, "make_region", unreliable)


def soak(blocks, operations):
    """Run about so many allocations and frees. Returns a summary."""
    # Only a pool with no limit has arenas.
    return "; ".join(soak_pool(blocks, limit, operations // 2) for limit in (LIMIT, None))


def soak_pool(blocks, limit, operations):
    with ExitStack() as stack:
        if isinstance(blocks, DeviceBlocks):
            stack.enter_context(failing_regions())
        run = Soak(blocks, limit)
        levels = [run.run_round(number, operations // ROUNDS) for number in range(ROUNDS)]
    (settled, descriptors), (last, last_descriptors) = levels[1], levels[-1]
    assert last_descriptors <= descriptors, f"descriptors grew: {levels}"
    # A sanitizer holds freed memory back, and has its own leak check.
    assert SANITIZED or last - settled < 16 * MIB, f"memory grew: {levels}"
    stats = run.pool.stats()
    return (
        f"{stats.allocations:,} allocations, {stats.replayed:,} replayed, "
        f"{len(run.refusals):,} refused, memory {(last - settled) // KIB:+,} KiB"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.dropin.soak", description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000, help="on each pool")
    operations = parser.parse_args().operations
    faulthandler.enable()

    def report(name, blocks):
        faulthandler.dump_traceback_later(HANG_SECONDS * max(operations / 1e6, 1), exit=True)
        print(f"{name}: {soak(blocks, operations)}", flush=True)

    report("NumPy", HostBlocks())
    import pyopencl as cl

    context = cl.create_some_context(interactive=False)
    queues = [cl.CommandQueue(context) for _ in range(2)]
    report("OpenCL, one queue", DeviceBlocks(queues[0]))
    report("OpenCL, two queues", DeviceBlocks(*queues))


if __name__ == "__main__":
    main()
