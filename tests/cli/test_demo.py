import re

import numpy as np
import pytest
from PIL import Image

from armalloc.cli import main
from armalloc.cli._demo import PHOTOGRAPH, contenders, numpy_layers
from tests.support import run_python


def demo(*arguments, megapixels=0):
    return main(["demo", *map(str, arguments), "--megapixels", str(megapixels)])


def test_the_demo_holds_a_fraction_of_the_plain_ways_bytes(queue, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(contenders, "FRAMES", 1)
    assert demo("--output", tmp_path / "out.png", megapixels=2) == 0
    output = capsys.readouterr().out
    assert queue.device.name.strip() in output and "512 x 600, repeated to 1632 x 1225" in output
    sizes = re.findall(r" ms +([\d,]+) bytes", output)
    plain, tiled, unpooled, pooled, network = (int(size.replace(",", "")) for size in sizes)
    assert 2 * tiled < plain and 4 * network < unpooled < pooled
    before, after = (np.array(Image.open(p), float) for p in (PHOTOGRAPH, tmp_path / "out.png"))
    assert np.abs(np.diff(after, axis=1)).mean() > 1.2 * np.abs(np.diff(before, axis=1)).mean()


@pytest.mark.parametrize(("mode", "size"), [("L", (1, 1)), ("RGBA", (37, 5)), ("I;16", (8, 9))])
def test_a_flat_picture_of_any_shape_comes_back_as_it_was(tmp_path, mode, size):
    grey = {"L": 100, "RGBA": (100, 100, 100, 255), "I;16": 100 << 8}[mode]
    Image.new(mode, size, grey).save(tmp_path / "in.png")
    assert demo(tmp_path / "in.png", "--output", tmp_path / "out.png") == 0
    assert np.array_equal(Image.open(tmp_path / "out.png"), np.full((*size[::-1], 3), 100))


def test_a_wrong_result_is_noticed(queue, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(numpy_layers.LAYERS, "add", np.subtract)
    assert demo("--output", tmp_path / "out.png") == 1
    assert "differs from NumPy" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_bad_pictures_are_refused(tmp_path, capsys):
    cut = tmp_path / "cut.jpg"
    cut.write_bytes(PHOTOGRAPH.read_bytes()[:5000])
    for arguments in ([cut], [tmp_path / "absent.png"], [cut, "--output", cut]):
        assert demo(*arguments) == 2
        assert str(arguments[0]) in capsys.readouterr().err


def test_without_a_driver_both_commands_say_how_to_get_one(tmp_path):
    output = run_python(
        f"""
        from armalloc.cli import main
        assert main(["devices"]) == 0
        assert main(["demo", "--megapixels", "0", "--output", {str(tmp_path / "out.png")!r}]) == 0
        """,
        env={"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""},
    )
    assert output.count("pocl-opencl-icd") == 2 and "armalloc.map_tiles" in output
