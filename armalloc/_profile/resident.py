"""The process's resident memory, as Linux counts it."""

import threading
from contextlib import suppress

from armalloc._threads import Thread

_SECONDS_BETWEEN_SAMPLES = 0.01


def resident_bytes() -> tuple[int, int]:
    """Now, and at the process's peak. `getrusage` would count the process before an exec too."""
    sizes = {}
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        sizes = {row[:5]: int(row.split()[1]) << 10 for row in status if row.startswith(b"Vm")}
    return sizes.get(b"VmRSS", 0), sizes.get(b"VmHWM", 0)


class SectionPeak:
    """The peak from now on. Linux keeps only the process's, so a thread samples any lower one."""

    def __init__(self) -> None:
        self._highest, self._earlier_peak = resident_bytes()
        self._stopped = threading.Event()
        self._thread = Thread(target=self._sample, name="armalloc.profile", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        while not self._stopped.wait(_SECONDS_BETWEEN_SAMPLES):
            self.read()

    def read(self) -> int:
        now, peak = resident_bytes()
        self._highest = max(self._highest, peak if peak > self._earlier_peak else now)
        return self._highest

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
