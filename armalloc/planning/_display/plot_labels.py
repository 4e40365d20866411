"""The labels in the picture of a plan."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from armalloc._text import label, rounded_bytes
from armalloc.planning._trace import Trace

_CALLOUT_BOX = {"fc": "white", "ec": "black", "lw": 0.4, "pad": 2}
_CALLOUT_LINE = {"arrowstyle": "-", "color": "black", "lw": 0.5, "shrinkA": 0, "shrinkB": 0}
_FONT_POINTS = 8
_MOST_LABELS = 24
_MOST_CALLOUTS = 4
_MOST_CHARACTERS = 40
_ALIAS = " = "  # between the names of the values that share a buffer


def label_largest(
    ax: Axes, trace: Trace, edges: NDArray[np.float64], fills: NDArray[np.float64]
) -> None:
    """Name the largest buffers from within; the very largest, if too thin, with a callout."""
    left, right, bottom, top = edges
    line = _FONT_POINTS * ax.figure.dpi / 72 * 1.2  # all lengths here are in pixels
    taken: list[Bbox] = []
    callouts, shown = 0, []
    for rank, row in enumerate(np.argsort(-trace.size, kind="stable")[: 4 * _MOST_LABELS]):
        if len(taken) == _MOST_LABELS or not trace.size[row]:
            break
        box = Bbox([[left[row], bottom[row]], [right[row], top[row]]]).transformed(ax.transData)
        name, size = _shortened(trace.ids[row]), rounded_bytes(int(trace.size[row]))
        calling = callouts < _MOST_CALLOUTS and (
            rank < _MOST_CALLOUTS or len(trace) <= _MOST_LABELS
        )
        places = chain(
            _places_within(box, name, size, line),
            _places_beside(box, f"{name} ({size})", line, ax.bbox) if calling else (),
        )
        place = next((each for each in places if not each.room.count_overlaps(taken)), None)
        if place is None:
            continue
        taken.append(place.room.padded(place.is_callout * line / 4))
        callouts += place.is_callout
        shown.append(name)
        to_data = ax.transData.inverted().transform
        ax.annotate(
            place.text,
            tuple(to_data((box.p0 + box.p1) / 2)),
            tuple(to_data((place.room.p0 + place.room.p1) / 2)),
            size=_FONT_POINTS,
            color="black",
            ha="center",
            va="center",
            rotation=place.rotation,
            bbox=_CALLOUT_BOX if place.is_callout else {"fc": fills[row], "ec": "none", "pad": 0},
            arrowprops=_CALLOUT_LINE | {"relpos": (int(place.room.x1 < box.x1), 0.5)}
            if place.is_callout
            else None,
            zorder=5 - rank / 1000,  # a later callout's line passes behind the earlier ones
            parse_math=False,
            usetex=False,
        )
    _explain_offsets(ax, shown)


def _shortened(name: str) -> str:
    """The buffer's own name, which comes first, and as many of its aliases as fit."""
    own, *aliases = name.split(_ALIAS)
    if not aliases or len(name) <= _MOST_CHARACTERS:
        return label(name, _MOST_CHARACTERS)
    more = f"{_ALIAS}..."
    room = _MOST_CHARACTERS - len(more)
    text = label(own, room)
    for alias in aliases:
        longer = text + _ALIAS + label(alias, room)
        if len(longer) > room:
            break
        text = longer
    return text + more


def _explain_offsets(ax: Axes, names: list[str]) -> None:
    if any("@" in name.partition(_ALIAS)[2] for name in names):
        ax.annotate(
            "a = b@8: b is a view of a, from byte 8",
            (1, 0),
            (0, -22),
            xycoords="axes fraction",
            textcoords="offset points",
            size=_FONT_POINTS,
            ha="right",
            va="top",
        )


class _Place(NamedTuple):
    text: str
    room: Bbox
    rotation: int = 0
    is_callout: bool = False


def _room(text: str, line: float, x: float, y: float, upright: bool = False) -> Bbox:
    """About what `text` covers when centred on a point."""
    lines = text.split("\n")
    width, height = 0.53 * line * max(map(len, lines)), line * (1.4 * len(lines) - 0.6)
    if upright:
        width, height = height, width
    return Bbox.from_bounds(x - width / 2, y - height / 2, width, height)


def _places_within(box: Bbox, name: str, size: str, line: float) -> Iterator[_Place]:
    x, y = (box.p0 + box.p1) / 2
    places = [(f"{name}\n{size}", False), (f"{name} ({size})", False), (name, False)]
    if box.height > box.width:
        places.append((name, True))
    for text, upright in places:
        room = _room(text, line, x, y, upright)
        if room.width <= box.width and room.height <= box.height:
            yield _Place(text, room, 90 * upright)


def _places_beside(box: Bbox, text: str, line: float, frame: Bbox) -> Iterator[_Place]:
    x, y = (box.p0 + box.p1) / 2
    reach = _room(text, line, x, y).width / 2 + 2 * line
    for step in (1, 2, 3, 4, 5, 6, -1, -2, -3, -4, -5, -6):
        for side in (1, -1):
            room = _room(text, line, x + side * reach, y + step * 1.6 * line)
            if frame.contains(*room.p0) and frame.contains(*room.p1):
                yield _Place(text, room, is_callout=True)
