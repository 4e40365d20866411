"""The manual stays true: its code runs, its links lead somewhere, and it names the whole API."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run_in_order(page, tmp_path, request):
    source = "\n".join(blocks(page, "python"))
    if re.search("opencl|GpuAcc", source):
        request.getfixturevalue("context")
    (tmp_path / "page.py").write_text(source)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for target in re.findall(r"(?:`|^)make ([a-z-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


@pytest.mark.parametrize("module", ["armalloc", "armalloc.numpy", "armalloc.opencl"])
def test_the_reference_names_all_that_is_public(module):
    reference = (ROOT / "docs" / "api.md").read_text()
    names = importlib.import_module(module).__all__
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []
