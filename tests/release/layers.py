"""The stored network names this module, so it must stay where it is."""

import numpy as np


def scaled(x, out, scratch):
    np.multiply(x, 2, scratch)
    np.add(scratch, 1, out)
