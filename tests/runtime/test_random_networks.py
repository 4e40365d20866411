"""Networks with every feature give what plain NumPy gives."""

from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.random_networks import Mixer, check_random_network

SEEDS = st.integers(0, 1 << 32)


@given(SEEDS)
def test_on_the_host(seed):
    check_random_network(seed)


def test_on_a_device_and_on_both(queue):
    mixer = Mixer(queue.context)

    @given(SEEDS)
    def check(seed):
        check_random_network(seed, queue, mixer)

    check()
