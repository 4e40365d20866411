"""Keeps the arrays that a stage's layers make for themselves within the memory limit.

Loading can only guess their size. The first run measures it, and takes smaller tiles if need be.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from armalloc._tiles.budget import POOL_WASTE
from armalloc._tiles.geometry import Grid
from armalloc._tiles.sizing import Cost, shrinking_grids
from armalloc.errors import OutOfMemoryError
from armalloc.numpy import Pool
from armalloc.runtime._tiles.layout import Layout, Ranges

# No tile shrinks for temporaries of so few bytes, since NumPy's own buffers take as many.
NEGLIGIBLE = 1 << 16
# The smallest tile may exceed its room by this much, which is less than its thread's stack.
SLACK = 1 << 20


def grid_within_room(layout: Layout, corner: Ranges, trial: Callable[[Ranges], object]) -> Grid:
    tiling, planned = layout.tiling, layout.tiling.planned
    assert tiling.room is not None
    with (pool := Pool()):
        trial(corner)
    widest = max((part for part in tiling.parts if part.cuts), key=lambda p: p.tile.info.nbytes)
    corner_bytes = layout.extents[widest].info_of(corner).nbytes
    corners_per_tile = widest.tile.info.nbytes / max(corner_bytes, 1)
    per_tile = POOL_WASTE * pool.stats().peak_active_bytes * corners_per_tile
    per_position = per_tile / math.prod(planned.window)

    # Only the axes that the plan cuts, since the ops take the others whole.
    pairs = zip(planned.axes, planned.counts, strict=True)
    axes = [axis if count > 1 else replace(axis, reach=None) for axis, count in pairs]
    grid = planned
    for smaller in shrinking_grids(axes, Cost(1, 0), planned.seams):
        if per_position * math.prod(grid.window) <= max(tiling.room, NEGLIGIBLE):
            break
        if all(new <= old for new, old in zip(smaller.core, planned.core, strict=True)):
            grid = Grid(planned.axes, smaller.core, planned.seams)
    if (needed := int(per_position * math.prod(grid.window))) > tiling.room + SLACK:
        raise OutOfMemoryError(
            f"the layers of stage {tiling.name} make {needed:,} bytes of temporary arrays for "
            f"their smallest tile, and memory_limit leaves {tiling.room:,} in each pool; "
            "give a higher limit, fewer pools, or a halo for more axes"
        )
    return grid
