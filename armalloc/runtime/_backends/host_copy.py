"""Copies between host arrays."""

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One core moves a fraction of what the bus to a card does. Two cores gain too little to bother.
_MOST_THREADS = 8
_LEAST_THREADS = 4
_BYTES_PER_THREAD = 2 << 20


def copy_array(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copy between disjoint arrays of one shape and type; large ones on several cores."""
    count = min(target.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)
    if count >= _LEAST_THREADS:
        count = min(count, len(os.sched_getaffinity(0)))
    if count < _LEAST_THREADS or not (target.flags.c_contiguous and source.flags.c_contiguous):
        np.copyto(target, source)
        return
    parts = zip(*(np.array_split(a.reshape(-1), count) for a in (target, source)), strict=True)
    locks = [threading.Lock() for _ in range(count)]
    cancelled = False

    def copy_part(lock: threading.Lock, part: tuple[NDArray[Any], NDArray[Any]]) -> None:
        with lock:
            if not cancelled:
                np.copyto(*part)

    threads = [threading.Thread(target=copy_part, args=a) for a in zip(locks, parts, strict=True)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException:
        # None may write once the memory is another run's. An interrupted join cannot be repeated.
        cancelled = True
        for lock in locks:
            with lock:
                pass
        raise
