"""A weak dictionary that runs no code when a value dies."""

import threading
import weakref
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakValues(Generic[K, V]):
    """`weakref.WeakValueDictionary` runs a Python callback at each death, and Python drops a
    Ctrl-C that strikes there. This one sweeps out its dead entries as new ones come.
    """

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}
        self._sweep_at = 0
        self._lock = threading.RLock()

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def values(self) -> list[V]:
        found = (reference() for reference in self._references.copy().values())
        return [value for value in found if value is not None]

    def setdefault(self, key: K, value: V) -> V:
        with self._lock:
            if (found := self.get(key)) is not None:
                return found
            if len(self._references) >= self._sweep_at:
                entries = self._references.copy().items()
                self._references = {k: alive for k, alive in entries if alive() is not None}
                self._sweep_at = 2 * len(self._references) + 8
            self._references[key] = weakref.ref(value)
            return value
