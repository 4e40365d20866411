"""A report's figures, as people read them."""

from collections.abc import Iterator, Sequence

from armalloc._profile.figures import Figures
from armalloc._text import printable, rounded_bytes

MOST_ROWS = 20
_MOST_LIBRARY_ROWS = 3  # under each, and only those with a hundredth of the peak
_MOST_CHILD_ROWS = 128
_SOURCE_WIDTH = 60
_LEAST_GROWTH = 1 << 20  # of resident bytes; the share of any less says nothing


def describe(figures: Figures, most_rows: int = MOST_ROWS) -> str:
    return "\n".join(map(printable, _rows(figures, most_rows)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _rows(figures: Figures, most_rows: int) -> Iterator[str]:
    host, device = figures["host"], figures["device"]
    is_section = "limit" not in figures
    where = "this section" if is_section else "this process"
    if figures.get("rank") is not None:
        where = f"rank {figures['rank']}"
    if warnings := list(_warnings(figures, is_section)):
        yield from ("armalloc: " + warnings[0], *warnings[1:], "")
    made = f"armalloc: NumPy made {counted(host['allocations'], 'array')} in {where}"
    yield made + (f", and OpenCL {counted(device['allocations'], 'buffer')}" if device else "")
    end = "end" if is_section else "exit"
    sizes = {
        "peak live": host["peak_bytes"],
        "peak held": host.get("peak_held_bytes"),
        f"live at {end}": host["live_bytes"],
        "limit": figures.get("limit"),
    }
    if device:
        sizes |= {"device peak": device["peak_bytes"], f"device at {end}": device["live_bytes"]}
    sizes["peak resident"] = figures["peak_resident_bytes"]
    cells = [
        (name, f"{size:,} bytes", rounded_bytes(size), "")
        for name, size in sizes.items()
        if size is not None
    ]
    seen = f"this report saw {_percent(figures['share_seen'])}"
    if not is_section:
        cells[-1] = (*cells[-1][:3], f"{seen} of it")
    elif (growth := _growth(figures)) >= _LEAST_GROWTH:
        cells[-1] = (*cells[-1][:3], f"it grew by {rounded_bytes(growth)}, of which {seen}")
    yield from _table(cells, "<>><")
    yield from _remarks(figures, "")
    if figures["had_children"] and "children" not in figures:
        option = "armalloc run --children" if is_section else "--children"
        yield f"there were child processes, which are not counted; {option} counts Python's"
    yield from _peaks(figures, "", most_rows)
    if "children" in figures:
        yield from _children(figures, most_rows)


def _growth(figures: Figures) -> int:
    return int(figures["peak_resident_bytes"] - figures["resident_bytes_before"])


def _warnings(figures: Figures, is_section: bool) -> Iterator[str]:
    """Of several processes, the largest decides: a parent that only waits has little to see."""
    largest = max([figures, *figures.get("children", ())], key=_growth)
    if largest["missed_most"]:
        whole = "by which resident memory grew" if is_section else "that were resident at the peak"
        whose = "" if largest is figures else f" of child {largest['pid']}"
        share, size = _percent(largest["share_seen"]), rounded_bytes(_growth(largest))
        yield f"this report saw only {share} of the {size} {whole}{whose}."
        yield "The rest is Python's objects, or libraries' own code and memory: memray can find it."


def _remarks(figures: Figures, prefix: str) -> Iterator[str]:
    host = figures["host"]
    if last := host["last_refusal"]:
        yield (
            f"{prefix}refused {counted(host['refusals'], 'array')}; "
            f"the last, of {last['bytes']:,} bytes, at {last['line']}"
        )
    if host["peak_bytes"] > figures["peak_resident_bytes"]:
        yield f"{prefix}more was live than resident: pages take no memory until they are written"
    if host["missed"]:
        yield f"{prefix}there was no memory to count {counted(host['missed'], 'array')}"


def _peaks(figures: Figures, whose: str, most_rows: int) -> Iterator[str]:
    for key, peak, noun in ("host", "the peak", "array"), ("device", "the device's peak", "buffer"):
        if figures[key] and figures[key]["lines"]:
            yield from ("", f"live at {peak}{whose}:")
            yield from _lines(figures[key], noun, most_rows)


def _lines(memory: Figures, noun: str, most_rows: int) -> Iterator[str]:
    lines, rest = memory["lines"][:most_rows], memory["lines"][most_rows:]
    if rest:
        totals = {key: sum(line[key] for line in rest) for key in ("bytes", "count")}
        lines.append(totals | {"line": "(other lines)", "source": "", "library_lines": []})
    cells = []
    for line in lines:
        source = line["source"]
        if len(source) > _SOURCE_WIDTH:
            source = source[: _SOURCE_WIDTH - 3] + "..."
        cells.append(
            (f"{line['bytes']:,} bytes", counted(line["count"], noun), line["line"], source)
        )
    indent = " " * (max(len(row[0]) for row in cells) + 4)
    for line, row in zip(lines, _table(cells, "><<<"), strict=True):
        yield "  " + row
        for part in line["library_lines"][:_MOST_LIBRARY_ROWS]:
            if part["bytes"] * 100 >= memory["peak_bytes"]:
                is_all = part["bytes"] >= 0.99 * line["bytes"]
                size = "" if is_all else rounded_bytes(part["bytes"]) + " "
                yield f"{indent}{size}made by {part['line']} in {part['function']}"


def _children(figures: Figures, most_rows: int) -> Iterator[str]:
    ranked = sorted(figures["children"], key=_peak_bytes, reverse=True)
    children, smaller = ranked[:_MOST_CHILD_ROWS], len(ranked) - _MOST_CHILD_ROWS
    yield ""
    if children:
        cells = [("process", "peak live", "device peak", "peak resident", "seen")]
        for each in (figures, *children):
            sizes = each["host"]["peak_bytes"], _device_peak(each), each["peak_resident_bytes"]
            name = f"{'main' if each is figures else 'child'} {each['pid']}"
            live, on_device, resident = map(rounded_bytes, sizes)
            cells.append((name, live, on_device, resident, _percent(each["share_seen"])))
        has_device = any(each["device"] for each in (figures, *children))
        yield from _table([row if has_device else row[:2] + row[3:] for row in cells], "<>>>>")
    if smaller > 0:
        yield f"and {smaller:,} smaller; --json saves them all"
    if silent := figures["children_unreported"]:
        who = f"{silent:,} child process{'es' * (silent > 1)}"
        yield f"no figures from {who}: killed, or still running"
    elif not children:
        yield "no child process imported NumPy"
    for child in children:
        yield from _remarks(child, f"child {child['pid']}: ")
    if children:
        yield from _peaks(children[0], f" of child {children[0]['pid']}, the largest", most_rows)


def _peak_bytes(figures: Figures) -> int:
    return int(figures["host"]["peak_bytes"]) + _device_peak(figures)


def _device_peak(figures: Figures) -> int:
    return figures["device"]["peak_bytes"] if figures["device"] else 0


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _table(cells: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, alignments, widths, strict=False)
        yield "  ".join(f"{text:{side}{width}}" for text, side, width in columns).rstrip()
