"""Python loads this as it starts, since ``armalloc run`` puts this folder on PYTHONPATH.

It undoes that, and then waits for the program to import NumPy. Until then it imports nothing: a
program may first set variables such as OMP_NUM_THREADS, and may name its modules as it likes.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from armalloc.cli._pooled.pooling import Pooling

PREFIX = "ARMALLOC_RUN_"  # of the variables that carry the command's options
FOLDER = os.path.dirname(__file__)
INTERPRETER = sys.prefix + " " + sys.version


class Trigger:
    """Starts the host's pool once NumPy is imported, and the devices' once PyOpenCL is."""

    def __init__(self, options: "dict[str, str]", environment: "dict[str, str]") -> None:
        self._options, self._environment = options, environment
        self._search_path = list(sys.path)  # as yet without the program's own folder
        self._pooling: Pooling | None = None
        self._imports = _load("../../_profile/imports.py")
        self._watch = self._imports.Watch({"numpy", "pyopencl"}, self._start)
        atexit.register(self._finish)  # before any of the program's, so it is called after them
        self._watch.tell()

    def _is_main(self) -> bool:
        return str(os.getpid()) == self._options["main"]

    def _own_imports(self) -> "Any":
        return self._imports.OwnImports(self._search_path)

    def _start(self, packages: "set[str]") -> None:
        if not self._is_main() and "children" not in self._options:
            return
        with self._own_imports():
            if self._pooling is None:
                from armalloc.cli._pooled.pooling import Pooling

                self._pooling = Pooling(
                    self._options, self._search_path, self._environment, self._own_imports
                )
            if "pyopencl" in packages:
                self._pooling.add_devices()

    def _finish(self) -> None:
        self._watch.close()
        if self._is_main():
            self._start(set())
        if self._pooling is not None:
            self._pooling.finish()


def _load(path: str) -> "Any":
    """A file of armalloc's, without the package."""
    module = type(sys)("armalloc._profile.imports")
    module.__file__ = os.path.normpath(os.path.join(FOLDER, path))
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    loader(module.__name__, module.__file__).exec_module(module)
    return module


def without_run(environment: "dict[str, str]") -> "dict[str, str]":
    """The environment as it was before ``armalloc run`` added to it."""
    plain = {name: text for name, text in environment.items() if not name.startswith(PREFIX)}
    folders = plain.get("PYTHONPATH", "").split(os.pathsep)
    if FOLDER in folders:
        plain["PYTHONPATH"] = os.pathsep.join(each for each in folders if each != FOLDER)
        if folders == [FOLDER] and PREFIX + "pythonpath" not in environment:
            del plain["PYTHONPATH"]
    return plain


def start() -> None:
    os.environ.setdefault(PREFIX + "main", str(os.getpid()))
    ours = [name for name in os.environ if name.startswith(PREFIX)]
    options = {name[len(PREFIX) :]: os.environ[name] for name in ours}
    options["unforked"] = str(os.getpid())
    environment = without_run(dict(os.environ))
    sys.path.remove(FOLDER)
    sys.path_importer_cache.pop(FOLDER, None)
    if "children" not in options:
        for name in (*ours, "PYTHONPATH"):
            del os.environ[name]
        if "PYTHONPATH" in environment:
            os.environ["PYTHONPATH"] = environment["PYTHONPATH"]
    if options.get("interpreter") == INTERPRETER:  # a child may be a Python without armalloc
        Trigger(options, environment)

    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this has hidden
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    start()
