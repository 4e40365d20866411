"""Builds every Cython module of the package. All other metadata is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# ARMALLOC_COVERAGE=1 builds with line tracing, for `make coverage`. Code that runs without the GIL
# is left out and counts as missed: tracing it would take the GIL under a spinlock.
TRACING = os.environ.get("ARMALLOC_COVERAGE") == "1"
MACROS = [
    ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
    ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
]
if TRACING:
    MACROS += [("CYTHON_TRACE", "1"), ("CYTHON_USE_SYS_MONITORING", "0")]

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include()],
        define_macros=MACROS,
    )
    for source in sorted(Path("armalloc").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir=None if TRACING else "build/cython",  # coverage looks beside the source
        compiler_directives={
            "language_level": 3,
            "freethreading_compatible": True,
            "auto_pickle": False,
            "linetrace": TRACING,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
