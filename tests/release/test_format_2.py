"""What users stored with any release opens whole. Release 0.2 wrote format_2/: never rewrite it."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import armalloc as am
from armalloc.cli import main

STORED = Path(__file__).with_name("format_2")
COMMANDS = json.loads((STORED / "commands.json").read_text())
SIZES = {"x": 1024, "w": 64, "h": 4096, "g": 4096, "part": 2048, "y": 512}
STEPS = (
    am.Step("conv", ["x", "w"], ["h"], scratch=[512, 64], state=["counter"]),
    am.Step("relu", ["h"], ["g"], inplace=["h"]),
    am.Step("slice", ["g"], ["part"], view=True, view_offset=2048),
    am.Step("pool", ["part"], ["y"], scratch=128, barrier=True),
)


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_a_pickled_graph():
    graph = load("graph")
    assert (type(graph), dict(graph.sizes), graph.steps) == (am.Graph, SIZES, STEPS)
    assert (graph.inputs, graph.outputs) == (("x",), ("y",))
    assert (graph.readonly, graph.external) == ({"x"}, {"w"})
    assert dict(graph.alignment) == {"h": 64, "y": 16}
    assert am.plan_graph(graph, inplace=True).size <= 5696


def test_a_pickled_plan_of_a_graph(tmp_path):
    plan = load("graph_plan")
    assert (type(plan), plan.steps, list(plan.order)) == (am.GraphPlan, STEPS, [0, 1, 2, 3])
    assert (plan.size, plan.lower_bound, plan.size_as_written) == (5696, 5696, 8192)
    assert (plan.savings, plan.optimal) == ({"inplace": 2496, "reorder": 0}, False)
    assert dict(plan.offsets) == {"x": 4096, "h": 0, "g": 0, "part": 2048, "y": 4096}
    assert plan.scratch_offsets == ((5120, 5632), (), (), (4608,))
    plan.save(tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == (STORED / "graph_plan.csv").read_bytes()


def test_pickled_progress():
    assert load("progress") == am.Progress(10, 8, 0.5)


def test_a_pickled_graph_of_an_onnx_model():
    graph = load("onnx_graph")
    assert dict(graph.sizes) == dict.fromkeys("xaby", 1024)
    assert am.plan_graph(graph, inplace=True).size == 2048


def test_a_pickled_graph_and_plan_of_a_tflite_model(tmp_path):
    pytest.importorskip("tflite")
    graph, plan = load("tflite_graph"), load("tflite_plan")
    assert dict(graph.sizes) == dict(plan.graph.sizes) and len(graph.steps) == 7
    assert am.plan_graph(graph, inplace=True).size <= plan.size == 544
    assert [plan.offsets[name] for name in ("x", "t0.2", "t0.3", "t0.5")] == [512, 256, 256, 0]
    plan.save(tmp_path / "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == (STORED / "planned.tflite").read_bytes()


def test_a_pickled_plan_of_a_network():
    plan = load("network_plan")
    assert (type(plan), plan.offsets.tolist(), plan.size) == (am.Plan, [0, 256, 128], 320)
    assert plan.trace.ids[0] == "multiply#0 = negated"


def frame(rows):
    return {"x": np.arange(4 * rows, dtype=np.float32).reshape(rows, 4), "gain": 2}


def test_a_pickled_network_with_state_and_views_runs():
    with am.Runtime().load(load("network")) as loaded:
        first, _, third = (loaded.run(frame(rows)) for rows in (8, 4, 4))
        assert first["tail"].tolist() == [-28, -30, -40, -42, -44, -46, -56, -58, -60, -62]
        assert (third["tail"].tolist(), third["older"].tolist()) == ([-28, -30], [44, 43, 42, 41])
        assert loaded.state["total"].tolist() == [-104, -109, -114, -119]
        assert loaded.state["older"].tolist() == [-80, -83, -86, -89]


def test_a_pickled_network_can_be_extended_from_its_pickled_view():
    network, view, gain = load("network_in_progress")
    network.add_output("more", network.add_layer(np.multiply, [view[1:], gain]))
    with am.Runtime().load(network) as loaded:
        assert loaded.run(frame(4))["more"].tolist() == [-60]


@pytest.mark.parametrize("command", COMMANDS)
def test_json_keeps_every_key_and_its_meaning(command, capsys, monkeypatch):
    for reader in ("onnx", "tflite"):
        if reader in command:
            pytest.importorskip(reader)
    monkeypatch.chdir(STORED)
    assert main(command.split()) == COMMANDS[command]["status"]
    now, released = json.loads(capsys.readouterr().out), COMMANDS[command]["output"]
    assert released.keys() <= now.keys()
    for key in released.keys() - {"offsets", "error"}:  # another plan or wording is as good
        assert now[key] == released[key], key
    assert now.get("offsets", {}).keys() == released.get("offsets", {}).keys()
