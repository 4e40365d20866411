import pytest

from tests.dropin.conftest import pool  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True, params=["quick", "plain"])
def route(request, queue, monkeypatch):
    """Each test also runs as if pyopencl's layout were unknown."""
    from armalloc.opencl._dropin import core, cut, probe

    if request.param == "plain":
        lending = probe.lending_on(queue.device)._replace(cut_type=cut.Cut)
        monkeypatch.setattr(core, "lending_on", lambda device: lending)
