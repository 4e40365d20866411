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


def erode(mask, depth=4):
    """As SciPy's erosions, it takes what lies beyond the edge for background."""
    for axis in list(range(mask.ndim)) * depth:
        padded = np.pad(np.moveaxis(mask, axis, 0), [(1, 1)] + [(0, 0)] * (mask.ndim - 1))
        mask = np.moveaxis(padded[:-2] & padded[1:-1] & padded[2:], 0, axis)
    return mask


def block(*shape):
    """A solid object that lies far from the corners, and off the middle."""
    mask = np.zeros(shape, bool)
    mask[tuple(slice(n // 8, 3 * n // 7) for n in shape)] = True
    return mask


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
