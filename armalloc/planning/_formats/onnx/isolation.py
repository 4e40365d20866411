"""Running native code that a bad model can crash, hang or bloat, at no risk to the caller."""

import faulthandler
import gc
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from armalloc.errors import TraceError

T = TypeVar("T")

REMEDY = "check the model with onnx.checker, or export it again"


def allow_seconds(seconds: float) -> None:
    """Within isolated work, start its time limit afresh."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def isolated(work: Callable[[], T], seconds: float, memory: int) -> T:
    """Return `work()` from a forked child, or raise `TraceError` whichever way it fails.

    A fork, unlike a new interpreter, does not pay for importing onnx at each read. The child
    calls no driver, and its timer ends it even if it inherited a held lock or lost its parent.
    """
    parent, child, status = os.getpid(), 0, 0
    from_child, to_parent = os.pipe()
    with open(from_child, "rb") as reader, open(to_parent, "wb") as writer:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This process .* is multi-threaded")
                child = os.fork()
            if not child:
                _serve(work, seconds, memory, writer.fileno())
            writer.close()
            reply = reader.read()
        except BaseException:
            if os.getpid() != parent:  # interrupted before `_serve` took over
                os._exit(1)
            if child:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            raise
        finally:
            if child:
                with suppress(ChildProcessError):  # the program reaps its children itself
                    status = os.waitpid(child, 0)[1]
    if os.waitstatus_to_exitcode(status) == -signal.SIGALRM:
        raise TraceError(f"reading the model ran past its time limit; {REMEDY}")
    try:
        outcome: T | TraceError = pickle.loads(reply)
    except (EOFError, pickle.UnpicklingError):
        raise TraceError(f"ONNX's shape inference crashed on the model; {REMEDY}") from None
    if isinstance(outcome, TraceError):
        raise outcome
    return outcome


def _serve(work: Callable[[], object], seconds: float, memory: int, pipe: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may hold device memory, which is not the child's to free
        with open(os.dup(pipe), "wb") as reply:
            try:
                _confine(seconds, memory)
                outcome = work()
            except TraceError as error:
                outcome = error
            except MemoryError:
                outcome = TraceError(f"reading the model ran past its memory limit; {REMEDY}")
            except Exception as error:
                outcome = TraceError(f"the model is malformed ({summary(error)}); {REMEDY}")
            pickle.dump(outcome, reply)
    finally:
        os._exit(0)


def summary(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _confine(seconds: float, memory: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which kills, even inside native code
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    allow_seconds(seconds)
    faulthandler.disable()
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError), open("/proc/self/statm") as statm:
        limit = int(statm.read().split()[0]) * resource.getpagesize() + memory
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
