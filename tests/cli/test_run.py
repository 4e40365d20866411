"""`armalloc run`, beside plain `python`."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

import armalloc as am
from armalloc.cli._pooled.pooling import MOST_OTHERS
from tests.cli.programs import MIB, RUN, figure, peak_in
from tests.support import run_python

SURROUNDINGS = """
    import os, sys
    loaded = "numpy" in sys.modules
    import numpy
    print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), loaded)
    print(sorted(os.environ.items()), sys.flags, sys.modules["sitecustomize"].NAME)
"""


@pytest.mark.parametrize("program", [["script.py", "-mine"], ["-m", "script"], ["-mscript"]])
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
        ("contextvars", "kept.append(contextvars.Context().run(make))"),
        ("gevent", "kept.append(gevent.spawn(make).get())"),
        ("joblib", "kept = joblib.Parallel(2, prefer='threads')([joblib.delayed(make)()])"),
        ("dask", "kept = [dask.delayed(make)().compute(scheduler='threads')]"),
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
        import numpy
        assert numpy._core.multiarray.get_handler_name(kept[0]) == "armalloc"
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


def test_children_are_mentioned_but_not_counted(python):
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
    assert "there were child processes" in report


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
        import gc, weakref
        import numpy as np
        codes, kept = weakref.WeakSet(), []
        for number in range(40_000):
            text = f"kept.append(np.empty(1, 'u1')); n = {number}"
            code = compile(text, f"made{number}.py", "exec")
            codes.add(code)
            exec(code)
        gc.collect()  # on free-threaded Python, only the collector frees code objects
        print(len(codes))
    """
    _, output, report = python(*RUN, "script.py", source=source)
    assert int(output) < 10_000
    assert re.search(r"7,2\d\d arrays +\(others\)", report)
    assert re.search(r"32,7\d\d arrays +\(other lines\)", report)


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
        ("--json t.png --plot t.png script.py", "would overwrite the file of --json"),
        ("--trace trace.csv script.py ./trace.csv", "which the program is given"),
        ("--plot new.png -m script --out=new.png", "which the program is given"),
        ("--json tool script.py", "would write text over a script"),
        ("--json frames.npy script.py", "would write text over a binary file"),
        ("--trace t.json script.py", "would be CSV, not JSON"),
        ("--json - script.py", "give /dev/stdout"),
        ("--limit 99999999999TB script.py", "from 0 to 2**60"),
        ("--trace no/t.csv script.py", "No such file"),
        ("--plot t.xyz script.py", "unknown picture format"),
        ("--json script.py data.csv", "would write JSON over a script"),
        ("sh -c true", "is not a Python script"),
        ("--limit much script.py", "not a size"),
    ],
)
def test_bad_options_are_refused_before_the_program_starts(armalloc, folder, line, reason):
    (folder / "script.py").write_text("open('started', 'w')")
    (folder / "tool").write_text("#!/usr/bin/env python\n")
    (folder / "frames.npy").write_bytes(b"\x93NUMPY\x01\x00")
    status, _, errors = armalloc(f"run {line}")
    assert (status, reason in errors, (folder / "started").exists()) == (2, True, False)


def test_an_output_may_not_replace_standard_input(python, folder):
    (data := folder / "data.csv").write_text("1,2\n")
    with data.open() as stdin:
        status, _, errors = python(*RUN, "--trace", data, "-c", "input()", stdin=stdin)
    assert (status, data.read_text()) == (2, "1,2\n")
    assert "would overwrite the program's standard input" in errors


def test_the_command_starts_without_numpy():
    loaded = run_python("""
        import os, sys
        from armalloc.cli import main
        os.execve = lambda *_: sys.exit(print("numpy" in sys.modules))
        sys.argv[1:] = "run", "-m", "this"
        main()
    """)
    assert loaded == "False\n"


def test_code_runs_and_the_json_has_the_report(python, folder):
    code = (
        f"import sys, numpy\nx = numpy.pad(numpy.empty(1, 'u1'), (1, {MIB - 2}))\nprint(sys.argv)"
    )
    status, output, report = python(*RUN, "--json", "r.json", f"-c{code}", "-cx")
    assert (status, output) == (0, "['-c', '-cx']\n")
    saved = json.loads((folder / "r.json").read_text())
    line = saved["host"]["lines"][0]
    assert (line["line"], line["source"]) == ("<string>:2", code.split("\n")[1])
    assert line["library_lines"][0]["bytes"] >= MIB
    assert re.search(r"made by numpy/lib/_arraypad_impl.py:\d+ in pad", report)
    assert saved["host"]["peak_bytes"] == figure("peak live", report)
    assert saved["peak_resident_bytes"] == figure("peak resident", report)
    assert (saved["device"], saved["had_children"], saved["missed_most"]) == (None, False, False)


def test_an_installed_script_runs_and_its_librarys_line_is_named(python, folder):
    (folder / "site-packages").mkdir()
    (folder / "site-packages/tool.py").write_text(
        f"import numpy\ndef main():\n    return numpy.ones({MIB}).ndim + 4"
    )
    (folder / "bin").mkdir()
    (folder / "bin/tool").write_text(
        "#!/usr/bin/python\nimport sys; sys.path.append('site-packages')\n"
        "import tool\nsys.exit(tool.main())"
    )
    (folder / "bin/tool").chmod(0o755)
    status, _, report = python(*RUN, "tool", PATH=str(folder / "bin"))
    assert (status, peak_in(report)) == (5, [("bin/tool:4", 8)])
    assert "tool.py:3 in main" in report


@pytest.mark.parametrize(("other", "is_said"), [(100, True), (0, False)])
def test_it_says_first_when_it_missed_most(python, other, is_said):
    code = f"import numpy; a = numpy.ones({MIB}); b = b'x' * {other * MIB}"
    report = python(*RUN, "-c", code)[2]
    assert report.startswith("armalloc: this report saw only") == ("memray" in report) == is_said
    share = int(re.search(r"this report saw (\d+)% of it", report)[1])
    assert share == pytest.approx(800 * MIB / figure("peak resident", report), abs=1)


def test_cells_are_the_users_code(python):
    pytest.importorskip("IPython")
    cell = f"import numpy\nvolume = numpy.ones({MIB})"
    report = python(*RUN, "-m", "IPython", "--HistoryManager.enabled=False", "-c", cell)[2]
    assert re.search(r"In\[1\]:2 +volume = ", report)


def test_a_librarys_generated_code_is_not_taken_for_the_users(python):
    code = f"import numpy; eval('ones(1)', vars(numpy)); x = numpy.ones({MIB})"
    assert peak_in(python(*RUN, "-c", code)[2]) == [("<string>:1", 8)]


def test_a_jupyter_kernel_is_reported_by_its_cells_and_can_profile_one(python, folder):
    pytest.importorskip("ipykernel")
    source = f"""
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc")
        manager.start_kernel(extra_arguments=["--HistoryManager.enabled=False"])
        (client := manager.client()).start_channels()
        client.wait_for_ready()
        client.execute_interactive("import armalloc, numpy; kept = numpy.ones({MIB})")
        client.execute_interactive("with armalloc.profile() as r: numpy.ones({2 * MIB})\\nr")
        manager.shutdown_kernel()
    """
    _, cell, report = python(*RUN, "--children", "script.py", source=source, HOME=str(folder))
    assert (peak_in(cell), peak_in(report)) == (
        [("In[2]:1", 16)],
        [("In[2]:1", 16), ("In[1]:1", 8)],
    )


def test_import_hooks_and_the_programs_own_modules_are_left_alone(python, folder):
    for name in ("secrets", "copy", "json", "signal"):
        (folder / f"{name}.py").write_text(f"KEY = {name!r}")
    source = f"""
        import sys
        from importlib.machinery import PathFinder
        class Old:
            def find_module(self, name, path=None): ...
        class AsksTheOthers:
            def find_spec(self, *asked):
                rest = [each for each in sys.meta_path if each not in (self, old)]
                return next(filter(None, (each.find_spec(*asked) for each in rest)), None)
        class AsksNobody:
            def find_spec(self, name, *rest):
                return PathFinder.find_spec(name, *rest) if name == "numpy" else None
        print(len(sys.meta_path))
        sys.meta_path[:0] = (old := Old()), AsksTheOthers(), AsksNobody()
        import secrets
        import numpy
        kept = numpy.ones({MIB})
        import copy, json, signal
        print(secrets is sys.modules["secrets"], secrets.KEY, copy.KEY, json.KEY, signal.KEY)
    """
    expected = python("script.py", source=source)
    assert expected[0] == 0
    start = "import sys; del sys.path[0]; from armalloc.cli import main; main()"
    ran = python("-c", start, "run", "--trace=t.csv", "--json=r.json", "script.py")
    assert (ran[:2], peak_in(ran[2])) == (expected[:2], [("script.py:16", 8)])
    assert am.read_trace(folder / "t.csv").lower_bound == figure("peak live", ran[2])


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("os._exit(4)", 4),
        ("signal.signal(15, lambda *_: sys.exit(6)); signal.raise_signal(15)", 6),
    ],
)
def test_a_sudden_end_is_reported_and_stays_what_it_was(python, ending, status):
    source = f"""
        import os, signal, sys, threading
        thread = threading.Thread(target=__import__, args=["numpy"]); thread.start(); thread.join()
        kept = sys.modules["numpy"].ones({MIB})
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        {ending}
        print("survived")
    """
    ran = python(*RUN, "script.py", source=source)
    assert (ran[:2], peak_in(ran[2])) == ((status, ""), [("script.py:3", 8)])


def test_the_report_stays_out_of_a_file_that_took_the_number_of_standard_error(python, folder):
    source = "import os, numpy; os.close(2); data = open('data', 'w'); data.write('mine')"
    assert python(*RUN, "-c", source)[0] == 0
    assert (folder / "data").read_text() == "mine"


def test_a_program_that_leaks_files_gets_only_its_own_traceback(python):
    source = """
        import numpy, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        while True:
            files.append(open(__file__))
    """
    status, _, errors = python(*RUN, "script.py", source=source)
    assert (status, errors.count("Traceback")) == (1, 1)
    assert errors.endswith("no report can be made: Too many open files\n")


def test_sigterm_ends_a_program_that_never_returns_from_c(python):
    source = """
        import ctypes, os, threading, time
        import numpy
        libc = ctypes.CDLL(None)
        mutex = ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.5, os.kill, [os.getpid(), 15]).start()
        libc.pthread_mutex_lock(mutex)
    """
    assert python(*RUN, "script.py", source=source)[0] == -signal.SIGTERM


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("os._exit(4)", 4),
        ("kill_at('numpy._core.numeric'); import numpy", -signal.SIGTERM),
        ("kill_at('json.decoder'); import json", -signal.SIGTERM),
        ("signal.signal(15, signal.SIG_DFL); import numpy; os.kill(os.getpid(), 15)", -15),
    ],
)
def test_a_sudden_end_before_the_pools_start_is_reported(python, folder, ending, status):
    source = f"""
        import os, pickle, signal, subprocess, sys
        def kill_at(*modules):
            left = [*modules]
            def hook(event, details):
                if event == "import" and details[0] in left:
                    left.clear()
                    os.kill(os.getpid(), 15)
            sys.addaudithook(hook)
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        subprocess.run([sys.executable, "-c", "import numpy; numpy.ones({MIB})"])
        {ending}
        print("survived")
    """
    ran = python(*RUN, "--children", "--json=r.json", "script.py", source=source)
    assert (ran[:2], peak_in(ran[2])) == ((status, ""), [("<string>:1", 8)]), ran[2]
    assert len(json.loads((folder / "r.json").read_text())["children"]) == 1


def test_pythons_own_flags_reach_the_program(python):
    code = "import sys; print(sys.stdout.write_through, sys._xoptions)"
    for flags in [], ["-u", "-Xint_max_str_digits=700", "-Xmine"]:
        expected = python(*flags, "-c", code, PYTHONUNBUFFERED="")
        assert python(*flags, *RUN, "--quiet", "-c", code, PYTHONUNBUFFERED="") == expected


def test_it_says_why_more_is_live_than_resident(python):
    report = python(*RUN, "-c", f"import numpy; numpy.zeros({1024 * MIB}, 'u1')")[2]
    assert "more was live than resident" in report
