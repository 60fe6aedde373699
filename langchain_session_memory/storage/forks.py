"""Makes `os.fork` wait until no SQLite file is open.

SQLite keeps its locks in the memory of the process. A child that inherits a transaction would
wait for it for ever, and one that inherits an idle connection would write without real locks.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from sqlalchemy import Engine

from langchain_session_memory.errors import StorageError
from langchain_session_memory.storage.engine import BUSY_SECONDS


class _Gate:
    def __init__(self) -> None:
        self.engines: WeakSet[Engine] = WeakSet()
        """The engines whose idle connections are closed before a fork."""
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0
        self._inherited = False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._inherited:
            raise StorageError(
                "This process was forked during a SQLite transaction, so it cannot use SQLite "
                "safely. Start it with multiprocessing's 'spawn' method."
            )
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or thread in self._inside)
            self._inside.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._inside.remove(thread)
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(
                lambda: set(self._inside) <= {threading.get_ident()}, BUSY_SECONDS
            )
            for engine in list(self.engines):
                engine.dispose()

    def in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        self._changed, self._forks, self._inherited = threading.Condition(), 0, bool(self._inside)


gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=gate.before_fork, after_in_parent=gate.in_parent, after_in_child=gate.in_child
    )
