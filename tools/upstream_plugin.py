"""A pytest plugin that puts another project's tests on a drop-in pool, and saves their outcomes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

outcomes: dict[str, str] = {}
pools: list[Any] = []
allocations = 0


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--pool", choices=["none", "numpy", "opencl"], default="none")
    parser.addoption("--outcomes", type=Path, required=True)


def pool_every_array(patch: pytest.MonkeyPatch) -> None:
    """Make a pool for each queue the allocator of arrays that name none."""
    from pyopencl.array import Array

    from armalloc.opencl import Pool

    initialize, by_queue = Array.__init__, {}

    def pooled(
        self: Array,
        cq: Any,
        shape: Any,
        dtype: Any,
        order: str = "C",
        allocator: Any = None,
        *args: Any,
        **options: Any,
    ) -> None:
        queue = options.get("_queue") if options.get("_fast") else cq
        if allocator is None and hasattr(queue, "device"):
            if queue.int_ptr not in by_queue:
                by_queue[queue.int_ptr] = Pool(queue)
                pools.append(by_queue[queue.int_ptr])
            allocator = by_queue[queue.int_ptr]
        initialize(self, cq, shape, dtype, order, allocator, *args, **options)

    patch.setattr(Array, "__init__", pooled)


@pytest.fixture(autouse=True)
def drop_in_pool(request: pytest.FixtureRequest) -> Iterator[None]:
    global allocations
    kind = request.config.getoption("--pool")
    with pytest.MonkeyPatch.context() as patch:
        if kind == "numpy":
            from armalloc.numpy import Pool

            with Pool() as pool:
                pools.append(pool)
                yield
        else:
            if kind == "opencl":
                pool_every_array(patch)
            yield
    while pools:
        pool = pools.pop()
        pool.check()
        allocations += pool.stats().allocations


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
