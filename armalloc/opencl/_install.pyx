"""`install()`. It is compiled, so that it adds no frame to an Array's warnings and little time."""

from armalloc._recorder.trimming cimport LARGE, make_room

import threading
from functools import wraps

import pyopencl
import pyopencl.array

from armalloc._recorder.numpy_observer import update_allocators
from armalloc._recorder.trimming import set_device_pools
from armalloc.opencl._driver.device import Device, new_queue
from armalloc.opencl._driver.interception import is_intercepted
from armalloc.opencl._driver.observer import Unrecorded, uses_host_memory
from armalloc.opencl._dropin.pool import Pool


cdef enum:
    # A pool keeps its context alive, and nothing tells when the program has dropped that.
    MOST_UNUSED_POOLS = 2

cdef dict pools = {}  # by the handles of context and device; None where arrays cannot be pooled
cdef object changing = threading.RLock()
cdef object construct = None  # pyopencl's own `Array.__init__`
cdef size_t bytes_since_room_was_made = 0


class InstalledPool(Pool):
    # The driver frees its own memory as the last command on it ends, just as without a pool. Ours
    # would go a command later, and so raise the peak.
    _placement = "device"

    @staticmethod
    def _make_buffer(allocator, size):
        """Unlike a region's buffer it has no finalizer, so it may go inside NumPy's allocator."""
        return Device.of(allocator.queue).new_buffer(size)


def install():
    """Pool every ``pyopencl.array.Array`` that is made from now on and names no allocator.

        armalloc.opencl.install()
        total = pyopencl.array.to_device(queue, x) * 2 + 1  # three pooled arrays

    That includes those of ``zeros``, ``to_device``, arithmetic and any library, on any queue. Raw
    ``Buffer``s and ``Image``s stay the driver's. It lasts until the process ends, and a second call
    does nothing. ``armalloc run`` calls it by itself.

    Each context and device gets a `Pool` of its own. An array's ``allocator`` stays None. The pools
    give idle memory back when other buffers or arrays would otherwise raise the program's peak.
    """
    global construct
    with changing:
        if construct is None:
            construct = pyopencl.array.Array.__init__
            pyopencl.array.Array.__init__ = wraps(construct)(pooled_init)


def installed_pools():
    return [pool for pool in pools.copy().values() if pool is not None]


def pooled_init(self, cq, shape, dtype, order="C", allocator=None, data=None, *rest, **keywords):
    global bytes_since_room_was_made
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
                bytes_since_room_was_made += <size_t>self.nbytes
                if bytes_since_room_was_made >= LARGE:
                    bytes_since_room_was_made = 0
                    make_room(0, pool._core)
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
            # Without interception, a pool is safe only on the queues that it is told of.
            can_pool = is_intercepted(context)
            pools[key] = InstalledPool(queue or new_queue(context, device)) if can_pool else None
            set_device_pools(tuple(installed_pools()), can_pool and uses_host_memory(device))
            update_allocators()
        return pools[key]
