"""TensorFlow Lite models, as TFLite Micro runs them. Importing this imports no flatbuffers."""

from collections.abc import Mapping

from armalloc.errors import TraceError
from armalloc.planning._disk import FilePath, read_limited, write_whole
from armalloc.planning._extras import require
from armalloc.planning._formats.tflite.arena import ModelGraph
from armalloc.planning._formats.tflite.kernels import KERNEL_SETS
from armalloc.planning._formats.tflite.walk import graph_of
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._trace import Trace

MAX_FILE_BYTES = 2 << 30  # a flatbuffer's own limit


def read_model(
    path: str, dims: Mapping[str, int], kernels: str | None = None
) -> tuple[Graph, list[str]]:
    """The graph, and what its reader should be told."""
    require("tflite", "tflite", "reading a TensorFlow Lite model")
    from armalloc.planning._formats.tflite.reader import parse

    data = read_limited(path, MAX_FILE_BYTES, "TFLite Micro could not run it")
    graph, notes = graph_of(parse(data), [kernels] if kernels else KERNEL_SETS)
    if dims:
        notes.append(
            "TFLite Micro runs the shapes in the file, so the dimensions given are ignored"
        )
    return graph, notes


def require_model(source: Trace | Graph, path: FilePath) -> ModelGraph:
    if not isinstance(source, ModelGraph):
        raise TraceError(
            f"{path}: only the plan of a graph that was read from a TensorFlow Lite model can be"
            " saved as one; end the name in .csv or .h"
        )
    return source


def write(plan: GraphPlan, path: FilePath) -> None:
    graph = require_model(plan.graph, path)
    model = graph.model
    from armalloc.planning._formats.tflite.writer import with_plan

    if model.unreadable:
        raise TraceError(f"{path}: not saved, since TFLite Micro does not read {model.unreadable}")
    data = model.data
    if graph.planned_heads(plan):
        data = with_plan(data, graph.tensor_offsets(plan), graph.operator_orders(plan.order))
    elif model.plan_lengths or model.has_appended_weights:
        data = with_plan(data, None, {})
    write_whole(path, data)
