import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import armalloc as am
from armalloc.cli import main

# With the inherited one, through which the programs' libraries may be installed.
SEARCH_PATH = os.pathsep.join(
    filter(None, [str(Path(am.__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a trace whose peak is 3 KiB."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.csv").write_text("id,lower,upper,size\na,0,3,2048\nb,3,9,512\nc,0,9,1024\n")
    return tmp_path


@pytest.fixture
def armalloc(folder, capsys):
    """Run a command line; give its exit code, output and errors."""
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.fixture
def python(folder):
    """Save `source` as script.py, and run Python with these arguments."""

    def run(*arguments, source=None, stdin=None, **environment):
        if source is not None:
            (folder / "script.py").write_text(textwrap.dedent(source).lstrip())
        environment = os.environ | {"PYTHONPATH": SEARCH_PATH} | environment
        done = subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return done.returncode, done.stdout, done.stderr

    return run
