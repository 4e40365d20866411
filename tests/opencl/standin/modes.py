"""Builds the stand-in driver, and names the drivers that it can play."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
PLATFORM = "Portable Computing Language"

_COPYING_GPU = {"gpu": 1, "copies_host_pointers": 1}
_ARM = _COPYING_GPU | {"arm_host": 1, "arm_dma_buf": 1, "arm_protected": 1}
_CARD = _COPYING_GPU | {"discrete": 1}
_NON_COHERENT = _COPYING_GPU | {"non_coherent": 1, "no_svm": 1}
# The settings are explained in layer/standin.h.
MODES = {
    "strict": {},
    "arm_1_0": _ARM,
    "arm_1_1": _ARM | {"arm_minor_version": 1},
    "khr": {"gpu": 1, "khr_dma_buf": 1},
    "card": _CARD,
    "nvidia": _CARD | {"nv_create_buffer": 1},
    # Unified memory that is shared only through map and unmap.
    "mali": _ARM | {"arm_minor_version": 1, "non_coherent": 1},
    "adreno": _NON_COHERENT,
    "cached_pointers": {"gpu": 1, "non_coherent": 1},
    "discarding": _NON_COHERENT | {"maps_always_discard": 1},
    "moving": _NON_COHERENT | {"mappings_move": 1},
    "vanishing": _NON_COHERENT | {"mappings_vanish": 1},
    # Unified memory that is never shared.
    "panfrost": _COPYING_GPU | {"copies_own_memory": 1, "no_svm": 1},
    "intel_gpu": {"gpu": 1, "picky_host_pointers": 1},
    "intel_arc": _CARD | {"intel_force_host": 1, "picky_host_pointers": 1},
}


def build(folder):
    library = Path(folder) / "standin.so"
    sources = sorted(Path(__file__).with_name("layer").glob("*.c"))
    flags = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall"]
    subprocess.run(["cc", *flags, *sources, "-o", library], check=True)
    return library


def environment(library, log, mode="strict"):
    """For a process that is to run on PoCL under the layer, which lists broken rules in `log`."""
    Path(log).touch()
    return os.environ | {
        "OPENCL_LAYERS": str(library),
        "PYOPENCL_CTX": PLATFORM,
        "STANDIN": " ".join(f"{name}={value}" for name, value in MODES[mode].items()),
        "STANDIN_LOG": str(log),
    }
