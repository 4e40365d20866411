import pytest

from armalloc.cli import main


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
