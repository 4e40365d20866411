"""The values that options take."""

import math
import os
import re
from argparse import ArgumentTypeError

from armalloc._checks import bytes_in
from armalloc.errors import TraceError


def byte_count(text: str) -> int:
    try:
        return bytes_in(text)
    except TraceError as error:
        raise ArgumentTypeError(str(error)) from None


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
