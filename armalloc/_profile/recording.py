"""Records the host's and the devices' memory together, beside the process's resident memory."""

import os
import resource
import sys
import time
from contextlib import suppress

from armalloc._profile.figures import Figures, memory_figures
from armalloc._profile.resident import resident_bytes
from armalloc._recorder.lines import start_afresh
from armalloc._recorder.numpy_observer import update_allocators
from armalloc._recorder.recorder import Recorder

# A report warns if it saw under half, unless the process grew by less than this beside what it saw.
_NEGLIGIBLE_BYTES = 32 << 20
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def classify_files(own: tuple[str, ...], search_path: list[str]) -> None:
    """Files that start with one of `own` are the user's, even if they are installed."""
    libraries = [_PACKAGE]
    for folder in search_path:
        with suppress(OSError, TypeError):
            if any(name.endswith(".dist-info") for name in os.listdir(folder)):
                libraries.append(folder)
    start_afresh(own, tuple(os.path.join(folder, "") for folder in libraries))


class Recording:
    """From now until `stop`. `most_others` is as for the host's `Recorder`."""

    def __init__(self, home: str, most_others: int = 0) -> None:
        self.home, self._started = home, time.time()
        self.resident_at_start = resident_bytes()[0]
        self._ended_children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.host, self.device = Recorder(most_others=most_others), Recorder(on_device=True)
        update_allocators()

    def stop(self) -> None:
        self.host.stop()
        self.device.stop()
        update_allocators()

    def figures(self, peak_resident: int, resident_before: int = 0) -> Figures:
        """The share that it saw is of the resident bytes beyond `resident_before`."""
        host, device = (
            memory_figures(each, self.home, self._started) for each in (self.host, self.device)
        )
        seen = host["peak_bytes"] + device["peak_bytes"] * _devices_use_host_memory()
        share = min(1.0, (seen or 1) / max(peak_resident - resident_before, 1))
        unseen = peak_resident - self.resident_at_start - seen
        return {
            "pid": os.getpid(),
            "peak_resident_bytes": peak_resident,
            "resident_bytes_before": resident_before,
            "share_seen": round(share, 4),
            "missed_most": share < 0.5 and unseen > _NEGLIGIBLE_BYTES,
            "had_children": self._had_children(),
            "host": host,
            "device": device if device["allocations"] else None,
        }

    def _had_children(self) -> bool:
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which reaps none
            return True
        return resource.getrusage(resource.RUSAGE_CHILDREN) != self._ended_children


def _devices_use_host_memory() -> bool:
    observer = sys.modules.get("armalloc.opencl._driver.observer")
    return observer is not None and bool(observer.saw_only_host_memory())
