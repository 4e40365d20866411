"""Run a Python program with its arrays in pools, and report which lines make the peak."""

import argparse
import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from armalloc.cli import _options
from armalloc.cli._pooled import sitecustomize
from armalloc.errors import TraceError

# The variables in which Open MPI, MPICH and its kin, and Slurm give a rank and the number of ranks.
_RANKS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]"
    add = parser.add_argument
    add("--children", action="store_true", help="also pool and report the Pythons that it starts")
    add("--limit", type=_options.byte_count, metavar="SIZE", help="hold at most this, such as 2GiB")
    add("--quiet", action="store_true", help="write no report")
    add("--json", metavar="FILE", help="save the report")
    add("--trace", metavar="CSV", help="save the arrays' lifetimes")
    add("--plot", metavar="PICTURE", help="draw them, as .png, .svg or .pdf")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("-m", action="store_true", help="run a module, as python -m does")
    kinds.add_argument("-c", action="store_true", help="run code, as python -c does")
    add(
        "program", nargs=argparse.REMAINDER, help="a file or an installed script, and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    """Hand over to a new interpreter, so that the program runs just as it does without armalloc."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise TraceError(
            "there is nothing to run; name a script, a module after -m or code after -c"
        )
    if os.pathsep in sitecustomize.FOLDER:
        raise TraceError(
            f"PYTHONPATH cannot name {sitecustomize.FOLDER}; install armalloc elsewhere"
        )
    options = {"interpreter": sitecustomize.INTERPRETER, "home": os.path.join(os.getcwd(), "")}
    _check_suffixes(args)
    if args.m:
        options["module"] = program[0]
    elif not args.c:
        if installed := _installed_script(program[0]):
            program = [installed, *program[1:]]
        else:
            options["home"] = _folder_of(program[0])
        options["script"] = os.path.join(os.getcwd(), program[0])
    options |= _pool_options(args, _inputs(options.get("script"), program[1:]))
    if not args.children:
        return _hand_over(args, program, options)
    with _mailbox() as options["children"]:
        return _hand_over(args, program, options)


def _hand_over(args: argparse.Namespace, program: list[str], options: dict[str, str]) -> int:
    environment = sitecustomize.without_run(dict(os.environ))  # this may be a child of another run
    if (own := environment.get("PYTHONPATH")) is not None:
        options["pythonpath"] = own
    environment |= {sitecustomize.PREFIX + name: text for name, text in options.items()}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [sitecustomize.FOLDER, own]))
    kind = "-m" if args.m else "-c" if args.c else "--"
    command = [sys.executable, *_interpreter_flags(), kind, *program]
    if args.owns_process:
        os.execve(sys.executable, command, environment)
    status = subprocess.call(command, env=environment)
    return status if status >= 0 else 128 - status


def _check_suffixes(args: argparse.Namespace) -> None:
    for option, kind, path in ("--json", "JSON", args.json), ("--trace", "CSV", args.trace):
        if path is not None and path.lower().endswith((".py", ".pyw")):
            raise TraceError(
                f"{option} {path} would write {kind} over a script; name a .{kind.lower()} file"
            )
    if args.trace is not None:
        from armalloc.planning._formats.suffixes import format_of

        if (name := format_of(args.trace).name) != "CSV":
            raise TraceError(f"--trace {args.trace} would be CSV, not {name}; name a .csv file")


def _installed_script(name: str) -> str | None:
    """The path of a command such as pytest, unless `name` is a file or a runnable folder here."""
    if os.sep in name or os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is not None:
        with open(path, "rb") as file:
            if b"python" not in b"".join(file.read(1024).split(b"\n")[:2]):  # pip may use two lines
                raise TraceError(f"{path} is not a Python script; write: armalloc run script.py")
    return path


def _folder_of(script: str) -> str:
    if script != "-":
        os.stat(script)  # for its error
    path = os.path.realpath(script)
    return os.path.join(path if os.path.isdir(path) else os.path.dirname(path), "")


def _inputs(script: str | None, arguments: list[str]) -> dict[str, str]:
    """The paths that the program may read or write, by what to call them."""
    inputs = {} if script is None else {"the script": script}
    inputs["the program's standard input"] = "/dev/stdin"
    for word in arguments:
        for path in filter(None, (word, word.partition("=")[2])):
            inputs[f"{path}, which the program is given"] = path
    return inputs


def _pool_options(args: argparse.Namespace, inputs: dict[str, str]) -> dict[str, str]:
    options = {}
    outputs = {"--json": args.json, "--trace": args.trace, "--plot": args.plot}
    outputs = {option: path for option, path in outputs.items() if path is not None}
    if (rank := _rank()) is not None:
        options["rank"] = rank
        outputs = {option: _with_rank(path, rank) for option, path in outputs.items()}
    _options.check_outputs([*outputs.items()], inputs)
    # The program may change its working folder.
    options |= {option[2:]: os.path.abspath(path) for option, path in outputs.items()}
    if args.limit is not None:
        options["limit"] = str(args.limit)
    if args.quiet:
        options["quiet"] = "yes"
    if outputs or args.children or not args.quiet:
        options["records"] = "yes"
    return options


@contextmanager
def _mailbox() -> Iterator[str]:
    """The path and the name of the file for children's figures. It stays open across `execve`."""
    with tempfile.NamedTemporaryFile(prefix="armalloc-") as file:
        number = fcntl.fcntl(file, fcntl.F_DUPFD, 3)  # never that of a closed standard stream
    try:
        path = f"/proc/{os.readlink('/proc/self')}/fd/{number}"
        yield f"{path} {os.readlink(path)}"
    finally:
        os.close(number)


def _rank() -> str | None:
    for rank, size in _RANKS:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "1") != "1":
            return os.environ[rank]
    return None


def _with_rank(path: str, rank: str) -> str:
    from armalloc.planning._disk import is_stream

    stem, suffix = os.path.splitext(path)
    return path if is_stream(path) else f"{stem}.rank{rank}{suffix}"


def _interpreter_flags() -> list[str]:
    """Those of `python FLAGS -m armalloc`, but for the ones that turn PYTHONPATH or `site` off."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That leaves out -u, and most of -X.
    flags += ["-u"] * getattr(sys.__stderr__, "write_through", False)
    flags += [
        f"-X{key}" + f"={value}" * (value is not True) for key, value in sys._xoptions.items()
    ]
    return [flag for flag in flags if flag not in ("-I", "-E", "-S")]
