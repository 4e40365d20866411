"""The picture of a plan: time against address."""

import io
import os
import warnings
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from armalloc._text import printable, rounded_bytes, unit_of
from armalloc.errors import TraceError
from armalloc.planning._disk import FilePath, require_writable, write_whole
from armalloc.planning._extras import require
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._plans import Plan
from armalloc.planning._trace import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCHES = (11, 5.5)
_DPI = 130
_FILLS = ("#9ec5e8", "#f6c48f", "#a9d8a5", "#d3b8e4", "#f3b0ab", "#9fd8d4", "#e6dc96", "#c3c9d4")
_INK = "#1d2733"
_BAND = "#eceff3"
_BOUND = "#c62828"
_MOST_OUTLINED = 3000  # past this, outlines hide the fills and a vector file grows huge


def picture_format(path: FilePath) -> str:
    """The format that `path` asks for, or an error if no picture can be saved there."""
    _require_matplotlib()
    from matplotlib.backend_bases import FigureCanvasBase

    suffix = os.path.splitext(path)[1][1:].lower() or "png"
    if suffix == "pgf" or suffix not in FigureCanvasBase.get_supported_filetypes():
        raise TraceError(f"{os.fspath(path)}: unknown picture format; use .png, .svg or .pdf")
    require_writable(path)
    return suffix


def plot_plan(
    result: Plan | GraphPlan, path: FilePath | None, ax: "Axes | None" = None
) -> "Figure":
    _require_matplotlib()
    from matplotlib.figure import Figure

    from armalloc.planning._display.plot_labels import label_largest

    suffix = None if path is None else picture_format(path)
    if ax is None:
        # Not through pyplot, which would keep the figure alive and may need a display.
        ax = Figure(_INCHES, _DPI).add_axes((0.07, 0.095, 0.91, 0.775))
    plan = result.buffer_plan if isinstance(result, GraphPlan) else result
    unit, scale = unit_of(plan.size)
    fills = _fills(plan)
    _draw_buffers(ax, plan, scale, fills)
    _draw_totals(ax, plan, scale)
    _draw_frame(ax, plan, unit, scale)
    _draw_spans(ax, plan)
    _draw_title(ax, result)
    label_largest(ax, plan.trace, _edges(plan, scale), fills)
    figure = ax.figure.figure  # the root, also from within a subfigure
    if path is not None:
        picture = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the label shows a box
            figure.savefig(picture, format=suffix)
        write_whole(path, picture.getvalue())
    return figure


def _require_matplotlib() -> None:
    require("matplotlib.figure", "plot", "drawing a plan")


def _edges(plan: Plan, scale: int) -> NDArray[np.float64]:
    """Each buffer's left, right, bottom and top."""
    trace, offsets = plan.trace, plan.offsets
    return np.array([trace.lower, trace.upper, offsets / scale, (offsets + trace.size) / scale])


def _fills(plan: Plan) -> NDArray[np.float64]:
    """A colour for each buffer: unlike its neighbours' or, in a crowd, deeper as it is larger."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgba_array

    trace = plan.trace
    if len(trace) > _MOST_OUTLINED:  # many colours in one pixel would blend to grey
        sizes, rank = np.unique(trace.size, return_inverse=True)
        bulk = np.bincount(rank) * sizes.astype(float)
        share = (bulk.cumsum() - bulk / 2) / max(bulk.sum(), 1)
        return np.asarray(colormaps["GnBu"](0.25 + 0.55 * share[rank]))
    turn = np.lexsort((plan.offsets, trace.lower)).argsort()
    return np.asarray(to_rgba_array(_FILLS)[turn % len(_FILLS)])


def _draw_buffers(ax: "Axes", plan: Plan, scale: int, fills: NDArray[np.float64]) -> None:
    from matplotlib.collections import PolyCollection

    left, right, bottom, top = _edges(plan, scale)
    corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
    count = len(plan.trace)
    crowded = count > _MOST_OUTLINED
    boxes = PolyCollection(
        corners.transpose(2, 0, 1),  # type: ignore[arg-type]
        facecolors=fills,
        # An edge in its own colour keeps a buffer that is thinner than a pixel in sight.
        edgecolors=fills if crowded else "#4a5563",
        linewidths=0.6 if count < 100 else 0.25,
        rasterized=crowded,
        snap=False,
    )
    ax.add_collection(boxes, autolim=False)


def _live_bytes(trace: Trace) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each moment at which the live total changes, and the total from then on."""
    moments, at = np.unique(np.concatenate((trace.lower, trace.upper)), return_inverse=True)
    change = np.zeros_like(moments)
    np.add.at(change, at, np.concatenate((trace.size, -trace.size)))
    return moments, change.cumsum()


def _draw_totals(ax: "Axes", plan: Plan, scale: int) -> None:
    moments, live = _live_bytes(plan.trace)
    width = 1.4 if len(moments) < 100 else 0.8
    (total,) = ax.step(moments, live / scale, where="post", color=_INK, lw=width)
    bound = ax.axhline(plan.lower_bound / scale, color=_BOUND, lw=1.2, ls=(0, (5, 3)))
    total.set_label("live total")
    bound.set_label(f"lower bound, {rounded_bytes(plan.lower_bound)}")
    if plan.size > plan.lower_bound:
        ax.axhline(plan.size / scale, color=_INK, lw=1, ls=":").set_label("plan")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)


def _draw_frame(ax: "Axes", plan: Plan, unit: str, scale: int) -> None:
    trace = plan.trace
    if len(trace):
        first, last = float(trace.lower.min()), float(trace.upper.max())
        ax.set_xlim(first, max(last, first * (1 + 1e-9)))
    ax.set_ylim(0, max(plan.size, 1) / scale * 1.03)
    ax.locator_params(axis="x", integer=True)
    ax.set_xlabel("time")
    ax.set_ylabel(f"address ({unit})")
    ax.spines[["top", "right"]].set_visible(False)


def _draw_spans(ax: "Axes", plan: Plan) -> None:
    """A band for each stage of a network, with its name and tiles along its left edge."""
    for lower, upper, text in plan.spans:
        ax.axvspan(lower, upper, facecolor=_BAND, edgecolor="white", zorder=0)
        ax.annotate(
            printable(text),
            (lower, 0.5),
            (3, 0),
            ax.get_xaxis_transform(),
            "offset points",
            rotation=90,
            va="center",
            size="small",
            color=_INK,
            parse_math=False,
        )
        left, right = ax.get_xlim()
        ax.set_xlim(min(left, lower), max(right, upper))


def _draw_title(ax: "Axes", plan: Plan | GraphPlan) -> None:
    count = len(plan.trace)
    written = plan.graph.trace if isinstance(plan, GraphPlan) else plan.trace
    verdict = ", optimal" if plan.optimal else ""
    ax.set_title(
        f"{count:,} buffer{'s' * (count != 1)} in {rounded_bytes(plan.size)}{verdict}"
        f" ({rounded_bytes(written.total_bytes)} without reuse)",
        loc="left",
        pad=26,
    )
    if isinstance(plan, GraphPlan) and plan.savings:
        saved = (
            f"{option} saves {rounded_bytes(size) if size else 'nothing'}"
            for option, size in plan.savings.items()
        )
        line = f"as written {rounded_bytes(plan.size_as_written)}; {', '.join(saved)}"
        ax.text(0, 1.02, line, transform=ax.transAxes, va="bottom", size="small", color=_INK)
