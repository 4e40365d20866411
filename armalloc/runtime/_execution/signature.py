"""What a loaded network takes and gives, at each of the shapes that it has seen lately."""

import itertools
import operator
from collections.abc import Mapping

from armalloc._tensor_info import TensorInfo
from armalloc.runtime._execution.arguments import RequestReader
from armalloc.runtime._execution.engine import Engine
from armalloc.runtime._execution.ports import Port, Shapes
from armalloc.runtime._program.homes import Home, Role
from armalloc.runtime._program.program import Program
from armalloc.runtime._program.resizing import Sizes
from armalloc.runtime._values import Value

RECENT_SHAPES = 64


def read_requests(program: Program, engines: Mapping[bool, Engine]) -> tuple[Shapes, RequestReader]:
    """The ports at the largest shapes, and the reader of `run`'s arguments."""

    def port(name: str, value: Value, home: Home) -> Port:
        return Port(
            name,
            value.info,
            is_output=home.role is Role.OUTPUT,
            home=home.number,
            on_device=home.on_device,
            is_plain=value is home.value and program.is_plain(home),
            resizable=program.resizer.varies(value),
        )

    homes = program.homes
    inputs = [(port(n, h.value, h), h.value) for n, sides in homes.inputs.items() for h in sides]
    outputs = [(port(n, value, homes.outputs[n]), value) for n, value in program.outputs.items()]
    shapes = _RecentShapes(program, inputs, outputs)
    largest = shapes.at(Sizes({}, {}))
    new_outputs = tuple(
        engines[side].new_output if side in engines else None for side in (False, True)
    )
    return largest, RequestReader(
        largest, program.parameters, shapes.resizable, shapes.by_lengths, shapes.add, new_outputs
    )


class _RecentShapes:
    def __init__(
        self, program: Program, inputs: list[tuple[Port, Value]], outputs: list[tuple[Port, Value]]
    ) -> None:
        self._program, self._inputs, self._outputs = program, inputs, outputs
        port_of = {value: port for port, value in inputs}
        self.resizable = [port_of[value] for value in program.resizer.inputs]
        self.by_lengths: dict[bytes, Shapes] = {}

    def at(self, sizes: Sizes) -> Shapes:
        inputs, outputs = (
            [port.with_info(sizes.info(value)) if port.resizable else port for port, value in ports]
            for ports in (self._inputs, self._outputs)
        )
        copied = sum(sizes.info(value).nbytes for value in self._program.copied)
        return Shapes(sizes, inputs, outputs, copied)

    def add(self, key: bytes) -> Shapes:
        """`key` holds the lengths of all axes of the resizable inputs, as 64-bit integers."""
        lengths, infos = iter(memoryview(key).cast("q")), []
        for port in self.resizable:
            shape = tuple(itertools.islice(lengths, len(port.info.shape)))
            port.require_within(shape)
            infos.append(TensorInfo(shape, port.info.dtype))
        shapes = self.at(self._program.resizer.sizes(infos))
        if len(self.by_lengths) >= RECENT_SHAPES + RECENT_SHAPES // 4:
            self._forget_oldest()
        return self.by_lengths.setdefault(key, shapes)

    def _forget_oldest(self) -> None:
        """Several at a time, so that few new shapes pay for a sort."""
        ages = [(shapes.last_used, key) for key, shapes in self.by_lengths.copy().items()]
        for _, key in sorted(ages, key=operator.itemgetter(0))[:-RECENT_SHAPES]:
            self.by_lengths.pop(key, None)
