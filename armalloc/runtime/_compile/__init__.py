"""From a network to a program: a flat list of ops over storage slots. It touches no memory.

The passes, in order:

1. `arrange.py` orders the layers, and lets arithmetic work in place.
2. `schedule.py` puts each layer on the host or the device, and adds copies.
3. `stages.py` finds the layers that can run tile by tile, along the axes that `cuts.py` allows.
4. `budget.py` chooses the tiles, and `bodies.py` rewrites each tiled stage for one tile.
5. `program.py` makes the ops, over the slots of `slots.py` and `lifetimes.py`.

Under a memory limit, 4 and 5 repeat until the pool fits. `shapes.py` sizes runs of smaller inputs.
"""

from armalloc.errors import OutOfMemoryError
from armalloc.runtime._compile.arrange import best_layer_order, with_inplace_arithmetic
from armalloc.runtime._compile.budget import Budget, program_within
from armalloc.runtime._compile.program import Program
from armalloc.runtime._compile.schedule import Target, make_schedule
from armalloc.runtime._network import Network


def compile_network(network: Network, target: Target, budget: Budget, reorder: bool) -> Program:
    """Another order may split a stage, or pack worse, so it is kept only if its pool is smaller."""

    def compiled(order: list[int]) -> Program:
        layers = with_inplace_arithmetic(network, order)
        return program_within(budget, network, make_schedule(network, layers, target), target)

    given = list(range(len(network._layers)))
    best = best_layer_order(network) if reorder else given
    if best == given:
        return compiled(given)
    try:
        plain = compiled(given)
    except OutOfMemoryError:
        plain = None
    if plain is None:
        return compiled(best)
    try:
        reordered = compiled(best)
    except OutOfMemoryError:
        return plain
    return min(plain, reordered, key=lambda program: budget.pool_bytes(program.slots.trace))
