"""`armalloc devices`, and its self-test."""

import re

import pytest

import armalloc as am
from armalloc.cli import main


def test_it_reports_what_the_probes_found(queue, capsys):
    from armalloc.opencl import ClAllocator

    assert main(["devices"]) == 0
    section = capsys.readouterr().out.split(queue.device.name.strip())[1]
    allocator = ClAllocator(queue, "host")
    assert re.search(rf"alignment +{allocator.alignment} bytes", section)
    assert re.search(rf"host regions +{'shared' if allocator.zero_copy else 'copied'}", section)
    assert bool(re.search("mechanism +device memory", section)) != allocator.zero_copy


def test_a_crash_an_error_and_a_hang_are_reported_and_the_rest_still_runs(
    queue, capsys, monkeypatch, tmp_path
):
    from armalloc.cli import devices
    from armalloc.cli._devices import report

    (tmp_path / "faulty.py").write_text(
        "import os, signal\n"
        "from armalloc.cli._devices.report import _STEPS, serve\n"
        "def crash(queue): os.write(1, b'last words\\n'); os.kill(os.getpid(), signal.SIGKILL)\n"
        "_STEPS[:] = zip('abcd', [crash, lambda q: 1 / 0, lambda q: {'c': 'ok'}, "
        "lambda q: signal.pause()])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(report, "__name__", "faulty")
    monkeypatch.setattr(report, "_STEPS", [(name, None) for name in "abcd"])
    monkeypatch.setattr(devices, "_devices", lambda: [((0, 0), queue.device)])
    real_run = report.subprocess.run

    def run(command, **options):
        """The child that hangs is ended as soon as it has said all that it will."""
        if not command[-1].endswith("1)"):
            return real_run(command, **options)
        with report.subprocess.Popen(command, stdout=report.subprocess.PIPE) as child:
            said = child.stdout.readline() + child.stdout.readline()
            child.kill()
        raise report.subprocess.TimeoutExpired(command, options["timeout"], said)

    monkeypatch.setattr(report.subprocess, "run", run)
    assert main(["devices", "--check"]) == 1
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[3:]]
    assert rows == [
        "a FAILED: it crashed (Killed): last words",
        "b FAILED: ZeroDivisionError: division by zero",
        "c ok",
        f"d FAILED: it hung, and was ended after {report.SECONDS} s",
        "Failures: 3.",
    ]


def test_the_self_test_notices_a_lost_write(queue, monkeypatch):
    from armalloc.cli._devices.self_test import SelfTest, WrongResult
    from armalloc.opencl._memory.staging import Staging

    monkeypatch.setattr(Staging, "leave", lambda self, queue, part, start, user, written: None)
    with pytest.raises(WrongResult, match="on the device"):
        SelfTest(queue).regions()


def test_the_self_test_notices_a_block_that_is_never_freed(queue, monkeypatch):
    from armalloc.cli._devices.self_test import SelfTest, WrongResult

    monkeypatch.setattr(am.CustomAllocatorWrapper, "free", lambda self, handle: None)
    with pytest.raises(WrongResult, match="never freed"):
        SelfTest(queue).release_under_a_kernel()
