"""Traces from files."""

import os
import warnings
from collections.abc import Mapping

from armalloc.errors import TraceError
from armalloc.planning._disk import FilePath, blaming
from armalloc.planning._formats import csv_reader, onnx
from armalloc.planning._trace import Trace

__all__ = ["read_trace"]


def read_trace(path: FilePath, dims: Mapping[str, int] | None = None) -> Trace:
    """Read the activations of a model whose name ends in ``.onnx``, or else a CSV trace.

    ``dims`` gives values to a model's symbolic dimensions. Raises `TraceError` for a file that
    cannot be read or understood, and warns where it leaves something in the file unused.
    """
    if not isinstance(path, str | os.PathLike):
        raise TraceError(f"expected the path of a file, not {type(path).__name__}")
    name = os.fsdecode(path)
    with blaming(name):
        if name.lower().endswith(".onnx"):
            trace, notes = onnx.read_model(name, {} if dims is None else dims)
        else:
            trace, notes = csv_reader.read_table(name)
            if dims:
                notes.append("a CSV trace has no symbolic dimensions, so those given are ignored")
    for note in notes:
        warnings.warn(f"{name}: {note}", stacklevel=2)
    return trace
