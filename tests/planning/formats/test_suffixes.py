import subprocess
import sys

import pytest

import armalloc as am

TRACE = am.Trace([0], [1], [4])
GRAPH_PLAN = am.plan_graph(am.Graph({"x": 4}, [], ["x"]))
SUBJECTS = [TRACE, am.plan(TRACE), am.plan_blobs(TRACE), GRAPH_PLAN]


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda each: type(each).__name__)
def test_no_model_is_replaced_and_other_names_mean_csv(tmp_path, subject):
    for name in ("m.tflite", "m.ONNX", ".onnx", "m.pte", "m.safetensors"):
        (tmp_path / name).write_bytes(b"a model")
        with pytest.raises(am.TraceError, match=r"end the name in \.csv"):
            subject.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == b"a model"
    for name in ("plan.txt", "plan", "onnx", "m.onnx.csv"):
        subject.save(tmp_path / name)
        assert am.read_trace(tmp_path / name).total_bytes == 4


def test_a_picture_is_drawn_or_refused(tmp_path):
    GRAPH_PLAN.save(tmp_path / "plan.svg")
    assert b"<svg" in (tmp_path / "plan.svg").read_bytes()
    with pytest.raises(am.TraceError, match="a trace cannot be saved as a picture"):
        TRACE.save(tmp_path / "plan.svg")


def test_csv_that_the_release_saved_under_any_name_is_read(tmp_path):
    for name in ("plan.h", "plan.png", "plan.pb"):
        (tmp_path / name).write_text("id,lower,upper,size\na,0,1,4\n")
        assert am.read_trace(tmp_path / name).ids == ("a",)


def test_a_trace_is_no_graph(tmp_path):
    TRACE.save(tmp_path / "trace.csv")
    with pytest.raises(am.TraceError, match="no steps; read it with read_trace"):
        am.read_graph(tmp_path / "trace.csv")


def test_saving_to_standard_output_keeps_what_is_printed_around_it(tmp_path):
    (tmp_path / "link").symlink_to("/dev/stdout")
    program = """if True:
        import armalloc as am
        for name in ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link"):
            print("before")
            am.Trace([0], [1], [4]).save(name)
            print("after")
    """
    with (tmp_path / "out").open("w") as out:
        subprocess.run([sys.executable, "-c", program], stdout=out, cwd=tmp_path, check=True)
    assert (tmp_path / "out").read_text() == "before\nid,lower,upper,size\n0,0,1,4\nafter\n" * 4
