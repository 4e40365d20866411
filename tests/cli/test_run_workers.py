"""`armalloc run` on programs of several processes."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.cli.programs import MIB, RUN, peak_in

WORK = f"""
        import multiprocessing, os, subprocess, sys
        import numpy as np
        def work(mebibytes):
            array = np.ones(mebibytes * {MIB}, np.uint8)
            assert np._core.multiarray.get_handler_name(array) == "armalloc"
        def in_pool(method):
            with multiprocessing.get_context(method).Pool(1) as workers:  # which ends by SIGTERM
                workers.apply(work, [7])
"""


@pytest.mark.parametrize(
    ("needs", "start"),
    [
        ("os", "in_pool('fork')"),
        ("os", "in_pool('spawn')"),
        ("os", "in_pool('forkserver')"),
        ("os", "subprocess.run([sys.executable, '-c', 'import script; script.work(7)'])"),
        (
            "concurrent.futures",
            "concurrent.futures.ProcessPoolExecutor(1).submit(work, 7).result()",
        ),
        ("joblib", "joblib.Parallel(2)([joblib.delayed(work)(7)])"),
        (
            "distributed",
            "with distributed.Client(n_workers=1, host='127.0.0.1', dashboard_address=None) as c: "
            "c.submit(work, 7).result()",
        ),
    ],
)
def test_children_are_pooled_and_reported(python, folder, needs, start):
    pytest.importorskip(needs)
    source = f"""{WORK}
        if __name__ == "__main__":
            import {needs}
            kept = np.ones({2 * MIB}, np.uint8)
            {start}
    """
    status, _, report = python(*RUN, "--children", "--json=r.json", "script.py", source=source)
    assert (status, peak_in(report)) == (0, [("script.py:12", 2), ("script.py:4", 7)]), report
    saved = json.loads((folder / "r.json").read_text())
    assert max(child["host"]["peak_bytes"] for child in saved["children"]) // MIB == 7
    assert saved["children_unreported"] == 0
    assert len(re.findall(r"^(main|child) \d+ ", report, re.M)) == 1 + len(saved["children"])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_code_that_starts_a_worker_is_not_blamed(python, method):
    source = f"""
        import multiprocessing, numpy
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as workers:
                workers.apply(numpy.ones, [{MIB}])
    """
    report = python(*RUN, "--children", "script.py", source=source)[2]
    assert re.search(r"the largest:\n.* \(outside your code\)\n.*made by multiprocessing/", report)


def test_the_largest_process_decides_whether_most_was_missed(python):
    start = (
        f"import os, numpy\nif not os.fork(): x = CHILD; os._exit(0)\nos.wait(); b'x' * {50 * MIB}"
    )
    seen, unseen = (
        python(*RUN, "--children", "-c", start.replace("CHILD", child))[2]
        for child in (f"numpy.ones({16 * MIB})", f"b'x' * {128 * MIB}")
    )
    assert "memray" not in seen
    assert re.match(r"armalloc: this report saw only 0% .* of child \d+\.", unseen)


def test_a_killed_child_is_mentioned(python):
    code = "import os, numpy\nif not os.fork(): os.kill(os.getpid(), 9)\nos.wait()"
    assert "no figures from 1 child process" in python(*RUN, "--children", "-c", code)[2]


def test_a_child_that_is_killed_after_a_refusal_is_reported(python):
    """As joblib kills its workers."""
    source = f"""
        import os, numpy
        if not os.fork():
            kept = numpy.ones({MIB}, "u1")
            try:
                numpy.ones({MIB})
            except MemoryError:
                os.kill(os.getpid(), 9)
        os.wait()
    """
    report = python(*RUN, "--children", "--limit=4MiB", "script.py", source=source)[2]
    assert peak_in(report) == [("script.py:3", 1)]
    assert re.search(r"child \d+: refused 1 array; .* at script.py:5", report)


@pytest.mark.parametrize(("end", "status"), [("pass", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_a_program_leaves_no_file_however_it_ends(python, folder, end, status):
    """It forks plainly: a fork server's socket in this folder could have too long a path."""
    (folder / "tmp").mkdir()
    code = f"import os, numpy\nif not os.fork(): os._exit(0)\nos.wait(); {end}"
    assert python(*RUN, "--children", "-c", code, TMPDIR=str(folder / "tmp"))[0] == status
    assert not list(folder.glob("tmp/*"))


def test_children_never_write_to_a_file_that_took_the_number_of_theirs(python, folder):
    source = """
        import os, subprocess, sys
        os.closerange(3, 20)
        files = [open("mine", "a") for _ in range(17)]
        subprocess.run([sys.executable, "-c", "import numpy"])
    """
    status, _, report = python(*RUN, "--children", "script.py", source=source)
    assert (status, (folder / "mine").read_text()) == (0, "")
    assert "so they are lost" in report


@pytest.mark.parametrize(
    ("option", "work"),
    [
        ("--json=r.json", "workers.map(np.ones, [100] * 20_000, 100)"),
        ("--children", "workers.apply(len, [Arrays()])"),
    ],
    ids=["in the thread for results", "in a worker that receives its task"],
)
def test_the_limit_ends_a_program_that_would_wait_for_ever(python, option, work):
    source = f"""
        import multiprocessing
        import numpy as np
        class Arrays:
            def __reduce__(self):
                return np.empty, ({MIB},)
        with multiprocessing.get_context("fork").Pool(1) as workers:
            {work}
    """
    status, _, report = python(*RUN, "--limit=4MiB", option, "script.py", source=source)
    assert status != 0 and "refused 1 array" in report


def test_a_rank_has_files_of_its_own_and_a_report_that_a_pipe_keeps_whole(python, folder):
    source = "import numpy\n" + f"{'x' * 50} = [numpy.ones(9), globals().get('{'x' * 50}')]\n" * 30
    (folder / ("long" * 30 + ".py")).write_text(source)
    line = "--json=r.json", "--trace=t.csv", "long" * 30 + ".py"
    report = python(*RUN, *line, OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="2")[2]
    assert "in rank 1" in report and "(other lines)" in report and len(report) <= 4096
    assert sorted(path.name for path in folder.glob("*.rank*")) == ["r.rank1.json", "t.rank1.csv"]


@pytest.mark.skipif(not shutil.which("mpirun.mpich"), reason="needs Debian's mpich")
def test_under_mpirun(folder):
    code = f"import os, numpy; numpy.ones((int(os.environ['PMI_RANK']) + 1) * {MIB}, 'u1')"
    command = ["mpirun.mpich", "-n", "2", sys.executable, *RUN, "--json=r.json", "-c", code]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    reports = re.split("armalloc: NumPy made .* in rank ", errors)[1:]
    assert sorted((each[0], peak_in(each)[0][1]) for each in reports) == [("0", 1), ("1", 2)]
    assert json.loads((folder / "r.rank1.json").read_text())["rank"] == 1
