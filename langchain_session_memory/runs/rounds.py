"""Polling a database on behalf of many leases or watchers, with one thread and one query."""

import logging
import threading
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from ..concurrency import reset_after_fork
from ..storage.database import Database
from ..tracing import untraced

logger = logging.getLogger(__name__)


class Polled:
    """Something that waits for news of one session."""

    def __init__(self, database: Database, session_id: str) -> None:
        self.database, self.session_id = database, session_id
        self.context = copy_context() if database.depends_on_context else Context()


P = TypeVar("P", bound=Polled)


class Rounds(Generic[P]):
    """Calls `attend` again and again with all that it holds, on one thread for each database.

    A thread, unlike a task, goes on while an event loop is blocked. It ends with its last item.
    Items are held weakly, so one that its owner has dropped is left out.
    """

    def __init__(
        self, attend: Callable[[Database, list[P]], None], pause: Callable[[int], float], what: str
    ) -> None:
        """`pause` gives the seconds between rounds of so many items. `what` is for the log."""
        self._attend, self._pause, self._what = attend, pause, what
        self._reset()
        # A forked child has none of the threads, and its parent goes on attending to the items.
        reset_after_fork(self, Rounds._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._databases: set[Database] = set()
        self.held: WeakValueDictionary[int, P] = WeakValueDictionary()

    def add(self, key: int, item: P) -> None:
        with self._lock:
            self.held[key] = item
            if item.database not in self._databases:
                threading.Thread(target=self._keep, args=[item.database], daemon=True).start()
                self._databases.add(item.database)

    def remove(self, key: int) -> bool:
        with self._lock:
            return self.held.pop(key, None) is not None

    def _keep(self, database: Database) -> None:
        is_failing, count = False, 1
        while True:
            time.sleep(self._pause(count))
            with self._lock:
                items = [item for item in self.held.values() if item.database is database]
                if not (count := len(items)):
                    return self._databases.remove(database)
            try:
                self._round(database, items)
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("%s, and will be tried again. %s", self._what, error)
                is_failing = True
            del items  # So that the sleep keeps no item alive.

    def _round(self, database: Database, items: list[P]) -> None:
        def attend(some: list[P]) -> None:
            with untraced():
                self._attend(database, some)

        if database.depends_on_context:
            for item in items:  # Only in its own context is the session's row sure to be visible.
                item.context.run(attend, [item])
        else:
            attend(items)
