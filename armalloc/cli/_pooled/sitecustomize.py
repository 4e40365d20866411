"""Python loads this as it starts, since ``armalloc run`` puts this folder on PYTHONPATH.

It undoes that, and then waits for the program to import NumPy. Until then it imports neither
armalloc nor NumPy: a program may first set variables such as OMP_NUM_THREADS.
"""

import atexit
import contextvars
import functools
import os
import sys
import threading

TYPE_CHECKING = False  # importing `typing` would cost every program its time
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from armalloc.cli._pooled.pooling import Pooling

PREFIX = "ARMALLOC_RUN_"  # of the variables that carry the command's options
FOLDER = os.path.dirname(__file__)
WATCHED = ("numpy", "armalloc")


class Trigger:
    """Starts the pool once NumPy is imported, or sooner if the program is about to branch out.

    An allocator belongs to a context. Set within a thread or a copied context, it would miss all
    the others.
    """

    def __init__(self, options: dict[str, str]) -> None:
        self._options = options
        self._process = os.getpid()
        self._search_path = list(sys.path)  # as yet without the program's own folder
        self._environment = dict(os.environ)
        self._armed = True
        self._wrapped: list[tuple[object, str, Any]] = []
        self._imports_under_way = 0  # of watched modules, which are of no use until they are whole
        self._pooling: Pooling | None = None

    def arm(self) -> None:
        atexit.register(self._finish)  # before any of the program's, so it is called after them
        if any(name in sys.modules for name in WATCHED):
            self._fire()
            return
        sys.meta_path.insert(0, self)
        self._fire_before(threading.Thread, "start")
        self._fire_before(contextvars, "copy_context")  # as asyncio and Dask do

    def _fire_before(self, owner: object, name: str) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def fire_and_call(*arguments: object) -> object:
            self._fire()
            return function(*arguments)

        setattr(owner, name, fire_and_call)
        self._wrapped.append((owner, name, fire_and_call))

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if not self._armed or name not in WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_fire(module: "ModuleType") -> None:
                loader.exec_module = execute
                self._imports_under_way += 1
                try:
                    execute(module)
                finally:
                    self._imports_under_way -= 1
                self._fire()

            loader.exec_module = execute_and_fire
        return spec

    def _fire(self) -> None:
        if not self._armed or self._imports_under_way or os.getpid() != self._process:
            return
        self._armed = False
        for owner, name, wrapper in self._wrapped:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, wrapper.__wrapped__)
        import numpy  # noqa: F401 - from where the program would take it

        # The program's own modules must not shadow the standard ones that armalloc needs.
        root = os.path.normpath(os.path.join(FOLDER, "../../.."))
        own_path, sys.path = sys.path, [*self._search_path, root]
        try:
            from armalloc.cli._pooled.pooling import Pooling

            self._pooling = Pooling(self._options, self._search_path, self._environment)
        finally:
            sys.path = own_path

    def _finish(self) -> None:
        if os.getpid() == self._process:
            self._fire()
            if self._pooling is not None:
                self._pooling.finish()


def start() -> None:
    names = [name for name in os.environ if name.startswith(PREFIX)]
    options = {name.removeprefix(PREFIX): os.environ.pop(name) for name in names}
    sys.path.remove(FOLDER)
    sys.path_importer_cache.pop(FOLDER, None)
    del os.environ["PYTHONPATH"]
    if "pythonpath" in options:
        os.environ["PYTHONPATH"] = options["pythonpath"]
    Trigger(options).arm()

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
