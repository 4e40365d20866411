import errno
import os
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from armalloc.planning import Trace, plan, plan_blobs, read_trace, validate

TRACE = Trace([0, 3, 0], [3, 9, 9], [4, 6, 5], [1, 1, 8], ["a", "b", "c"])
AWKWARD = ["=1+1", "'=1+1", "+a", "-1", "@x", "a,b", 'q"', "a;=1", "\n", " a ", "", "'", "%2C,"]


@given(
    st.lists(st.text(st.sampled_from("'%2C,;\" =\r\n\t\0a\ud800") | st.characters()), unique=True)
)
@example(AWKWARD)
def test_ids_survive_and_are_neither_formulas_nor_quoted(tmp_path, ids):
    path, count = tmp_path / "trace.csv", len(ids)
    Trace([0] * count, [1] * count, [4] * count, ids=ids).save(path)
    assert list(read_trace(path).ids) == ids
    lines = path.read_bytes().decode().split("\n")[1:-1]
    assert len(lines) == count
    for line in lines:
        assert re.fullmatch(r'[^=+\-@\s][^,;"\x00-\x1f]*,0,1,4', line)


def test_an_id_from_elsewhere_is_taken_as_it_stands(read_csv):
    ids = ["=1+1", "'a", "100%2C", "'%FF", "007"]
    assert list(read_csv("id,lower,upper,size\n" + ",0,1,4\n".join([*ids, ""])).ids) == ids


def test_a_trace_round_trips(tmp_path):
    trace = Trace([0, 1], [2, 2**62], [4, 0], [8, 1], fixed=[16, -1], hint=[-1, 3])
    trace.save(tmp_path / "trace.csv")
    back = read_trace(tmp_path / "trace.csv")
    for column in ("lower", "upper", "size", "alignment", "fixed", "hint"):
        assert getattr(back, column).tolist() == getattr(trace, column).tolist()


def test_a_plan_is_plain_minimalloc_csv(tmp_path):
    plan(Trace([0, 0], [3, 9], [4, 4], ids=["a", "b"], fixed=[4, -1])).save(tmp_path / "plan.csv")
    expected = b"id,lower,upper,size,offset\na,0,3,4,4\nb,0,9,4,0\n"
    assert (tmp_path / "plan.csv").read_bytes() == expected


def test_a_blob_plan_is_also_an_aligned_offset_plan(tmp_path):
    plan_blobs(TRACE).save(tmp_path / "blobs.csv")
    assert (tmp_path / "blobs.csv").read_text().startswith("id,lower,upper,size,alignment,blob,")
    offsets = read_trace(tmp_path / "blobs.csv").fixed
    assert offsets.tolist() == [0, 0, 8]
    validate(TRACE, offsets)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    (tmp_path / "trace.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        TRACE.save(tmp_path / "trace.csv")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("trace.csv", "old")]


def test_saving_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    TRACE.save(tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o600
    assert len(read_trace(tmp_path / "real.csv")) == 3


def test_a_pipe_is_written_and_read():
    reader, writer = os.pipe()
    TRACE.save(f"/dev/fd/{writer}")
    os.close(writer)
    assert read_trace(f"/dev/fd/{reader}").ids == TRACE.ids
    os.close(reader)
