"""What the tiles of `map_tiles` take in memory, and the errors when that exceeds the limit."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from armalloc._checks import round_up
from armalloc._tiles.calls import Call
from armalloc._tiles.corners import Survey
from armalloc._tiles.datasets import Dataset
from armalloc._tiles.geometry import Axis
from armalloc._tiles.scheduler import RESULTS_AHEAD
from armalloc._tiles.sizing import Choice, Cost
from armalloc.errors import OutOfMemoryError

# To tell the least limit that would do, the corners may take this much, whatever the limit.
TRIAL_BYTES = 256 << 20
# A pool holds up to this much more than is live. Its pages and a thread's stack add the slack.
POOL_WASTE, THREAD_SLACK = 1.25, 3 << 20


def axes_of(call: Call, survey: Survey, targets: Sequence[Dataset]) -> list[Axis]:
    """The survey's axes, with the chunks of the files."""
    axes = []
    for number, axis in enumerate(survey.axes):
        read = max(source.chunks[number] for source in call.inputs.values())
        written = [
            -(-target.chunks[number] * axis.length // max(target.shape[number], 1))
            for target in targets
            if target.chunks[number] > 1
        ]
        axes.append(replace(axis, read_chunk=read, write_chunk=max(written, default=1)))
    return axes


def cost_of(call: Call, survey: Survey, targets: Sequence[Dataset]) -> Cost:
    """Without `targets`, the cost of a reduction."""
    positions = math.prod(call.lengths)
    given = [each.nbytes for each in call.inputs.values()]
    results = [math.prod(each.shape) * each.dtype.itemsize for each in survey.results]
    arrays = [*call.inputs.values(), *targets]
    # Beside the results that wait, there are the total and the next total.
    waiting = 0 if targets else (RESULTS_AHEAD + 2) * survey.result_bytes
    return Cost(
        widest=max(given + results) / positions,
        working=POOL_WASTE * survey.working,
        fixed=int(POOL_WASTE * survey.fixed) + waiting + max(each.buffer_bytes for each in arrays),
        seam=sum(results) / positions,
        slack=THREAD_SLACK + max(each.slack_bytes for each in arrays),
        shared_slack=sum(each.cache_bytes for each in arrays),
    )


def pool_limit(choice: Choice, cost: Cost, limit: int) -> int:
    """What a thread's tile is expected to take, and its share of the rest of the limit."""
    expected = cost.fixed + cost.working * math.prod(choice.grid.window)
    return int(expected + (limit - choice.memory) / choice.threads) + THREAD_SLACK // 2


@contextmanager
def trial_limit(call: Call, limit: int | None) -> Iterator[int | None]:
    """The limit for a call whose cost is not yet known. Exceeding it raises a clear error."""
    bound = None if limit is None else max(limit, TRIAL_BYTES)
    try:
        yield bound
    except MemoryError as error:
        if bound is None:
            raise
        raise OutOfMemoryError(
            f"{call.name} needs more than {bound:,} bytes for its smallest tile, and memory_limit "
            f"is {limit:,}. {_what_stays_whole(call, ())}"
        ) from error


def too_little(call: Call, limit: int, needed: int, window: Sequence[int]) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{call.name} needs a memory_limit of at least {round_up(needed, 1024):,} bytes, not "
        f"{limit:,}. {_what_stays_whole(call, window)}"
    )


def _what_stays_whole(call: Call, window: Sequence[int]) -> str:
    shape = max((each.shape for each in call.inputs.values()), key=math.prod)
    text = f"With a halo of {call.halo}, the input of shape {shape} cannot be cut"
    text += f" smaller than {(*window, *shape[len(window) :])}" if window else " small enough"
    if len(shape) > sum(map(bool, call.reaches)):
        text += "; a halo for more of its axes would let those be cut too"
    return text
