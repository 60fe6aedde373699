"""The shelves that this process has written to, and the thread that indexes them later."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakMethod

from langchain_session_memory.concurrency import told_of_forks
from langchain_session_memory.index.tables import Index

logger = logging.getLogger(__name__)

_BATCH = 32
_MAX_RETRY_SECONDS = 900
_CLOSE_SECONDS = 2


class _Due(NamedTuple):
    time: float
    failures: int = 0


class Backlog:
    """Calls `work` with batches of shelves, `delay` seconds after the first write to each.

    Nothing here is stored. What a process leaves undone, the next search or write finds again.
    """

    def __init__(self, work: Callable[[Index, list[int]], None], delay: float) -> None:
        # The reference is weak, so that a waiting thread keeps no memory and no connection alive.
        self._work = WeakMethod(work)
        self._delay = delay
        self._reset()
        _backlogs.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[tuple[Index, int], _Due] = {}
        self._thread: threading.Thread | None = None
        self._closing = self._retrying = False

    def add(self, index: Index, shelf: int, *, now: bool = False) -> None:
        with self._changed:
            due = self._due.get((index, shelf))
            if due is None or (now and not due.failures):
                self._due[index, shelf] = _Due(time.monotonic() + (0 if now else self._delay))
                if now or self._retrying:
                    self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name=__name__, daemon=True)
                self._thread.start()

    def close(self, *, finish: bool) -> None:
        """End the thread. With `finish`, it first gets a moment to work off the backlog."""
        with self._changed:
            thread = self._thread
            self._due = {k: _Due(0) for k, due in self._due.items() if finish and not due.failures}
            self._closing = True
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join(_CLOSE_SECONDS)
        with self._changed:
            self._due, self._thread, self._closing = {}, None, False

    @property
    def running(self) -> bool:
        """Whether the calling thread is still the backlog's, which long work should check."""
        return self._thread is threading.current_thread()

    def _run(self) -> None:
        while batches := self._next():
            for index, shelves, failures in batches:
                if self.running:
                    self._attempt(index, shelves, failures)

    def _next(self) -> list[tuple[Index, list[int], int]]:
        with self._changed:
            while self.running and self._due:
                now = time.monotonic()
                soonest = min(self._due.values())
                if soonest.time > now:
                    self._retrying = soonest.time > now + self._delay
                    self._changed.wait(soonest.time - now)
                    continue
                # Shelves that are nearly due come along, so that they share the statements.
                batches, together = [], defaultdict(list)
                for (index, shelf), due in list(self._due.items()):
                    if due.time <= now + (0 if due.failures else self._delay / 4):
                        del self._due[index, shelf]
                        if due.failures:  # Alone, so that one bad shelf holds up no other.
                            batches.append((index, [shelf], due.failures))
                        else:
                            together[index].append(shelf)
                for index, shelves in together.items():
                    starts = range(0, len(shelves), _BATCH)
                    batches[:0] = [(index, shelves[n : n + _BATCH], 0) for n in starts]
                return batches
            if self.running:
                self._thread = None
            return []

    def _attempt(self, index: Index, shelves: list[int], failures: int) -> None:
        try:
            if work := self._work():
                work(index, shelves)
        except Exception as error:
            logger.warning(
                "Indexing failed, and will be tried again. No message is lost. %s", error
            )
            again = _Due(time.monotonic() + min(2**failures, _MAX_RETRY_SECONDS), failures + 1)
            with self._changed:
                if self.running and not self._closing:
                    self._due.update({(index, shelf): again for shelf in shelves})


# A forked child has no thread, and leaves its parent's backlog to its parent.
_backlogs = told_of_forks(after=Backlog._reset)
