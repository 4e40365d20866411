"""Lets the host layers of one workspace reach homes that are on the device."""

from typing import Any

from armalloc.memory._host_bytes import CACHE_LINE
from armalloc.planning import Trace, plan
from armalloc.runtime._execution.calls import Operand
from armalloc.runtime._execution.engine import Bytes, DeviceMemory, Engine, Memory
from armalloc.runtime._program.homes import Home, Role
from armalloc.runtime._program.program import Program, Visit
from armalloc.runtime._program.resizing import Sizes
from armalloc.runtime._values import Value


class Visitor:
    """`memories` is the workspace's own list, by home."""

    def __init__(
        self, program: Program, engine: Engine, queue: Any, memories: list[Memory]
    ) -> None:
        self._program, self._engine, self._queue, self._memories = program, engine, queue, memories
        self._mirrors: dict[Home, Bytes] = {}  # each made when it is first needed

    def vacate(self) -> None:
        self._mirrors.clear()

    def recover(self) -> None:
        """Before kernels run: end the maps that a failed run could not."""
        for home in self._program.visited:
            if home.role is Role.POOL:
                self._memories[home.number].unmap(self._queue)

    def enter(self, visits: list[Visit], operands: list[Operand], sizes: Sizes) -> int:
        """The queue is idle. Place the segment's operands, and return the bytes that crossed."""
        copied = 0
        for visit in visits:
            memory: DeviceMemory = self._memories[visit.home.number]
            if memory.zero_copy:
                on_host = memory.map(self._queue)
            else:
                on_host = self._mirror(visit.home)
                for value in visit.fetched:
                    memory.download(self._queue, sizes.offset(value), _part(on_host, value, sizes))
                    copied += sizes.info(value).nbytes
            for operand in visit.operands:
                operands[operand].place(on_host)
        return copied

    def publish(self, visits: list[Visit], sizes: Sizes) -> int:
        copied = 0
        for visit in visits:
            memory: DeviceMemory = self._memories[visit.home.number]
            for value in () if memory.zero_copy else visit.published:
                part = _part(self._mirrors[visit.home], value, sizes)
                memory.upload(self._queue, sizes.offset(value), part)
                copied += part.size
        return copied

    def leave(self, visits: list[Visit], operands: list[Operand]) -> None:
        """It may be repeated, and may follow an `enter` that failed."""
        for visit in visits:
            for operand in visit.operands:
                operands[operand].clear()
        for visit in visits:
            self._memories[visit.home.number].unmap(self._queue)

    def _mirror(self, home: Home) -> Bytes:
        if home not in self._mirrors:
            if home.role is Role.POOL:
                self._mirrors.update(self._new_pool_mirrors())
            else:
                self._mirrors[home] = self._engine.new_mirror(home.value.info.nbytes)
        return self._mirrors[home]

    def _new_pool_mirrors(self) -> dict[Home, Bytes]:
        """They share one block by the pool's own lifetimes, so each lasts as its buffer does."""
        homes = self._program.homes
        rows = [row for row, home in enumerate(homes.pool) if home in self._program.visited]
        trace = homes.pool_plan.trace
        placed = plan(Trace(trace.lower[rows], trace.upper[rows], trace.size[rows], CACHE_LINE))
        block = self._engine.new_mirror(placed.size)
        return {homes.pool[row]: block[at:] for row, at in zip(rows, placed.offsets, strict=True)}


def _part(mirror: Bytes, value: Value, sizes: Sizes) -> Bytes:
    return mirror[sizes.offset(value) :][: sizes.info(value).nbytes]
