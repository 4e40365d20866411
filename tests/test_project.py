"""The checkout itself: its layers, and what it says before it is built."""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import armalloc as am

ROOT = Path(__file__).parents[1]


@pytest.fixture
def unbuilt(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "armalloc", tmp_path / "armalloc", ignore=ignored)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def test_the_version_is_the_installed_one():
    assert am.__version__ == version("armalloc")


def test_an_unbuilt_checkout_says_what_to_do(unbuilt):
    # Without `site`, since an editable install would lend the copy its built modules.
    numpy_home = Path(sys.modules["numpy"].__file__).parents[1]
    source = f"import sys; sys.path[1:1] = [{str(numpy_home)!r}]; import armalloc"
    command = [sys.executable, "-S", "-c", source]
    done = subprocess.run(command, cwd=unbuilt, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{unbuilt}/armalloc is a checkout" in done.stderr and "make setup" in done.stderr


def test_a_cimport_that_points_up_breaks_the_layers(unbuilt, capfd):
    pytest.importorskip("importlinter")
    from tools.check_layers import check

    with (unbuilt / "armalloc/_native/spinlock.pxd").open("a") as declarations:
        declarations.write("from armalloc._pool cimport (\n    PoolManager,\n)\n")
    assert check(unbuilt) == 1
    assert "armalloc._native.spinlock -> armalloc._pool" in capfd.readouterr().out
