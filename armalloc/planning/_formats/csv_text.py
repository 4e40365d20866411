"""Opening a CSV file, once a quick look through it has shown that it is text within the limits."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from armalloc.errors import TraceError
from armalloc.planning._trace import MAX_BUFFERS

MAX_FILE_BYTES = 1 << 30
MAX_LINE_LENGTH = 100_000
SPOOL_BYTES = 16 << 20  # of a pipe stay in memory; more go to a temporary file


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """The file's lines. One that is past a limit is refused unparsed, in constant memory."""
    if "\0" in path:
        raise TraceError("a path cannot hold a null character")
    with ExitStack() as files:
        # A byte that is no UTF-8 becomes a lone surrogate, so that its line can be named.
        text: IO[str] = files.enter_context(
            open(path, encoding="utf-8-sig", errors="surrogateescape", newline="")
        )
        _check_size(os.fstat(text.fileno()).st_size)  # 0 for a pipe
        blocks = _checked_blocks(text)
        if text.seekable():
            for _ in blocks:
                pass
        else:
            text = files.enter_context(
                SpooledTemporaryFile(SPOOL_BYTES, "w+", encoding="utf-8", newline="")
            )
            for block in blocks:
                text.write(block)
        text.seek(0)
        yield text


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise TraceError(
            f"the file is larger than the limit of {MAX_FILE_BYTES >> 20:,} MiB;"
            " split the trace, or make a Trace from arrays"
        )


def _checked_blocks(text: IO[str]) -> Iterator[str]:
    """No block is longer than a line may be, so a line that is too long spans blocks."""
    size = feeds = returns = unfinished = 0

    def line_at(block: str, position: int) -> int:
        before = block[:position]
        return 1 + max(feeds + before.count("\n"), returns + before.count("\r"))

    while block := text.read(MAX_LINE_LENGTH):
        try:
            size += len(block.encode())
        except UnicodeEncodeError as error:
            raise TraceError(
                f"line {line_at(block, error.start)} is not UTF-8 text; save the file as"
                " 'CSV UTF-8' (or, if it is a model, end its name in .onnx or .tflite)"
            ) from None
        _check_size(size)
        if "\0" in block:
            raise TraceError(
                "it holds null characters, as UTF-16 does; save the file as 'CSV UTF-8'"
            )
        ends = [at for at in (block.find("\n"), block.find("\r")) if at >= 0]
        unfinished += min(ends, default=len(block))
        if unfinished > MAX_LINE_LENGTH:
            raise TraceError(
                f"line {line_at(block, 0)} is longer than the limit of {MAX_LINE_LENGTH:,}"
                " characters; give each buffer a line of its own"
            )
        if ends:
            unfinished = len(block) - 1 - max(block.rfind("\n"), block.rfind("\r"))
        feeds, returns = feeds + block.count("\n"), returns + block.count("\r")
        if max(feeds, returns) > MAX_BUFFERS + 1:
            raise TraceError(f"it has more rows than the limit of {MAX_BUFFERS:,}; split the trace")
        yield block
