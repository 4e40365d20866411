"""`armalloc.profile()`."""

import contextvars
import os
import pickle
import re
import threading
import time
import weakref

import numpy as np
import pytest

import armalloc as am
import armalloc.numpy
from armalloc._profile.resident import SectionPeak
from tests.support import SANITIZED, run_python

MIB = 1 << 20


def test_it_counts_every_allocator_and_thread_and_changes_none():
    older, pool, kept = np.empty(MIB, np.uint8), am.numpy.Pool(), []
    with am.profile() as report:
        del older
        plain = np.empty(MIB, np.uint8)
        with pool:
            kept.append(np.empty(2 * MIB, np.uint8))
        with am.numpy.Pool():
            kept.append(np.empty(4 * MIB, np.uint8))
        kept.append(contextvars.Context().run(np.empty, 8 * MIB, np.uint8))
        thread = threading.Thread(target=lambda: np.empty(16 * MIB, np.uint8))
        thread.start()
        thread.join()
        assert report.peak_bytes == 31 * MIB
        kept.clear()
    np.empty(64 * MIB, np.uint8)
    host = report.as_dict()["host"]
    assert (report.peak_bytes, host["live_bytes"], report.device_peak_bytes) == (31 * MIB, MIB, 0)
    assert [line["bytes"] // MIB for line in host["lines"]] == [16, 8, 4, 2, 1]
    assert re.search(r"test_profile.py:\d+ +plain = np.empty", str(report))
    assert np._core.multiarray.get_handler_name(plain) == "default_allocator"


def test_a_report_can_be_sent_back_from_a_worker():
    with am.profile() as report:
        np.empty(MIB, np.uint8)
    sent = pickle.loads(pickle.dumps(report))
    assert (sent.peak_bytes, str(sent)) == (MIB, str(report))


def test_an_edited_file_is_never_misquoted(tmp_path):
    def quoted(source, edit=None):
        path.write_text(source)
        with am.profile() as report:
            exec(compile(source, path, "exec"), {"np": np})
            if edit:
                path.write_text(edit)
                os.utime(path, (time.time(),) * 2)  # a file's own clock is coarse
        return report.as_dict()["host"]["lines"][0]["source"]

    path = tmp_path / "solver.py"
    assert quoted("np.empty(1000)") == "np.empty(1000)"
    assert quoted("np.empty(20000)") == "np.empty(20000)"
    assert quoted("np.empty(1000)", edit="import os") == "(the file has changed)"


def test_sections_nest_and_a_failed_resize_keeps_its_array():
    with pytest.raises(MemoryError), am.profile() as outer, am.numpy.Pool("8MiB"):
        first = np.empty(MIB, np.uint8)
        with am.profile() as inner:
            first.resize(2 * MIB, refcheck=False)
        second = np.empty(MIB, np.uint8)
        second.resize(9 * MIB, refcheck=False)
    assert (inner.peak_bytes, outer.peak_bytes) == (2 * MIB, 3 * MIB)
    assert outer.as_dict()["host"]["live_bytes"] == 3 * MIB
    assert outer.as_dict()["host"]["last_refusal"]["bytes"] == 9 * MIB


def test_a_report_covers_one_section():
    report = am.profile()
    with pytest.raises(am.StateError, match="has not run"):
        assert report.peak_bytes
    with report:
        pass
    with pytest.raises(am.StateError, match="one section"), report:
        pass


@pytest.mark.skipif(SANITIZED, reason="ASan keeps freed memory")
def test_unseen_memory_is_noticed_below_an_earlier_peak():
    report = run_python(f"""
        import mmap, time, armalloc
        # Not `bytes`, whose pages free-threaded Python would keep, and use again below.
        mmap.mmap(-1, {200 * MIB}, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        with armalloc.profile() as report:
            unseen = b"x" * {100 * MIB}
            time.sleep(0.3)
            del unseen
        print(report)
    """)
    assert re.match(r"armalloc: this report saw only 0% of the (99|10\d)\.\d+ MiB", report)


def test_the_recorder_keeps_no_code_object():
    """Its death in an allocator could run Python there: cloudpickle has weak references to code."""
    with am.profile() as report:
        code, kept = compile("kept.append(np.empty(MIB, 'u1'))", "made.py", "exec"), []
        for line in range(1, 4):  # each may get the address of the last
            moved = code.replace(co_firstlineno=line)
            exec(moved, globals(), {"kept": kept})
            reference = weakref.ref(moved)
            del moved
            assert reference() is None
    assert [line["bytes"] for line in report.as_dict()["host"]["lines"]] == [MIB] * 3


def test_a_section_that_starts_as_another_ends_leaves_it_its_lines(monkeypatch):
    stop = SectionPeak.stop

    def stop_and_let_another_thread_in(peak):
        monkeypatch.undo()
        stop(peak)
        with am.profile():
            np.empty(1)

    monkeypatch.setattr(SectionPeak, "stop", stop_and_let_another_thread_in)
    with am.profile() as report:
        np.empty(MIB, np.uint8)
    (line,) = report.as_dict()["host"]["lines"]
    assert line["source"] == "np.empty(MIB, np.uint8)"


def test_it_needs_no_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with am.profile() as report:
        np.empty(MIB, np.uint8)
    assert report.as_dict()["host"]["lines"][0]["line"].startswith(__file__)
