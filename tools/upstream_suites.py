"""Run pyopencl's and NumPy's own tests with and without a drop-in pool.

Fails if a test passes without the pool and fails with it. Logs go to build/upstream.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent
WORK = TOOLS.parent / "build" / "upstream"
PACKAGES = WORK / "packages"


def pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def pyopencl_tests() -> list[str]:
    """The tests of the installed version, from its source distribution."""
    release = version("pyopencl")
    source = WORK / f"pyopencl-{release}"
    if not source.exists():
        wanted = f"pyopencl=={release}"
        pip("download", "--no-deps", "--no-binary=pyopencl", f"--dest={WORK}", wanted)
        shutil.unpack_archive(f"{source}.tar.gz", WORK, filter="data")
    if not PACKAGES.exists():
        pip("install", f"--target={PACKAGES}", "mako")  # pyopencl's algorithms need it
    return [str(source / "test" / name) for name in ("test_array.py", "test_algorithm.py")]


def numpy_tests() -> list[str]:
    return ["--pyargs", "numpy._core", "-m", "not slow"]


SUITES = {"opencl": pyopencl_tests, "numpy": numpy_tests}


def run(suite: str, pool: str, arguments: list[str]) -> Any:
    results, log = (WORK / f"{suite}-on-{pool}{suffix}" for suffix in (".json", ".log"))
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, f"--rootdir={WORK}"]
    command += ["-p", "upstream_plugin", f"--pool={pool}", f"--outcomes={results}", *arguments]
    paths = os.pathsep.join(map(str, [TOOLS, TOOLS.parent, PACKAGES]))
    with log.open("w") as output:
        environment = os.environ | {"PYTHONPATH": paths}
        done = subprocess.run(command, cwd=WORK, env=environment, stdout=output, stderr=output)
    if done.returncode not in (0, 1) or not results.exists():
        sys.exit(f"the {suite} tests did not finish (status {done.returncode}); see {log}")
    return json.loads(results.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--only", choices=SUITES)
    args, for_pytest = parser.parse_known_args()
    WORK.mkdir(parents=True, exist_ok=True)
    broken = []
    for suite in [args.only] if args.only else SUITES:
        arguments = SUITES[suite]() + for_pytest
        plain, pooled = run(suite, "none", arguments), run(suite, suite, arguments)
        if not pooled["allocations"]:
            sys.exit(f"no {suite} test used the pool; see the logs in {WORK}")
        passed = [name for name, outcome in plain["outcomes"].items() if outcome == "passed"]
        failed = [name for name in passed if pooled["outcomes"].get(name) != "passed"]
        print(
            f"{suite}: {len(passed):,} of {len(plain['outcomes']):,} pass without the pool, and "
            f"{len(failed)} of those fail on it ({pooled['allocations']:,} allocations)",
            flush=True,
        )
        broken += failed
    if broken:
        sys.exit("\n".join(["These fail only with the pool:", *broken]))


if __name__ == "__main__":
    main()
