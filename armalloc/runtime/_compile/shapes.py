"""Follows the shapes of a run's resizable inputs through the network."""

import graphlib
from typing import NamedTuple

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError
from armalloc.runtime._compile.schedule import Schedule
from armalloc.runtime._network import (
    InfoRule,
    apply_rule,
    checked_infos,
    like_first,
    require_state_info,
)
from armalloc.runtime._ops import Sizes
from armalloc.runtime._values import Value, ValueView, select


class _Derivation(NamedTuple):
    layer: str
    rule: InfoRule
    inputs: list[Value]
    results: list[Value]


class ShapeRules:
    def __init__(self, schedule: Schedule) -> None:
        self._next_values = {s: v for s, v in schedule.next_values.items() if v._varies}
        steps: dict[Value, ValueView | _Derivation] = {}  # by their first result
        needs: dict[Value, list[Value]] = {}
        read = [*schedule.outputs.values(), *self._next_values.values()]
        for layer, _ in schedule.layers:
            read += (inputs := layer.tensor_inputs)
            rules = (layer.output_rule, layer.outputs), (layer.scratch_rule, layer.scratch)
            for rule, results in rules:
                if rule and results:
                    steps[results[0]] = _Derivation(layer.name, rule, inputs, results)
                    needs[results[0]] = inputs
                    needs.update(dict.fromkeys(results[1:], results[:1]))
        while read:
            view = read.pop()
            if isinstance(view, ValueView) and view._varies and view not in steps:
                steps[view], needs[view] = view, [view.source, *view.followed]
                read += needs[view]
        order = graphlib.TopologicalSorter(needs).static_order()
        self._steps = [steps[value] for value in order if value in steps]

    def sizes_for(self, infos: dict[Value, TensorInfo]) -> Sizes:
        """`infos` has the resizable inputs, or is empty for the largest. It gains the rest."""
        sizes = Sizes(infos, {}, tuple(info.shape for info in infos.values()))
        if not infos:
            return sizes
        for step in self._steps:
            if isinstance(step, ValueView):
                _select(step, sizes)
            elif step.rule is like_first:
                infos[step.results[0]] = infos.get(step.inputs[0], step.inputs[0].info)
            else:
                _derive(step, infos)
        for state, value in self._next_values.items():
            require_state_info(state, infos[value])
        return sizes


def _select(view: ValueView, sizes: Sizes) -> None:
    try:
        selection = view.selection_for(lambda value: sizes.info(value).shape)
    except ZeroDivisionError:
        raise TraceError(f"the view {view.name!r} divides by a length of 0") from None
    info, offset = select(view.name, sizes.info(view.source), selection)
    _require_fit(view, info, "the view", view.name)
    sizes.infos[view], sizes.offsets[view] = info, sizes.offset(view.source) + offset


def _derive(step: _Derivation, infos: dict[Value, TensorInfo]) -> None:
    layer, rule, inputs, results = step
    found = apply_rule(rule, [infos.get(value, value.info) for value in inputs], layer)
    if isinstance(found, TensorInfo):
        found = [found]
    else:
        found = checked_infos(found, f"the infos of layer {layer!r}")
    if len(found) != len(results):
        raise TraceError(
            f"an info function of layer {layer!r} gave {len(found)} infos, and at the "
            f"largest shapes {len(results)}; it must always give as many"
        )
    for value, info in zip(results, found, strict=False):
        _require_fit(value, info, "a result of layer", layer)
        infos[value] = info


def _require_fit(value: Value, info: TensorInfo, kind: str, name: str) -> None:
    largest = value.info
    if info.nbytes > largest.nbytes or info.dtype != largest.dtype:
        raise TraceError(
            f"{kind} {name!r} would be {info.dtype} of shape {info.shape}, but its memory was "
            f"planned at the largest inputs, for {largest.dtype} of shape {largest.shape}; "
            "it must keep its type, and may not be larger for smaller inputs"
        )
