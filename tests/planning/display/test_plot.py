import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from armalloc import TraceError
from armalloc.planning import Graph, Plan, Step, Trace, plan, plan_graph, read_trace

TRACE = Trace([0, 3, 0], [3, 9, 9], [400, 300, 200], ids=["$x<y$", r"$\bad{$", "\x1b日本"])
PLAN = Plan(TRACE, np.array([0, 0, 500]), optimal=False)


def test_the_picture_shows_buffers_total_and_bound():
    ax = Figure().add_subplot()
    assert PLAN.plot(ax=ax) is ax.figure
    boxes = [path.get_extents().bounds for path in ax.collections[0].get_paths()]
    assert boxes == [(0, 0, 3, 400), (3, 0, 6, 300), (0, 500, 9, 200)]
    total, bound, top = ax.lines
    assert total.get_xydata().tolist() == [[0, 600], [3, 500], [9, 0]]
    assert (bound.get_ydata()[0], top.get_ydata()[0]) == (600, 700)


@pytest.mark.filterwarnings("error::UserWarning")
def test_ids_stay_text(tmp_path):
    figure = PLAN.plot(tmp_path / "plan.svg")
    names = [text.get_text().partition("\n")[0] for text in figure.axes[0].texts]
    assert names == ["$x<y$", r"$\bad{$", r"\x1b日本"]
    assert not any(text.get_parse_math() for text in figure.axes[0].texts)


def test_a_crowd_stays_small_and_its_largest_buffer_is_named(tmp_path):
    steps = np.arange(5000)
    trace = Trace(steps, steps + 1, np.where(steps == 4321, 900, 100))
    figure = Plan(trace, np.zeros_like(steps), optimal=True).plot(tmp_path / "plan.svg")
    assert figure.axes[0].texts[0].get_text() == "4321 (900 B)"
    assert (tmp_path / "plan.svg").stat().st_size < 200_000


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("columns", [([], [], []), ([0], [1], [0]), ([2**62], [2**62 + 1], [1])])
def test_degenerate_plans(tmp_path, columns):
    plan(Trace(*columns)).plot(tmp_path / "plan.PNG")
    assert (tmp_path / "plan.PNG").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(TraceError, match="unknown picture format"):
        PLAN.plot(tmp_path / "plan.csv")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setitem(sys.modules, "onnx.reference.ops", None)
    with pytest.raises(ImportError, match=r"pip install 'armalloc\[plot\]'"):
        PLAN.plot()
    with pytest.raises(ImportError, match=r"pip install 'armalloc\[onnx\]'"):
        read_trace("model.onnx")


def test_the_extras_load_only_when_used():
    code = "import sys, armalloc.cli; armalloc.cli.main(['-h']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    assert {"onnx", "matplotlib", "pyopencl"}.isdisjoint(loaded.split())


def test_a_graph_shows_its_aliases_and_what_each_option_saved():
    graph = Graph({"x": 512, "y": 512}, [Step("relu", ["x"], ["y"], inplace=True)], ["x"], ["y"])
    (ax,) = plan_graph(graph, inplace=True, reorder=True).plot().axes
    assert ax.get_title("left") == "1 buffer in 512 B, optimal (1.00 KiB without reuse)"
    assert [text.get_text() for text in ax.texts] == [
        "as written 1.00 KiB; inplace saves 512 B, reorder saves nothing",
        "x = y\n512 B",
    ]
