import sys

from tests.dropin.soak import soak


def test_a_short_soak(blocks):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        assert "allocations" in soak(blocks, 10_000)
    finally:
        sys.setswitchinterval(interval)
