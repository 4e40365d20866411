"""What a network remembers from one run to the next."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from armalloc._checks import Uncopyable
from armalloc.errors import StateError, TraceError
from armalloc.runtime._execution.engine import Engine, Memory
from armalloc.runtime._execution.turns import Turns
from armalloc.runtime._program.program import Program


class State(Uncopyable):
    """The states of one stream of runs: `loaded.state`, or another from `loaded.new_state()`.

    `state[name]` is a NumPy copy, and iterating gives the names. Runs on one State take turns.
    """

    def __init__(self, program: Program, engines: Mapping[bool, Engine]) -> None:
        self._program, self._engines = program, engines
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
        return self._turns.take(None, self._read, self._indices[name])

    def reset(self) -> None:
        """Start again from the initial values."""
        self._turns.take(None, self._fill)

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
