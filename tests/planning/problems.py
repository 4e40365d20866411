"""Seeded problems, and answers to them that owe nothing to the solvers."""

import numpy as np
from hypothesis import strategies as st

from armalloc.planning import Trace
from bench._planning_traces import random_trace as random_trace
from bench._planning_traces import tiling as tiling


@st.composite
def traces(draw, max_buffers=40, fixed=True):
    """Any trace whose fixed buffers do not collide."""
    rows = draw(
        st.lists(
            st.tuples(
                st.integers(0, 20),
                st.integers(1, 12),
                st.integers(0, 9) | st.integers(0, 5000),
                st.sampled_from([1, 1, 1, 2, 3, 8, 64]),
                st.integers(-120 if fixed else -1, 30 if fixed else -1),
            ),
            max_size=max_buffers,
        )
    )
    lower, length, size, alignment, slot = np.array(rows, np.int64).reshape(-1, 5).T
    alignment = alignment if draw(st.booleans()) else np.full_like(size, draw(st.integers(1, 64)))
    return with_fixed(lower, lower + length, size, alignment, slot)


def with_fixed(lower, upper, size, alignment, slot):
    """Fix each buffer at `slot` times its alignment, unless that is negative or taken."""
    fixed = np.full(len(size), -1)
    for i in np.flatnonzero(slot >= 0):
        at = slot[i] * alignment[i]
        meets = (fixed >= 0) & (lower < upper[i]) & (lower[i] < upper)
        if not (meets & (fixed < at + size[i]) & (at < fixed + size)).any():
            fixed[i] = at
    return Trace(lower, upper, size, alignment, fixed=fixed)


def small_trace(seed, count):
    """Crowded enough that the optimum is often above the peak."""
    random = np.random.default_rng(seed)
    lower = random.integers(0, 6, count)
    alignment = random.choice([[1], [4], [1, 2, 4], [1, 2, 3]][seed % 4], count)
    slot = random.integers(-30, 8, count) if seed % 3 == 0 else np.full(count, -1)
    upper = lower + random.integers(1, 5, count)
    return with_fixed(lower, upper, random.integers(1, 8, count), alignment, slot)


def collisions(trace, offsets):
    """Every pair that shares a byte at some moment."""
    start = np.asarray(offsets)
    end = start + trace.size
    in_time = trace.lower[:, None] < trace.upper
    in_space = (start[:, None] < end) & (trace.size > 0)
    clash = in_time & in_time.T & in_space & in_space.T
    return [tuple(pair) for pair in np.argwhere(np.triu(clash, 1))]


def optimum(trace):
    """The least size, by dropping the buffers on each other in every order.

    A best plan in which nothing can sink comes about that way, with offsets that never fall.
    """
    columns = (trace.lower, trace.upper, trace.size, trace.alignment, trace.fixed)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    states = {(frozenset(range(len(rows))), (0,) * int(trace.upper.max()), 0)}
    for _ in rows:
        earlier, states = states, set()
        for waiting, tops, last in earlier:
            for index in waiting:
                lower, upper, size, alignment, fixed = rows[index]
                offset = -(-max(fixed, *tops[lower:upper]) // alignment) * alignment
                if offset >= last and fixed in (-1, offset):
                    raised = tops[:lower] + (offset + size,) * (upper - lower) + tops[upper:]
                    states.add((waiting - {index}, raised, offset))
    return min(max(tops) for _, tops, _ in states)
