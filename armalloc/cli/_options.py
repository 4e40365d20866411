"""The values that options take."""

import math
import os
import re
from argparse import ArgumentTypeError
from contextlib import suppress

from armalloc._checks import checked_bytes
from armalloc.errors import TraceError


def byte_count(text: str) -> int:
    try:
        return checked_bytes(text, "a size")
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
    from armalloc.planning._formats.suffixes import format_of

    taken = list(inputs.items())
    for option, path in outputs:
        if path is None or is_stream(path):
            continue
        if path in ("", "-"):
            raise TraceError(f"{option} needs a file's name; for standard output, give /dev/stdout")
        for owner, other in taken:
            if _same_file(path, other):
                raise TraceError(f"{option} {path} would overwrite {owner}; choose another name")
        require_writable(path)
        if format_of(path).name == "CSV" or option == "--json":
            _refuse_to_replace_data(option, path)
        taken.append((f"the file of {option}", path))
    if (picture := dict(outputs).get("--plot")) is not None:
        picture_format(picture)


def _refuse_to_replace_data(option: str, path: str) -> None:
    """JSON and CSV may take any name, so a slip can name a script, or a model's weights."""
    if path.lower().endswith((".json", ".csv")):
        return
    start = b""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(4096)
    if start.startswith(b"#!") or b"\0" in start:
        what = "a script" if start.startswith(b"#!") else "a binary file"
        raise TraceError(f"{option} {path} would write text over {what}; choose another name")


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
