"""A loader reads its layers only once, so the checks in inside/ run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.opencl.standin import modes

LIVE_AT_EXIT = """
import pyopencl as cl
import armalloc as am
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper
from tests.opencl.standin.inside.kit import Custom, Kernels, dma_buf

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
kernels, custom = Kernels(queue.context), Custom(am.MemorySource.{source})
loaded = am.Runtime(dict(GpuAcc=custom), queue).load(kernels.chain(), "GpuAcc")
inputs = dict(x=dma_buf())
loaded.import_inputs(inputs)
loaded.run(inputs)
allocators = ClAllocator(queue, "device"), ClCustomAllocatorWrapper(custom, queue)
regions = [allocator.make_region(4096) for allocator in allocators]
views = [region.map() for region in regions]
"""
# The layer's rules are written for PoCL, and the command would test every device.
CHECK_POCL = f"""
from armalloc.cli import devices, main

found = [each for each in devices._devices() if each[1].platform.name == {modes.PLATFORM!r}]
devices._devices = lambda: found
raise SystemExit(main(["devices", "--check"]))
"""
CHECKS = sorted(Path(__file__).with_name("inside").glob("check_*.py"))


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def library(context, tmp_path_factory):
    import pyopencl as cl

    platforms = [platform.name for platform in cl.get_platforms()]
    require(modes.PLATFORM in platforms, "PoCL; on Debian: apt install pocl-opencl-icd")
    preprocess = "echo '#include <CL/cl_layer.h>' | cc -E -"
    has_headers = subprocess.run(preprocess, shell=True, capture_output=True).returncode == 0
    require(has_headers, "a C compiler and CL/cl_layer.h; on Debian: apt install opencl-headers")
    return modes.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def python(library, tmp_path):
    """Runs Python under the layer, and returns its output. It must succeed, and break no rule."""

    def run(*arguments, mode="strict", excused=()):
        log = tmp_path / "broken rules"
        done = subprocess.run(
            [sys.executable, *arguments],
            env=modes.environment(library, log, mode),
            cwd=modes.ROOT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Exception ignored" not in done.stderr
        assert set(log.read_text().splitlines()) <= set(excused)
        return done.stdout

    return run


@pytest.mark.parametrize("checks", CHECKS, ids=lambda path: path.stem)
def test_checks_pass(python, checks):
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", checks)
    assert "skipped" not in output


@pytest.mark.parametrize(("mode", "source"), [("card", "MALLOC"), ("khr", "DMA_BUF")])
def test_exit_with_live_imports_and_maps(python, mode, source):
    # A dying interpreter enqueues nothing: the driver's threads may be gone.
    excused = {"released while mapped", "destroyed while acquired"}
    assert python("-c", LIVE_AT_EXIT.format(source=source), mode=mode, excused=excused) == ""


@pytest.mark.parametrize("mode", ["strict", "mali", "card", "nvidia"])
def test_demo(python, mode, tmp_path):
    photo, result = tmp_path / "photo.png", tmp_path / "result.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)).save(photo)
    arguments = photo, "--output", result, "--megapixels", "0"
    output = python("-m", "armalloc", "demo", *arguments, mode=mode)
    assert "armalloc.Network" in output
    assert result.exists()


def test_the_self_test_passes_on_a_non_coherent_device(python):
    output = " ".join(python("-c", CHECK_POCL, mode="adreno").split())
    assert "mechanism CL_MEM_ALLOC_HOST_PTR" in output and "through map and unmap" in output
    assert "regions ok imports ok; copied: page-aligned arrays" in output
    assert output.endswith("All passed.")
