"""What is known of drivers by their names, because a probe would crash, hang or need a clock."""

import re

import pyopencl as cl

_NVIDIA = 0x10DE


def _pocl_version(device: cl.Device) -> int | None:
    """The major version, on PoCL's CPU devices."""
    found = re.search(r"\bpocl (\d+)", device.platform.version, re.IGNORECASE)
    return int(found[1]) if found and device.type & cl.device_type.CPU else None


def tracks_overlaps(context: cl.Context) -> bool:
    """Whether overlapping sub-buffers crash it when destroyed in any order but youngest first.

    Its launches also slow down as overlaps pile up.
    """
    return context.devices[0].vendor_id == _NVIDIA


def crashes_in_rect_copies(context: cl.Context) -> bool:
    """Whether rectangular and image copies of sub-buffers crash it, as on PoCL before 7."""
    return all(0 < (_pocl_version(device) or 0) < 7 for device in context.devices)


def hangs_on_user_events(device: cl.Device) -> bool:
    """PoCL's single-threaded device runs each command as it is enqueued. Before PoCL 5, it
    deadlocks on one that has to wait.
    """
    return _pocl_version(device) is not None and device.name.startswith(("basic", "cpu-minimal"))


def runs_commands_at_once(device: cl.Device) -> bool:
    """Whether a command has ended when its enqueue returns, since none can wait.

    Two threads that enqueue on one queue make one wait, and so deadlock it.
    """
    return hangs_on_user_events(device) and (_pocl_version(device) or 0) < 5


def _is_early_rusticl(device: cl.Device) -> bool:
    major = device.driver_version.partition(".")[0]
    return device.platform.name == "rusticl" and major.isdigit() and int(major) < 24


def forgets_flushed_work(device: cl.Device) -> bool:
    """Whether `clFinish` waits only if something was enqueued since the last `clFlush`."""
    return _is_early_rusticl(device)


def kernels_hold_arguments(device: cl.Device) -> bool:
    """Whether a buffer lives for as long as it is a kernel's argument, or an event names it."""
    return _is_early_rusticl(device)


def prefers_sleeping_waits(device: cl.Device) -> bool:
    """Whether to sleep until an event's callback, rather than spin on the event.

    Spinning takes a core from a CPU driver's workers. But Intel's is slow to call back, as GPUs'
    drivers are.
    """
    is_intels = device.platform.vendor.startswith("Intel")
    return bool(device.type & cl.device_type.CPU) and not is_intels
