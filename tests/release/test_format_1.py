"""What users stored with any release opens whole. Release 0.1 wrote format_1/: never rewrite it."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import armalloc as am
from armalloc.cli import main

STORED = Path(__file__).with_name("format_1")
COMMANDS = json.loads((STORED / "commands.json").read_text())
FIXED = {
    "ids": ["input", "a,b", "=größe", "empty"],
    "lower": [0, 1, 2, 0],
    "upper": [3, 4, 5, 1],
    "size": [2048, 512, 1024, 0],
    "alignment": [1, 64, 16, 1],
    "fixed": [-1, 2048, -1, -1],
    "hint": [0, -1, 4096, -1],
}
FREE = {
    "ids": ["x", "y", "z"],
    "lower": [0, 1, 3],
    "upper": [3, 4, 5],
    "size": [2048, 512, 1024],
    "alignment": [1, 64, 16],
    "fixed": [-1] * 3,
    "hint": [-1] * 3,
}
OFFSETS = [0, 2048, 2560, 0]


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def columns(trace):
    return {name: list(getattr(trace, name)) for name in FIXED}


def test_a_pickled_trace():
    trace = load("trace")
    assert (type(trace), columns(trace), trace.has_gaps) == (am.Trace, FIXED, True)


def test_a_pickled_plan():
    plan = load("plan")
    assert (type(plan), columns(plan.trace)) == (am.Plan, FIXED)
    assert (plan.offsets.tolist(), plan.size, plan.optimal) == (OFFSETS, 3584, False)


def test_a_pickled_blob_plan():
    blobs = load("blob_plan")
    assert (type(blobs), columns(blobs.trace)) == (am.BlobPlan, FREE)
    assert (blobs.blob_of.tolist(), blobs.sizes.tolist()) == ([0, 1, 0], [2048, 512])
    assert (blobs.alignments.tolist(), blobs.lower_bound) == ([16, 64], 2560)


def test_pickled_infos_and_enums():
    assert load("tensor_info") == am.TensorInfo((2, 3), np.float32)
    assert load("memory_source") is am.MemorySource.MALLOC | am.MemorySource.DMA_BUF
    assert load("memory_affinity") is am.MemoryAffinity.OFFSET


def run(network):
    with am.Runtime().load(network) as loaded:
        outputs = loaded.run({"x": np.ones((2, 3), np.float32)})
    return {name: array.ravel().tolist() for name, array in outputs.items()}


def test_a_pickled_network_runs():
    assert run(load("network")) == {
        "quotient": [0, 0, 0, 1, 1, 1],
        "rest": [-1, -2, -3, 0, -1, -2],
        "x": [1] * 6,
        "scaled": [3, 5, 7, 9, 11, 13],
    }


def test_a_pickled_network_can_be_extended_from_its_pickled_value():
    network, total = load("network_in_progress")
    assert (total.name, total.info) == ("sum", am.TensorInfo((2, 3), np.float32))
    network.add_output("square", network.add_layer(np.square, [total], total.info))
    assert run(network)["square"] == [1, 4, 9, 16, 25, 36]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trace", FREE),
        ("fixed_trace", FIXED),
        ("plan", FIXED | {"fixed": OFFSETS}),
        ("blob_plan", FREE | {"fixed": [0, 2048, 0]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*blob")
def test_a_csv_file_is_read_whole(name, expected):
    assert columns(am.read_trace(STORED / f"{name}.csv")) == expected


@pytest.mark.parametrize(
    ("pickled", "name"), [("trace", "fixed_trace"), ("plan", "plan"), ("blob_plan", "blob_plan")]
)
def test_a_csv_file_is_written_as_it_was(pickled, name, tmp_path):
    load(pickled).save(tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == (STORED / f"{name}.csv").read_bytes()


@pytest.mark.parametrize("command", COMMANDS)
def test_json_keeps_every_key_and_its_meaning(command, capsys, monkeypatch):
    monkeypatch.chdir(STORED)
    assert main(command.split()) == COMMANDS[command]["status"]
    now, released = json.loads(capsys.readouterr().out), COMMANDS[command]["output"]
    assert {key: now[key] for key in released} == released
