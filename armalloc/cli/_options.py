"""The values that options take."""

import math
import os
import re
from argparse import ArgumentTypeError
from fractions import Fraction

from armalloc.errors import TraceError

_SCALES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("b", 1000))
}


def byte_count(text: str) -> int:
    """Such as 1048576, 1MiB or 1.5GB, rounded down to whole bytes."""
    match = re.fullmatch(r"([0-9]{1,19}(\.[0-9]{1,19})?) *([a-z]*)", text.strip().lower())
    scale = _SCALES.get(match[3]) if match else None
    if not match or not scale or (match[2] and scale == 1):
        raise ArgumentTypeError(
            f"{text!r} is not a size; give whole bytes, or a number and a unit: KiB, MiB, GiB or"
            " TiB for powers of 1024, kB, MB, GB or TB for powers of 1000"
        )
    return int(Fraction(match[1]) * scale)


def seconds(text: str) -> float:
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds, such as 10 or 0.5")
    return value


def dimension(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"\s*(.*\S)\s*=\s*([0-9]{1,19})\s*", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a name and a whole number, such as batch=1")
    return match[1], int(match[2])


def check_outputs(outputs: list[tuple[str, str | None]], inputs: dict[str, str]) -> None:
    """Refuse the paths, given by option, that cannot be written or would destroy another file."""
    if all(path is None for _, path in outputs):
        return  # before loading NumPy, which `run` would only throw away
    from armalloc.planning._disk import is_stream, require_writable
    from armalloc.planning._display.plot import picture_format

    taken = list(inputs.items())
    for option, path in outputs:
        if path is None or is_stream(path):
            continue
        for owner, other in taken:
            if _same_file(path, other):
                raise TraceError(f"{option} {path} would overwrite {owner}; choose another name")
        require_writable(path)
        taken.append((f"the file of {option}", path))
    if (picture := dict(outputs).get("--plot")) is not None:
        picture_format(picture)


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
