"""The ``armalloc`` command.

Each command is a module with ``add_arguments(parser)`` and ``run(args) -> int``. The first line
of its docstring is its help. It imports what is slow to load inside ``run``.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from armalloc import __version__
from armalloc.cli._console import BAD_INPUT, BROKEN_PIPE, INTERRUPTED, complain
from armalloc.errors import ArmallocError

__all__ = ["main"]

_COMMANDS = ("plan", "validate", "run", "devices", "demo")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(argv)
        print(end="", flush=True)
        return code
    except KeyboardInterrupt:
        complain("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return BROKEN_PIPE
    except OSError as error:
        _drop_unwritten_output()
        complain(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except (ArmallocError, ImportError, MemoryError) as error:
        complain(f"error: {str(error) or 'out of memory'}")
    return BAD_INPUT


def _run(argv: Sequence[str] | None) -> int:
    try:
        words = sys.argv[1:] if argv is None else argv
        # Only the command that is named is loaded, so that `run` starts quickly.
        parser = _parser([name for name in _COMMANDS if name in words[:1]])
        args = parser.parse_args(_split_program(parser, words) if "run" in words[:1] else words)
    except SystemExit as stop:
        return int(stop.code or 0)
    args.owns_process = argv is None
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        return int(args.run(args))


def _split_program(parser: argparse.ArgumentParser, words: Sequence[str]) -> Sequence[str]:
    """Make two words of -mMODULE or -cCODE, as Python does, unless the program is to get it."""
    for index, word in enumerate(words):
        if word.startswith(("-m", "-c")):
            if word[2:] and not parser.parse_args(words[:index]).program:
                return [*words[:index], word[:2], word[2:], *words[index + 1 :]]
            break
    return words


def _drop_unwritten_output() -> None:
    """Keep Python from trying, as it exits, to flush output that cannot be written."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        complain(f"error: {message}")
        self.exit(BAD_INPUT)


def _parser(names: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(prog="armalloc", description="Plan memory for buffers of known lifetimes.")
    parser.add_argument("--version", action="version", version=f"armalloc {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names or _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
