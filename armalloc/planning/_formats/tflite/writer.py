"""Changing a model, and putting an offline plan into it.

Repacking a flatbuffer would drop the fields that the schema here lacks, and whatever is appended
to it. So the old file is kept whole, and a new root table is built in front of it: offsets point
forwards, so the new tables can refer to all the old ones.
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


class Revision:
    """New tables in front of a model's bytes. A table is known by its distance from the end.

    Weights that lay after the flatbuffer move into it, since TFLite Micro reads them only there.
    """

    def __init__(self, data: bytes) -> None:
        self.model = model = tflite.Model.GetRootAs(data)
        buffers = [model.Buffers(at) for at in range(model.BuffersLength())]
        spans = {
            at: (each.Offset(), each.Offset() + each.Size())
            for at, each in enumerate(buffers)
            if each.Offset() > 1
        }
        self.old = bytearray(data[: _end_without(data, sorted(spans.values()))])
        self.builder = flatbuffers.Builder(len(data) + 1024)
        self.builder.Prep(_KEPT_ALIGNMENT, len(self.old))
        self.builder.head -= len(self.old)
        self._old_start = self.builder.Offset()
        self._buffers: list[int] = []
        for at, buffer in enumerate(buffers):
            if at in spans:
                self.add_buffer(data[slice(*spans[at])])
            else:
                self._buffers.append(self.kept(buffer._tab.Pos))
        if not buffers:
            self.add_buffer(b"")  # buffer 0 is that of each tensor without data

    def kept(self, place: int) -> int:
        """What lies at this place in the old file."""
        return int(self._old_start - place)

    def vector(self, tables: Sequence[int]) -> int:
        self.builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self.builder.PrependUOffsetTRelative(table)
        return int(self.builder.EndVector())

    def table(self, kind: str, **fields: Any) -> int:
        """A new table. Fields go by the schema's names, and None leaves one out."""
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, value in fields.items():
            if value is not None:
                getattr(tflite, f"{kind}Add{name}")(self.builder, value)
        return int(self.builder.EndObject())

    def add_buffer(self, content: bytes) -> int:
        """Returns its index."""
        self.builder.Prep(16, len(content))
        self._buffers.append(self.table("Buffer", Data=self.builder.CreateByteVector(content)))
        return len(self._buffers) - 1

    def finish(self, vectors: Mapping[int, Sequence[int]]) -> bytes:
        """The file, with these tables in the root's fields of these numbers."""
        builder = self.builder
        fields = {number: self.kept(place) for number, place in root_offsets(self.model).items()}
        fields |= {n: self.vector(each) for n, each in {_BUFFERS: self._buffers, **vectors}.items()}
        builder.StartObject(max(fields) + 1)
        builder.PrependUint32Slot(_VERSION, self.model.Version(), 0)
        for number, target in fields.items():
            builder.PrependUOffsetTRelativeSlot(number, target, 0)
        builder.Finish(builder.EndObject(), file_identifier=b"TFL3")
        front = builder.Bytes[builder.Head() : len(builder.Bytes) - self._old_start]
        return bytes(front + self.old)


def with_plan(
    data: bytes, offsets: Sequence[int] | None, orders: Mapping[int, Sequence[int]]
) -> bytes:
    """The model with these offsets, or with no plan, and each subgraph's operators in its order."""
    if max(offsets or (), default=0) > _MAX_OFFSET:
        raise TraceError("the plan is larger than TFLite Micro's limit of 2 GiB")
    try:
        revision = Revision(data)
        model = revision.model
        entries = (model.Metadata(at) for at in range(model.MetadataLength()))
        kept = [revision.kept(each._tab.Pos) for each in entries if each.Name() != PLAN_METADATA]
        if offsets is not None:
            words = _PLAN_VERSION, model.SubgraphsLength(), len(offsets), *offsets
            buffer = revision.add_buffer(struct.pack(f"<{len(words)}i", *words))
            name = revision.builder.CreateString(PLAN_METADATA)
            kept.append(revision.table("Metadata", Name=name, Buffer=buffer))
        _permute_operators(model, revision.old, orders)
        return revision.finish({_METADATA: kept})
    except flatbuffers.builder.BuilderSizeError:
        raise TraceError(
            "with its plan, the model would pass a flatbuffer's limit of 2 GiB"
        ) from None


def _end_without(data: bytes, spans: list[tuple[int, int]]) -> int:
    """Where the file ends without the last of these spans, and the padding between them."""
    end = len(data)
    for start, stop in reversed(spans):
        if end - stop >= _KEPT_ALIGNMENT or any(data[stop:end]):
            break
        end = start
    return end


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
