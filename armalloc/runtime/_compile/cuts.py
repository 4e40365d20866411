"""Along which axes one layer can be cut, and how its operands' lengths follow one another."""

from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from armalloc._tiles.geometry import Reach
from armalloc.errors import TraceError
from armalloc.runtime._network import Layer
from armalloc.runtime._values import Value


class LayerAxis(NamedTuple):
    """An axis that a layer can be cut along. Operands that are not listed stay whole along it."""

    length: int  # of its first input that is cut
    reach: Reach
    operands: dict[Value, tuple[int, Fraction]]  # their own axis, and its length over `length`


def axes_of(
    layer: Layer, constants: Collection[Value], reduced: set[Value], summaries: set[Value]
) -> dict[int, LayerAxis]:
    """Empty if the layer needs whole tensors.

    The results of reductions, `reduced`, are never cut. `summaries` adds what is made from them
    alone, such as a lookup table, which is cut only if it is as long as the first input.
    """
    if not layer.outputs:
        return {}
    whole = set(layer.whole)
    inputs = [value for value in layer.tensor_inputs if value not in whole]
    if layer.is_elementwise:
        return _broadcast_axes(layer, inputs)
    inputs = [value for value in inputs if value._root not in reduced]
    inputs.sort(key=lambda value: value._root in summaries)
    found = {}
    for axis, reach in enumerate(layer.reaches):
        cut = [value for value in inputs if value.ndim > axis and value.info.shape[axis] != 1]
        if reach is None or not cut or not (length := cut[0].info.shape[axis]):
            continue
        operands = {}
        for value in cut:
            scale = _scale(length, value.info.shape[axis])
            if scale != 1 and value._root in summaries:
                continue
            is_like = len(value.info.shape) == len(cut[0].info.shape)
            if scale is None or (scale != 1 and (value._root in constants or not is_like)):
                raise TraceError(
                    f"the inputs of layer {layer.name!r}, of shapes {cut[0].info.shape} and "
                    f"{value.info.shape}, differ along axis {axis}, which its halo lets be cut; "
                    "list an input that every tile needs in whole=[...]"
                )
            operands[value] = axis, scale
        for value in layer.outputs if layer.reduce is None else ():
            shape = value.info.shape
            if (scale := _scale(length, shape[axis] if axis < len(shape) else 0)) is None:
                raise TraceError(
                    f"layer {layer.name!r} has a halo, and makes the shape {shape} from "
                    f"{cut[0].info.shape}. An axis that is cut must keep its place, and keep its "
                    "length or change it by a whole factor. Give reduce= to combine a result for "
                    "each tile"
                )
            operands[value] = axis, scale
        found[axis] = LayerAxis(length, reach, operands)
    return found


def _broadcast_axes(layer: Layer, inputs: list[Value]) -> dict[int, LayerAxis]:
    shape = layer.outputs[0].info.shape
    try:
        shapes = [value.info.shape for value in layer.tensor_inputs]
        fits = np.broadcast_shapes(shape, *shapes) == shape
    except (ValueError, RuntimeError):  # the layer will say so itself
        return {}
    if not fits or any(value.info.shape != shape for value in layer.outputs):
        return {}
    found, reaches = {}, layer.reaches or (Reach(),) * len(shape)
    for axis, length in enumerate(shape):
        reach = reaches[axis] if axis < len(reaches) else None
        operands = {
            value: (own, Fraction(1))
            for value in (*inputs, *layer.outputs)
            if (own := axis - len(shape) + len(value.info.shape)) >= 0
            and value.info.shape[own] == length
        }
        if reach is not None and length > 1:
            found[axis] = LayerAxis(length, Reach(0, reach.multiple), operands)
    return found


def _scale(length: int, other: int) -> Fraction | None:
    """The whole factor between two lengths. What is left over may be dropped or rounded up."""
    if not other:
        return None
    short, long = sorted((length, other))
    factor = round(long / short)
    if abs(short * factor - long) >= factor:
        return None
    return Fraction(factor) if other > length else Fraction(1, factor)
