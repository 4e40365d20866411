"""Reading a file within a limit, and writing one whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from armalloc.errors import TraceError

FilePath = str | os.PathLike[str]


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
            if len(data) <= limit:
                return data
    raise TraceError(f"the file is larger than the limit of {limit >> 20:,} MiB; {remedy}")


def is_stream(path: FilePath) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which no file may replace."""
    if os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/")):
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
        with open(path, "ab") as stream:
            stream.write(data)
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
