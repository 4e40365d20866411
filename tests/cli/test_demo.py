import re

import numpy as np
import pytest
from PIL import Image

from armalloc.cli import main
from armalloc.cli._demo import PHOTOGRAPH, numpy_layers
from tests.support import run_python


def figure(output, name):
    return int(re.search(rf"^{name} +([\d,]+) bytes", output, re.MULTILINE)[1].replace(",", ""))


def test_the_demo_runs_on_opencl_in_planned_memory(queue, tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path / "out.png")]) == 0
    output = capsys.readouterr().out
    assert queue.device.name.strip() in output and "MemoryPool" in output
    assert "49 intermediates" in output and "no, 0 bytes" in output
    bound = figure(output, "lower bound")
    assert bound <= figure(output, "planned") <= 1.02 * bound < figure(output, "without reuse") / 2
    held = dict(re.findall(r"^  (\w+).* ms +([\d,]+) bytes", output, re.MULTILINE))
    planned, unpooled, pooled = (int(size.replace(",", "")) for size in held.values())
    assert planned == figure(output, "planned") < 3 * 4 * 512 * 600  # less than three planes
    assert 0.99 * bound < unpooled < pooled
    before, after = (np.array(Image.open(p), float) for p in (PHOTOGRAPH, tmp_path / "out.png"))
    assert np.abs(np.diff(after, axis=1)).mean() > 1.2 * np.abs(np.diff(before, axis=1)).mean()


@pytest.mark.parametrize(("mode", "size"), [("L", (1, 1)), ("RGBA", (37, 5)), ("I;16", (8, 9))])
def test_a_flat_picture_of_any_shape_comes_back_as_it_was(tmp_path, mode, size):
    grey = {"L": 100, "RGBA": (100, 100, 100, 255), "I;16": 100 << 8}[mode]
    Image.new(mode, size, grey).save(tmp_path / "in.png")
    assert main(["demo", str(tmp_path / "in.png"), "--output", str(tmp_path / "out.png")]) == 0
    assert np.array_equal(Image.open(tmp_path / "out.png"), np.full((*size[::-1], 3), 100))


def test_a_wrong_result_is_noticed(queue, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(numpy_layers.LAYERS, "add", np.subtract)
    assert main(["demo", "--output", str(tmp_path / "out.png")]) == 1
    assert "differs from NumPy" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_bad_pictures_are_refused(tmp_path, capsys):
    cut = tmp_path / "cut.jpg"
    cut.write_bytes(PHOTOGRAPH.read_bytes()[:5000])
    for arguments in ([cut], [tmp_path / "absent.png"], [cut, "--output", cut]):
        assert main(["demo", *map(str, arguments)]) == 2
        assert str(arguments[0]) in capsys.readouterr().err


def test_without_a_driver_both_commands_say_how_to_get_one(tmp_path):
    output = run_python(
        f"""
        from armalloc.cli import main
        assert main(["devices"]) == main(["demo", "--output", {str(tmp_path / "out.png")!r}]) == 0
        """,
        env={"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""},
    )
    assert output.count("pocl-opencl-icd") == 2 and "NumPy on the host" in output
