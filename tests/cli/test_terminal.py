import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import armalloc

# A search that reports once and then runs until it is interrupted.
ENDLESS = """
import sys, time
from armalloc import cli, planning
def plan(trace, progress, **options):
    progress(planning.Progress(3300, 3000, 0.0))
    time.sleep(100)
planning.plan = plan
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.fixture
def start(folder):
    environment = os.environ | {
        "PYTHONPATH": str(Path(armalloc.__file__).parents[1]),
        "PYTHONUNBUFFERED": "",
        "TERM": "xterm",
    }
    return lambda *words, **files: subprocess.Popen(
        [sys.executable, *words], env=environment, **files
    )


def test_progress_shows_on_a_terminal_and_ctrl_c_ends_it_cleanly(start, folder):
    screen, terminal = pty.openpty()
    with start("-c", ENDLESS, "plan", "trace.csv", "-o", "plan.csv", stderr=terminal) as command:
        os.close(terminal)
        shown = b""
        while b"best 3,300 bytes, 10.00% above the bound" not in shown:
            shown += os.read(screen, 4096)
        command.send_signal(signal.SIGINT)
        while not shown.endswith(b"\n"):
            shown += os.read(screen, 4096)
    os.close(screen)
    assert command.returncode == 130
    assert shown.endswith(b"\r\x1b[Karmalloc: interrupted\r\n")
    assert not (folder / "plan.csv").exists()


def test_a_closed_pipe_ends_in_silence(start):
    reader, writer = os.pipe()
    os.close(reader)
    command = start("-m", "armalloc", "plan", "trace.csv", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (command.communicate()[1], command.returncode) == (b"", 141)


def test_a_full_disk_is_an_error(start):
    with open("/dev/full", "w") as full:
        command = start("-m", "armalloc", "plan", "trace.csv", stdout=full, stderr=subprocess.PIPE)
    assert command.communicate()[1].endswith(b"No space left on device\n")
    assert command.returncode == 2
