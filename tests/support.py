"""What tests of several parts share."""

import os
import subprocess
import sys
import textwrap
import time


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


def eventually(condition, seconds=20):
    """Whether `condition()` comes true, for what another thread brings about."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())
