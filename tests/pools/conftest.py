import pytest

import armalloc as am


@pytest.fixture(scope="session", params=["numpy", "cl-host", "cl-device"])
def allocator(request):
    if request.param == "numpy":
        return am.HostAllocator()
    from armalloc.opencl import ClAllocator

    return ClAllocator(request.getfixturevalue("queue"), request.param.removeprefix("cl-"))


@pytest.fixture(scope="session", params=[am.BlobLifetimeManager, am.OffsetLifetimeManager])
def kind(request):
    return request.param
