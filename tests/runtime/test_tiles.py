"""Stages: what they give, what they take, and how they fail."""

from tests.runtime.tiled_networks import check_random_network


def test_random_networks_on_the_host_give_the_whole_result():
    assert sum(map(check_random_network, range(40))) >= 15


def test_random_networks_on_a_device_give_the_whole_result(queue):
    assert sum(check_random_network(seed, queue) for seed in range(16)) >= 6
