"""Putting an offline plan into a model.

Repacking a flatbuffer would drop the fields that the schema here lacks, and whatever is appended
to it. So the old file is kept whole, and a new root table is built in front of it: offsets point
forwards, so the new table can refer to all the old ones.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import tflite

from armalloc.errors import TraceError
from armalloc.planning._formats.tflite.model import PLAN_METADATA
from armalloc.planning._formats.tflite.reader import field_place, root_offsets

_PLAN_VERSION = 1
_KEPT_ALIGNMENT = 64  # the old bytes move by a multiple of this, so that weights stay aligned
_MAX_OFFSET = 2**31 - 1

# The numbers of fields, in the schema's order.
_VERSION, _BUFFERS, _METADATA = 0, 4, 6  # of Model
_OPERATORS = 3  # of SubGraph
_BUFFER_OFFSET = 1  # of Buffer
_LARGE_OPTIONS_OFFSET = 9  # of Operator


def with_plan(data: bytes, offsets: Sequence[int], orders: Mapping[int, Sequence[int]]) -> bytes:
    """The model with these offsets for its tensors, and each subgraph's operators in its order."""
    if max(offsets, default=0) > _MAX_OFFSET:
        raise TraceError("the plan is larger than TFLite Micro's limit of 2 GiB")
    model = tflite.Model.GetRootAs(data)
    words = _PLAN_VERSION, model.SubgraphsLength(), len(offsets), *offsets
    try:
        front = _front(model, len(data), struct.pack(f"<{len(words)}i", *words))
    except flatbuffers.builder.BuilderSizeError:
        raise TraceError(
            "with its plan, the model would pass a flatbuffer's limit of 2 GiB"
        ) from None
    old = bytearray(data)
    _shift_absolute_offsets(model, old, len(front))
    _permute_operators(model, old, orders)
    return front + old


def _front(model: Any, old_size: int, plan: bytes) -> bytes:
    """A header and a root table, with the plan added, to stand before the old bytes."""
    # A builder works backwards, and knows a place by its distance from the end.
    builder = flatbuffers.Builder(old_size + len(plan) + 1024)
    builder.Prep(_KEPT_ALIGNMENT, old_size)
    builder.head -= old_size
    old_start = builder.Offset()

    def vector(tables: Sequence[int]) -> int:
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())

    def new_buffer(content: bytes) -> int:
        builder.Prep(16, len(content))
        data = builder.CreateByteVector(content)
        tflite.BufferStart(builder)
        tflite.BufferAddData(builder, data)
        return int(tflite.BufferEnd(builder))

    buffers = [old_start - model.Buffers(at)._tab.Pos for at in range(model.BuffersLength())]
    buffers = buffers or [new_buffer(b"")]  # buffer 0 is that of each tensor without data
    buffers.append(new_buffer(plan))
    name = builder.CreateString(PLAN_METADATA)
    tflite.MetadataStart(builder)
    tflite.MetadataAddName(builder, name)
    tflite.MetadataAddBuffer(builder, len(buffers) - 1)
    entry = tflite.MetadataEnd(builder)
    entries = (model.Metadata(at) for at in range(model.MetadataLength()))
    kept = [old_start - each._tab.Pos for each in entries if each.Name() != PLAN_METADATA]

    fields = {number: old_start - place for number, place in root_offsets(model).items()}
    fields |= {_BUFFERS: vector(buffers), _METADATA: vector([*kept, entry])}
    builder.StartObject(max(fields) + 1)
    builder.PrependUint32Slot(_VERSION, model.Version(), 0)
    for number, target in fields.items():
        builder.PrependUOffsetTRelativeSlot(number, target, 0)
    builder.Finish(builder.EndObject(), file_identifier=b"TFL3")
    return bytes(builder.Bytes[builder.Head() : len(builder.Bytes) - old_start])


def _shift_absolute_offsets(model: Any, old: bytearray, shift: int) -> None:
    """Data after the flatbuffer is found by its place in the file; 0 and 1 stand for none."""
    places = {field_place(model.Buffers(at), _BUFFER_OFFSET) for at in range(model.BuffersLength())}
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        operators = map(subgraph.Operators, range(subgraph.OperatorsLength()))
        places.update(field_place(operator, _LARGE_OPTIONS_OFFSET) for operator in operators)
    for place in filter(None, places):
        (offset,) = struct.unpack_from("<Q", old, place)
        if offset > 1:
            struct.pack_into("<Q", old, place, offset + shift)


def _permute_operators(model: Any, old: bytearray, orders: Mapping[int, Sequence[int]]) -> None:
    """The tables all lie after their vector, so any of its elements can point to any of them."""
    subgraphs = [model.Subgraphs(at) for at in range(model.SubgraphsLength())]
    fields = [field_place(each, _OPERATORS) for each in subgraphs]
    vectors = [model._tab.Indirect(field) if field else 0 for field in fields]
    for number, order in orders.items():
        if list(order) == sorted(order):
            continue
        tables = [subgraphs[number].Operators(position)._tab.Pos for position in order]
        places = [vectors[number] + 4 * at for at in range(1, len(order) + 1)]
        if vectors.count(vectors[number]) > 1 or min(tables) <= places[-1]:
            raise TraceError(
                f"the operators of subgraph {number} share their bytes with another part of the"
                " file, so they cannot move; plan it without reordering"
            )
        for place, table in zip(places, tables, strict=True):
            struct.pack_into("<I", old, place, table - place)
