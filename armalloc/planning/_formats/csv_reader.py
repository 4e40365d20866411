"""Reading MiniMalloc's CSV, also as spreadsheets save it."""

import csv
import difflib
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

import numpy as np

from armalloc.errors import TraceError
from armalloc.planning._disk import blaming
from armalloc.planning._formats.csv_cells import check_gaps, parse_integer, read_id
from armalloc.planning._formats.csv_text import open_text
from armalloc.planning._trace import Column, Trace

MAX_ROW_LENGTH = 1_000_000  # characters; quoted cells let a row run over many lines
MAX_TITLE_LINES = 100
GAPS_NOTE = "gaps are treated as live, which is safe but may waste memory; no proof is claimed"

_DELIMITERS = ",;\t|"
_REQUIRED = ("id", "lower", "upper", "size")
_DEFAULTS = {"alignment": 1, "offset": -1, "hint": -1, "blob": -1}  # of an empty cell
_KNOWN = (*_REQUIRED, *_DEFAULTS, "gaps")
_ALIASES = {"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"}
_CHUNK_ROWS = 512


def read_table(path: str) -> tuple[Trace, list[str]]:
    """The trace, whose offsets are fixed, and what its reader should be told."""
    table = _Table(path)
    trace = table.trace(fixed=table.numbers.get("offset"))
    return trace, table.header.misspellings() + [GAPS_NOTE] * trace.has_gaps


def read_plan(path: str) -> tuple[Trace, Column, Column | None]:
    """A saved plan's trace, offsets and any blobs. Whether they are sound is not checked."""
    with blaming(path):
        table = _Table(path)
        if "offset" not in table.numbers:
            raise TraceError("it has no offset column; make a plan with 'armalloc plan --output'")
        if (unplaced := np.flatnonzero(table.numbers["offset"] == -1)).size:
            raise table.bad_row(int(unplaced[0]), "it has no offset; a plan places every buffer")
        return table.trace(fixed=None), table.numbers["offset"], table.numbers.get("blob")


@dataclass
class _Header:
    line: int
    delimiter: str
    titles: list[str]

    def __post_init__(self) -> None:
        self.spellings = ["_".join(title.lstrip("#").lower().split()) for title in self.titles]
        self.names = [_ALIASES.get(spelling, spelling) for spelling in self.spellings]
        self.missing = [name for name in _REQUIRED if name not in self.names]

    def positions(self) -> dict[str, int]:
        """Where each known column is, the id first."""
        for name in _KNOWN:
            same = [repr(self.titles[at]) for at, each in enumerate(self.names) if each == name]
            if len(same) > 1:
                raise TraceError(
                    f"line {self.line}: the columns {same[0]} and {same[1]} both give {name};"
                    " remove one"
                )
        return {name: self.names.index(name) for name in _KNOWN if name in self.names}

    def misspellings(self) -> list[str]:
        return [
            f"the column {name!r} is ignored; rename it if it means {close[0]!r}"
            for name in dict.fromkeys(self.names)
            if name not in _KNOWN
            for close in [difflib.get_close_matches(name, ("alignment", "offset"), 1, 0.7)]
            if close
        ]


def _find_header(lines: Iterator[str]) -> _Header:
    """The first line that names every required column, which also shows the delimiter."""
    nearest = _Header(0, ",", [])
    for number, line in enumerate(islice(lines, MAX_TITLE_LINES + 1), 1):
        for delimiter in _DELIMITERS:
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = _Header(number, delimiter, titles)
            if not header.missing:
                return header
            nearest = min(nearest, header, key=lambda each: len(each.missing))
    remedy = f"a trace starts with the columns {','.join(_REQUIRED)}"
    if not nearest.line:
        raise TraceError(f"no header was found; {remedy}")
    raise TraceError(
        f"line {nearest.line}: the header {_quoted(nearest.delimiter.join(nearest.titles))}"
        f" has no column for {' or '.join(nearest.missing)}; {remedy}"
    )


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 200 else text[:200] + "...")


class _Table:
    """A file's columns, with the line at which each row begins."""

    def __init__(self, path: str) -> None:
        with open_text(path) as lines:
            self._read(lines)

    def _read(self, lines: Iterator[str]) -> None:
        self.header = _find_header(lines)
        self._positions = self.header.positions()
        self._ids: list[str] = []
        self._lines = array("q")
        self._has_gaps = False
        numbers = {name: array("q") for name in self._positions if name not in ("id", "gaps")}
        rows = self._rows(lines)
        while chunk := list(islice(rows, _CHUNK_ROWS)):
            first = len(self._ids)
            cells = dict(zip(self._positions, zip(*chunk, strict=True), strict=True))
            self._ids.extend(map(read_id, cells["id"]))
            for name, column in numbers.items():
                column.extend(self._integers(name, cells[name], first))
            self._read_gaps(cells.get("gaps", ()), first)
        self.numbers = {name: np.array(column, np.int64) for name, column in numbers.items()}
        self._refuse_totals()
        if "end" in self.header.spellings:
            self.numbers["upper"] += 1

    def trace(self, fixed: Column | None) -> Trace:
        numbers = self.numbers
        try:
            return Trace(
                numbers["lower"],
                numbers["upper"],
                numbers["size"],
                numbers.get("alignment", 1),
                self._ids,
                fixed,
                hint=numbers["hint"].clip(-1) if "hint" in numbers else None,
                has_gaps=self._has_gaps,
            )
        except TraceError as error:
            if (row := error.index) is not None:
                inclusive = "end" in self.header.spellings and "upper is" in str(error)
                note = " (upper is end + 1)" * inclusive
                error.args = (f"line {self._lines[row]}: {error}{note}",)
            raise

    def bad_row(self, row: int, fault: str) -> TraceError:
        return TraceError(f"line {self._lines[row]}: buffer {_quoted(self._ids[row])}: {fault}")

    def _refuse_totals(self) -> None:
        """A spreadsheet's row of sums would otherwise pass for one huge buffer."""
        last = len(self._ids) - 1
        if last > 1 and re.search(r"total|^sum\b", self._ids[last], re.IGNORECASE):
            columns = (self.numbers[name] for name in ("lower", "upper", "size"))
            if all(column[last] == column[:last].sum() for column in columns):
                raise self.bad_row(last, "it is the sum of the rows above; remove this row")

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[str, ...]]:
        """The known cells of each row that is not empty."""
        header = self.header
        line, length = header.line + 1, 0  # of the row that is being read

        def measured() -> Iterator[str]:
            nonlocal length
            for text in lines:
                length += len(text)
                if length > MAX_ROW_LENGTH:
                    raise TraceError(
                        f"the row at line {line} is longer than the limit of"
                        f" {MAX_ROW_LENGTH:,} characters; check its quotes"
                    )
                yield text

        reader = csv.reader(
            measured(), delimiter=header.delimiter, skipinitialspace=True, strict=True
        )
        positions = self._positions.values()
        known_cells = itemgetter(*positions)
        named = max(at for at, name in enumerate(header.names) if name) + 1
        needed = max(at for name, at in self._positions.items() if name != "gaps") + 1
        # A cell too many or too few shifts the rest, so empty cells past the header are let
        # through only where the first row has as many.
        widest = 0
        try:
            for row in reader:
                if "".join(row).strip():
                    widest = widest or max(len(row), len(header.names))
                    self._lines.append(line)
                    if len(row) == named:
                        yield known_cells(row)
                    elif needed <= len(row) <= widest and not "".join(row[named:]).strip():
                        yield tuple(row[at] if at < len(row) else "" for at in positions)
                    else:
                        raise self._ragged(line, row, named)
                line, length = header.line + reader.line_num + 1, 0
        except csv.Error as error:
            raise TraceError(f"line {line} is not CSV ({error}); check its quotes") from None

    def _ragged(self, line: int, row: list[str], named: int) -> TraceError:
        at = self._positions["id"]
        buffer = f" buffer {_quoted(read_id(row[at]))}:" if at < len(row) else ""
        remedy = (
            f"look for a stray {self.header.delimiter!r} in a number or an id"
            if len(row) > named
            else f"fill in the row, with {self.header.delimiter!r} between cells, or remove it"
        )
        return TraceError(
            f"line {line}:{buffer} the header has {named} columns and this row {len(row)}; {remedy}"
        )

    def _integers(self, name: str, cells: Sequence[str], first: int) -> Iterator[int]:
        digits = "".join(cells)
        if digits.isascii() and digits.isdigit() and all(cells) and max(map(len, cells)) <= 18:
            return map(int, cells)
        return (self._integer(name, cell, row) for row, cell in enumerate(cells, first))

    def _integer(self, name: str, cell: str, row: int) -> int:
        try:
            if cell.strip():
                return parse_integer(cell)
            if name in _DEFAULTS:
                return _DEFAULTS[name]
            fault = "empty; fill it in or remove the row"
        except ValueError as error:
            fault = f"{_quoted(cell)}, {error}"
        raise self.bad_row(row, f"{self.header.spellings[self._positions[name]]} is {fault}")

    def _read_gaps(self, cells: Sequence[str], first: int) -> None:
        for row, cell in enumerate(cells, first):
            if cell.strip():
                self._has_gaps = True
                try:
                    check_gaps(cell)
                except ValueError as error:
                    raise self.bad_row(row, f"gaps is {_quoted(cell)}, {error}") from None
