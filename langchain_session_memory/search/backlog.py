"""Work that follows writes, done later and in the background."""

import logging
import math
import threading
import time
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context
from functools import partial
from itertools import dropwhile
from typing import Any, Generic, TypeVar
from weakref import WeakMethod

from langchain_core.utils.iter import batch_iterate

from ..backoff import Backoff
from ..concurrency import in_background, later, leave_loop, require_wanted, reset_after_fork
from ..tracing import untraced

logger = logging.getLogger(__name__)
T = TypeVar("T")
Kind = TypeVar("Kind")
Key = TypeVar("Key")
_BATCH = 32
_CLOSE_SECONDS = 2


class Backlog(Generic[Kind, Key]):
    """Calls `work` with batches of keys of one kind, `delay` seconds after each was first added.

    A key is that of a corpus, or of whatever else was written. Nothing here is stored. What a
    process leaves undone, the next search or write finds again.
    """

    def __init__(self, work: Callable[[Kind, list[Key]], None], delay: float, name: str) -> None:
        self._name = name
        # The reference is weak, so that work that waits keeps no memory and no connection alive.
        self._work = WeakMethod(work)
        self._delay = delay
        self._backoff = Backoff()
        self._reset()
        reset_after_fork(self, Backlog._reset)  # A forked child leaves its parent's work to it.

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._due: dict[tuple[Kind, Key], float] = {}
        self._threads: set[Future[Any]] = set()
        self._given_up: Future[None] = Future()
        self._wakes_at = math.inf
        """When the next round begins. It is in the past during one, so that no second begins."""

    def add(self, kind: Kind, key: Key, delay: float | None = None) -> None:
        due = time.monotonic() + (self._delay if delay is None else delay)
        with self._lock:
            self._due[kind, key] = min(due, self._due.get((kind, key), due))
            self._wake_at(due)

    def start(self, call: Callable[[], T]) -> "Future[T]":
        """Run on a thread that goes on when its caller has left, and ends with the backlog."""
        with self._lock:
            self._threads.add(thread := in_background(call, self._given_up))
        thread.add_done_callback(self._threads.discard)
        return thread

    def close(self, seconds: float = 0) -> None:
        """Give the threads a moment to work off the backlog, and then end them."""
        with self._lock:
            if self._due and not self._backoff.left():
                # The thread serves every caller, so it must not inherit this one's context.
                Context().run(self.start, partial(self._work_off, math.inf))
            self._wakes_at = 0  # A round that the timer began from now on would not be waited for.
            threads = self._threads.copy()
        wait(threads, seconds or _CLOSE_SECONDS)
        self.stop()

    def stop(self) -> None:
        """`abandon`, and wait for a transaction that is under way, which has a connection."""
        threads = self._threads.copy()
        self.abandon()
        wait(threads, _CLOSE_SECONDS)

    def abandon(self) -> None:
        """Drop the backlog. The threads stop waiting for a model, and start no further step."""
        with self._lock:
            given_up, self._given_up = self._given_up, Future()
            self._due, self._wakes_at = {}, math.inf
            given_up.set_result(None)

    def _wake_at(self, due: float) -> None:
        """Have a round begin at this time, on a timer that all the process's memories share."""
        due = max(due, time.monotonic() + self._backoff.left())
        if due < self._wakes_at:
            self._wakes_at = due
            later(due - time.monotonic(), partial(self._wake, due))

    def _wake(self, due: float) -> None:
        with self._lock:
            if due == self._wakes_at:
                # Keys that are nearly due come along, so that they share the statements.
                self.start(partial(self._work_off, time.monotonic() + self._delay / 4))

    def _work_off(self, until: float) -> None:
        """One round, of the keys that are due by then. A failure ends it."""
        threading.current_thread().name = "session-memory-backlog"
        leave_loop()
        together = defaultdict(list)
        with self._lock:
            for kind, key in [job for job, due in self._due.items() if due <= until]:
                del self._due[kind, key]
                together[kind].append(key)
        batches = [(k, keys) for k in together for keys in batch_iterate(_BATCH, together[k])]
        failed = dropwhile(lambda batch: self._attempt(*batch), batches)
        left = [(kind, key) for kind, keys in failed for key in keys]
        with self._lock:
            require_wanted()
            # Another key goes first next time, so that a bad one holds up no other.
            self._due |= dict.fromkeys(left[1:] + left[:1], 0)
            self._wakes_at = math.inf
            self._wake_at(min(self._due.values(), default=math.inf))

    def _attempt(self, kind: Kind, keys: list[Key]) -> bool:
        try:
            if work := self._work():
                with untraced():
                    work(kind, keys)
        except (Exception, CancelledError) as error:  # An async model may cancel its own call.
            require_wanted()
            message = "%s failed, and will be tried again. No message is lost. %s"
            logger.warning(message, self._name, repr(error))
            self._backoff.failed(error)
            return False
        self._backoff.succeeded()
        return True
