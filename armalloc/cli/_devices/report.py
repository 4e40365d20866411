"""The report of `armalloc devices --check` on one device.

A driver may crash or hang, so the steps run in a child process, which this module also is. It
writes a line as each step ends. If it dies, another takes over from the next step.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyopencl as cl

from armalloc.cli._devices import facts
from armalloc.cli._devices.self_test import SelfTest
from armalloc.opencl._driver.device import new_queue
from armalloc.opencl._memory.mechanisms import MECHANISMS

SECONDS = 60  # for a child. A slow board spends most of its time on building kernels

Step = Callable[[cl.CommandQueue], dict[str, str]]


class Row(NamedTuple):
    name: str
    text: str
    failed: bool = False


def _test(name: str, test: Callable[[SelfTest], str]) -> Step:
    return lambda queue: {name: f"ok; {remark}" if (remark := test(SelfTest(queue))) else "ok"}


_TESTS = {
    "regions": SelfTest.regions,
    "imports": SelfTest.imports,
    "planned pools": SelfTest.planned_pools,
    "drop-in pool": SelfTest.drop_in_pool,
    "release under a kernel": SelfTest.release_under_a_kernel,
}
_STEPS: list[tuple[str, Step]] = [
    ("description", facts.claims),
    ("probes", facts.summary),
    ("other probes", lambda queue: {m.name: facts.finding(queue, m) for m in MECHANISMS}),
    *[(name, _test(name, test)) for name, test in _TESTS.items()],
]


def rows_of(platform: int, device: int) -> Iterator[Row]:
    step = 0
    while step < len(_STEPS):
        lines, fate = _run_child(platform, device, step)
        for line in lines:
            yield from (Row(*row) for row in json.loads(line))
        step += len(lines)
        if fate is not None or step < len(_STEPS):
            name = _STEPS[step][0] if step < len(_STEPS) else "exit"
            yield Row(name, f"FAILED: {fate or 'the process ended early'}", failed=True)
            step += 1


def _run_child(platform: int, device: int, step: int) -> tuple[list[bytes], str | None]:
    """The lines that it wrote, and what ended it, unless it ended well."""
    # With this process's path, or an unbuilt checkout in the working directory would be imported.
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve"
    command = [sys.executable, "-c", f"{start}({platform}, {device}, {step})"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").splitlines(), f"it hung, and was ended after {SECONDS} s"
    fate = None
    if done.returncode < 0:
        fate = f"it crashed ({signal.strsignal(-done.returncode)})"
    elif done.returncode:
        fate = f"it ended with status {done.returncode}"
    if fate and (said := done.stderr.decode(errors="replace").strip()):
        fate += f": {said.splitlines()[-1]}"
    return done.stdout.splitlines(), fate


def serve(platform: int, device: int, first_step: int) -> None:
    """In the child."""
    logging.getLogger("armalloc").disabled = True  # the report says what was copied
    with open(os.dup(1), "w", buffering=1) as parent:
        os.dup2(2, 1)  # drivers print too
        queue = None
        for name, step in _STEPS[first_step:]:
            try:
                if queue is None:
                    chosen = cl.get_platforms()[platform].get_devices()[device]
                    queue = new_queue(cl.Context([chosen]))
                rows = [Row(*fact) for fact in step(queue).items()]
            except Exception as error:
                cause = str(error).partition("\n")[0]
                rows = [Row(name, f"FAILED: {type(error).__name__}: {cause}", failed=True)]
            print(json.dumps(rows), file=parent)
