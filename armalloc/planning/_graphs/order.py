"""The order of steps in which the fewest bytes are live at once.

The bytes that are live between two steps depend on which steps have run, and not on their order.
So any segment of an order can be rearranged without touching the rest, and a search within it
needs to remember only the lowest peak on the way to each set of finished steps.

Effort is counted in moves, not in time, so one graph gives one order on any machine.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from armalloc.planning._graphs.demand import Demand, Demands

LONGEST_WINDOW = 2048  # steps; it bounds the cost of a move, which works on bit sets
MOVES_PER_STEP = 12  # that each window may spend
SPARE_MOVES = 400_000  # that all windows share, the highest first


class Ordering(NamedTuple):
    order: list[int]
    peak: int
    floor: int  # proven: in every order, at least this many bytes are live at some step


def best_order(demands: Demands) -> Ordering:
    """The order as written, unless one with a lower peak is found."""
    written = list(range(len(demands.steps)))
    before, during = demands.profile(written)
    segments = _segments(demands)
    alone = (during[segment.start] for segment in segments if len(segment) == 1)
    floor = max(demands.largest_step(), max(alone, default=0))

    order = written.copy()
    above_floor = [each for each in segments if max(during[each.start : each.stop]) > floor]
    if above_floor:
        deep = _depth_first(demands)
        deep_before, deep_during = demands.profile(deep)
        for segment in above_floor:
            part = slice(segment.start, segment.stop)
            if max(deep_during[part]) < max(during[part]):
                order[part], before[part] = deep[part], deep_before[part]
                during[part] = deep_during[part]
    windows = [
        (max(during[start:stop]), start, stop, len(segment) <= LONGEST_WINDOW)
        for segment in above_floor
        for start in segment[::LONGEST_WINDOW]
        for stop in [min(start + LONGEST_WINDOW, segment.stop)]
    ]
    last_use = {
        buffer: at for at, index in enumerate(order) for buffer in demands.steps[index].uses
    }
    uses = Counter(buffer for step in demands.steps for buffer in step.uses)
    ending = {
        buffer: at for buffer, at in last_use.items() if uses[buffer] == demands.users[buffer]
    }

    goal, spare = floor, SPARE_MOVES  # nothing is gained by taking a window below `goal`
    for peak, start, stop, is_whole in sorted(windows, reverse=True):
        if peak <= goal:
            break
        steps = order[start:stop]
        own = MOVES_PER_STEP * len(steps)
        moves = _moves(demands, steps, ending, stop)
        found = _search(moves, before[start], goal, peak, own + spare // 2)
        order[start:stop] = (steps[at] for at in found.order)
        spare = max(spare - max(found.spent - own, 0), 0)
        if found.is_exact and is_whole and found.peak > goal:
            floor = found.peak
        goal = found.peak
    return Ordering(order, goal, floor)


def _segments(demands: Demands) -> list[range]:
    """The written order, cut around each step that every order runs at the same position.

    That is so where each earlier step leads to it, and each later one follows from it.
    """
    count = len(demands.steps)
    first_follower = [count] * count
    for index in reversed(range(count)):
        for earlier in demands.steps[index].after:
            first_follower[earlier] = index
    last_needed = [max(step.after, default=-1) for step in demands.steps]
    reach = list(accumulate(first_follower, max, initial=0))
    reach_back = list(accumulate(reversed(last_needed), min, initial=count))[::-1]
    cuts = {0, count}
    for index in range(count):
        if reach[index] <= index <= reach_back[index + 1]:
            cuts.update((index, index + 1))
    return [range(start, stop) for start, stop in pairwise(sorted(cuts))]


def _depth_first(demands: Demands) -> list[int]:
    """Each step as soon as it can run, the newest first: this finishes one branch at a time."""
    followers = _followers([step.after for step in demands.steps])
    waiting = [len(step.after) for step in demands.steps]
    ready = [index for index in reversed(range(len(waiting))) if not waiting[index]]
    order = []
    while ready:
        order.append(ready.pop())
        for follower in reversed(followers[order[-1]]):
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
    return order


class _Move(NamedTuple):
    """A step within a window. A set of the window's steps is an int, with a bit for each."""

    after: int
    followers: list[int]
    born: int
    scratch: int
    ends: list[tuple[int, int, bool]]  # of a buffer: its users, its size, whether it can replace it


def _moves(
    demands: Demands, steps: Sequence[int], ending: dict[int, int], stop: int
) -> list[_Move]:
    """`ending` gives the position of each buffer's last user; the window ends at `stop`."""
    position = {index: at for at, index in enumerate(steps)}
    users: dict[int, int] = {}
    for at, index in enumerate(steps):
        for buffer in demands.steps[index].uses:
            if ending.get(buffer, stop) < stop:
                users[buffer] = users.get(buffer, 0) | 1 << at
    afters = [[position[i] for i in demands.steps[index].after if i in position] for index in steps]
    _hold_back_sources([demands.steps[index] for index in steps], afters, demands.sizes)
    moves = []
    for index, after, followers in zip(steps, afters, _followers(afters), strict=True):
        step = demands.steps[index]
        replaces = set(step.replaces)
        ends = [(users[b], demands.sizes[b], b in replaces) for b in step.uses if b in users]
        moves.append(_Move(sum(1 << at for at in after), followers, step.born, step.scratch, ends))
    return moves


def _hold_back_sources(steps: list[Demand], afters: list[list[int]], sizes: list[int]) -> None:
    """Make a step that only makes values for one other step wait until that one is due.

    It loses nothing by that, and a model that unpacks each of its weights has far fewer sets.
    """
    followers = _followers(afters)
    for step, after in zip(steps, afters.copy(), strict=True):
        uses = set(step.uses)
        sources = [
            at
            for at in after
            if len(followers[at]) == 1
            and not steps[at].scratch
            and uses.issuperset(steps[at].uses)
            and steps[at].born == sum(sizes[buffer] for buffer in steps[at].uses)
        ]
        wait_for = set(after).difference(sources)
        for at in sources:
            afters[at] = sorted(wait_for.union(afters[at]))
            wait_for = {at}


def _followers(afters: Sequence[Sequence[int]]) -> list[list[int]]:
    followers: list[list[int]] = [[] for _ in afters]
    for index, after in enumerate(afters):
        for earlier in after:
            followers[earlier].append(index)
    return followers


class _Found(NamedTuple):
    order: Sequence[int]
    peak: int  # or the goal, if that is higher
    is_exact: bool
    spent: int


_Path = tuple[int, "_Path"] | None  # the last step, and the path to it


def _search(moves: list[_Move], live: int, goal: int, to_beat: int, budget: int) -> _Found:
    """Grow all sets of finished steps, a step at a time; only the best, when moves run short."""
    ready = sum(1 << at for at, move in enumerate(moves) if not move.after)
    # From a set to its peak, its live bytes, the steps that can run next, and its path.
    level: dict[int, tuple[int, int, int, _Path]] = {0: (goal, live, ready, None)}
    spent, is_exact = 0, True
    for remaining in range(len(moves), 0, -1):
        limit = spent + max((budget - spent) // remaining, MOVES_PER_STEP)
        following: dict[int, tuple[int, int, int, _Path]] = {}
        for done, (peak, live, ready, path) in sorted(level.items(), key=lambda item: item[1][:2]):
            if spent > 3 * budget:  # dead ends, which `limit` does not count, used every move
                return _Found(range(len(moves)), to_beat, False, spent)
            options: list[tuple[int, int, int]] = []  # a step, and the peak and bytes after it
            for at in _members(ready):
                if spent >= limit and (options or following):
                    is_exact = False
                    break
                _, _, born, scratch, ends = moves[at]
                spent += 1 + len(ends) // 8
                unfinished, freed, spared = ~(done | 1 << at), 0, 0
                for users, size, replaces in ends:
                    if not users & unfinished:
                        freed += size
                        spared = size if replaces else spared
                need = live + born + scratch - spared
                if need <= peak and born <= freed:
                    # It costs nothing now, and can only lower every later step's need.
                    options = [(at, peak, live + born - freed)]
                    break
                if need < to_beat:
                    options.append((at, max(need, peak), live + born - freed))
            for at, new_peak, new_live in options:
                grown = done | 1 << at
                if grown not in following or new_peak < following[grown][0]:
                    next_ready = ready ^ 1 << at
                    spent += len(moves[at].followers) // 8
                    for follower in moves[at].followers:
                        if not moves[follower].after & ~grown:
                            next_ready |= 1 << follower
                    following[grown] = new_peak, new_live, next_ready, (at, path)
        if not following:
            return _Found(range(len(moves)), to_beat, is_exact, spent)
        level = following
    ((peak, _, _, path),) = level.values()
    order = []
    while path:
        at, path = path
        order.append(at)
    return _Found(order[::-1], peak, is_exact, spent)


def _members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
