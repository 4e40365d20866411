"""The slow checks of `load(debug=True)`, which may call a layer many times."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.runtime._backends.base import Bytes
from armalloc.runtime._checks.call import CheckedCall
from armalloc.runtime._results import Mistake

# A byte that a layer wrote equals one marker by chance, but hardly this many different ones.
_MOST_TRIES = 6
# A layer that tosses a coin follows this many by chance once in two billion runs.
_CALLS_TO_BE_SURE = 32


def check_thoroughly(call: CheckedCall) -> None:
    """Raise for each mistake that memory can show."""
    infos, outputs = [view.info for view in call.views], call.outputs
    call.wait()
    require_inputs_unchanged = call.guard_inputs(call.inputs)

    def results_after(markers: dict[int, Bytes]) -> list[NDArray[Any]]:
        """The outputs of a call whose outputs and scratch start as `markers`, or as zeros."""
        for at in call.written:
            element = markers.get(at, np.zeros(infos[at].dtype.itemsize, np.uint8))
            call.write(at, np.tile(element, infos[at].nbytes // element.size))
        call.call()
        call.wait()
        require_inputs_unchanged()
        return [call.copy_of(at).view(infos[at].dtype) for at in outputs]

    unwritten: dict[int, Any] = dict.fromkeys(outputs, True)  # masks of elements
    for attempt in range(_MOST_TRIES):
        # Scratch has another marker, or an output copied from it would seem unwritten.
        markers = {
            at: _marker(infos[at].dtype.itemsize, attempt if at in outputs else _MOST_TRIES)
            for at in call.written
        }
        results = results_after(markers)
        for at, result in zip(outputs, results, strict=True):
            unwritten[at] &= (_element_bytes(result) == markers[at]).all(axis=1)
        if not any(mask.any() for mask in unwritten.values()):
            break
    else:
        at, mask = next((at, mask) for at, mask in unwritten.items() if mask.any())
        index = tuple(map(int, np.unravel_index(mask.argmax(), infos[at].shape or 1)))
        raise Mistake(
            f"left {mask.sum():,} of the {mask.size:,} elements of its output "
            f"{call.name(at)!r} unwritten, the first at {index}; it must write them all, "
            "as with out[...] = result"
        )
    # Only on suspicion, since each further call repeats the layer's side effects.
    if results and (call.op.layer.scratch or any(map(_may_come_from_marker, results))):
        culprit = _read_before_written(results_after, markers, results)
        if culprit is not None:
            raise Mistake(
                f"gave results that depend on what its "
                f"{'output' if culprit in outputs else 'scratch'} {call.name(culprit)!r} "
                "held before the call, which is arbitrary; fill it first, as with fill(0)"
            )


def _marker(itemsize: int, attempt: int) -> Bytes:
    """An unlikely element. As a float it is a NaN, which survives a layer's `out += x`."""
    marker = np.full(itemsize, 0xFF, np.uint8)
    marker[-1] = 0x7F
    marker[0] = 0xA5 + attempt
    return marker


def _element_bytes(array: NDArray[Any]) -> Bytes:
    return array.view(np.uint8).reshape(-1, array.itemsize)


def _may_come_from_marker(result: NDArray[Any]) -> bool:
    """Whether an element is a NaN, or an integer near the marker. One byte is too few to tell."""
    if result.dtype.kind in "fc":
        return bool(np.isnan(result).any())
    return result.itemsize == 1 or bool(np.isin(_element_bytes(result)[:, -1], (0x7F, 0x80)).any())


def _read_before_written(
    results_after: Callable[[dict[int, Bytes]], list[NDArray[Any]]],
    markers: dict[int, Bytes],
    marked: list[NDArray[Any]],
) -> int | None:
    """The argument whose earlier contents decide the results, which were `marked` after `markers`.

    Random results, and those of a layer that counts its calls, differ too. So the results must
    follow the contents through many calls, in an order that has no period.
    """

    def same(first: list[NDArray[Any]], second: list[NDArray[Any]]) -> bool:
        return all(map(_same_values, first, second))

    zeroed = results_after({})
    if same(zeroed, marked):
        return None
    for call in range(2, _CALLS_TO_BE_SURE):
        given, expected = ({}, zeroed) if call.bit_count() % 2 else (markers, marked)
        if not same(results_after(given), expected):
            return None
    alone = (at for at in markers if not same(results_after({at: markers[at]}), zeroed))
    return next(alone, max(markers))


def _same_values(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Padding, as in a structure, a long double or pyopencl's float3, need not be written."""
    if first.dtype.names:
        fields = (name for name in first.dtype.names if not name.startswith("padding"))
        return all(_same_values(first[name], second[name]) for name in fields)
    if first.dtype.kind in "fc":
        return np.array_equal(first, second, equal_nan=True)
    return first.tobytes() == second.tobytes()
