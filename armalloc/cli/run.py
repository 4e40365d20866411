"""Run a Python program with its NumPy arrays in a pool, and report which lines make the peak."""

import argparse
import os
import subprocess
import sys

from armalloc.cli import _options
from armalloc.cli._pooled import sitecustomize
from armalloc.errors import TraceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("--limit", type=_options.byte_count, metavar="SIZE", help="hold at most this, such as 2GiB")
    add("--quiet", action="store_true", help="write no report")
    add("--trace", metavar="CSV", help="save the arrays' lifetimes")
    add("--plot", metavar="PICTURE", help="draw them, as .png, .svg or .pdf")
    add("-m", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


def run(args: argparse.Namespace) -> int:
    """Hand over to a new interpreter, so that the program runs just as it does without armalloc."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise TraceError("there is nothing to run; name a script, or a module after -m")
    options = _pool_options(args, program[0]) | _program_options(program[0], args.m)
    search_path = [sitecustomize.FOLDER]
    if os.pathsep in sitecustomize.FOLDER:
        raise TraceError(
            f"PYTHONPATH cannot name {sitecustomize.FOLDER}; install armalloc elsewhere"
        )
    if (own := os.environ.get("PYTHONPATH")) is not None:
        options["pythonpath"] = own
        search_path += [own] if own else []
    environment = os.environ | {sitecustomize.PREFIX + name: text for name, text in options.items()}
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    command = [sys.executable, *_interpreter_flags(), "-m" if args.m else "--", *program]
    if args.owns_process:
        os.execve(sys.executable, command, environment)
    status = subprocess.call(command, env=environment)
    return status if status >= 0 else 128 - status


def _program_options(name: str, is_module: bool) -> dict[str, str]:
    if is_module:
        return {"module": name, "home": os.path.join(os.getcwd(), "")}
    if name != "-":
        os.stat(name)  # for its error
    home = os.path.realpath(name)
    home = home if os.path.isdir(home) else os.path.dirname(home)
    return {"script": os.path.join(os.getcwd(), name), "home": os.path.join(home, "")}


def _pool_options(args: argparse.Namespace, script: str) -> dict[str, str]:
    if args.trace is not None and args.trace.lower().endswith((".py", ".pyw")):
        raise TraceError(f"--trace {args.trace} would write CSV over a script; name a .csv file")
    outputs = {"--trace": args.trace, "--plot": args.plot}
    _options.check_outputs([*outputs.items()], {} if args.m else {"the script": script})
    # The program may change its working folder.
    paths = {name[2:]: os.path.abspath(path) for name, path in outputs.items() if path is not None}
    limit = {} if args.limit is None else {"limit": str(args.limit)}
    return paths | limit | ({"quiet": "yes"} if args.quiet else {})


def _interpreter_flags() -> list[str]:
    """Those of `python FLAGS -m armalloc`, but for the ones that turn PYTHONPATH or `site` off."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [flag for flag in flags if flag not in ("-I", "-E", "-S")]
