"""What the command `plan` adds for a TensorFlow Lite model: the whole arena, and the strips."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from armalloc._text import label
from armalloc.planning._formats.tflite.footprint import Footprint
from armalloc.planning._formats.tflite.overhead import VERSION

if TYPE_CHECKING:  # it imports an optional dependency
    from armalloc.planning._formats.tflite.strips.choose import Tiling

_ESTIMATE = f"estimated for TFLite Micro {VERSION} on a 32-bit device"


@dataclass(frozen=True)
class ArenaReport:
    unplanned: Footprint
    planned: Footprint
    tiling: "Tiling | None"
    saves_model: bool

    def fits(self, capacity: int) -> bool | None:
        """None if only the known part of the arena does."""
        if self.planned.arena > capacity:
            return False
        return None if self.planned.unknown else True

    def may_shrink_to(self, capacity: int) -> bool:
        """Whether a smaller head could make it fit."""
        unplanned = self.unplanned
        tail = min(size - unplanned.heads[name] for name, size in unplanned.arenas.items())
        return tail < capacity < self.planned.arena

    def as_json(self) -> dict[str, Any]:
        unplanned, planned, tiling = self.unplanned, self.planned, self.tiling

        def known(size: int) -> int | None:
            return None if planned.unknown else size

        return {
            "size_unplanned": unplanned.head,
            "arena": known(planned.arena),
            "arena_unplanned": known(unplanned.arena),
            "arena_at_least": planned.arena,
            "arena_note": self._caveat() or _ESTIMATE,
            "has_offsets": planned.has_offsets,
            "kernels": {
                name: {
                    "size": planned.heads[name],
                    "size_unplanned": unplanned.heads[name],
                    "arena": known(planned.arenas[name]),
                    "arena_unplanned": known(unplanned.arenas[name]),
                }
                for name in planned.heads
            },
            "tiles": tiling
            and {
                "stages": [
                    {"first": each.start, "last": each.stop - 1, "strips": each.strips}
                    for each in tiling.stages
                ],
                "multiplies": tiling.multiplies,
                "extra_multiplies": tiling.extra_multiplies,
                "new_operators": tiling.new_operators,
            },
        }

    def as_text(self, capacity: int | None) -> list[str]:
        unplanned, planned = self.unplanned, self.planned
        lines = ["", f"whole arena, {_ESTIMATE}:"]
        lines.append(f"  {'kernels':<13}{'unplanned':>13}{'planned':>13}")
        lines += [
            f"  {name:<13}{unplanned.arenas[name]:>13,}{size:>13,}"
            for name, size in planned.arenas.items()
        ]
        lines.append(self._caveat() or f"Declare {planned.arena:,} bytes, aligned to 16.")
        if capacity is not None:
            lines.append(
                f"That leaves {capacity - planned.arena:,} of the capacity of {capacity:,}."
            )
        if not planned.has_offsets:
            lines.append(
                "The interpreter's own planner suits the strips, so no offsets are written."
                if self.tiling
                else "No plan found beats the interpreter's own, so no offsets are written."
            )
        if (planned.has_offsets or self.tiling) and not self.saves_model:
            lines.append("This holds only for the planned model; save it with -o planned.tflite.")
        return lines + self._strips()

    def shortfall(self, capacity: int) -> str:
        planned = self.planned
        if self.fits(capacity) is None:
            return (
                f"{self._caveat()} That leaves {capacity - planned.arena:,} of the capacity for"
                " them. Plan without --capacity, and measure the arena on the device"
            )
        kernels = max(planned.arenas, key=planned.arenas.__getitem__)
        head = planned.heads[kernels]
        text = (
            f"the whole arena takes {'at least ' * bool(planned.unknown)}{planned.arena:,} bytes"
            f" with the {kernels} kernels, more than the capacity of {capacity:,}:"
            f" {head:,} for tensors and scratch, and {planned.arena - head:,} for the interpreter"
        )
        fitting = [name for name, size in planned.arenas.items() if size <= capacity]
        return text + (f". It fits with --kernels {' or '.join(fitting)}" if fitting else "")

    def _caveat(self) -> str | None:
        if not self.planned.unknown:
            return None
        parts = ", ".join(label(name, 60) for name in self.planned.unknown[:5])
        return (
            f"The arena is unknown: it is at least {self.planned.arena:,} bytes, which leave out"
            f" what TFLite Micro has no kernel of its own for: {parts}."
        )

    def _strips(self) -> list[str]:
        if not (tiling := self.tiling):
            return []
        share = tiling.extra_multiplies / max(tiling.multiplies, 1)
        calls = [f"Add{name.title()}()" for name in tiling.new_operators]
        return [
            "",
            *(
                f"operators {stage.start} to {stage.stop - 1} run in {stage.strips} strips"
                for stage in tiling.stages
            ),
            f"extra multiplies: {tiling.extra_multiplies:,} ({share:.1%})",
            f"new operators for the resolver: {', '.join(tiling.new_operators) or 'none'}"
            + (f" ({', '.join(calls)})" if calls else ""),
        ]
