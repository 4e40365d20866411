import json
import subprocess
import sys

import pytest

from armalloc import planning
from tests.planning.formats.models import TRANSFORMER, model

REPORT = """\
buffers            3
without reuse  3,584 bytes     3.50 KiB
plan           3,072 bytes     3.00 KiB
lower bound    3,072 bytes     3.00 KiB
optimal        yes

live at the peak (time 0):
  2,048 bytes  a
  1,024 bytes  c
"""


def test_the_report(armalloc):
    assert armalloc("plan trace.csv") == (0, REPORT, "")


def test_json_and_files(armalloc, folder):
    code, out, _ = armalloc("plan trace.csv --json --time-limit 5 -o plan.csv --plot plan.png")
    assert code == 0
    assert json.loads(out) == {
        "buffers": 3,
        "total_bytes": 3584,
        "size": 3072,
        "lower_bound": 3072,
        "optimal": True,
        "fits": True,
        "capacity": None,
        "gaps_treated_as_live": False,
        "peak_buffers": [{"id": "a", "size": 2048}, {"id": "c", "size": 1024}],
    }
    assert (folder / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert armalloc("validate plan.csv")[0] == 0


def test_blobs(armalloc):
    report = json.loads(armalloc("plan trace.csv --blobs --json -o blobs.csv")[1])
    assert report["blob_sizes"] == [2048, 1024]
    assert armalloc("validate blobs.csv")[0] == 0


@pytest.mark.parametrize(
    ("size", "nbytes"), [("3072", 3072), ("3kib", 3072), ("4kB", 4000), ("1.5MiB", 1572864)]
)
def test_capacity_units(armalloc, size, nbytes):
    assert json.loads(armalloc(f"plan trace.csv --json --capacity {size}")[1])["capacity"] == nbytes


@pytest.mark.parametrize("kind", ["", "--blobs"])
def test_no_fit_exits_with_1_and_writes_nothing(armalloc, folder, kind):
    code, out, err = armalloc(f"plan trace.csv --capacity 3kB --json -o plan.csv {kind}")
    assert (code, json.loads(out)["fits"], json.loads(out)["proven"]) == (1, False, True)
    assert "no fit" in err
    assert not (folder / "plan.csv").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("plan absent.csv", "absent.csv: cannot be read"),
        ("plan trace.csv --capacity 1M", "MiB"),
        ("plan trace.csv --capacity 1.024", "not a size"),
        ("plan trace.csv --time-limit nan", "seconds"),
        ("plan trace.csv --dim batch", "batch=1"),
        ("plan trace.csv --dim n=1 --dim n=2", "both 1 and 2"),
        ("plan trace.csv --blobs --plot a.png", "offset plans"),
        ("plan trace.csv -o ./trace.csv", "overwrite the input"),
        ("plan trace.csv -o link.csv", "overwrite the input"),
        ("plan trace.csv -o a.png --plot a.png", "overwrite the file of --output"),
        ("plan trace.csv -o absent/plan.csv", "absent/plan.csv: No such"),
        ("plan trace.csv -o .", "Is a directory"),
        ("plan trace.csv -o model.onnx", "cannot be saved as an ONNX model"),
        ("plan trace.csv -o model.tflite", "cannot be saved as a TensorFlow Lite model"),
        ("plan trace.csv --blobs -o plan.png", "cannot be saved as a picture"),
        ("plan trace.csv --blobs --reorder", "offset plans"),
        ("plan trace.csv -o plan.csv --plot plan.doc", "unknown picture format"),
    ],
)
def test_bad_input_exits_with_2_before_planning(armalloc, folder, monkeypatch, line, message):
    (folder / "link.csv").symlink_to("trace.csv")
    monkeypatch.delattr("armalloc.cli.plan._planner")
    code, out, err = armalloc(line)
    assert (code, out) == (2, "")
    assert message in err


def test_gaps_are_reported(armalloc, folder):
    (folder / "gaps.csv").write_text("id,lower,upper,size,gaps\na,0,9,4,2-4\n")
    _, out, err = armalloc("plan gaps.csv")
    assert "not proven: gaps are treated as live" in out
    assert err.startswith("armalloc: warning: gaps.csv: gaps")
    report = json.loads(armalloc("plan gaps.csv --json")[1])
    assert (report["gaps_treated_as_live"], report["optimal"]) == (True, False)


def test_control_characters_never_reach_the_terminal(armalloc, folder):
    name = "\x1b[2J\x9b\u202e$x<y$"
    (folder / "odd.csv").write_text(f"id,lower,upper,size\n{name},0,9,4\n", "utf-8")
    assert r"\x1b[2J\x9b\u202e$x<y$" in armalloc("plan odd.csv")[1]
    out = armalloc("plan odd.csv --json")[1]
    assert out.isascii()
    assert json.loads(out)["peak_buffers"][0]["id"] == name
    assert "\x1b" not in armalloc("plan \x1b.csv")[2] + armalloc("plan odd.csv --\x1b")[2]


def test_a_model_takes_its_dimensions(armalloc, folder):
    (folder / "model.onnx").write_bytes(model(TRANSFORMER).SerializeToString())
    code, _, err = armalloc("plan model.onnx --dim batch=1")
    assert code == 2
    assert "need values: seq;" in err
    assert armalloc("plan model.onnx --dim batch=1 --dim seq=4")[0] == 0


@pytest.mark.parametrize(
    "options",
    ["--inplace", "--reorder", "--seed 0", "--threads 2", "--seed 1 --blobs --capacity 9kB"],
)
def test_an_option_without_effect_is_reported(armalloc, options):
    code, _, err = armalloc(f"plan trace.csv {options}")
    assert code == 0 and err.startswith(f"armalloc: warning: {options.split()[0]} had no effect: ")
    assert armalloc("plan trace.csv --seed 1 --threads 2 --time-limit 1")[2] == ""


def test_a_plan_on_standard_output_has_it_to_itself(folder):
    command = [sys.executable, "-m", "armalloc", "plan", "trace.csv", "-o", "/dev/stdout"]
    with (folder / "plan.csv").open("w") as out:
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, check=True)
    assert planning.read_trace("plan.csv").fixed.tolist() == [1024, 1024, 0]
    assert done.stderr == REPORT


@pytest.fixture
def tflite_model(folder):
    pytest.importorskip("tflite_micro")
    from tests.planning.formats.tflite.models import two_branches

    (folder / "model.tflite").write_bytes(two_branches().pack())


@pytest.mark.usefixtures("tflite_model")
def test_the_report_says_what_each_option_saved(armalloc):
    code, out, err = armalloc("plan model.tflite --inplace --reorder -o planned.tflite")
    assert (code, err) == (0, "")
    assert out.splitlines()[1:9] == [
        "without reuse  1,104 bytes     1.08 KiB",
        "unplanned        800 bytes        800 B",
        "as written       768 bytes        768 B",
        "inplace saves    224 bytes        224 B",
        "reorder saves    240 bytes        240 B",
        "plan             304 bytes        304 B",
        "lower bound      304 bytes        304 B",
        "optimal        yes",
    ]
    _, out, err = armalloc("plan planned.tflite --inplace --reorder --json -o plan.csv")
    report = json.loads(out)
    assert "--reorder had no effect" in err and "--inplace" not in err
    assert (report["size"], report["savings"]["reorder"], len(report["steps"])) == (304, 0, 7)
    assert report["size_as_written"] - report["savings"]["inplace"] == 304
    assert report["offsets"]["t0.2"] == report["offsets"]["t0.3"]
    assert armalloc("validate plan.csv")[0] == 0


@pytest.mark.usefixtures("tflite_model")
def test_a_model_that_does_not_fit(armalloc, folder):
    code, out, _ = armalloc("plan model.tflite --inplace --capacity 543 --json -o planned.tflite")
    assert (code, json.loads(out)["proven"]) == (1, True)
    assert not (folder / "planned.tflite").exists()


def test_one_plan_is_saved_to_every_output(armalloc, folder):
    assert armalloc("plan trace.csv -o plan.csv -o plan.h -o plan.csv") == (0, REPORT, "")
    assert armalloc("validate plan.csv")[0] == 0
    assert "PLAN_ARENA_SIZE 3072" in (folder / "plan.h").read_text()
    code, _, err = armalloc("plan trace.csv -o other.csv -o trace.csv")
    assert code == 2 and "overwrite the input" in err and not (folder / "other.csv").exists()


def test_csv_under_a_strange_suffix_gets_a_warning(armalloc):
    code, _, err = armalloc("plan trace.csv -o plan.out")
    assert code == 0 and "plan.out is CSV" in err and ".h" in err
    assert armalloc("plan trace.csv -o plan.out")[0] == 0


def test_csv_never_replaces_weights(armalloc, folder):
    weights = folder / "model.onnx.data"
    weights.write_bytes(b"\0\0\x80?")
    code, _, err = armalloc("plan trace.csv -o model.onnx.data")
    assert (code, "over a binary file" in err, weights.read_bytes()) == (2, True, b"\0\0\x80?")


@pytest.mark.parametrize(("name", "advice"), [("model.cc", "xxd -i"), ("plan.JSON", "--json")])
def test_csv_never_replaces_source_code_or_json(armalloc, folder, name, advice):
    (folder / name).write_text("mine")
    code, _, err = armalloc(f"plan trace.csv -o {name}")
    assert code == 2 and advice in err and (folder / name).read_text() == "mine"


def test_what_a_model_needs_is_named(armalloc, folder):
    (folder / "m.onnx").write_bytes(model(TRANSFORMER).SerializeToString())
    assert "no input has a dimension called 'Batch'" in armalloc("plan m.onnx --dim Batch=1")[2]
    err = armalloc("plan m.onnx --dim batch=1 --dim seq=4 --inplace --capacity 1")[2]
    assert "a plan with --reorder may be smaller" in err
    code, _, err = armalloc("validate m.onnx")
    assert code == 2 and "is an ONNX model, and only a plan in CSV" in err
