"""The checks of a load's first runs. Each layer is called only once, so side effects are safe.

Outputs are filled with a marker before the call, and searched for it afterwards. Floats and bools
have values that no layer makes, so one match is proof. Any integer may be a result, so those get
noise, and only more matches than chance can explain count.
"""

import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.runtime._backends.base import Bytes
from armalloc.runtime._checks.call import CHUNK_BYTES, CheckedCall
from armalloc.runtime._results import Mistake

_BITS_OF_PROOF = 32  # a sound layer is blamed about once in 2**32 checks


def check_once(call: CheckedCall) -> None:
    if call.backend.protected:  # the host may not look at its memory
        return call.call()
    call.wait()
    # NumPy guards the host's inputs, which are read-only.
    guarded = [at for at in call.inputs if call.op.on_device and at not in call.dead]
    require_inputs_unchanged = call.guard_inputs(guarded)
    input_slots = {call.views[at].slot for at in call.inputs}
    key = np.frombuffer(os.urandom(8), np.uint8)
    # An output that is in place holds its input, and so nothing of an earlier run.
    markers = {
        at: _Marker(call, at, key) for at in call.written if call.views[at].slot not in input_slots
    }
    in_place = {at: call.checksum(at) for at in call.outputs if at not in markers}
    for marker in markers.values():
        marker.fill()

    def is_unwritten() -> bool:
        call.wait()
        return any(call.views[at].info.nbytes for at in call.outputs) and all(
            markers[at].is_intact() if at in markers else call.checksum(at) == in_place[at]
            for at in call.outputs
        )

    call.call(is_unwritten)
    call.wait()
    require_inputs_unchanged()
    for at in call.outputs:
        if at in markers and at not in call.dead:
            markers[at].require_overwritten()


class _Marker:
    """What one output or scratch holds before the call."""

    def __init__(self, call: CheckedCall, at: int, key: Bytes) -> None:
        self._call, self._at, self._info = call, at, call.views[at].info
        self._element = _impossible_element(self._info.dtype, key)
        self._seed = int(key.view(np.uint64)[0]) + at

    def fill(self) -> None:
        for start, expected in self._chunks():
            self._call.write(self._at, expected, start)

    def is_intact(self) -> bool:
        return all(np.array_equal(found, expected) for _, found, expected in self._comparisons())

    def require_overwritten(self) -> None:
        shape, dtype = self._info.shape or (1,), self._info.dtype
        size, count, near_count, first = math.prod(shape), 0, 0, 0
        on_faces = np.zeros((len(shape), 2), np.int64)  # matches at the two ends of each axis
        for start, found, expected in self._comparisons():
            matches = np.flatnonzero(_as_words(found, dtype) == _as_words(expected, dtype))
            if matches.size:
                matches += start // dtype.itemsize
                first, count = first if count else int(matches[0]), count + matches.size
                for axis, index in enumerate(np.unravel_index(matches, shape)):
                    on_faces[axis] += (index == 0).sum(), (index == shape[axis] - 1).sum()
            if dtype.kind in "iu" and dtype.itemsize >= 4:  # `out += x` keeps the top bits
                shift = 8 * dtype.itemsize - 16
                near_count += int(np.count_nonzero((found ^ expected).view(dtype) >> shift == 0))
        bits = 8 * dtype.itemsize
        if count and (
            self._element is not None
            or _is_beyond_chance(count, size, bits)
            or any(
                n == size // length and n * bits >= _BITS_OF_PROOF
                for length, ends in zip(shape, on_faces.tolist(), strict=True)
                for n in ends
            )
        ):
            exact = self._element is not None or bits >= 32 or count == size
            where = tuple(map(int, np.unravel_index(first, shape)))
            raise Mistake(
                f"left {'' if exact else 'up to '}{count:,} of the {size:,} elements of its output "
                f"{self._call.name(self._at)!r} unwritten, the first at {where}, or made them from "
                "an output or scratch that it had not written; it must write them all, "
                "as with out[...] = result"
            )
        if _is_beyond_chance(near_count, size, 16):
            raise Mistake(
                f"gave results that depend on what its output {self._call.name(self._at)!r} held "
                "before the call, which is arbitrary; fill it first, as with fill(0)"
            )

    def _comparisons(self) -> Iterator[tuple[int, Bytes, Bytes]]:
        for start, expected in self._chunks():
            yield start, self._call.read(self._at, start, expected.size), expected

    def _chunks(self) -> Iterator[tuple[int, Bytes]]:
        """The offset and the bytes of each part, which holds whole elements."""
        nbytes, itemsize = self._info.nbytes, self._info.dtype.itemsize
        step = max(min(CHUNK_BYTES, nbytes) // itemsize, 1) * itemsize
        if self._element is not None:
            pattern = np.tile(self._element, step // itemsize)
        else:
            noise = np.resize(_noise()[: step // 8 + 1], step // 8 + 1)
        for start in range(0, nbytes, step):
            if self._element is None:
                # Each part has a key of its own, so that no data can keep in step with the noise.
                pattern = (noise ^ np.uint64(_mixed(self._seed + (start << 16)))).view(np.uint8)
            yield start, pattern[: min(step, nbytes - start)]


@functools.cache
def _noise() -> NDArray[np.uint64]:
    return np.frombuffer(os.urandom(CHUNK_BYTES + 8), np.uint64)


def _mixed(number: int) -> int:
    for _ in range(2):
        number = (number ^ number >> 31) * 0x9E3779B97F4A7C15 % (1 << 64)
    return number ^ number >> 31


def _impossible_element(dtype: np.dtype[Any], key: Bytes) -> Bytes | None:
    """A bool that is neither 0 nor 1, or a NaN that no arithmetic makes and `out += x` keeps."""
    if dtype.kind == "b":
        return np.array([key[0] | 0x80], np.uint8)
    width = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    if dtype.kind not in "fc" or width > 8:
        return None
    nan = np.full(width, 0xFF, np.uint8)
    nan[1 : width // 2] = key[1 : width // 2]
    nan[0] = key[0] & 0xFC | 1  # neither all zeros nor all ones, as the usual NaNs have
    little_endian = np.tile(nan, dtype.itemsize // width).view(dtype.newbyteorder("<"))
    marker: Bytes = little_endian.astype(dtype).view(np.uint8)
    return marker


def _as_words(data: Bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    return data.view(f"{'u' if dtype.itemsize in (1, 2, 4, 8) else 'V'}{dtype.itemsize}")


def _is_beyond_chance(count: int, size: int, bits: int) -> bool:
    """Whether `count` matches of `bits` random bits each are too many, by Chernoff's bound."""
    mean = size * 2.0 ** -min(bits, 128)
    surprise = count * math.log(count / mean) - count + mean if count > mean else 0
    return surprise > _BITS_OF_PROOF * math.log(2)
