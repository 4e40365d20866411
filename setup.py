"""Builds every Cython module of the package. All other metadata is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# ARMALLOC_COVERAGE=1 builds with line tracing, for `make coverage`. Code that runs without the GIL
# is left out and counts as missed: tracing it would take the GIL under a spinlock.
TRACING = os.environ.get("ARMALLOC_COVERAGE") == "1"
MACROS = [
    ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
    ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
]
if TRACING:
    MACROS += [("CYTHON_TRACE", "1"), ("CYTHON_USE_SYS_MONITORING", "0")]

# Debug information is most of a module's size and much of its compile time, and -O3 costs a
# quarter more time for no speed. CFLAGS can ask for either.
FLAGS = [] if "CFLAGS" in os.environ else ["-g0", "-O2"]
# Cython's support code is compiled once, into this module, and not into each of ours.
SHARED = "armalloc._native.cython_shared"
# Plain C that is linked into a module.
C_FOLDERS = {"armalloc.opencl._driver.tracking": "armalloc/opencl/_driver/intercept"}


def extension(name: str, source: str) -> Extension:
    folder = C_FOLDERS.get(name)
    files = sorted(map(str, Path(folder).iterdir())) if folder else []
    return Extension(
        name,
        [source, *(file for file in files if file.endswith(".c"))],
        depends=files,
        include_dirs=[numpy.get_include()],
        define_macros=MACROS,
        extra_compile_args=FLAGS,
    )


class BuildOnce(build_ext):
    """An editable install builds in a temporary folder, so the next build would start again."""

    def run(self) -> None:
        if self.editable_mode:
            plain = self.distribution.reinitialize_command("build")
            plain.ensure_finalized()
            self.build_lib, self.build_temp = plain.build_platlib, plain.build_temp
        super().run()


extensions = [
    extension(".".join(source.with_suffix("").parts), str(source))
    for source in sorted(Path("armalloc").rglob("*.pyx"))
]
extensions.append(extension(SHARED, SHARED.replace(".", "/") + ".c"))

if __name__ == "__main__":  # the processes that cythonize may import this file again
    setup(
        cmdclass={"build_ext": BuildOnce},
        ext_modules=cythonize(
            extensions,
            build_dir=None if TRACING else "build/cython",  # coverage looks beside the source
            shared_utility_qualified_name=SHARED,
            nthreads=os.cpu_count(),
            compiler_directives={
                "language_level": 3,
                "freethreading_compatible": True,
                "auto_pickle": False,
                "linetrace": TRACING,
            },
        ),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
