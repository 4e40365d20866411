"""How a trace or a plan reaches the code that saves or draws it.

The readers make traces, so they lie above them, and the writers lie with the readers. The methods
``save`` and ``plot`` therefore call these functions, which `files` fills in as the package loads.
"""

from functools import singledispatch
from typing import TYPE_CHECKING

from armalloc.planning._disk import FilePath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@singledispatch
def save(subject: object, path: FilePath) -> None:
    raise TypeError(f"a {type(subject).__name__} cannot be saved")


@singledispatch
def plot(subject: object, path: FilePath | None, ax: "Axes | None") -> "Figure":
    raise TypeError(f"a {type(subject).__name__} cannot be drawn")
