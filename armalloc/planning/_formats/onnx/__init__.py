"""The activations of an ONNX model. Importing this package does not import onnx."""

from collections.abc import Mapping

from armalloc._checks import checked_integer
from armalloc.errors import TraceError
from armalloc.planning._extras import require
from armalloc.planning._graphs.graph import Graph


def read_model(path: str, dims: Mapping[str, int]) -> tuple[Graph, list[str]]:
    """The graph, and what its reader should be told."""
    if not isinstance(dims, Mapping) or not all(isinstance(name, str) for name in dims):
        raise TraceError("dims must map names to values, such as {'batch': 1}")
    values = {name: checked_integer(dims[name], f"dimension {name!r}") for name in dims}
    for name, value in values.items():
        if value >= 2**63:
            raise TraceError(f"dimension {name!r} does not fit in 64 bits; check its value")
    require("onnx.reference.ops", "onnx", "reading an ONNX model")
    from armalloc.planning._formats.onnx.activations import read_activations

    return read_activations(path, values)
