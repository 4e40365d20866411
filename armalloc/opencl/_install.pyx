"""`install()`. It is compiled, so that it adds no frame to an Array's warnings and little time."""

import threading
from functools import wraps

import pyopencl
import pyopencl.array

from armalloc.opencl._driver.device import new_queue
from armalloc.opencl._driver.interception import is_intercepted
from armalloc.opencl._driver.observer import Unrecorded
from armalloc.opencl._dropin.pool import Pool


cdef enum:
    # A pool keeps its context alive, and nothing tells when the program has dropped that.
    MOST_UNUSED_POOLS = 2

cdef dict pools = {}  # by the handles of context and device; None where arrays cannot be pooled
cdef object changing = threading.RLock()
cdef object construct = None  # pyopencl's own `Array.__init__`


def install():
    """Pool every ``pyopencl.array.Array`` that is made from now on and names no allocator.

    That includes those of ``zeros``, ``to_device``, arithmetic and any library, on any queue. Each
    context and device gets a `Pool` of its own. An array's ``allocator`` stays None.
    """
    global construct
    with changing:
        if construct is None:
            construct = pyopencl.array.Array.__init__
            pyopencl.array.Array.__init__ = wraps(construct)(pooled_init)


def installed_pools():
    return [pool for pool in pools.copy().values() if pool is not None]


def pooled_init(self, cq, shape, dtype, order="C", allocator=None, data=None, *rest, **keywords):
    if allocator is None and data is None:
        place = cq if cq is not None else keywords.get("_queue") or keywords.get("_context")
        pool = pool_for(place)
        if pool is not None:
            try:
                construct(self, cq, shape, dtype, order, pool, None, *rest, **keywords)
            except MemoryError:
                pass  # so that the driver has its try, and the program gets the error that it knows
            else:
                self.allocator = None  # else arrays made from it on another device would inherit it
                return
    construct(self, cq, shape, dtype, order, allocator, data, *rest, **keywords)


cdef object pool_for(place):
    if isinstance(place, pyopencl.CommandQueue):
        queue, context, device = place, place.context, place.device
    elif isinstance(place, pyopencl.Context):
        queue, context, device = None, place, place.devices[0]
    else:
        return None
    key = context.int_ptr, device.int_ptr
    try:
        return pools[key]
    except KeyError:
        return add_pool(key, queue, context, device)


cdef object add_pool(key, queue, context, device):
    with changing, Unrecorded():
        if key not in pools:
            unused = [each for each, pool in pools.items() if not (pool and pool.active_blocks)]
            for each in unused[:-MOST_UNUSED_POOLS]:
                del pools[each]
            for pool in installed_pools():
                pool.trim()
            # Without interception, a pool is safe only on the queues that it is told of.
            can_pool = is_intercepted(context)
            pools[key] = Pool(queue or new_queue(context, device)) if can_pool else None
        return pools[key]
