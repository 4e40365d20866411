"""Lifetimes in, offsets out. Nothing here touches the memory that it plans."""

from armalloc.planning._blob_planner import plan_blobs
from armalloc.planning._planner import plan
from armalloc.planning._plans import BlobPlan, Plan, Progress
from armalloc.planning._trace import Trace
from armalloc.planning._validate import validate
from armalloc.planning.files import read_trace

__all__ = ["BlobPlan", "Plan", "Progress", "Trace", "plan", "plan_blobs", "read_trace", "validate"]
