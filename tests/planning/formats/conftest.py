import pytest

from armalloc.planning import read_trace


@pytest.fixture
def read_csv(tmp_path):
    def read(content):
        path = tmp_path / "trace.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


@pytest.fixture
def read_onnx(tmp_path):
    def read(model, **dims):
        path = tmp_path / "model.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return read_trace(path, dims)

    return read
