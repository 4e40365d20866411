"""Chooses which stages are cut, and into what tiles, so that the pools keep to the limit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from armalloc._tiles.geometry import Axis, Grid, Reach
from armalloc._tiles.sizing import Cost, choose_tiles, shrinking_grids
from armalloc.errors import OutOfMemoryError
from armalloc.planning import Trace
from armalloc.runtime._compile.bodies import Body, Surroundings
from armalloc.runtime._compile.lifetimes import pool_buffers
from armalloc.runtime._compile.program import Program
from armalloc.runtime._compile.schedule import Schedule, Target
from armalloc.runtime._compile.stages import Stage, find_stages, last_reads_in
from armalloc.runtime._network import Layer, Network
from armalloc.runtime._tiles.temporaries import NEGLIGIBLE
from armalloc.runtime._values import Value

# Tensors of up to this many bytes fit the cache as they are, so only a limit gets them cut.
SMALL = 1 << 20
# A layer on the host is taken to make so many temporaries, each as large as its widest tensor.
TEMPORARIES = 3
# Arithmetic is cut along a later axis only where one index of this axis has more bytes than this.
LONGEST_ROW = 1 << 16
# A device's first upload and last download overlap nothing, so each pool gets so many tiles.
TILES_FOR_OVERLAP = 4
# Without a limit, a stage runs whole if it fits this share of a device's memory.
DEVICE_SHARE = 0.75
# If it does not, its tiles take at most this many bytes.
DEVICE_TILE = 64 << 20


class Budget(NamedTuple):
    limit: int | None  # for all pools
    num_pools: int
    pool_bytes: Callable[[Trace], int]  # plans a pool
    largest_buffer: int
    device_bytes: int  # 0 without a device
    may_cut: bool  # false for protected memory, whose seams the host cannot compare


class _Option(NamedTuple):
    """One way to run a stage."""

    # The bytes in one pool, beyond `_Sizer._boundary_bytes`, which tiles keep alive throughout.
    # It is negative for a whole stage that reuses their memory.
    memory: float
    grid: Grid | None = None  # None if it stays whole
    threads: int = 1


@dataclass(frozen=True)
class _PoolCost(Cost):
    """Every pool has room for a tile, however many threads there are."""

    def memory(self, grid: Grid, threads: int) -> int:
        return math.ceil(self.fixed + self.working * math.prod(grid.window))


def program_within(budget: Budget, network: Network, schedule: Schedule, target: Target) -> Program:
    layers = [layer for layer, _ in schedule.layers]
    is_large = budget.limit is not None or any(
        value.info.nbytes > SMALL
        for layer in layers
        for value in layer.outputs + layer.tensor_inputs
    )
    # Looking for stages also finds the shapes that no halo allows, whatever their size.
    wanted = is_large or any(layer.reaches for layer in layers)
    stages = find_stages(network, schedule) if wanted else []
    if not (is_large and budget.may_cut):
        stages = []
    sizers = _sizers(network, schedule, target, budget, stages) if stages else []

    def program_for(options: list[_Option]) -> Program:
        staged = list(schedule.layers)
        for sizer, (_, grid, threads) in reversed(list(zip(sizers, options, strict=True))):
            if grid is not None:
                stage, body = sizer.stage, Body(sizer.stage, grid, threads, sizer.surroundings)
                staged[stage.start : stage.stop] = [*stage.before, body.as_layer()]
        return Program(network, target, schedule, schedule._replace(layers=staged))

    if budget.limit is None:
        return program_for([sizer.unlimited() for sizer in sizers])
    # Only the plan shows what a stage leaves for the rest. So shrink its share until all fits.
    room = stage_room = budget.limit // budget.num_pools
    while True:
        options = [sizer.within(stage_room) for sizer in sizers]
        program = program_for(options)
        pool = budget.pool_bytes(program.slots.trace)
        shrinkable = [o.memory for o, s in zip(options, sizers, strict=True) if o is not s.least]
        # Temporaries are only guessed, so they may make tiles smaller, but never fail the load.
        size = pool + (max(map(_temporaries, program.bodies), default=0) if shrinkable else 0)
        if size <= room:
            for body in program.bodies:
                body.tiling.room = room - pool if body.has_temporaries else None
            return program
        if not shrinkable:
            raise _too_little(program, schedule, budget, size)
        most, excess = max(shrinkable), float(size - room)
        if most > 0:  # the guessed temporaries shrink with the tile, and take their part
            excess *= most / (most + size - pool)
        stage_room = math.floor(most - max(excess, abs(most) / 10))


def _temporaries(body: Body) -> int:
    """A guess at the arrays that its layers make for themselves, for one tile."""
    widest = max((part.tile.info.nbytes for part in body.tiling.parts if part.cuts), default=0)
    size = TEMPORARIES * widest
    return size if body.has_temporaries and size > NEGLIGIBLE else 0


def _sizers(
    network: Network, schedule: Schedule, target: Target, budget: Budget, stages: list[Stage]
) -> list["_Sizer"]:
    last_reads = last_reads_in(schedule)
    outputs = {value._root for value in schedule.outputs.values()}
    read = {value._root for layer, _ in schedule.layers for value in layer.tensor_inputs}
    ports = {*network._inputs.values(), *outputs}
    constants = set(network._constants)
    surroundings = Surroundings(
        target, constants, {*network._inputs.values(), *constants}, outputs - read
    )
    next_values = (value._root for value in schedule.next_values.values())
    external = {*ports, *constants, *network._states, *next_values}
    return [_Sizer(stage, surroundings, budget, ports, external, last_reads) for stage in stages]


class _Sizer:
    """Chooses between running one stage whole and in tiles, and the size of those."""

    def __init__(
        self,
        stage: Stage,
        surroundings: Surroundings,
        budget: Budget,
        ports: set[Value],
        external: set[Value],
        last_reads: dict[Value, int],
    ) -> None:
        self.stage, self.surroundings = stage, surroundings
        self._budget, self._axes = budget, stage.axes()
        self._ports, self._external, self._last_reads = ports, external, last_reads
        self._layers = [layer for layer, _ in stage.layers]
        self._is_arithmetic = all(layer.is_elementwise for layer in self._layers)
        self._widest = stage.widest / math.prod(axis.length for axis in self._axes)

    def unlimited(self) -> _Option:
        """The host cuts where that is faster, and a device where it must."""
        budget = self._budget
        if self.stage.widest <= SMALL:
            return _Option(0)
        if not budget.device_bytes:
            return self.within(math.inf)
        room = DEVICE_SHARE * budget.device_bytes / budget.num_pools
        if self._untiled.memory + self._boundary_bytes <= room:
            return self._untiled
        return self.within(min(room / 4, DEVICE_TILE))

    def within(self, room: float) -> _Option:
        """The fastest option that fits, or else the least."""
        whole = self._untiled
        if self._budget.device_bytes:
            found = whole if whole.memory <= room else self._on_device(room)
        else:
            # Tiles keep both the input and the output alive, where a whole layer in place needs
            # one. So a stage with a negative `memory` stays whole.
            gains = whole.memory > 0 or self._budget.num_pools > 1 or not self._is_arithmetic
            is_worth = self.stage.widest > SMALL and whole.memory >= 0 and gains
            found = self._on_host(room) if is_worth or whole.memory > room else whole
        if found is not None and found.grid is not None and found.grid.count == 1:
            found = whole
        if found is None or found.memory > room:
            return self.least
        return found

    @cached_property
    def least(self) -> _Option:
        """The option that takes the least memory."""
        grid = self._grids[-1]
        if grid.count == 1:
            return self._untiled
        tiled = _Option(self._tile_bytes(grid), grid, self._budget.num_pools)
        return self._untiled if self._untiled.memory <= tiled.memory else tiled

    def _on_host(self, room: float) -> _Option | None:
        limit, pools = None if room == math.inf else int(room), self._budget.num_pools
        cost = self._cost
        if self._is_arithmetic:
            axes, grid_of = self._as_rows()
            row = math.prod(a.length for a in self._axes) / axes[0].length
            cost = _PoolCost(cost.widest * row, cost.working * row, cost.fixed)
        else:
            axes, grid_of = self._axes, lambda grid: grid
        reduces = any(layer.reduce is not None for layer in self._layers)
        frugal = not self._is_arithmetic  # which works in place, and so takes little anyway
        choice = choose_tiles(
            axes,
            cost,
            pools,
            limit,
            seams=self.stage.has_seams,
            reproducible=reduces,
            frugal=frugal,
        )
        if choice.memory > room and self._is_arithmetic:
            return self._first_within(room, 1)
        # Arithmetic may be too quick to gain from every thread. Other layers get them all.
        threads = choice.threads if self._is_arithmetic else pools
        return _Option(choice.memory, grid_of(choice.grid), threads)

    def _as_rows(self) -> tuple[list[Axis], Callable[[Grid], Grid]]:
        """Arithmetic is cut so that each tile is contiguous: its leading axes count as one."""
        lengths = [axis.length for axis in self._axes]
        last = next(
            number
            for number, axis in enumerate(self._axes)
            if axis.reach
            and (
                number == len(lengths) - 1
                or self._widest * math.prod(lengths[number + 1 :]) <= LONGEST_ROW
            )
        )
        steps = [axis.reach.step if axis.reach else 1 for axis in self._axes]

        def grid_of(rows: Grid) -> Grid:
            if rows.count == 1:
                return Grid(self._axes, lengths, False)
            size = min(rows.core[0], lengths[last])
            return Grid(self._axes, [*steps[:last], size, *lengths[last + 1 :]], False)

        return [Axis(math.prod(lengths[: last + 1]), Reach(0, steps[last]))], grid_of

    def _on_device(self, room: float) -> _Option | None:
        pools = self._budget.num_pools
        is_large = pools > 1 and self.stage.widest > SMALL * TILES_FOR_OVERLAP * pools
        return self._first_within(room, TILES_FOR_OVERLAP * pools if is_large else 2)

    def _first_within(self, room: float, count: int) -> _Option | None:
        """The largest tiles that fit, if they are at least `count`."""
        for grid in self._grids:
            memory = self._cost.memory(grid, 1)
            fits = self._widest * math.prod(grid.window) <= self._budget.largest_buffer / 2
            if fits and memory <= room and grid.count >= count:
                return _Option(memory, grid, self._budget.num_pools)
        return None

    @cached_property
    def _grids(self) -> list[Grid]:
        return list(shrinking_grids(self._axes, Cost(self._widest, 0), self.stage.has_seams))

    @cached_property
    def _cost(self) -> _PoolCost:
        """Memory as a linear function of tile size, fitted to the largest and smallest tiles."""
        large, small = self._grids[:2][-1], self._grids[-1]  # the first grid is one whole tile
        many, few = math.prod(large.window), math.prod(small.window)
        most, least = self._tile_bytes(large), self._tile_bytes(small)
        working = max((most - least) / max(many - few, 1), 0)
        fixed = max(math.ceil(least - working * few), 0)
        if not self._budget.device_bytes:
            # What streams through the cache takes room there too.
            working += self._widest * (2 if self._is_arithmetic else TEMPORARIES)
        return _PoolCost(self._widest, working, fixed)

    def _tile_bytes(self, grid: Grid) -> int:
        body = Body(self.stage, grid, 1, self.surroundings)
        external = {*body.views, *self.surroundings.constants}
        return self._peak(body.planned_layers(), external)

    @cached_property
    def _dying(self) -> list[Value]:
        """The pool's tensors from before the stage that it is the last to read."""
        stage, external = self.stage, self._external
        roots = {value._root: None for layer in self._layers for value in layer.tensor_inputs}
        return [
            root
            for root in roots
            if root not in stage.made
            and root not in external
            and self._last_reads[root] < stage.stop
        ]

    @cached_property
    def _surviving(self) -> list[Value]:
        """The tensors that the stage leaves in the pool."""
        return [value for value in self.stage.results if value not in self._external]

    @cached_property
    def _boundary_bytes(self) -> int:
        return sum(value.info.nbytes for value in self._dying + self._surviving)

    @cached_property
    def _untiled(self) -> _Option:
        stage, dying = self.stage, self._dying
        if stage.widest > self._budget.largest_buffer:
            return _Option(math.inf)
        roots = {v._root for layer in self._layers for v in layer.tensor_inputs + layer.outputs}
        external = (roots - stage.made - set(dying)) | (roots & self._external)
        # One layer makes what comes from before the stage, and one reads what outlives it.
        first, last = Layer("", None, [], dying, []), Layer("", None, self._surviving, [], [])
        memory = self._peak([first, *self._layers, last], external) - self._boundary_bytes
        # A device may need copies of the caller's arrays, which tiles spare it.
        on_device = {
            value._root
            for layer, side in stage.layers
            for value in (layer.tensor_inputs + layer.outputs if side else ())
        }
        return _Option(memory + sum(value.info.nbytes for value in on_device & self._ports))

    def _peak(self, layers: list[Layer], external: set[Value]) -> int:
        buffers = pool_buffers(layers, external, self.surroundings.target.allows_inplace)
        return buffers.trace.lower_bound


def _too_little(
    program: Program, schedule: Schedule, budget: Budget, pool_bytes: int
) -> OutOfMemoryError:
    trace, owners = program.slots.trace, [slot.value for slot in program.slots.pool]
    rows = list(zip(trace.lower.tolist(), trace.upper.tolist(), trace.size.tolist(), strict=True))
    peak = max(
        {lower for lower, _, _ in rows},
        key=lambda time: sum(size for lower, upper, size in rows if lower <= time < upper),
    )
    live = [row for row, (lower, upper, _) in enumerate(rows) if lower <= peak < upper]
    live.sort(key=lambda row: -rows[row][2])
    causes = {
        _cause(program, schedule, budget, value): None
        for row in live[:3]
        if (value := owners[row]) is not None and 8 * rows[row][2] >= rows[live[0]][2]
    }
    pools = f" for {budget.num_pools} pools" * (budget.num_pools > 1)
    return OutOfMemoryError(
        f"the network needs a memory_limit of at least {pool_bytes * budget.num_pools:,} bytes"
        f"{pools}, not {budget.limit:,}: {'; '.join(causes)}"
    )


def _cause(program: Program, schedule: Schedule, budget: Budget, value: Value) -> str:
    for body in program.bodies:
        if any(value in {*layer.outputs, *layer.scratch} for layer, _ in body.layers):
            return f"stage {body.tiling.name} cannot be cut smaller than {body.tiling.window}"
    text = f"{value.name!r}, of {value.info.nbytes:,} bytes, cannot be cut, since "
    if not budget.may_cut:
        return text + "it is protected"
    for layer, _ in schedule.layers:
        reads = [each for each in layer.tensor_inputs if each._root is value]
        if not reads and value not in {*layer.outputs, *layer.scratch}:
            continue
        if not layer.reaches and not layer.is_elementwise:
            return text + f"layer {layer.name!r} has no halo"
        if any(each is not value or each in set(layer.whole) for each in reads):
            return text + f"layer {layer.name!r} takes it whole, or a view of it"
    return text + "it passes from one stage to another, or its tiles would take as much"
