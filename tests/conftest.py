import os
import signal
import threading

import pytest
from hypothesis import HealthCheck, settings

import armalloc as am
from tests.support import USER_EVENTS

# NVIDIA's compiler remarks on every kernel, and tests of whole programs want a silent stderr.
# Free-threaded Python remarks that pyopencl turns the GIL on.
os.environ["PYTHONWARNINGS"] = "ignore:Non-empty compiler output,ignore:The global interpreter lock"

# A shell starts background jobs deaf to Ctrl-C, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded and quick by default; `--hypothesis-profile=thorough` explores.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def complete_user_events():
    """NVIDIA's driver hangs when it destroys a context with a user event that was never set."""
    yield
    for thread in threading.enumerate() if USER_EVENTS else ():
        if isinstance(thread, threading.Timer):  # it may be about to set one
            thread.join(1)
    while USER_EVENTS:
        if (event := USER_EVENTS.pop()).command_execution_status > 0:
            event.set_status(0)


@pytest.fixture(scope="session")
def context():
    """The context that PYOPENCL_CTX picks. Without a driver, tests skip, and fail in CI."""
    try:
        import pyopencl as cl

        return cl.create_some_context(interactive=False)
    except Exception as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"no OpenCL device ({error}); on Debian: apt install pocl-opencl-icd")


@pytest.fixture(scope="session")
def queue(context):
    import pyopencl as cl

    return cl.CommandQueue(context)


@pytest.fixture(scope="session", params=["numpy", "cl-host", "cl-device"])
def allocator(request):
    if request.param == "numpy":
        return am.HostAllocator()
    from armalloc.opencl import ClAllocator

    return ClAllocator(request.getfixturevalue("queue"), request.param.removeprefix("cl-"))


@pytest.fixture(scope="session", params=[am.BlobLifetimeManager, am.OffsetLifetimeManager])
def kind(request):
    return request.param
