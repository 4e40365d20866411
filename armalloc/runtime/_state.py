"""What a network remembers from one run to the next."""

from collections.abc import Callable, Iterator, KeysView
from functools import partial
from typing import Any

from numpy.typing import ArrayLike, NDArray

from armalloc._checks import Uncopyable
from armalloc.errors import StateError, TraceError
from armalloc.runtime._backends.base import Backend, Backends, Memory
from armalloc.runtime._compile.program import Program
from armalloc.runtime._compile.slots import Slot
from armalloc.runtime._context import StateBuffers
from armalloc.runtime._network import frozen_copy


class State(Uncopyable):
    """The states of one stream of runs: `loaded.state`, or another from `loaded.new_state()`.

    `state[name]` is a read-only NumPy copy, `state[name] = array` replaces it, and iterating gives
    the names. Runs on one State advance it in the order of the calls; reads and writes queue too.
    """

    def __init__(self, program: Program, backends: Backends) -> None:
        self._program, self._backends = program, backends
        self._values = list(program.initial_states)
        self._indices = {value.name: index for index, value in enumerate(self._values)}
        self._buffers = StateBuffers(
            _new_memories(program.slots.states, backends),
            partial(_new_memories, program.slots.spares, backends),
        )
        self._write_initial_values()

    def __repr__(self) -> str:
        return f"<State of {list(self)}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __getitem__(self, name: str) -> NDArray[Any]:
        copy: NDArray[Any] = self._locked(self._read, self._index_of(name))
        copy.flags.writeable = False  # a write would seem to change the state, and would not
        return copy

    def __setitem__(self, name: str, array: ArrayLike) -> None:
        index = self._index_of(name)
        wanted = self._values[index].info
        info, data = frozen_copy(array, f"the new value of state {name!r}")
        if info != wanted:
            raise TraceError(
                f"state {name!r} must be {wanted.dtype} of shape {wanted.shape}, "
                f"not {info.dtype} of shape {info.shape}"
            )
        self._locked(self._write, index, data)

    def keys(self) -> KeysView[str]:
        """The names, so that `dict(state)` copies them all."""
        return self._indices.keys()

    @property
    def runs(self) -> int:
        """How many runs have advanced it, since it was made or reset."""
        return self._buffers.runs

    def reset(self) -> None:
        """Start again from the initial values."""
        self._locked(self._write_initial_values)

    def _index_of(self, name: str) -> int:
        if not isinstance(name, str) or name not in self._indices:
            raise TraceError(f"there is no state {name!r}; the network has {list(self)}")
        return self._indices[name]

    def _locked(self, function: Callable[..., Any], *arguments: object) -> Any:
        call = partial(self._buffers.mutex.call, None, function, *arguments)
        # If a layer is the caller, the runs that this waits for may need the layer lock.
        layer_lock = self._backends.main.layer_lock
        return call() if layer_lock is None else layer_lock.call_released(call)

    def _backend_and_memory(self, index: int) -> tuple[Backend, Memory]:
        if (memories := self._buffers.current) is None:
            raise StateError("the network is closed; load it again")
        for backend in self._backends.values():
            backend.drain()
        return self._backends[self._program.slots.states[index].on_device], memories[index]

    def _read(self, index: int) -> NDArray[Any]:
        backend, memory = self._backend_and_memory(index)
        return backend.contents(memory, self._values[index].info)

    def _write(self, index: int, data: NDArray[Any]) -> None:
        backend, memory = self._backend_and_memory(index)
        backend.fill(memory, data)

    def _write_initial_values(self) -> None:
        for index, initial in enumerate(self._program.initial_states.values()):
            self._write(index, initial)
        self._buffers.runs = 0

    def _close(self) -> None:
        self._buffers.current = None
        self._buffers.spares.clear()


def _new_memories(slots: list[Slot], backends: Backends) -> list[Memory]:
    return [backends[slot.on_device].new_memory(slot.info) for slot in slots]
