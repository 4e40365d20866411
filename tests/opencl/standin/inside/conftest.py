"""Each check ends with no rule broken, and no buffer, event or descriptor left over."""

import gc
import weakref
from collections import defaultdict

import pyopencl as cl
import pytest

from armalloc.opencl._driver import device, findings
from tests.opencl.standin.inside.kit import Driver, Kernels
from tests.opencl.standin.modes import MODES

_findings_by_mode = defaultdict(dict)


@pytest.fixture(scope="session")
def kernels(context):
    return Kernels(context)


@pytest.fixture
def mode():
    return "strict"


@pytest.fixture(autouse=True)
def driver(mode, queue, kernels, monkeypatch):
    # To armalloc, each mode is a device that it has not met.
    monkeypatch.setattr(device, "_devices", weakref.WeakValueDictionary())
    monkeypatch.setattr(findings, "_findings", _findings_by_mode[mode])
    gc.freeze()  # collections are many here, and need not visit the modules
    driver = Driver(MODES[mode])
    yield driver
    queue.finish()
    try:
        driver.assert_nothing_left()
    finally:
        assert driver.take_broken_rules() == []


@pytest.fixture
def ordinary_arrays(driver):
    """Two may share a page by chance. Arm's driver then refuses the second, which is copied."""
    yield
    assert set(driver.take_broken_rules()) <= {"imports share a page"}


@pytest.fixture
def other_queue(context):
    return cl.CommandQueue(context)
