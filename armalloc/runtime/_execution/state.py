"""What a network remembers from one run to the next."""

from collections.abc import Callable, Iterator, KeysView, Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from armalloc._checks import Uncopyable
from armalloc.errors import StateError, TraceError
from armalloc.runtime._execution.engine import Engine, Memory
from armalloc.runtime._execution.nesting import within_layer
from armalloc.runtime._execution.turns import StateTurns
from armalloc.runtime._execution.workspace import Workspace
from armalloc.runtime._network import frozen_copy
from armalloc.runtime._program.program import Program


class State(Uncopyable):
    """The states of one stream of runs: `loaded.state`, or another from `loaded.new_state()`.

    `state[name]` is a read-only NumPy copy, `state[name] = array` replaces it, and iterating gives
    the names. Runs on one State take turns.
    """

    def __init__(
        self, program: Program, engines: Mapping[bool, Engine], workspaces: list[Workspace]
    ) -> None:
        self._program, self._engines, self._workspaces = program, engines, workspaces
        self._turns = StateTurns("the state", program.homes.handover)
        self._indices = {home.value.name: k for k, (home, _) in enumerate(program.initial_states)}
        # Of `program.homes.states`. A run that succeeds puts them in a new order. None once closed.
        self._memories: list[Memory] | None = None
        self._memories = [
            engines[home.on_device].new_memory(home.value.info) for home in program.homes.states
        ]
        self._fill()

    def __repr__(self) -> str:
        return f"<State of {list(self)}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __getitem__(self, name: str) -> NDArray[Any]:
        copy: NDArray[Any] = self._in_turn(self._read, self._index_of(name))
        copy.flags.writeable = False  # a write would seem to change the state, and would not
        return copy

    def __setitem__(self, name: str, array: ArrayLike) -> None:
        index = self._index_of(name)
        wanted = self._program.homes.states[index].value.info
        info, data = frozen_copy(array, f"the new value of state {name!r}")
        if info != wanted:
            raise TraceError(
                f"state {name!r} must be {wanted.dtype} of shape {wanted.shape}, "
                f"not {info.dtype} of shape {info.shape}"
            )
        self._in_turn(self._write, index, data)

    def keys(self) -> KeysView[str]:
        """The names, so that `dict(state)` copies them all."""
        return self._indices.keys()

    @property
    def runs(self) -> int:
        """How many runs have advanced it, since it was made or reset."""
        return self._turns.runs

    def reset(self) -> None:
        """Start again from the initial values."""
        self._in_turn(self._fill)

    def _index_of(self, name: str) -> int:
        if not isinstance(name, str) or name not in self._indices:
            raise TraceError(f"there is no state {name!r}; the network has {list(self)}")
        return self._indices[name]

    def _in_turn(self, function: Callable[..., Any], *arguments: object) -> Any:
        def attempt(timeout: float | None) -> Any:
            return self._turns.take(timeout, function, *arguments)

        layer_lock: Any = self._engines[max(self._engines)].layer_lock
        if layer_lock is not None and layer_lock._is_owned():
            return within_layer(attempt, None, self._workspaces, self)
        return attempt(None)

    def _idle_memories(self) -> list[Memory]:
        if (memories := self._memories) is None:
            raise StateError("the network is closed; load it again")
        for engine in self._engines.values():
            engine.drain()
        return memories

    def _read(self, index: int) -> NDArray[Any]:
        home = self._program.homes.states[index]
        return self._engines[home.on_device].contents(self._idle_memories()[index], home.value.info)

    def _write(self, index: int, data: NDArray[Any]) -> None:
        home = self._program.homes.states[index]
        self._engines[home.on_device].fill(self._idle_memories()[index], data)

    def _fill(self) -> None:
        for index, (_, initial) in enumerate(self._program.initial_states):
            self._write(index, initial)
        self._turns.runs = 0
