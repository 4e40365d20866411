"""Planned pools: the cost of taking one, of reaching a tensor, and their bytes."""

import queue as queues
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import armalloc as am
from bench.harness import Figure, Options, in_turns, opencl_queue, timer

CALLS = 50_000
PAIR = "group.acquire(); group.release()"


def new_group(allocator: am.IAllocator, tensors: int = 1, num_pools: int = 1) -> am.MemoryGroup:
    manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(), am.PoolManager())
    group = am.MemoryGroup(manager)
    for _ in range(tensors):
        group.tensor(1024, np.uint8)
    manager.populate(allocator, num_pools)
    return group


def speed() -> Iterator[Figure]:
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    from armalloc.opencl import ClAllocator

    queue = opencl_queue()
    peer = timer("pool(1024)", CALLS, pool=MemoryPool(ImmediateAllocator(queue)))

    def against_peer(name: str, ours: Callable[[], float], at_most: float | None = None) -> Figure:
        mine, theirs = in_turns(ours, peer)
        return Figure(name, "s", mine, "MemoryPool allocation and free", theirs, at_most)

    for place, allocator, accessors in (
        ("host", am.HostAllocator(), ["array"]),
        ("OpenCL", ClAllocator(queue), ["buffer", "cl_array"]),
    ):
        group = new_group(allocator)
        one = timer(PAIR, CALLS, group=group)
        yield against_peer(f"acquire and release, {place}", one, 0.15)
        many, few = in_turns(timer(PAIR, CALLS, group=new_group(allocator, 10_000)), one)
        yield Figure(f"the same with 10,000 tensors, {place}", "s", many, "one tensor", few, 1.2)
        yield against_peer(f"with group, {place}", timer("with group: pass", CALLS, group=group))
        with group:
            for accessor in accessors:
                access = timer(f"tensor.{accessor}", CALLS, tensor=group.tensors[0])
                yield against_peer(f"tensor.{accessor}", access)


def contention(threads: int = 8, seconds: float = 0.3) -> Iterator[Figure]:
    """Each holder lets other threads run, as a kernel launch or a NumPy call would."""
    group = new_group(am.HostAllocator(), num_pools=2)
    tokens: queues.Queue[int] = queues.Queue()
    tokens.put(0)
    tokens.put(1)
    fewest: list[float] = []
    fair: list[float] = []

    def with_pools(end: float) -> int:
        mine, turns = group.clone(), 0
        while time.perf_counter() < end:
            with mine:
                time.sleep(0)
            turns += 1
        return turns

    def with_queue(end: float) -> int:
        turns = 0
        while time.perf_counter() < end:
            token = tokens.get()
            time.sleep(0)
            tokens.put(token)
            turns += 1
        return turns

    def per_turn(work: Callable[[float], int]) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as executor:
            turns = list(executor.map(work, [start + seconds] * threads))
        if work is with_pools:
            fewest.append(min(turns))
            fair.append(sum(turns) / threads)
        return (time.perf_counter() - start) / sum(turns)

    ours, theirs = in_turns(partial(per_turn, with_pools), partial(per_turn, with_queue), rounds=9)
    yield Figure("a turn, with 8 threads on 2 pools", "s", ours, "queue.Queue", theirs, 1.0)
    yield Figure("a fair share of those turns", "turns", fair, "the unluckiest thread's", fewest, 2)


def steady_allocations() -> Figure:
    class Counting(am.HostAllocator):
        calls = 0

        def allocate(self, size: int, alignment: int = 0) -> int:
            self.calls += 1
            return super().allocate(size, alignment)

    allocator = Counting()
    group = new_group(allocator, 100)
    before = allocator.calls
    for _ in range(100):
        with group:
            for tensor in group.tensors:
                tensor.array[:] = 1
    return Figure("100 steady passes", "allocations", [allocator.calls - before], at_most=0)


def sizes(options: Options) -> Iterator[Figure]:
    from armalloc.opencl import ClAllocator

    for path in options.trace_files("armnn"):
        trace = am.read_trace(path)
        for place, allocator in (
            ("host", am.HostAllocator()),
            ("OpenCL", ClAllocator(opencl_queue())),
        ):
            for name, lifetimes, peer, bound, at_most in (
                ("offset", am.OffsetLifetimeManager(), "peak live", trace.lower_bound, 1.02),
                ("blob", am.BlobLifetimeManager(), "bound", am.plan_blobs(trace).lower_bound, 1.08),
            ):
                manager = am.MemoryManagerOnDemand(lifetimes, am.PoolManager())
                am.MemoryGroup.from_trace(manager, trace)
                size = lifetimes.create_pool(allocator).size
                yield Figure(
                    f"{name} pool, {path.stem}, {place}", "B", [size], peer, [bound], at_most
                )


def figures(options: Options) -> Iterator[Figure]:
    yield steady_allocations()
    yield from contention()
    yield from speed()
    yield from sizes(options)
