import pytest

from tests.dropin.blocks import DeviceBlocks, HostBlocks


@pytest.fixture(scope="module", params=["numpy", "opencl"])
def blocks(request):
    if request.param == "numpy":
        return HostBlocks()
    return DeviceBlocks(request.getfixturevalue("queue"))


@pytest.fixture
def pool(blocks):
    pool = blocks.make_pool()
    yield pool
    pool.check()
