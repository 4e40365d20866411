"""Python loads this as it starts, since ``armalloc run`` puts this folder on PYTHONPATH.

It undoes that, and then waits for the program to import NumPy. Until then it imports only what is
built in: a program may first set OMP_NUM_THREADS, and may name its modules as it likes.
"""

import _thread
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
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
        self._starter: int | None = None  # the thread that is in `_start`
        self._put_off: list[Callable[[], None]] = []
        self._imports = _load("_profile.imports")
        self._watch = self._imports.Watch({"numpy", "pyopencl"}, self._start)
        self._endings = None
        if "records" in options:
            self._termination = _load("_native.termination")
            self._endings = _load("cli._pooled.endings").Endings(self._end, self._termination)
            if "children" not in options:
                os.register_at_fork(after_in_child=self._endings.leave_signals)
        atexit.register(self._finish)  # before any of the program's, so it is called after them
        self._watch.tell()

    def _is_main(self) -> bool:
        return str(os.getpid()) == self._options["main"]

    def _own_imports(self) -> "Any":
        return self._imports.OwnImports(self._search_path)

    def _start(self, packages: "set[str]") -> None:
        if not self._is_main() and "children" not in self._options:
            return
        self._starter = _thread.get_ident()
        try:
            with self._own_imports():
                __import__("numpy")  # which waits for a thread that is importing it
                self._start_pools(packages)
        finally:
            self._starter = None
        while self._put_off:
            self._end(self._put_off.pop())

    def _start_pools(self, packages: "set[str]") -> None:
        if self._pooling is None:
            from armalloc.cli._pooled.pooling import Pooling

            self._pooling = Pooling(
                self._options, self._search_path, self._environment, self._own_imports
            )
            if self._endings is not None:  # the program may have reset the signals meanwhile
                self._termination.call_in_main_thread(self._endings.handle_signals)
        if "pyopencl" in packages:
            self._pooling.add_devices()

    def _end(self, action: "Callable[[], None]") -> None:
        """Report, and then call `action`. A report needs NumPy, so it lets that import end."""
        if self._pooling is None and self._is_main():
            is_half_imported = "numpy" in sys.modules and self._watch.is_importing()
            if is_half_imported or self._starter == _thread.get_ident():
                self._put_off.append(action)
                return
            try:
                self._watch.close()
                self._imports.forget_interrupted_imports()
                self._start(set())
            except BaseException:
                action()
                raise
        if self._pooling is None:
            action()
        else:
            self._pooling.finish_and_then(action)

    def _finish(self) -> None:
        self._watch.close()
        try:
            if self._is_main():
                self._start(set())
            if self._pooling is not None:
                self._pooling.finish()
        except OSError as error:  # as when the program has used up its file descriptors
            print(f"armalloc: error: no report can be made: {error.strerror}", file=sys.stderr)


def _load(name: str) -> "Any":
    """A module of armalloc's, without the package."""
    folder = os.path.join(os.path.dirname(os.path.dirname(FOLDER)), *name.split(".")[:-1])
    finder = sys.modules["_frozen_importlib_external"].PathFinder
    spec = finder.find_spec("armalloc." + name, [folder])
    module = sys.modules["_frozen_importlib"].module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules.pop(spec.name, None)  # where a compiled module puts itself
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
