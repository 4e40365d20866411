import pytest

from tests.dropin.conftest import pool  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True, params=["quick", "plain"])
def route(request, queue, monkeypatch):
    """Each test also runs as if pyopencl's layout were unknown."""
    from armalloc.opencl._dropin import core, sub_buffer

    if request.param == "plain":
        monkeypatch.setattr(core, "sub_buffer_type_in", lambda context: sub_buffer.SubBuffer)
