"""Watches and steers imports, with no import hook that the program's own could meet.

``armalloc run`` loads this file by its path as Python starts. It may import only what is loaded by
then, or it would take the place of a module of the program's with the same name.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_bootstrap: "Any" = sys.modules["_frozen_importlib"]
_path_finder: "Any" = sys.modules["_frozen_importlib_external"].PathFinder
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def forget_interrupted_imports() -> None:
    """For a thread that will never return to them, and needs those modules whole."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        name = str(frame.f_globals.get("__name__"))
        is_needed = name.partition(".")[0] in sys.stdlib_module_names | {"armalloc"}
        if is_needed and frame.f_code.co_name == "<module>":
            sys.modules.pop(name, None)


class _Finder:
    """Stands in for the function that asks each import hook in turn."""

    def _open(self) -> None:
        self._inner, self._is_open = _bootstrap._find_spec, True
        self._replace(self._inner, self)

    def close(self) -> None:
        self._is_open = False
        while isinstance(top := _bootstrap._find_spec, _Finder) and not top._is_open:
            self._replace(top, top._inner)

    @staticmethod
    def _replace(old: object, new: object) -> None:
        for module in (_bootstrap, sys.modules.get("importlib.util")):
            if getattr(module, "_find_spec", None) is old:
                vars(module)["_find_spec"] = new


class Watch(_Finder):
    """Calls `loaded` with those of `packages` that have been imported, whenever that is more.

    It waits until none of them, and no part of armalloc, is half imported.
    """

    def __init__(self, packages: "set[str]", loaded: "Callable[[set[str]], None]") -> None:
        self._packages, self._loaded = packages, loaded
        self._whole = packages & sys.modules.keys()
        self._told: set[str] = set()
        self._under_way: list[int] = []  # a thread, for each watched module that it is executing
        self._open()

    def __call__(self, name: str, *arguments: "Any") -> "ModuleSpec | None":
        spec: ModuleSpec | None = self._inner(name, *arguments)
        is_watched = name in self._packages or name.partition(".")[0] == "armalloc"
        if self._is_open and is_watched and spec and hasattr(spec.loader, "exec_module"):
            self._watch(spec.loader, name)
        return spec

    def _watch(self, loader: "Any", name: str) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: "ModuleType") -> None:
            if module.__name__ != name:  # the loader serves other modules too
                execute(module)
                return
            loader.exec_module = execute
            self._under_way.append(_thread.get_ident())
            try:
                execute(module)
            finally:
                self._under_way.remove(_thread.get_ident())
            self._whole |= self._packages & {name}
            self.tell()

        loader.exec_module = execute_and_tell

    def is_importing(self) -> bool:
        """Whether this thread is in the midst of a watched import."""
        return _thread.get_ident() in self._under_way

    def tell(self) -> None:
        if not self._is_open or self.is_importing():
            return
        if news := self._whole - self._told:
            self._told |= news
            if self._told == self._packages:
                self.close()
            self._loaded(news)


class OwnImports(_Finder):
    """Within it, this thread gets the standard module where the program has one of the same name.

    Afterwards the program gets its own, whether or not it had imported that before.
    """

    def __init__(self, search_path: "list[str]") -> None:
        """`search_path` is `sys.path` as it was before the program's folder was put on it."""
        self._search_path, self._thread = search_path, _thread.get_ident()

    def __enter__(self) -> None:
        folders = [folder for folder in sys.path if isinstance(folder, str)]
        folders = [folder for folder in folders if folder not in self._search_path]
        names: set[str] = set()
        for folder in folders:
            if os.path.isdir(folder or ".") and os.access(folder or ".", os.R_OK):
                names.update(name.partition(".")[0] for name in os.listdir(folder or "."))
        self._shadowed = set()
        for name in names & sys.stdlib_module_names:
            origin = getattr(_path_finder.find_spec(name, folders), "origin", None)
            present = getattr(sys.modules.get(name), "__file__", None)
            if origin is not None and (name not in sys.modules or present == origin):
                self._shadowed.add(name)
        self._programs = self._take_shadowed()
        self._open()

    def __exit__(self, *_: object) -> None:
        self.close()
        self._take_shadowed()
        sys.modules.update(self._programs)

    def _take_shadowed(self) -> "dict[str, ModuleType]":
        names = [name for name in sys.modules.copy() if name.partition(".")[0] in self._shadowed]
        return {name: sys.modules.pop(name) for name in names}

    def __call__(self, name: str, *arguments: "Any") -> "ModuleSpec | None":
        spec: ModuleSpec | None = None
        if self._is_open and _thread.get_ident() == self._thread:
            if name == "armalloc":
                spec = _path_finder.find_spec(name, [_ROOT])
            elif name in self._shadowed and name not in sys.builtin_module_names:
                spec = _path_finder.find_spec(name, self._search_path)
        return spec or self._inner(name, *arguments)
