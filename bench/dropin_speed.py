"""The drop-in pools' speed, beside NumPy's own allocator and pyopencl's MemoryPool."""

from collections.abc import Callable, Iterator

import numpy as np

import armalloc.numpy
from bench.harness import Figure, Options, in_turns, opencl_queue, timer

TEMPORARIES = "(a * b + a) * (a - b) + (a + 2.0) * (b + 3.0)"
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
        ("temporaries of 2 KiB", TEMPORARIES, 256, 500, None),
        ("temporaries of 8 elements", TEMPORARIES, 8, 100, 1.05),
        ("a + b on 8 elements", "a + b", 8, 1000, 1.05),
        ("np.empty(8) alone", "empty(8)", 8, 2000, None),
    ]:
        measure = timer(statement, number, a=np.ones(count), b=np.ones(count), empty=np.empty)
        rounds = 501 if count == 8 else 15  # short turns, as the difference is small
        ours, theirs = in_turns(inside(armalloc.numpy.Pool(), measure), measure, rounds=rounds)
        yield Figure(f"NumPy, {name}", "s", ours, OWN, theirs, at_most)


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


def figures(options: Options) -> Iterator[Figure]:
    yield from numpy_figures()
    yield from opencl_figures()
