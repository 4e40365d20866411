import ctypes

import pyopencl as cl

loader: ctypes.CDLL
OUT_OF_MEMORY_STATUSES: tuple[int, ...]

def finish(queue: cl.CommandQueue) -> None: ...
