"""Gives each value a home: the bytes that it lives in, with its views and its aliases."""

import enum
from dataclasses import dataclass, field

from armalloc.runtime._network import Network
from armalloc.runtime._program.lowering import Call, Lowered, Target
from armalloc.runtime._program.pool_plan import may_overwrite_first, plan_pool
from armalloc.runtime._values import Value


class Role(enum.Enum):
    POOL = "pool"
    CONSTANT = "constant"
    INPUT = "input"
    OUTPUT = "output"
    STATE = "state"  # what a state is now, or the room for what it will be


@dataclass(eq=False)
class Home:
    number: int
    role: Role
    value: Value  # the first that lives in it, which gives it its size
    on_device: bool
    operands: list[int] = field(default_factory=list)  # those of the layers on its own side


class Homes:
    """Inputs and constants are only read, so they have a home on each side that reads them.

    Any other value has one. If that is on the device, host layers must visit it.
    """

    def __init__(self, network: Network, lowered: Lowered, target: Target) -> None:
        self.all: list[Home] = []
        self._by_side: dict[tuple[Value, bool], Home] = {}
        calls = lowered.calls
        used = {
            (value._root, call.on_device)
            for call in calls
            for value in (*call.layer.tensor_inputs, *call.layer.outputs)
        }
        results = [
            value._whole for value in (*lowered.outputs.values(), *lowered.next_values.values())
        ]
        external = {*network._inputs.values(), *network._constants, *network._states, *results}
        self.pool_plan = plan_pool([call.layer for call in calls], external, target.aliasing)
        has_device = any(target.on_device.values())
        self.pool = [self._add(Role.POOL, owner, has_device) for owner in self.pool_plan.owners]
        for value, row in self.pool_plan.row_of.items():
            self._settle(value, self.pool[row])

        def read_only(role: Role, value: Value) -> list[Home]:
            sides = [side for side in (False, True) if (value, side) in used]
            homes = [self._add(role, value, side) for side in sides or [target.on_device[None]]]
            self._by_side.update({(value, home.on_device): home for home in homes})
            return homes

        self.inputs = {name: read_only(Role.INPUT, v) for name, v in network._inputs.items()}
        self.constants = [home for v in network._constants for home in read_only(Role.CONSTANT, v)]
        self.outputs = {
            name: self._own(Role.OUTPUT, value._whole, (value._whole, True) in used)
            for name, value in lowered.outputs.items()
        }
        self._add_states(lowered, used, target)

    def of(self, value: Value, on_device: bool) -> Home:
        """Where a layer on that side finds `value`."""
        return self._by_side[value._root, on_device]

    def _add(self, role: Role, value: Value, on_device: bool) -> Home:
        self.all.append(Home(len(self.all), role, value, on_device))
        return self.all[-1]

    def _settle(self, value: Value, home: Home) -> Home:
        self._by_side[value, False] = self._by_side[value, True] = home
        return home

    def _own(self, role: Role, value: Value, on_device: bool) -> Home:
        return self._settle(value, self._add(role, value, on_device))

    def _add_states(self, lowered: Lowered, used: set[tuple[Value, bool]], target: Target) -> None:
        """`states` are the homes of what the states are now, in order, and then the spare ones.

        After a run, the memory of `states[handover[i]]` becomes that of `states[i]`.
        """
        sources = {state: value._whole for state, value in lowered.next_values.items()}
        heirs = {source: state for state, source in sources.items() if source in sources}

        def line_of(state: Value) -> list[Value]:
            """The states that its memory passes through, one run after another."""
            line = [state]
            while (heir := heirs.get(line[-1], state)) is not state:
                line.append(heir)
            return line

        # Memory that passes from state to state is on the device if a kernel needs any of it.
        on_device = {s for s in sources if (s, True) in used or (sources[s], True) in used}
        has_host = not all(target.on_device.values())
        for line in map(line_of, sources):
            if not has_host or not on_device.isdisjoint(line):
                on_device.update(line)
        self.states = [self._own(Role.STATE, state, state in on_device) for state in sources]
        index = {state: position for position, state in enumerate(sources)}
        self.handover = list(range(len(sources)))
        overwritten = _overwritten_by(lowered.calls) if target.aliasing and sources else {}
        for state, source in sources.items():
            if source in sources:
                self.handover[index[state]] = index[source]
            elif overwritten.get(source) is state and state not in heirs:
                self._settle(source, self.states[index[state]])
            else:
                self.handover[index[state]] = len(self.states)
                self.handover.append(index[line_of(state)[-1]])
                self.states.append(self._own(Role.STATE, source, state in on_device))


def _overwritten_by(calls: list[Call]) -> dict[Value, Value]:
    """For the first result of each in-place layer, the value that it is the last to read."""
    last_reader = {value._root: call for call in calls for value in call.layer.tensor_inputs}
    return {
        call.layer.outputs[0]: first._whole
        for call in calls
        if may_overwrite_first(call.layer)
        and last_reader[(first := call.layer.tensor_inputs[0])._root] is call
    }
