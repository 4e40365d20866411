"""Runs import-linter, which reads only Python, on a copy in which Cython's imports are Python's."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMPORT = re.compile(
    r"^[ \t]*(from +[\w.]+ +c?import +(?:\([^)]*\)|.+)|c?import +[\w.]+(?:, *[\w.]+)*)",
    re.MULTILINE,
)


def as_python(cython: str) -> str:
    return "".join(re.sub(r"\bcimport\b", "import", line) + "\n" for line in IMPORT.findall(cython))


def check(root: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "armalloc")
        shutil.copytree(root / "armalloc", package, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
        for source in [*package.rglob("*.pyx"), *package.rglob("*.pxd")]:
            with source.with_suffix(".py").open("a") as module:
                module.write(as_python(source.read_text()))
        linter = Path(sys.executable).with_name("lint-imports")
        options = ["--no-cache", "--no-logo", str(root / "pyproject.toml")]
        return subprocess.call([linter, *options], cwd=folder)


if __name__ == "__main__":
    sys.exit(check(ROOT))
