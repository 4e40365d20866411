"""Estimates of what each possible stage costs, and the best sets of stages by those estimates.

A stage lowers the head, and adds operators to the tail and multiplies to the run. For a limit on
the head and a price for multiplies, the best set is a shortest path along the operators. That is
solved for many limits and prices at once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from armalloc.planning._formats.tflite import overhead
from armalloc.planning._formats.tflite.arena import ModelGraph
from armalloc.planning._formats.tflite.kernels import IN_PLACE, window_of
from armalloc.planning._formats.tflite.model import Model, Operator, Tensor
from armalloc.planning._formats.tflite.scratch import scratch_sizes
from armalloc.planning._formats.tflite.strips.rows import (
    Layer,
    Part,
    Rows,
    even_strips,
    layer_of,
    multiplies,
    parts_of,
    row_bytes,
)
from armalloc.planning._graphs.buffers import assign_buffers
from armalloc.planning._trace import Column

_LONGEST_STAGE = 32  # operators
_COUNTS = (*range(2, 11), 12, 14, 16, 19, 23, 28)  # of strips
_PADDED_STRIDES = (0, 1, math.inf)
# With one row, a convolution may go to CMSIS-NN's 1xN kernel, which refuses some shapes.
_FEWEST_ROWS = 2
_LIMITS = 128
_PRICES = (1e-3, 0.03, 0.1, 0.3, 1, 3, 100)  # of twice the multiplies, in peaks of the model


class Stage(NamedTuple):
    start: int  # the positions of its operators
    stop: int
    strips: int
    padded_stride: float


class Estimate(NamedTuple):
    stages: tuple[Stage, ...]
    added_bytes: int  # to the tail, and the head; the model's own tail is left out
    multiplies: int  # more than the model's own


class _Cost(NamedTuple):
    head: int
    tail: int
    multiplies: int
    stage: Stage


def estimates(model: Model, graph: ModelGraph, inplace: bool) -> list[Estimate]:
    """Sets of stages, by rising multiplies and falling bytes."""
    costs = _Costs(model, graph, inplace)
    count, peak = len(costs.live), int(costs.live.max(initial=0))
    choices = [
        [_Cost(int(costs.live[stop - 1]), 0, 0, Stage(stop - 1, stop, 1, 0)), *costs.ending(stop)]
        for stop in range(1, count + 1)
    ]
    least = [0]  # the lowest head with which each position can be reached
    for ending in choices:
        least.append(min(max(least[each.stage.start], each.head) for each in ending))
    if least[-1] >= peak:
        return []
    total = max(sum(map(multiplies, model.subgraphs[0].operators)), 1)
    limits = np.geomspace(least[-1] + 0.5, peak, _LIMITS).repeat(len(_PRICES))[:, None]
    prices = np.tile(_PRICES, _LIMITS)[:, None] * peak / total
    paid, picks = np.zeros((len(limits), count + 1)), []
    for stop, ending in enumerate(choices, 1):
        heads, tails, work, starts = np.array([(*c[:3], c.stage.start) for c in ending], float).T
        totals = np.where(
            heads <= limits, paid[:, starts.astype(int)] + tails + prices * work, np.inf
        )
        picks.append(totals.argmin(axis=1).tolist())
        paid[:, stop] = totals.min(axis=1)

    found = set()
    for setting in range(len(limits)):
        path, stop = [], count
        while stop:
            path.append(choices[stop - 1][picks[stop - 1][setting]])
            stop = path[-1].stage.start
        stages = tuple(each.stage for each in reversed(path) if each.stage.strips > 1)
        size = max(each.head for each in path) + sum(each.tail for each in path)
        found.add(Estimate(stages, size, sum(each.multiplies for each in path)))
    front: list[Estimate] = []
    for each in sorted(found, key=lambda each: (each.multiplies, each.added_bytes, each.stages)):
        if each.added_bytes < (front[-1].added_bytes if front else peak):
            front.append(each)
    return front


class _Costs:
    """Estimates for the first subgraph, under whichever kernel set needs most."""

    def __init__(self, model: Model, graph: ModelGraph, inplace: bool) -> None:
        main = model.subgraphs[0]
        self._kernel_sets, self._inplace = graph.kernel_sets, inplace
        self._operators = operators = main.operators
        self._layers = list(map(layer_of, operators))
        self._scratch = [
            max(sum(scratch_sizes(each, name)) for name in self._kernel_sets) for each in operators
        ]
        self._last_use = {t: at for at, each in enumerate(operators) for t in each.inputs.values()}
        self._last_use |= dict.fromkeys(main.outputs, len(operators))
        self.live = self._live_bytes(graph)

        self._entering = np.zeros(len(operators) + 1, np.int64)  # live just before each operator
        born = {t: at + 1 for at, each in enumerate(operators) for t in each.outputs}
        for tensor, last in self._last_use.items():
            if not (tensor.has_data or tensor.is_variable):
                self._entering[born.get(tensor, 0) : last + 1] += tensor.nbytes
        uncut = (live for live, layer in zip(self.live, self._layers, strict=True) if not layer)
        self._floor = max(uncut, default=0)

        def added(name: str, tensors: int) -> int:
            operator = Operator(name, False, {}, [], {})
            return self._operator_bytes(operator) + overhead.EVAL_TENSOR * (tensors - 1)

        # Strips of one height share a slice's size and a pad's amounts, but not a slice's start.
        self._slice, self._pad = added("SLICE", 2), added("PAD", 1)
        self._join = added("CONCATENATION", 1)

    def _operator_bytes(self, operator: Operator) -> int:
        """With its result."""
        sizes = (overhead.operator_bytes(operator, name) for name in self._kernel_sets)
        return max(sizes) + overhead.EVAL_TENSOR

    def _live_bytes(self, graph: ModelGraph) -> Column:
        """While each operator runs, with its bodies."""
        trace = assign_buffers(graph, inplace=self._inplace, views=self._inplace).trace
        changes = np.zeros(len(graph.steps) + 2, np.int64)
        np.add.at(changes, trace.lower, trace.size)
        np.add.at(changes, trace.upper, -trace.size)
        live, position = np.zeros(len(self._operators), np.int64), 0
        for step, place, size in zip(
            graph.steps, graph.origin.operators, changes.cumsum(), strict=False
        ):
            more = 0
            if place and not place[0]:
                position = place[1]
                more = self._scratch[position] - sum(step.scratch_sizes)
            live[position : position + 1] = np.maximum(live[position : position + 1], size + more)
        return live

    def ending(self, stop: int) -> Iterator[_Cost]:
        """The stages that end here and lower the head."""
        layers: list[Layer] = []
        whole: set[Tensor] = set()
        for layer in reversed(self._layers[max(stop - _LONGEST_STAGE, 0) : stop]):
            if not layer or layer.result in whole:
                break
            if layers and self._last_use.get(layer.result, stop) >= stop:
                break
            whole |= set(layer.operator.inputs.values()) - set(layer.sources)
            layers.insert(0, layer)
        if self.live[stop - len(layers) : stop].max(initial=0) <= self._floor:
            return
        counts = [n for n in _COUNTS if n * _FEWEST_ROWS <= layers[-1].result.shape[1]]
        strides = {layer.window.stride for layer in layers if layer.is_padded}
        # Two settings that pad the same layers give the same stages.
        settings = {sum(each <= most for each in strides): most for most in _PADDED_STRIDES}
        for padded_stride in settings.values() if counts else ():
            yield from self._stages(layers, stop, counts, padded_stride)

    def _stages(
        self, layers: Sequence[Layer], stop: int, counts: list[int], padded_stride: float
    ) -> Iterator[_Cost]:
        """Grow a stage backwards, for all counts at once. Arrays have an element per strip."""
        result = layers[-1].result
        strips = even_strips(result.shape[1], counts)
        firsts = np.cumsum([0, *counts[:-1]])
        is_last = strips.stop == result.shape[1]
        done = strips.start * row_bytes(result)  # the strips before this one
        # For each layer, last first, the bytes of the strip's own tensors while it runs. Row 0
        # stands for the concatenation, as the reader of the last result.
        working = np.zeros((len(layers) + 1, len(done)), np.int64)
        readers: dict[Tensor, list[tuple[int, Rows, bool]]] = {result: [(0, strips, False)]}
        tail = self._join * (1 + (np.array(counts) - 2) // 9)
        work = np.zeros(len(counts), np.int64)
        is_possible = np.ones(len(counts), bool)
        for depth, part in enumerate(parts_of(layers, strips, padded_stride), 1):
            layer, start = part.layer, stop - depth
            written = part.written.height * row_bytes(layer.result)
            later = readers.pop(layer.result)
            working[later[0][0] + 1 : depth] += written
            slices = np.zeros(len(done), np.int64)
            for number, (at, read, is_padded) in enumerate(later):
                is_sliced = read.differs(part.written)
                slices += is_sliced
                if number == 0:  # the last reader, whose slice replaces it
                    both = written + read.height * row_bytes(layer.result)
                    working[at] = np.maximum(working[at], both * is_sliced)
                else:
                    working[at] -= written * ~(is_sliced | is_padded)
            working[depth] = self._working_bytes(part, start)
            for source in layer.sources:
                readers.setdefault(source, []).append((depth, part.read, part.needs_pad))

            once = self._operator_bytes(layer.operator)
            each = once + self._pad * part.needs_pad + self._slice * slices
            tail = tail + np.add.reduceat(each, firsts) - once
            rows = np.add.reduceat(part.written.height, firsts) - layer.result.shape[1]
            work = work + rows * (multiplies(layer.operator) // layer.result.shape[1])
            is_possible &= np.minimum.reduceat(part.read.height, firsts) >= _FEWEST_ROWS
            is_possible &= tail < self.live.max() - self._floor
            if not is_possible.any():
                return

            # What is left in `readers` are the stage's inputs. The last strip frees them.
            others = self._entering[start]
            during = working[: depth + 1].copy()
            for source, uses in readers.items():
                if self._last_use[source] < stop:
                    others -= source.nbytes
                    at, read, _ = uses[0]
                    slicing = source.nbytes + read.height * row_bytes(source)
                    during[at + 1 :] += source.nbytes
                    during[: at + 1] += source.nbytes * ~is_last
                    during[at] = np.maximum(during[at], slicing)
            heads = np.maximum.reduceat(during.max(axis=0) + done, firsts)
            heads = others + np.maximum(heads, 2 * result.nbytes)
            tails = tail + self._slice * np.array(counts) * sum(map(len, readers.values()))
            for at in np.flatnonzero(is_possible & (heads < self.live[start:stop].max())).tolist():
                stage = Stage(start, stop, counts[at], padded_stride)
                yield _Cost(int(heads[at]), int(tails[at]), int(work[at]), stage)

    def _working_bytes(self, part: Part, position: int) -> Column:
        """The most that a layer's own operands take."""
        layer, operator = part.layer, part.layer.operator
        read = part.read.height * sum(map(row_bytes, layer.sources))
        written = part.written.height * row_bytes(layer.result)
        if self._inplace and operator.name in IN_PLACE:
            written = written * all(each.nbytes != layer.result.nbytes for each in layer.sources)
        if not part.needs_pad:
            return read + written + self._scratch[position]
        across, width = window_of(operator, 2), layer.sources[0].shape[2]
        row = row_bytes(layer.sources[0]) // width * (across.before + width + across.after)
        padded = (part.above + part.read.height + part.below) * row
        most: Column = padded + np.maximum(read, written + self._scratch[position])
        return most
