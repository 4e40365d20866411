"""What is known of drivers by their names, because a probe would crash, hang or need a clock."""

import re

import pyopencl as cl

_NVIDIA = 0x10DE


def _pocl_release(device: cl.Device) -> int | None:
    found = re.search(r"\bpocl (\d+)", device.platform.version, re.IGNORECASE)
    return int(found[1]) if found else None


def _pocl_version(device: cl.Device) -> int | None:
    """The major version, on PoCL's CPU devices."""
    is_local_cpu = device.type & cl.device_type.CPU and "pocl-remote" not in device.version
    return _pocl_release(device) if is_local_cpu else None


def corrupts_sub_buffers(device: cl.Device) -> bool:
    """Whether any command on a sub-buffer may abort or go astray, as on PoCL's remote devices."""
    return "pocl-remote" in device.version and (_pocl_release(device) or 7) < 7


def tracks_overlaps(context: cl.Context) -> bool:
    """Whether overlapping sub-buffers crash it when destroyed in any order but youngest first.

    It may also crash if one is made during a command, and its launches slow down as they pile up.
    """
    return context.devices[0].vendor_id == _NVIDIA


def keeps_migration_lists(platform: cl.Platform) -> bool:
    """Whether a migration that has to wait uses its caller's list of buffers, and not a copy.

    pyopencl's ImmediateAllocator migrates each new buffer, with the list on its stack.
    """
    return platform.vendor.startswith("NVIDIA")


def races_across_queues(device: cl.Device) -> bool:
    """Whether two queues at work on separate sub-buffers of one buffer give wrong bytes."""
    return device.platform.name == "rusticl" and device.name.startswith("zink")


def mishandles_rect_copies(device: cl.Device) -> bool:
    """Whether rectangular and image copies of a sub-buffer go wrong.

    PoCL before 7 crashes in them, and Rusticl applies the wrong offset.
    """
    return device.platform.name == "rusticl" or 0 < (_pocl_version(device) or 0) < 7


def refuses_images_of_parts(device: cl.Device) -> bool:
    """Whether it makes no image over a sub-buffer, though its memory is the host's."""
    return _pocl_version(device) is not None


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


def misreads_images_of_parts(device: cl.Device) -> bool:
    """Whether an image over a sub-buffer shows other bytes than the sub-buffer's."""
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
