"""Ids and sizes as people read them: on a terminal, in a picture or in a file."""

from collections.abc import Iterable, Sequence
from itertools import chain

UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey and a font lacks."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def label(name: str, width: int) -> str:
    """An id in at most `width` characters. Its end is what tells it from its neighbours."""
    shown = printable(name[-width - 1 :])
    return shown if len(shown) <= width else "..." + shown[3 - width :]


def made_unique(wanted: Sequence[str], favoured: Iterable[int] = (), mark: str = " #") -> list[str]:
    """The names, with `mark` and a number after each repeat. The `favoured` choose first."""
    holder: dict[str, int] = {}
    for index in chain(favoured, range(len(wanted))):
        holder.setdefault(wanted[index], index)
    names, repeats = list(wanted), dict.fromkeys(holder, 1)
    for index, name in enumerate(wanted):
        while holder.setdefault(names[index], index) != index:
            repeats[name] += 1
            names[index] = f"{name}{mark}{repeats[name]}"
    return names


def unit_of(nbytes: int) -> tuple[str, int]:
    """The largest binary unit that `nbytes` fills, and its bytes."""
    power = max(nbytes.bit_length() - 1, 0) // 10
    return UNITS[power], 1024**power


def rounded_bytes(nbytes: int) -> str:
    unit, scale = unit_of(nbytes)
    return f"{nbytes} B" if scale == 1 else f"{nbytes / scale:.2f} {unit}"
