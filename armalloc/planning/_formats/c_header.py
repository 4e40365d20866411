"""Writing a plan as macros for C99 and C++. Users' text appears only in string literals."""

import math
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import PurePath

from armalloc._text import made_unique
from armalloc.planning._disk import FilePath, write_whole
from armalloc.planning._formats.tflite.arena import ModelGraph
from armalloc.planning._formats.tflite.footprint import footprint_of
from armalloc.planning._formats.tflite.overhead import VERSION
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._plans import BlobPlan, Plan, end_to_end

# With the kind and a number, these keep a macro within the 255 characters that compilers heed.
_LONGEST_PREFIX = 64
_LONGEST_NAME = 160


def write(plan: Plan | BlobPlan | GraphPlan, path: FilePath) -> None:
    prefix = _identifier(PurePath(os.fsdecode(path)).stem).upper()
    prefix = (prefix if prefix[0].isalpha() else f"PLAN_{prefix}")[:_LONGEST_PREFIX].rstrip("_")
    if isinstance(plan, BlobPlan):
        plan = end_to_end(plan)
    buffers = _buffers(plan)
    names = [name for name, _, _ in buffers]
    wanted = [_identifier(name[-_LONGEST_NAME:]) for name in names]
    exact = (row for row, name in enumerate(names) if name == wanted[row])
    identifiers = made_unique(wanted, exact, "_")
    lines = [
        f"#define {prefix}_ARENA_SIZE {plan.size}",
        f"#define {prefix}_ARENA_ALIGNMENT {math.lcm(*set(plan.trace.alignment.tolist()))}",
        f"#define {prefix}_BUFFER_COUNT {len(buffers)}",
        *_tensor_arena(plan, prefix),
        "",
    ]
    for identifier, (_, offset, size) in zip(identifiers, buffers, strict=True):
        lines.append(f"#define {prefix}_OFFSET_{identifier} {offset}")
        lines.append(f"#define {prefix}_SIZE_{identifier} {size}")
    lines += _list_macro(
        f"{prefix}_BUFFERS",
        "X(name, offset, size) for each buffer.",
        (
            f"{_literal(name)}, {prefix}_OFFSET_{identifier}, {prefix}_SIZE_{identifier}"
            for name, identifier in zip(names, identifiers, strict=True)
        ),
    )
    if isinstance(plan, GraphPlan):
        lines += _list_macro(
            f"{prefix}_STEPS",
            "X(name, index in the graph) for each step. The plan holds for this order only.",
            (f"{_literal(plan.graph.steps[index].name)}, {index}" for index in plan.order),
        )
    body = "\n".join(lines)
    # With one guard for two plans of one prefix, the second would be skipped in silence.
    guard = f"{prefix}_H_{zlib.crc32(body.encode()):08X}"
    head = "/* A memory plan, written by armalloc. Offsets and sizes are in bytes. */"
    write_whole(path, f"{head}\n#ifndef {guard}\n#define {guard}\n\n{body}\n\n#endif\n".encode())


def _tensor_arena(plan: Plan | GraphPlan, prefix: str) -> list[str]:
    if not isinstance(plan, GraphPlan) or not isinstance(graph := plan.graph, ModelGraph):
        return []
    footprint = footprint_of(graph, plan)
    lines = ["", "/* ARENA_SIZE is only the head of TFLite Micro's arena."]
    if footprint.unknown:
        return [
            *lines,
            f"   The whole arena is at least {footprint.arena} bytes. Its size is unknown,",
            "   since the model has parts whose memory armalloc cannot know. */",
        ]
    return [
        *lines,
        f"   Declare this much, an estimate for TFLite Micro {VERSION} on a 32-bit device",
        f"   with these kernels: {', '.join(footprint.arenas)}.",
        "   It holds only for the model that was saved with this plan. */",
        f"#define {prefix}_TENSOR_ARENA_SIZE {footprint.arena}",
    ]


def _buffers(plan: Plan | GraphPlan) -> list[tuple[str, int, int]]:
    """Each name, offset and size. Values that alias are listed one by one."""
    if isinstance(plan, Plan):
        columns = plan.trace.ids, plan.offsets.tolist(), plan.trace.size.tolist()
        return list(zip(*columns, strict=True))
    return [(name, offset, plan.graph.sizes[name]) for name, offset in plan.offsets.items()] + [
        (f"{step.name} scratch", offset, size)
        for step, offsets in zip(plan.steps, plan.scratch_offsets, strict=True)
        for offset, size in zip(offsets, step.scratch_sizes, strict=True)
    ]


def _identifier(name: str) -> str:
    """Words joined by single underscores, since C++ reserves two in a row."""
    return "_".join(re.findall("[A-Za-z0-9]+", name)) or "unnamed"


def _literal(text: str) -> str:
    """Its UTF-8 as a C string. A question mark is escaped too, as it could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped.decode()}"'


def _list_macro(name: str, comment: str, entries: Iterable[str]) -> list[str]:
    calls = "".join(f" \\\n    X({entry})" for entry in entries)
    return ["", f"/* {comment} */", f"#define {name}(X){calls}"]
