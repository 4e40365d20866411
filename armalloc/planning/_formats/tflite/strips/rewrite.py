"""Writing a model with its stages in strips.

Weights are shared by the strips, and every tensor that stays keeps its index. The places of the
tensors that a stage no longer makes go to new ones, since the interpreter would allocate them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from armalloc.planning._formats.tflite.kernels import VALID, window_of
from armalloc.planning._formats.tflite.model import Model, Tensor
from armalloc.planning._formats.tflite.strips.rows import (
    Part,
    even_strips,
    layer_of,
    paddings_of,
    parts_of,
)
from armalloc.planning._formats.tflite.strips.search import Stage
from armalloc.planning._formats.tflite.writer import Revision

_OPERATOR_CODES, _SUBGRAPHS = 1, 2  # fields of Model
_MOST_JOINED = 10  # inputs of TFLite Micro's CONCATENATION
_OPTIONS = {"CONV_2D": "Conv2DOptions", "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions"}

Span = tuple[int, int]  # of rows


def with_strips(model: Model, stages: Sequence[Stage]) -> bytes:
    """`stages` are in the order of their operators, which are those of the first subgraph."""
    rewrite, position = _Rewrite(model), 0
    for stage in stages:
        rewrite.keep(range(position, stage.start))
        rewrite.add_stage(stage)
        position = stage.stop
    rewrite.keep(range(position, len(model.subgraphs[0].operators)))
    return rewrite.finish()


class _Rewrite:
    """Tensors of the new model are known by their indices."""

    def __init__(self, model: Model) -> None:
        self._main = model.subgraphs[0]
        self._file = Revision(model.data)
        self._old = self._file.model.Subgraphs(0)
        self._tensors = self._kept(self._old, "Tensors")
        self._codes = self._kept(self._file.model, "OperatorCodes")
        self._operators: list[int] = []
        self._vacant: list[int] = []
        self._constants: dict[tuple[int, ...], int] = {}
        self._code_indices = {
            operator.name: self._old.Operators(position).OpcodeIndex()
            for position, operator in enumerate(self._main.operators)
            if not operator.is_custom
        }
        self._no_data = self._file.add_buffer(b"")

    def keep(self, positions: range) -> None:
        self._operators += [self._file.kept(self._old.Operators(at)._tab.Pos) for at in positions]

    def add_stage(self, stage: Stage) -> None:
        layers = list(filter(None, map(layer_of, self._main.operators[stage.start : stage.stop])))
        result = layers[-1].result
        self._vacant += [layer.result.index for layer in layers[:-1]]
        strips = even_strips(result.shape[1], [stage.strips])
        parts = list(parts_of(layers, strips, stage.padded_stride))[::-1]
        pieces = []
        for strip, span in enumerate(zip(*(each.tolist() for each in strips), strict=True)):
            made: dict[Tensor, tuple[int, Span]] = {}
            for position, part in enumerate(parts, stage.start):
                self._add_part(part, position, strip, made)
            pieces.append((self._rows(result, span, made), span))
        while len(pieces) > _MOST_JOINED:
            span = 0, pieces[_MOST_JOINED - 1][1][1]
            joined = self._strip(result, span)
            self._concatenate([index for index, _ in pieces[:_MOST_JOINED]], joined)
            pieces[:_MOST_JOINED] = [(joined, span)]
        self._concatenate([index for index, _ in pieces], result.index)

    def finish(self) -> bytes:
        file, old = self._file, self._old
        main = file.table(
            "SubGraph",
            Tensors=file.vector(self._tensors),
            Inputs=self._integers([each.index for each in self._main.inputs]),
            Outputs=self._integers([each.index for each in self._main.outputs]),
            Operators=file.vector(self._operators),
            Name=old.Name() and file.builder.CreateString(old.Name()),
        )
        subgraphs = [main, *self._kept(file.model, "Subgraphs")[1:]]
        return file.finish({_OPERATOR_CODES: self._codes, _SUBGRAPHS: subgraphs})

    def _add_part(
        self, part: Part, position: int, strip: int, made: dict[Tensor, tuple[int, Span]]
    ) -> None:
        layer, operator = part.layer, part.layer.operator
        read, written = (
            (int(rows.start[strip]), int(rows.stop[strip])) for rows in (part.read, part.written)
        )
        down = int(part.above[strip]), int(part.below[strip])
        old = self._old.Operators(position)
        cut = {source.index: self._rows(source, read, made) for source in layer.sources}
        inputs = [cut.get(index, index) for index in old.InputsAsNumpy().tolist()]
        table = old.BuiltinOptions()
        options = table and self._file.kept(table.Pos)
        if part.needs_pad:
            across = window_of(operator, 2)
            batch, _, width, depth = layer.sources[0].shape
            shape = (
                batch,
                read[1] - read[0] + sum(down),
                across.before + width + across.after,
                depth,
            )
            padded = self._image(layer.sources[0], shape, f"{_rows_text(read)}, padded")
            amounts = self._constant([(0, 0), down, (across.before, across.after), (0, 0)])
            self._add_new("PAD", [inputs[0], amounts], padded)
            inputs[0] = padded
            fields = operator.options | {"Padding": VALID}
            options = self._file.table(_OPTIONS[operator.name], **fields)
        elif operator.name in ("PAD", "PADV2"):
            paddings = paddings_of(operator)
            paddings[1] = down
            inputs[1] = self._constant(paddings)
        result = self._strip(layer.result, written)
        self._add(old.OpcodeIndex(), inputs, result, old.BuiltinOptionsType(), options)
        made[layer.result] = result, written

    def _rows(self, tensor: Tensor, span: Span, made: dict[Tensor, tuple[int, Span]]) -> int:
        """A tensor with just these rows: from the strip's part of `tensor`, or from all of it."""
        index, held = made.get(tensor, (tensor.index, (0, tensor.shape[1])))
        if held == span:
            return index
        result = self._strip(tensor, span)
        begin = self._constant([0, span[0] - held[0], 0, 0])
        size = self._constant([tensor.shape[0], span[1] - span[0], *tensor.shape[2:]])
        self._add_new("SLICE", [index, begin, size], result)
        return result

    def _concatenate(self, pieces: list[int], result: int) -> None:
        options = self._file.table("ConcatenationOptions", Axis=1)
        kind = tflite.BuiltinOptions.ConcatenationOptions
        self._add_new("CONCATENATION", pieces, result, kind, options)

    def _add_new(
        self, name: str, inputs: list[int], result: int, kind: int = 0, options: int | None = None
    ) -> None:
        if name not in self._code_indices:
            code = getattr(tflite.BuiltinOperator, name)
            self._code_indices[name] = len(self._codes)
            self._codes.append(
                self._file.table("OperatorCode", DeprecatedBuiltinCode=code, BuiltinCode=code)
            )
        self._add(self._code_indices[name], inputs, result, kind, options)

    def _add(
        self, code: int, inputs: list[int], result: int, kind: int, options: int | None
    ) -> None:
        operator = self._file.table(
            "Operator",
            OpcodeIndex=code,
            Inputs=self._integers(inputs),
            Outputs=self._integers([result]),
            BuiltinOptionsType=kind,
            BuiltinOptions=options,
        )
        self._operators.append(operator)

    def _strip(self, whole: Tensor, span: Span) -> int:
        shape = whole.shape[0], span[1] - span[0], *whole.shape[2:]
        return self._image(whole, shape, _rows_text(span))

    def _image(self, like: Tensor, shape: Sequence[int], remark: str) -> int:
        """It is named by the index of `like`, as converters' long names would fill flash."""
        old = self._old.Tensors(like.index)
        quantization = old.Quantization()
        return self._tensor(
            Shape=self._integers(shape),
            Type=old.Type(),
            Buffer=self._no_data,
            Name=self._file.builder.CreateString(f"tensor {like.index}, {remark}"),
            Quantization=quantization and self._file.kept(quantization._tab.Pos),
        )

    def _constant(self, values: Any) -> int:
        array = np.array(values, "<i4")
        key = tuple(array.ravel().tolist())
        if key not in self._constants:
            self._constants[key] = self._tensor(
                Shape=self._integers(array.shape),
                Type=tflite.TensorType.INT32,
                Buffer=self._file.add_buffer(array.tobytes()),
            )
        return self._constants[key]

    def _tensor(self, **fields: Any) -> int:
        index = self._vacant.pop() if self._vacant else len(self._tensors)
        self._tensors[index : index + 1] = [self._file.table("Tensor", **fields)]
        return index

    def _integers(self, values: Sequence[int]) -> int:
        return int(self._file.builder.CreateNumpyVector(np.array(values, "<i4")))

    def _kept(self, table: Any, field: str) -> list[int]:
        count = getattr(table, f"{field}Length")()
        return [self._file.kept(getattr(table, field)(at)._tab.Pos) for at in range(count)]


def _rows_text(span: Span) -> str:
    return f"rows {span[0]}:{span[1]}"
