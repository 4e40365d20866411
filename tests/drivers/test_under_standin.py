"""A loader reads its layers only once, so the checks in inside/ run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.drivers import standin

CHECKS = sorted(Path(__file__).with_name("inside").glob("check_*.py"))


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def library(context, tmp_path_factory):
    import pyopencl as cl

    platforms = [platform.name for platform in cl.get_platforms()]
    require(standin.PLATFORM in platforms, "PoCL; on Debian: apt install pocl-opencl-icd")
    preprocess = "echo '#include <CL/cl_layer.h>' | cc -E -"
    has_headers = subprocess.run(preprocess, shell=True, capture_output=True).returncode == 0
    require(has_headers, "a C compiler and CL/cl_layer.h; on Debian: apt install opencl-headers")
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def python(library, tmp_path):
    """Runs Python under the layer, and returns its output. It must succeed, and break no rule."""

    def run(*arguments, mode="strict"):
        log = tmp_path / "broken rules"
        done = subprocess.run(
            [sys.executable, *arguments],
            env=standin.environment(library, log, mode),
            cwd=standin.ROOT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert log.read_text() == ""
        return done.stdout

    return run


@pytest.mark.parametrize("checks", CHECKS, ids=lambda path: path.stem)
def test_checks_pass(python, checks):
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", checks)
    assert "skipped" not in output


@pytest.mark.parametrize("mode", ["strict", "arm_1_0", "card", "nvidia"])
def test_demo(python, mode, tmp_path):
    photo, result = tmp_path / "photo.png", tmp_path / "result.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)).save(photo)
    output = python("-m", "armalloc", "demo", photo, "--output", result, mode=mode)
    assert "NumPy on the host" not in output
    assert ("no, 0 bytes" in output) == (mode != "card")
    assert result.exists()
