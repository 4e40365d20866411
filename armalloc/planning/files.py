"""Traces, graphs and plans, from files and to them. The suffix of a name picks the format."""

import os
import warnings
from collections.abc import Mapping

from armalloc.errors import TraceError
from armalloc.planning import _exports
from armalloc.planning._disk import FilePath, blaming
from armalloc.planning._display.plot import plot_plan
from armalloc.planning._formats import tflite
from armalloc.planning._formats.suffixes import Subject, format_of, writer_for
from armalloc.planning._formats.tflite.kernels import KERNEL_SETS
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._plans import BlobPlan, Plan
from armalloc.planning._trace import Trace

__all__ = ["read_graph", "read_trace"]


def read_trace(path: FilePath, dims: Mapping[str, int] | None = None) -> Trace:
    """Read the activations of a model named ``*.onnx`` or ``*.tflite``, or else a CSV trace.

    ``dims`` gives values to a model's symbolic dimensions. Raises `TraceError` for a file that
    cannot be read or understood, and warns where it leaves something in the file unused.
    """
    source = read_source(path, dims)
    return source.trace if isinstance(source, Graph) else source


def read_graph(
    path: FilePath, dims: Mapping[str, int] | None = None, *, kernels: str | None = None
) -> Graph:
    """Read the steps and values of a model named ``*.onnx`` or ``*.tflite``, as `read_trace`.

    ``kernels`` names those that TFLite Micro is built with: "reference", "cmsis-nn-dsp" or
    "cmsis-nn-mve". Without it, steps have the reference kernels' scratch, and a plan suits all.
    """
    source = read_source(path, dims, kernels)
    if not isinstance(source, Graph):
        raise TraceError(
            f"{os.fsdecode(path)}: a trace has lifetimes but no steps; read it with read_trace"
        )
    return source


def read_source(
    path: FilePath, dims: Mapping[str, int] | None, kernels: str | None = None
) -> Trace | Graph:
    if not isinstance(path, str | os.PathLike):
        raise TraceError(f"expected the path of a file, not {type(path).__name__}")
    if kernels not in (None, *KERNEL_SETS):
        raise TraceError(f"kernels is {kernels!r}; give one of {', '.join(KERNEL_SETS)}")
    name, dims = os.fsdecode(path), {} if dims is None else dims
    source: Trace | Graph
    with blaming(name):
        if (read := format_of(name).read) is tflite.read_model:
            source, notes = tflite.read_model(name, dims, kernels)
        else:
            source, notes = read(name, dims)
            notes += ["the kernels given are TFLite Micro's, so they are ignored"] * bool(kernels)
    for note in notes:
        warnings.warn(f"{name}: {note}", stacklevel=3)
    return source


def _save(subject: Subject, path: FilePath) -> None:
    if isinstance(subject, GraphPlan):
        source: Trace | Graph = subject.graph
    else:
        source = subject if isinstance(subject, Trace) else subject.trace
    writer_for(path, type(subject), source)(subject, path)


for _kind in (Trace, Plan, BlobPlan, GraphPlan):
    _exports.save.register(_kind, _save)
for _drawable in (Plan, GraphPlan):
    _exports.plot.register(_drawable, plot_plan)
