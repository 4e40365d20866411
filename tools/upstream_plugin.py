"""A pytest plugin that puts another project's tests on a drop-in pool, and saves their outcomes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

outcomes: dict[str, str] = {}
allocations = 0


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--pool", choices=["none", "numpy", "opencl"], default="none")
    parser.addoption("--outcomes", type=Path, required=True)


@pytest.fixture(autouse=True)
def drop_in_pool(request: pytest.FixtureRequest) -> Iterator[None]:
    global allocations
    kind = request.config.getoption("--pool")
    pools: list[Any] = []
    before = {}
    if kind == "numpy":
        from armalloc.numpy import Pool

        with Pool() as pool:
            yield
        pools = [pool]
    elif kind == "opencl":
        from armalloc.opencl._install import install, installed_pools

        install()
        before = {each: each.stats().allocations for each in installed_pools()}
        yield
        pools = installed_pools()
    else:
        yield
    for each in pools:
        each.check()
        allocations += each.stats().allocations - before.get(each, 0)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if outcomes.get(report.nodeid, "passed") == "passed":
        outcomes[report.nodeid] = report.outcome


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    global allocations
    allocations += getattr(node, "workeroutput", {}).get("allocations", 0)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if hasattr(session.config, "workeroutput"):  # one of pytest-xdist's workers
        session.config.workeroutput["allocations"] = allocations
        return
    saved = {"outcomes": outcomes, "allocations": allocations}
    session.config.getoption("--outcomes").write_text(json.dumps(saved))
