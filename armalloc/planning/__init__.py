"""Lifetimes in, offsets out. Nothing here touches the memory that it plans."""

from armalloc.planning._blob_planner import plan_blobs
from armalloc.planning._graph_planner import plan_graph
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._graphs.step import Step
from armalloc.planning._planner import plan
from armalloc.planning._plans import BlobPlan, Plan, Progress
from armalloc.planning._trace import Trace
from armalloc.planning._validate import validate
from armalloc.planning.files import read_graph, read_trace

__all__ = [
    "BlobPlan",
    "Graph",
    "GraphPlan",
    "Plan",
    "Progress",
    "Step",
    "Trace",
    "plan",
    "plan_blobs",
    "plan_graph",
    "read_graph",
    "read_trace",
    "validate",
]
