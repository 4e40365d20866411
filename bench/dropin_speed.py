"""The drop-in pools' speed, beside NumPy's own allocator and pyopencl's MemoryPool."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

import armalloc.numpy
from bench.harness import Figure, Options, in_turns, opencl_queue, timer

TEMPORARIES = "(a * b + a) * (a - b) + (a + 2.0) * (b + 3.0)"
ROUND_TRIP = "(to_device(queue, a) * 2).get()"
OWN = "NumPy's allocator"


def inside(pool: armalloc.numpy.Pool, measure: Callable[[], float]) -> Callable[[], float]:
    def pooled() -> float:
        with pool:
            return measure()

    return pooled


def numpy_figures() -> Iterator[Figure]:
    for name, statement, count, number, at_most in [
        ("temporaries of 1 MiB", TEMPORARIES, 1 << 17, 20, 0.5),
        ("temporaries of 8 MiB", TEMPORARIES, 1 << 20, 2, None),
        # glibc now keeps freed memory, as it does once it has freed a block this large.
        ("temporaries of 1 MiB, after larger ones", TEMPORARIES, 1 << 17, 20, None),
        ("temporaries of 8 KiB", TEMPORARIES, 1024, 100, 1.0),
        ("temporaries of 2 KiB", TEMPORARIES, 256, 100, 1.0),
        ("temporaries of 8 elements", TEMPORARIES, 8, 100, 1.05),
        ("a + b on 8 elements", "a + b", 8, 1000, 1.05),
        ("np.empty(8) alone", "empty(8)", 8, 2000, None),
        ("500,000 tiny arrays alive at once", "[empty(8) for _ in range(500_000)]", 0, 1, 1.0),
    ]:
        measure = timer(statement, number, a=np.ones(count), b=np.ones(count), empty=np.empty)
        rounds = 501 if 0 < count <= 1024 else 15  # short turns, as the difference is small
        ours, theirs = in_turns(inside(armalloc.numpy.Pool(), measure), measure, rounds=rounds)
        yield Figure(f"NumPy, {name}", "s", ours, OWN, theirs, at_most)


def born_shared_figures() -> Iterator[Figure]:
    """The same code, with and without the line that makes a pool."""
    queue = opencl_queue()
    from pyopencl.array import to_device

    is_card = not queue.device.host_unified_memory
    for name, statement, mebibytes, at_most in [
        ("to a device and back", ROUND_TRIP, 1, None),
        ("to a device and back", ROUND_TRIP, 16, None),
        *[("to a device and back", ROUND_TRIP, 256, 1 / 8)] * is_card,  # a CPU would take a minute
        ("temporaries", TEMPORARIES, 1, 1.0),
        ("temporaries", TEMPORARIES, 64, 1.0),
        ("np.add into an array that exists", "add(a, b, out=b)", 64, 1.05),
    ]:
        pool, measures = armalloc.numpy.Pool(shared_with=queue), []
        for scope in pool, nullcontext():
            with scope:
                a, b = (np.ones(mebibytes << 18, np.float32) for _ in "ab")
            names = {"a": a, "b": b, "add": np.add, "queue": queue, "to_device": to_device}
            measures.append(timer(statement, max(4 // mebibytes, 1), **names))
        rounds = 9 if statement == ROUND_TRIP else 61
        ours, theirs = in_turns(inside(pool, measures[0]), measures[1], rounds=rounds)
        yield Figure(f"born shared, {name}, {mebibytes} MiB", "s", ours, OWN, theirs, at_most)


def opencl_figures() -> Iterator[Figure]:
    queue = opencl_queue()
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    from armalloc.opencl import Pool

    for name, statement in [
        ("4 KiB", "pool(4096)"),
        ("1 MiB", "pool(1048576)"),
        ("1 MiB, by release()", "buffer = pool(1048576); buffer.release()"),
        ("four sizes at once", "pool(100), pool(30000), pool(1048576), pool(5000000)"),
    ]:
        pool = Pool(queue)
        ours = timer(statement, 5000, pool=pool)
        theirs = timer(statement, 5000, pool=MemoryPool(ImmediateAllocator(queue)))
        ours()
        settled = pool.stats().driver_calls
        samples = in_turns(ours, theirs, rounds=41)
        name = f"OpenCL, allocate and free {name}"
        yield Figure(name, "s", samples[0], "MemoryPool", samples[1], 1.0)
        made = pool.stats().driver_calls - settled
        yield Figure(f"{name}, once steady", "new driver buffers", [made], at_most=0)


def strided_figures() -> Iterator[Figure]:
    """Equal buffers at one offset within their pages compete for the same sets of a CPU's cache."""
    queue = opencl_queue()
    import pyopencl as cl
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    from armalloc.opencl import Pool

    names = "abcdefgh"
    source = f"""
        kernel void add(global int* sum, {", ".join(f"global int* {name}" for name in names)}) {{
            size_t i = get_global_id(0) * 1024 + get_global_id(1);
            sum[i] = {" + ".join(f"{name}[i]" for name in names)};
        }}"""
    kernel = cl.Kernel(cl.Program(queue.context, source).build(), "add")

    def add_columns(pool: Callable[[int], object], before: int) -> None:
        pool(before)  # after a large temporary, the nine lie side by side in its place
        kernel(queue, (256, 1024), None, *[pool(1 << 20) for _ in range(9)]).wait()

    for case, before in ("", 1), (", after a large one", 9 << 20):
        planning = Pool(queue)
        plain, planned, theirs = in_turns(
            timer(partial(add_columns, Pool(queue), before), 1),
            timer(partial(planning.planned()(add_columns), planning, before), 1),
            timer(partial(add_columns, MemoryPool(ImmediateAllocator(queue)), before), 1),
        )
        name = f"OpenCL, a kernel down the columns of nine arrays{case}"
        yield Figure(name, "s", plain, "MemoryPool", theirs)
        yield Figure(f"{name}, replayed", "s", planned, "MemoryPool", theirs)


def figures(options: Options) -> Iterator[Figure]:
    yield from numpy_figures()
    yield from born_shared_figures()
    yield from opencl_figures()
    yield from strided_figures()
