"""Local functions for the tests, and a way to watch the tiles that they get."""

import numpy as np


def noise(*shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def box(x, halos):
    """A sum of neighbours that uses all of each halo, with its own rule at the array's edges."""
    for axis, halo in enumerate(halos):
        if halo:
            moved = np.moveaxis(x, axis, 0)
            padded = np.concatenate([moved[:1].repeat(halo, 0), moved, moved[-1:].repeat(halo, 0)])
            x = np.moveaxis(padded[: len(moved)] + 3 * padded[2 * halo :] + moved, 0, axis)
    return x


def blur(x):
    return box(x, (2, 2))


class Watched:
    """Calls `fn`, and notes the shape of each tile."""

    def __init__(self, fn):
        self.fn, self.shapes = fn, []

    def __call__(self, x, *others):
        self.shapes.append(x.shape)
        return self.fn(x, *others)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)
