"""A thread and a condition that Ctrl-C cannot leave locked.

`threading.Condition` takes and releases its lock in Python code. If Ctrl-C strikes there, the lock
stays held, and the thread that starts or sets a result waits for ever.
"""

import sys
import threading
from operator import attrgetter

# A signal that comes just before a wait begins does not end that wait, so waits are this short.
SIGNAL_SECONDS = 0.05


class _Condition(threading.Condition):
    """`with` gets the lock's own methods, which are C."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        super().__init__(self.lock)

    __enter__ = property(attrgetter("lock.__enter__"))
    __exit__ = property(attrgetter("lock.__exit__"))


def replace_condition(owner: object, name: str) -> None:
    """Where another Python has no such attribute, `owner` stays as it is."""
    if type(getattr(owner, name, None)) is threading.Condition:
        setattr(owner, name, _Condition())


class Thread(threading.Thread):
    def start(self) -> None:
        if sys.is_finalizing():  # Python before 3.12 would wait for ever
            raise RuntimeError("armalloc cannot start a thread while Python exits")
        replace_condition(getattr(self, "_started", None), "_cond")
        try:
            super().start()
        except RuntimeError as error:  # a wait that is cut short may release its lock twice
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
