"""What tests of several parts share."""

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
import textwrap
import time
import traceback

SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")


def run_python(source, *, env=None, timeout=120):
    """Run `source` in a new interpreter. It must end well, and say nothing on stderr."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def new_memfd(size):
    """A stand-in for a dma-buf. conda-forge's Python has no `os.memfd_create`."""
    fd = ctypes.CDLL(None).memfd_create(b"dma-buf", 2)  # MFD_ALLOW_SEALING, for udmabuf
    os.ftruncate(fd, size)
    return fd


USER_EVENTS = []  # those of the current test


def user_event(context):
    """A new user event. The test is skipped where a command cannot wait for one."""
    import pyopencl as cl
    import pytest

    from armalloc.opencl._driver.quirks import hangs_on_user_events

    if hangs_on_user_events(context.devices[0]):
        pytest.skip("PoCL's single-threaded device deadlocks on a user event, without armalloc too")
    USER_EVENTS.append(event := cl.UserEvent(context))
    return event


def eventually(condition, seconds=20):
    """Whether `condition()` comes true, for what another thread brings about."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())


def interruptions(action, within=None):
    """Call `action` with Ctrl-C at each place in turn where Python hears it, and yield after each.

    Destructors are spared: Python reports what they raise, and carries on.
    """

    def press(frame, event, function):
        nonlocal left
        if event == "c_return" and function.__name__ == "__enter__":  # Python's own to guard
            return
        if event not in ("call", "c_return") or "armalloc" not in frame.f_globals.get(
            "__name__", ""
        ):
            return
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        if not callers & {"__del__", "remove"}:  # the second is a weak dictionary's callback
            left -= 1
            if left < 0:
                raise KeyboardInterrupt

    for place in itertools.count():
        left = place
        with contextlib.suppress(KeyboardInterrupt), within or contextlib.nullcontext():
            sys.setprofile(press)
            try:
                kept = action()  # noqa: F841 (so that it dies unwatched)
            finally:
                sys.setprofile(None)
        if left >= 0:
            assert place
            return
        yield


def skip_where_threads_deadlock(queue):
    """For a test in which several threads enqueue on one queue."""
    import pytest

    from armalloc.opencl._driver.quirks import runs_commands_at_once

    if runs_commands_at_once(queue.device):
        pytest.skip("PoCL's single-threaded device deadlocks under threads, without armalloc too")


def skip_where_kernels_hold_memory(queue):
    """For a test that memory goes back while a kernel that used it still exists."""
    import pytest

    from armalloc.opencl._driver.quirks import kernels_hold_arguments

    if kernels_hold_arguments(queue.device):
        pytest.skip("this driver's kernels keep their last arguments alive, without armalloc too")
