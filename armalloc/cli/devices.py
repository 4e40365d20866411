"""List the OpenCL devices and how each shares memory with the host, or test them."""

import argparse
import os
import platform
from collections.abc import Iterator
from typing import TYPE_CHECKING

from armalloc import __version__
from armalloc.cli._console import NO_FIT, SUCCESS, say, status_line

if TYPE_CHECKING:
    import pyopencl as cl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="test each device for a few seconds, and print a report to paste into a bug report",
    )


def run(args: argparse.Namespace) -> int:
    from armalloc.opencl._driver.device import DRIVER_ADVICE

    if args.check:
        say(*_describe_machine())
    devices = list(_devices())
    if not devices:
        say(f"No OpenCL device; {DRIVER_ADVICE}.")
        return NO_FIT if args.check else SUCCESS
    failures = 0
    for place, device in devices:
        say(f"PYOPENCL_CTX={place[0]}:{place[1]}  {device.name.strip()}")
        if args.check:
            failures += _check(*place)
        else:
            _list(device)
    if args.check:
        say(f"Failures: {failures}." if failures else "All passed.")
    return NO_FIT if failures else SUCCESS


def _devices() -> Iterator[tuple[tuple[int, int], "cl.Device"]]:
    import pyopencl as cl

    try:
        drivers = cl.get_platforms()
    except cl.Error:  # the loader found none
        return
    for driver_index, driver in enumerate(drivers):
        for index, device in enumerate(driver.get_devices()):
            yield (driver_index, index), device


def _list(device: "cl.Device") -> None:
    import pyopencl as cl

    from armalloc.cli._devices.facts import summary
    from armalloc.errors import ArmallocError
    from armalloc.opencl._driver.device import new_queue

    try:
        facts = summary(new_queue(cl.Context([device])))
    except (cl.Error, ArmallocError) as error:
        say(f"  does not work: {str(error).splitlines()[0]}")
    else:
        say(*(f"  {name:<22}{fact}" for name, fact in facts.items()))


def _check(driver_index: int, index: int) -> int:
    from armalloc.cli._devices.report import rows_of

    with status_line(lambda: "testing"):
        rows = list(rows_of(driver_index, index))
    say(*(f"  {row.name:<32}{row.text}" for row in rows))
    return sum(row.failed for row in rows)


def _describe_machine() -> list[str]:
    import numpy as np
    import pyopencl as cl

    return [
        f"armalloc {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"pyopencl {cl.VERSION_TEXT}",
        f"{platform.system()} {platform.release()} on {platform.machine()}, "
        f"pages of {os.sysconf('SC_PAGESIZE'):,} bytes",
    ]
