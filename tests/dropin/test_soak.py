import sys

from tests.dropin.soak import soak
from tests.support import skip_where_threads_deadlock


def test_a_short_soak(blocks):
    if hasattr(blocks, "queue"):
        skip_where_threads_deadlock(blocks.queue)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        assert "allocations" in soak(blocks, 10_000)
    finally:
        sys.setswitchinterval(interval)
