"""The stored networks name this module, so it must stay where it is."""

import numpy as np

from armalloc import TensorInfo


def scaled(x, out, scratch):
    np.multiply(x, 2, scratch)
    np.add(scratch, 1, out)


def halved(x):
    return TensorInfo((x.shape[0] // 2, *x.shape[1:]), x.dtype)


def odd_rows(x, out, spare):
    np.copyto(spare, x)
    out[...] = spare[1::2]


def same(x):
    return x
