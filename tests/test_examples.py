import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, **environment):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    return subprocess.check_output(command, input="3\n", text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("custom_allocator", "Your number was 3\n"),
        ("large_file", "256 MiB shaded in "),
        ("nv12_ring", "brightness [16, 56, 96, 136, 176, 216], 5,760 bytes copied"),
        ("planned_pools", "HostAllocator: 3 in 8,192 bytes"),
        ("shared_frames", "corners [246, 245, 244, 243], 0 bytes copied"),
        ("threads", "[0, 1, 4, 9, 16, 25, 36, 49]"),
    ],
)
def test_without_a_device(name, expected):
    assert expected in output_of(name, PYOPENCL_CTX="no such platform")


def test_with_a_device(context):
    assert output_of("custom_allocator") == "Please enter a number: Your number was 3\n"
    assert "ClAllocator: 3 in 8,192 bytes" in output_of("planned_pools")


def test_the_denoiser_holds_and_copies_less_than_the_plain_way(context):
    rows = [line.replace(",", "").split() for line in output_of("denoiser").splitlines()[-2:]]
    (held, copied), (plain_held, plain_copied) = (map(int, row[1:3]) for row in rows)
    assert held == 4 * 4 * 720 * 1280 < plain_held
    assert copied == 0 if context.devices[0].host_unified_memory else copied <= plain_copied
