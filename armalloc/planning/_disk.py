"""Reading a file within a limit, and writing one whole or not at all."""

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from armalloc.errors import TraceError

FilePath = str | os.PathLike[str]

_MOST_LINKS = 40  # as many as Linux follows


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Turn each failure to read `path` into a `TraceError` that names it."""
    try:
        yield
    except TraceError as error:
        error.args = (f"{path}: {error}",)
        raise
    except OSError as error:
        raise TraceError(f"{path}: cannot be read: {error.strerror or error}") from None


def read_limited(path: str, limit: int, remedy: str) -> bytes:
    if "\0" in path:
        raise TraceError("a path cannot hold a null character")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        if size <= limit:
            data = file.read(size + 1 if size else limit + 1)
            if data.startswith(b"version https://git-lfs"):
                raise TraceError("it is a Git LFS pointer, not the file itself; run 'git lfs pull'")
            if len(data) <= limit:
                return data
    raise TraceError(f"the file is larger than the limit of {limit >> 20:,} MiB; {remedy}")


def descriptor_of(path: FilePath) -> int | None:
    """The open descriptor that `path` names, as /dev/stdout and /proc/self/fd/1 name 1."""
    name = os.path.abspath(os.fsdecode(path))
    for _ in range(_MOST_LINKS):
        folder, last = os.path.split(name)
        folder = os.path.realpath(folder)
        if last.isdecimal() and folder == os.path.realpath("/dev/fd"):
            return int(last)
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    return None


def is_stream(path: FilePath) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which no file may replace."""
    if descriptor_of(path) is not None:
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def require_writable(path: FilePath) -> None:
    """Raise the `OSError` that writing `path` is bound to meet, if any."""
    if is_stream(path):
        return
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.isdir(target) or os.fspath(path).endswith(os.sep):
        code = errno.EISDIR
    elif not os.path.isdir(folder):
        code = errno.ENOENT
    elif any(os.path.exists(each) and not os.access(each, os.W_OK) for each in (folder, target)):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), os.fspath(path))


def write_whole(path: FilePath, data: bytes) -> None:
    """Write `data` beside `path` and then rename it, so that a failure leaves the old file."""
    require_writable(path)
    if is_stream(path):
        _write_stream(path, data)
        return
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".armalloc-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _write_stream(path: FilePath, data: bytes) -> None:
    # Opened anew, a descriptor's file would have a position of its own, and what the program
    # printed next would land on top of `data`.
    descriptor = descriptor_of(path)
    if printed := {1: sys.stdout, 2: sys.stderr}.get(descriptor or 0):
        printed.flush()
    with open(path if descriptor is None else os.dup(descriptor), "ab") as stream:
        stream.write(data)
