"""One layer or kernel in a checked run: its operands' bytes, and its call."""

import gc
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from armalloc.runtime._backends.base import Backend, Bytes, bytes_of
from armalloc.runtime._calls import view_of
from armalloc.runtime._compile.slots import Kind, Slots
from armalloc.runtime._ops import CallLayer, Compute, Context, Sizes
from armalloc.runtime._results import Mistake, as_outputs, require_ran

CHUNK_BYTES = 1 << 18  # so that a check takes next to no memory
_ARRAY_FIELDS = ("base_data", "offset", "queue", "shape", "dtype", "strides", "size", "nbytes")


class CheckedCall:
    """Operands are known by their position among the layer's inputs, outputs and scratch."""

    def __init__(
        self, op: Compute, context: Context, sizes: Sizes, slots: Slots, dead: set[int]
    ) -> None:
        """`dead` are the inputs and outputs that nothing reads after this call."""
        self.op, self.context, self._sizes = op, context, sizes
        self._slots, self.dead = slots, dead
        self.backend: Backend = context.backends[op.on_device]
        self.views = [view_of(operand, sizes) for operand in op.operands]
        first = len(op.layer.inputs)
        self.inputs = [at for at in range(first) if self.views[at].info is not None]
        self.outputs = range(first, first + len(op.layer.outputs))
        self.written = range(first, len(self.views))  # the outputs and the scratch
        self.in_user_code = False  # it stays true if that code raises

    def name(self, at: int) -> str:
        value = self.op.operands[at].value
        assert value is not None
        return value.name

    def wait(self) -> None:
        """Call it before `read` and `write`, and again after `call`."""
        if self.op.on_device:
            self.context.wait()

    def read(self, at: int, start: int = 0, size: int | None = None) -> Bytes:
        view, context = self.views[at], self.context
        size = view.info.nbytes if size is None else size
        memory = context.memories[view.slot]
        return self.backend.read(context.queue, memory, view.offset + start, size)

    def write(self, at: int, data: Bytes, start: int = 0) -> None:
        view, context = self.views[at], self.context
        self.backend.write(context.queue, context.memories[view.slot], view.offset + start, data)

    def copy_of(self, at: int) -> Bytes:
        return self.read(at) if self.op.on_device else self.read(at).copy()

    def checksum(self, at: int) -> int:
        checksum, nbytes = 0, self.views[at].info.nbytes
        for start in range(0, nbytes, CHUNK_BYTES):
            part = self.read(at, start, min(CHUNK_BYTES, nbytes - start))
            checksum = zlib.crc32(part.data, checksum)
        return checksum

    def guard_inputs(self, inputs: list[int]) -> Callable[[], None]:
        """Return a function that raises if an input has changed, and first undoes the change."""
        checksums = {at: self.checksum(at) for at in inputs}
        originals = {at: self._original(at) for at in inputs if self.op.on_device}

        def require_unchanged() -> None:
            changed = [at for at in inputs if self.checksum(at) != checksums[at]]
            for at in changed:
                if (data := originals.get(at)) is not None:
                    self.write(at, data)
            if changed:
                raise Mistake(
                    f"changed its input {self.name(changed[0])!r}; write to an output or to scratch"
                )

        return require_unchanged

    def _original(self, at: int) -> Bytes | None:
        """The bytes to restore. None for an intermediate, which no later run reads."""
        view = self.views[at]
        slot = self._slots.all[view.slot]
        if slot.kind is Kind.CONSTANT:
            return bytes_of(self._slots.constants[slot])[view.offset :][: view.info.nbytes]
        return None if slot.kind is Kind.POOL else self.copy_of(at)

    def call(self, is_unwritten: Callable[[], bool] | None = None) -> None:
        """Call it once, and raise if it keeps an argument.

        If it returns arrays that fit its outputs, and `is_unwritten()`, they are copied there.
        """
        op, context = self.op, self.context
        if not isinstance(op, CallLayer):
            self._call_user_code(op.bind(context, self._sizes))
            return
        sentinels = self._call_layer(op, is_unwritten)
        if any(sentinel() is not None for sentinel in sentinels.values()):
            gc.collect()  # a cycle of garbage may be all that holds it
        for at, sentinel in sentinels.items():
            if sentinel() is not None:
                raise Mistake(
                    f"kept its argument {self.name(at)!r}, or a view of it, whose memory "
                    "later layers and runs reuse; keep a copy, or use add_state()"
                )

    def _call_user_code(self, function: Callable[..., object], *arguments: object) -> object:
        self.in_user_code = True
        result = function(*arguments)
        self.in_user_code = False
        return result

    def _call_layer(
        self, op: CallLayer, is_unwritten: Callable[[], bool] | None
    ) -> dict[int, "weakref.ref[Any]"]:
        context, sentinels = self.context, {}
        maker = context.device_arrays if op.on_device else None
        arrays = [view.array(context.memories[view.slot], maker) for view in self.views]
        for at in (*self.inputs, *self.written):
            if self._slots.all[self.views[at].slot].kind is not Kind.CONSTANT:
                arrays[at], sentinel = self.backend.with_sentinel(arrays[at])
                sentinels[at] = weakref.ref(sentinel)
        if op.on_device:
            arguments, before = [context.queue, *arrays], self._fields_of(arrays)
            result = self._call_user_code(context.layer_lock.call, None, op.function, *arguments)
            op.behaviour.changes_arrays |= self._fields_of(arrays) != before
        else:
            arguments, result = arrays, self._call_user_code(op.function, *arrays)
        require_ran(result)
        if result is not None and as_outputs(result, op.outputs_among(arguments)) is not None:
            if is_unwritten is not None and is_unwritten():
                op.note_returned_outputs()
                op.take_result(result, arguments, context)
            elif op.behaviour.returns_outputs is None:
                op.behaviour.returns_outputs = False
        return sentinels

    def _fields_of(self, arrays: list[Any]) -> list[Any]:
        tensors = (arrays[at] for at in (*self.inputs, *self.written))
        return [getattr(array, name, None) for array in tensors for name in _ARRAY_FIELDS]
