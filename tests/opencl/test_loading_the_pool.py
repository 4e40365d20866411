"""What rests on pyopencl's insides is loaded late, tried out, and done without if need be."""

import pytest

from tests.support import run_python

USE = """
import sys
import numpy as np
import pyopencl.array
import armalloc as am
import armalloc.opencl

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
armalloc.opencl.ClAllocator(queue).make_region(64).map()
am.Runtime(queue=queue).load(am.Network(), "GpuAcc").close()
assert "Pool" in dir(armalloc.opencl)
assert not [name for name in sys.modules if name.startswith("armalloc.opencl._dropin")]
{sabotage}
pool = armalloc.opencl.Pool(queue)
for _ in range(3):
    assert pyopencl.array.to_device(queue, np.ones(8), allocator=pool).get().sum() == 8
    queue.finish()
assert (pool.active_bytes, pool.stats().regions) == (0, 1)
kept = [pool(64), pool(64)]
kept.append(kept)  # until the exit
print(type(kept[0]).__module__.rpartition(".")[2])
"""
WEAK_REFERENCES = "cl.Buffer = type('Buffer', (cl.Buffer,), {})"
NO_RETURN = """
from armalloc.opencl._dropin import wrapper_reuse
wrapper_reuse.PooledBuffer.release = lambda self: None
"""


@pytest.mark.parametrize(
    ("before", "sabotage", "route"),
    [
        ("", "", "wrapper_reuse"),
        (WEAK_REFERENCES, "", "pooled_buffer"),
        ("", NO_RETURN, "pooled_buffer"),
    ],
    ids=["known layout", "unknown layout", "failed trial"],
)
def test_the_route_that_a_pool_takes(context, before, sabotage, route):
    source = f"import pyopencl as cl\n{before}\n{USE.format(sabotage=sabotage)}"
    assert run_python(source) == route + "\n"
