"""`armalloc run`, beside plain `python`."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import armalloc as am
from armalloc.cli._pooled.pooling import MOST_OTHERS
from tests.support import run_python

RUN = ["-m", "armalloc", "run"]
MIB = 1 << 20
# With the inherited one, through which the programs' libraries may be installed.
SEARCH_PATH = os.pathsep.join(
    filter(None, [str(Path(am.__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


@pytest.fixture
def python(folder):
    """Save `source` as script.py, and run Python with these arguments."""

    def run(*arguments, source=None, **environment):
        if source is not None:
            (folder / "script.py").write_text(textwrap.dedent(source).lstrip())
        environment = os.environ | {"PYTHONPATH": SEARCH_PATH} | environment
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


def figure(name, report):
    return int(re.search(rf"^{name} +([\d,]+) bytes", report, re.MULTILINE)[1].replace(",", ""))


def peak_in(report):
    """Each line's whole MiB, where it has any. NumPy also makes arrays of scalar operands."""
    rows = re.findall(r"^ +([\d,]+) bytes +[\d,]+ arrays? +(\S+(?: \(workers\))?)", report, re.M)
    rows = [(name, int(size.replace(",", "")) // MIB) for size, name in rows]
    return [row for row in rows if row[1]]


SURROUNDINGS = """
    import os, sys
    loaded = "numpy" in sys.modules
    import numpy
    print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), loaded)
    print(sorted(os.environ.items()), sys.flags, sys.modules["sitecustomize"].NAME)
"""


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_the_program_finds_what_it_would_under_python(python, folder, program):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("NAME = 'the site'")
    (folder / "secrets.py").write_text("raise SystemExit('armalloc took my module for its own')")
    line = [*program, "--quiet", "-m", "--", "", "--help", "--limit=x"]
    path = f"{Path(am.__file__).parents[1]}:{folder / 'site'}"
    expected = python("-O", *line, source=SURROUNDINGS, PYTHONPATH=path)
    assert expected[0] == 0
    start = "import sys; del sys.path[0]; from armalloc.cli import main; main()"
    assert python("-O", "-c", start, "run", "--quiet", *line, PYTHONPATH=path) == expected


@pytest.mark.parametrize("ending", ["sys.exit(7)", "x[0] = 1 / 0", "raise KeyboardInterrupt"])
def test_it_ends_as_under_python_and_then_reports(python, ending):
    source = f"""
        import atexit, os, sys, threading
        import numpy as np
        x = np.empty({MIB}, np.uint8)
        def late():
            threading.main_thread().join()
            print(np.empty({2 * MIB}, np.uint8).size)
        threading.Thread(target=late).start()
        atexit.register(lambda: print(np.empty({3 * MIB}, np.uint8).size))
        {ending}
    """
    status, output, errors = python("script.py", source=source)
    pooled = python(*RUN, "script.py")
    assert pooled[:2] == (status, output)
    assert pooled[2].startswith(errors + "armalloc: NumPy made 3 arrays")
    assert peak_in(pooled[2]) == [("script.py:8", 3), ("script.py:3", 1)]
    assert figure("live at exit", pooled[2]) == MIB


def test_the_peak_is_told_by_the_lines_of_the_user(python, folder):
    (folder / "helper.py").write_text("import numpy as np\nmake = lambda n: np.ones(n, 'u1')\n")
    source = f"""
        import io, os, sys
        import armalloc
        import numpy as np
        import helper
        gone = np.zeros({6 * MIB}, np.uint8); del gone
        many = [np.empty({MIB}, np.uint8) for _ in range(3)]
        padded = np.pad(many[0], (0, {3 * MIB}))
        grown = helper.make(8)
        grown.resize({5 * MIB}, refcheck=False)
        last = helper.make({2 * MIB})
        del many, last
        again = np.empty({MIB}, np.uint8)
        os.chdir("/"); sys.stderr = io.StringIO()
    """
    status, _, report = python(*RUN, "--trace=t.csv", "--plot=t.svg", "script.py", source=source)
    assert status == 0
    expected = {"script.py:9": 5, "script.py:7": 4, "script.py:6": 3, "helper.py:2": 2}
    assert peak_in(report) == list(expected.items())
    assert "padded = np.pad(" in report
    peak = figure("peak live", report)
    assert re.search(r"3,145,728 bytes +3 arrays +script.py:6", report)
    assert 14 * MIB <= peak < 14 * MIB + 100
    assert peak <= figure("peak held", report)
    trace = am.read_trace(folder / "t.csv")
    assert trace.lower_bound == peak
    assert {"script.py:5", "script.py:6", "script.py:6 #3", "script.py:12"} <= set(trace.ids)
    assert "script.py:9" in (folder / "t.svg").read_text()


@pytest.mark.parametrize(
    ("needs", "work"),
    [
        ("threading", "t = threading.Thread(target=lambda: kept.append(make())); t.start()"),
        ("asyncio", "kept.append(asyncio.run(asyncio.to_thread(make)))"),
        ("joblib", "kept = joblib.Parallel(2, prefer='threads')([joblib.delayed(make)()])"),
        ("dask", "kept = dask.delayed(make)().compute(scheduler='threads')"),
    ],
)
def test_threads_and_tasks_are_covered_though_they_import_numpy(python, needs, work):
    pytest.importorskip(needs)
    source = f"""
        import {needs}
        def make():
            import numpy
            return numpy.empty({MIB}, "u1")
        kept = []
        {work}
    """
    status, _, report = python(*RUN, "script.py", source=source)
    assert (status, peak_in(report)) == (0, [("script.py:4", 1)]), report


@pytest.mark.skipif("t" in sys.abiflags, reason="needs a GIL, to read another thread's frames")
def test_a_worker_in_library_code_is_told_by_the_line_that_waits(python):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        with ThreadPoolExecutor(2) as workers:
            kept = list(workers.map(np.ones, [{MIB}] * 3))
    """
    report = python(*RUN, "script.py", source=source)[2]
    assert peak_in(report) == [("script.py:4 (workers)", 24)]


def test_children_neither_report_nor_count(python):
    source = f"""
        import os, subprocess, sys
        import numpy as np
        x = np.ones({MIB}, np.uint8)
        subprocess.run([sys.executable, "-c", "import numpy; numpy.ones({MIB})"], check=True)
        if not os.fork():
            sys.exit(int((x + x)[-1]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    _, output, report = python(*RUN, "script.py", source=source)
    assert (output, report.count("armalloc:")) == ("2\n", 1)
    assert peak_in(report) == [("script.py:3", 1)]


def test_the_limit_refuses_and_the_report_says_where(python):
    source = f"""
        import numpy as np
        x = np.ones({MIB}, np.uint8)
        try:
            x.resize({64 * MIB}, refcheck=False)
        except MemoryError:
            np.empty({65 * MIB}, np.uint8)
    """
    status, _, report = python(*RUN, "--limit", "32MiB", "script.py", source=source)
    assert status == 1
    assert "refused 2 arrays; the last, of 68,157,440 bytes, at script.py:6" in report
    assert figure("live at exit", report) == MIB


def test_a_long_trace_keeps_the_peak_and_the_largest(python, folder):
    source = f"""
        import numpy as np
        peak = [np.empty(size, np.uint8) for size in (1, 2, {MIB})]
        del peak
        for step in range({5 * MOST_OTHERS}):
            np.empty(10 + step % 5, np.uint8)
    """
    errors = python(*RUN, "--quiet", "--trace", "t.csv", "script.py", source=source)[2]
    assert errors.startswith(f"armalloc: saved {MOST_OTHERS + 3:,} of {5 * MOST_OTHERS + 3:,}")
    assert am.read_trace(folder / "t.csv").size.tolist() == [1, 2, MIB] + [14] * MOST_OTHERS


def test_endless_new_code_takes_bounded_memory(python):
    source = """
        import weakref
        import numpy as np
        codes, kept = weakref.WeakSet(), []
        for number in range(40_000):
            text = f"kept.append(np.empty(1, 'u1')); n = {number}"
            code = compile(text, f"made{number}.py", "exec")
            codes.add(code)
            exec(code)
        print(len(codes))
    """
    _, output, report = python(*RUN, "script.py", source=source)
    assert int(output) < 10_000
    assert re.search(r"7,233 arrays +\(others\)", report)
    assert "32,748 arrays  in 32,748 more" in report


def test_a_program_without_arrays_has_an_empty_trace(armalloc, folder):
    (folder / "script.py").write_text("raise SystemExit(3)")
    assert armalloc("run --trace t.csv script.py")[0] == 3
    assert len(am.read_trace(folder / "t.csv")) == 0


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("", "nothing to run"),
        ("missing.py", "missing.py: No such file"),
        ("--trace script.py data.csv", "would write CSV over a script"),
        ("--trace t.png --plot t.png script.py", "would overwrite the file of --trace"),
        ("--trace no/t.csv script.py", "No such file"),
        ("--plot t.xyz script.py", "unknown picture format"),
        ("--limit much script.py", "not a size"),
    ],
)
def test_bad_options_are_refused_before_the_program_starts(armalloc, folder, line, reason):
    (folder / "script.py").write_text("open('started', 'w')")
    status, _, errors = armalloc(f"run {line}")
    assert (status, reason in errors, (folder / "started").exists()) == (2, True, False)


def test_the_command_starts_without_numpy():
    loaded = run_python("""
        import os, sys
        from armalloc.cli import main
        os.execve = lambda *_: sys.exit(print("numpy" in sys.modules))
        sys.argv[1:] = "run", "-m", "this"
        main()
    """)
    assert loaded == "False\n"
