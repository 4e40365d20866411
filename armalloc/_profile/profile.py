"""``armalloc.profile()``."""

import os
import sys

from armalloc._profile.figures import Figures
from armalloc._profile.imports import Watch
from armalloc._profile.recording import Recording, classify_files
from armalloc._profile.resident import SectionPeak
from armalloc._profile.text import describe
from armalloc.errors import StateError


class Report:
    """What a section allocated, as `armalloc.profile` returns it.

    Print it, during the section or after it, to see the lines whose arrays were live at the peak.
    Arrays from before the section do not count.
    """

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._figures: Figures | None = None

    def __enter__(self) -> "Report":
        if self._recording is not None or self._figures is not None:
            raise StateError("a report covers one section; call armalloc.profile() again")
        self._watch = Watch({"pyopencl"}, lambda _: _observe_devices(existing=False))
        if "pyopencl" in sys.modules:
            self._watch.close()
            _observe_devices(existing=True)
        classify_files((), sys.path[1:])
        self._resident = SectionPeak()
        self._recording = Recording(_working_folder())
        return self

    def __exit__(self, *_: object) -> None:
        if self._recording is not None:
            self._recording.stop()
            self._resident.stop()
            self._watch.close()
            self._figures, self._recording = self.as_dict(), None
            del self._resident, self._watch  # so that a worker can send its report back

    def as_dict(self) -> Figures:
        """All the figures, as ``armalloc run --json`` saves them.

        "host" and "device" each have "peak_bytes", "live_bytes", "allocations" and "lines";
        "device" is None if nothing was allocated there. "share_seen" is the part of the growth in
        resident memory that they explain, from 0 to 1.
        """
        if (recording := self._recording) is not None:
            return recording.figures(self._resident.read(), recording.resident_at_start)
        if self._figures is None:
            raise StateError("this section has not run; write: with armalloc.profile() as report")
        return self._figures

    @property
    def peak_bytes(self) -> int:
        """The most that the section's NumPy arrays took at once."""
        return int(self.as_dict()["host"]["peak_bytes"])

    @property
    def device_peak_bytes(self) -> int:
        """The most that its OpenCL buffers and images took at once."""
        device = self.as_dict()["device"]
        return int(device["peak_bytes"]) if device else 0

    def __repr__(self) -> str:
        if self._recording is None and self._figures is None:
            return "<armalloc.profile(), not yet entered>"
        return describe(self.as_dict())


def profile() -> Report:
    """Report which lines make the peak of a section's memory, on the host and on OpenCL devices.

        with armalloc.profile() as report:
            ...
        print(report)  # or report.peak_bytes, report.device_peak_bytes, report.as_dict()

    It counts what any thread allocates during the section, and changes no allocator.
    """
    return Report()


def _working_folder() -> str:
    try:
        return os.path.join(os.getcwd(), "")
    except OSError:  # it was deleted, so files keep their whole paths
        return ""


def _observe_devices(existing: bool) -> None:
    from armalloc.opencl._driver.observer import observe

    observe(existing)
