"""The shelves that this process has written to, and the thread that indexes them later."""

import logging
import threading
import time
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context
from functools import partial
from typing import NamedTuple
from weakref import WeakMethod

from langchain_session_memory.concurrency import (
    in_background,
    leave_loop,
    require_wanted,
    told_of_forks,
)
from langchain_session_memory.index.tables import Index

logger = logging.getLogger(__name__)

_BATCH = 32
_MAX_RETRY_SECONDS = 900
_CLOSE_SECONDS = 2


class _Due(NamedTuple):
    time: float
    failures: int = 0


class _Worker(NamedTuple):
    ended: "Future[None]"
    given_up: "Future[None]"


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
        self._worker: _Worker | None = None
        self._closing = self._retrying = False

    def add(self, index: Index, shelf: int, *, now: bool = False) -> None:
        with self._changed:
            due = self._due.get((index, shelf))
            if due is None or (now and not due.failures):
                self._due[index, shelf] = _Due(time.monotonic() + (0 if now else self._delay))
                if now or self._retrying:
                    self._changed.notify()
            if self._worker is None:
                given_up: Future[None] = Future()
                # The thread serves every caller, so it must not inherit this one's context.
                ended = Context().run(in_background, partial(self._run, given_up), given_up)
                self._worker = _Worker(ended, given_up)

    def close(self) -> None:
        """Give the thread a moment to work off the backlog, and then end it."""
        with self._changed:
            worker = self._worker
            self._due = {key: _Due(0) for key, due in self._due.items() if not due.failures}
            self._closing = True
            self._changed.notify()
        ended = [worker.ended] if worker else []
        wait(ended, _CLOSE_SECONDS)
        self.abandon()
        wait(ended, _CLOSE_SECONDS)  # A transaction that is under way still has its connection.

    def abandon(self) -> None:
        """Drop the backlog. The thread stops waiting for a model, and starts no further step."""
        with self._changed:
            if self._worker:
                self._worker.given_up.set_result(None)
            self._due, self._worker, self._closing = {}, None, False
            self._changed.notify_all()

    def _run(self, given_up: "Future[None]") -> None:
        threading.current_thread().name = __name__
        leave_loop()
        while batches := self._next(given_up):
            for batch in batches:
                self._attempt(*batch)

    def _next(self, given_up: "Future[None]") -> list[tuple[Index, list[int], int]]:
        with self._changed:
            while self._due and not given_up.done():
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
            if not given_up.done():
                self._worker = None
            return []

    def _attempt(self, index: Index, shelves: list[int], failures: int) -> None:
        try:
            if work := self._work():
                work(index, shelves)
        except (Exception, CancelledError) as error:  # An async model may cancel its own call.
            require_wanted()
            logger.warning(
                "Indexing failed, and will be tried again. No message is lost. %s", error
            )
            again = _Due(time.monotonic() + min(2**failures, _MAX_RETRY_SECONDS), failures + 1)
            with self._changed:
                if self._worker and not self._closing:
                    self._due.update({(index, shelf): again for shelf in shelves})


# A forked child has no thread, and leaves its parent's backlog to its parent.
_backlogs = told_of_forks(after=Backlog._reset)
