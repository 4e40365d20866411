"""Follows the shapes of a run's resizable inputs through the network."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError
from armalloc.runtime._network import (
    InfoRule,
    Network,
    apply_rule,
    checked_infos,
    like_first,
    require_state_info,
)
from armalloc.runtime._program.lowering import Lowered
from armalloc.runtime._values import Value, ValueView, select


class Sizes(NamedTuple):
    """One run's values, where they may differ from those at the largest shapes."""

    infos: dict[Value, TensorInfo]
    offsets: dict[Value, int]

    def info(self, value: Value) -> TensorInfo:
        return self.infos.get(value, value.info)

    def offset(self, value: Value) -> int:
        return self.offsets.get(value, value._offset)


class _Derivation(NamedTuple):
    layer: str
    rule: InfoRule
    inputs: list[Value]
    results: list[Value]


class Resizer:
    def __init__(self, network: Network, lowered: Lowered) -> None:
        self._resizable = lowered.resizable
        self.inputs = [value for value in network._inputs.values() if self.varies(value)]
        self._next_values = {s: v for s, v in lowered.next_values.items() if self.varies(v)}
        self._steps: list[ValueView | _Derivation] = []  # each after all that it needs
        self._views: set[Value] = set()
        for layer, _ in lowered.calls:
            self._add_views(inputs := layer.tensor_inputs)
            rules = (layer.output_rule, layer.outputs), (layer.scratch_rule, layer.scratch)
            self._steps += [_Derivation(layer.name, r, inputs, made) for r, made in rules if r]
        self._add_views((*lowered.outputs.values(), *self._next_values.values()))

    def varies(self, value: Value) -> bool:
        return value._root in self._resizable

    def _add_views(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value, ValueView) and self.varies(value) and value not in self._views:
                self._add_views([value.source])
                self._views.add(value)
                self._steps.append(value)

    def sizes(self, input_infos: Sequence[TensorInfo]) -> Sizes:
        """`input_infos` follow `inputs`, and are within their largest shapes."""
        sizes = Sizes(dict(zip(self.inputs, input_infos, strict=True)), {})
        infos = sizes.infos
        for step in self._steps:
            if isinstance(step, ValueView):
                infos[step], offset = select(step.name, infos[step.source], step.selection)
                sizes.offsets[step] = sizes.offset(step.source) + offset
                _require_fit(step, infos[step], "the view", step.name)
                continue
            layer, rule, inputs, results = step
            if rule is like_first:
                infos[results[0]] = infos.get(inputs[0], inputs[0].info)
                continue
            found = apply_rule(rule, [infos.get(value, value.info) for value in inputs], layer)
            if not isinstance(found, TensorInfo):
                found = checked_infos(found, f"the infos of layer {layer!r}")
            else:
                found = [found]
            if len(found) != len(results):
                raise TraceError(
                    f"an info function of layer {layer!r} gave {len(found)} infos, and at the "
                    f"largest shapes {len(results)}; it must always give as many"
                )
            for value, info in zip(results, found, strict=False):
                _require_fit(value, info, "a result of layer", layer)
                infos[value] = info
        for state, value in self._next_values.items():
            require_state_info(state, infos[value])
        return sizes


def _require_fit(value: Value, info: TensorInfo, kind: str, name: str) -> None:
    largest = value.info
    if info.nbytes > largest.nbytes or info.dtype != largest.dtype:
        raise TraceError(
            f"{kind} {name!r} would be {info.dtype} of shape {info.shape}, but its memory was "
            f"planned at the largest inputs, for {largest.dtype} of shape {largest.shape}; "
            "it must keep its type, and may not be larger for smaller inputs"
        )
