"""What a network remembers from one run to the next."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from armalloc._checks import Uncopyable
from armalloc.errors import StateError, TraceError
from armalloc.runtime._execution.engine import Engine, Memory
from armalloc.runtime._execution.nesting import within_layer
from armalloc.runtime._execution.turns import Turns
from armalloc.runtime._execution.workspace import Workspace
from armalloc.runtime._program.program import Program


class State(Uncopyable):
    """The states of one stream of runs: `loaded.state`, or another from `loaded.new_state()`.

    `state[name]` is a NumPy copy, and iterating gives the names. Runs on one State take turns.
    """

    def __init__(
        self, program: Program, engines: Mapping[bool, Engine], workspaces: list[Workspace]
    ) -> None:
        self._program, self._engines, self._workspaces = program, engines, workspaces
        self._turns = Turns("the state")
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
        if not isinstance(name, str) or name not in self._indices:
            raise TraceError(f"there is no state {name!r}; the network has {list(self)}")
        copy: NDArray[Any] = self._in_turn(self._read, self._indices[name])
        return copy

    def reset(self) -> None:
        """Start again from the initial values."""
        self._in_turn(self._fill)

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

    def _fill(self) -> None:
        for index, (home, initial) in enumerate(self._program.initial_states):
            self._engines[home.on_device].fill(self._idle_memories()[index], initial)
