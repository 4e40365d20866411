"""Finds the mistakes of layers: in a load's first runs, and in every run with `debug=True`."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from armalloc.runtime._checks.call import CheckedCall
from armalloc.runtime._checks.debug import check_thoroughly
from armalloc.runtime._checks.first_run import check_once
from armalloc.runtime._compile.program import Program
from armalloc.runtime._compile.slots import Kind, Slots
from armalloc.runtime._ops import BoundOp, Compute, Context, Op, Sizes
from armalloc.runtime._results import Mistake
from armalloc.runtime._tiles.stage import CheckedStage, RunStage
from armalloc.runtime._values import Value


class Checks:
    """Decides which runs are checked. A run that fails does not count, so a mistake keeps raising.

    The first run at each of the first two sets of shapes is checked, and so is the first run in
    which a resizable input is below its largest. A run with an empty input proves too little, so
    it counts only for its own shapes.
    """

    def __init__(self, program: Program, debug: bool) -> None:
        self._debug, self._slots = debug, program.slots
        inputs = (slots[0].value for slots in program.slots.inputs.values())
        self._never_smaller = {value for value in inputs if value is not None and value._varies}
        self._passed: set[tuple[tuple[int, ...], ...]] = set()
        self._shapes_left = 2

    def are_due(self, sizes: Sizes) -> bool:
        if self._debug:
            return True
        if sizes.input_shapes in self._passed:
            return False
        return self._shapes_left > 0 or bool(self._newly_smaller(sizes))

    def note_passed(self, sizes: Sizes) -> None:
        if self._debug or sizes.input_shapes in self._passed:
            return
        self._passed.add(sizes.input_shapes)
        if not any(0 in shape for shape in sizes.input_shapes):
            self._shapes_left -= 1
            self._never_smaller = self._never_smaller - self._newly_smaller(sizes)

    def wrap(self, ops: list[Op]) -> list[Op]:
        """The same ops, with checks around the user's code."""
        check = check_thoroughly if self._debug else check_once
        last_reader = {value._root: op for op in ops for value in op.reads}

        def checked(op: Op) -> Op:
            if isinstance(op, RunStage):
                return CheckedStage(op, self.wrap)
            if not isinstance(op, Compute):
                return op
            dead = {
                position
                for position, value in enumerate([*op.layer.inputs, *op.layer.outputs])
                if isinstance(value, Value)
                and self._slots.of(value, op.on_device).kind is Kind.POOL
                and last_reader.get(value._root, op) is op
            }
            return _Checked(op, check, self._slots, dead)

        return list(map(checked, ops))

    def _newly_smaller(self, sizes: Sizes) -> set[Value]:
        return {value for value in self._never_smaller if sizes.info(value) != value.info}


@dataclass(eq=False)
class _Checked(Op):
    op: Compute
    check: Callable[[CheckedCall], None]
    slots: Slots
    dead: set[int]

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        def run() -> None:
            call = CheckedCall(self.op, context, sizes, self.slots, self.dead)
            try:
                self.check(call)
            except Exception as error:
                if isinstance(error, Mistake) or not call.in_user_code:
                    traceback.clear_frames(error.__traceback__)  # they hold the caller's memory
                # A check that runs out of memory is no fault of the layer's.
                if call.in_user_code or not isinstance(error, MemoryError):
                    self.op.explain(error)
                raise

        return run
