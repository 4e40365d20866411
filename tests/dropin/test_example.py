import runpy
from pathlib import Path


def test_the_wave_equation(context, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["wave", "--points=20000", "--grids=2", "--steps=12"])
    runpy.run_path(Path(__file__).parents[2] / "examples/wave_equation.py", run_name="__main__")
    assert "changed no result" in capsys.readouterr().out
