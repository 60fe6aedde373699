"""When messages are read for facts: in the background once they are due, or now on request.

The queue is in the database. A write wakes its own process, and every process looks through the
queue now and then, for what one that has ended left there.
"""

import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial

from langchain_core.runnables.config import var_child_runnable_config

from ..backoff import Backoff, fault_of
from ..blocks.facts import Facts
from ..concurrency import require_wanted, reset_after_fork
from ..errors import ProviderError, SessionBusyError, StorageError
from ..search.backlog import Backlog
from ..search.searcher import Searcher
from ..storage import inventory
from ..storage.tables import marks, sessions
from ..storage.tables.marks import Unread
from ..storage.tables.sessions import Whose
from ..times import SECOND, ZoneOf, now
from ..tree.tree import Tree
from ..tree.unit_of_work import Progress, Trees
from .batch import next_batch
from .reader import Reader

logger = logging.getLogger(__name__)

_SWEEP, _USER = "sweep", "user"
_SOON, _AGAIN, _SWEEP_SECONDS = 0.2, 1, 60
_AT_ONCE = 8
_CLOSE_SECONDS = 10
_LEASE_WAIT_SECONDS = 600


class Learner:
    def __init__(
        self,
        trees: Trees,
        searcher: Searcher,
        settings: Facts,
        count: Callable[[str], int],
        zone_of: ZoneOf,
    ) -> None:
        # The reference is weak, so that a memory that is dropped is freed, and stops reading.
        self._trees: Trees = weakref.proxy(trees)
        self._settings, self._count = settings, count
        self._reader = partial(Reader, self._trees, searcher, settings, count, zone_of)
        self._idle = min(settings.idle_seconds, 10**9)
        self._period = min(max(self._idle, _AGAIN), _SWEEP_SECONDS)
        self._backlog: Backlog[str, str] = Backlog(self._look, _SOON, "Learning facts")
        self._backoff, self._is_closing = Backoff(), False
        self._reset()
        reset_after_fork(self, Learner._reset)
        weakref.finalize(trees, self._backlog.abandon)
        self._backlog.add(_SWEEP, "", _AGAIN)

    def _reset(self) -> None:
        self._running: set[str] = set()
        self._contexts: dict[str, Context] = {}
        """The context of each user's last write, since a serde or an engine may depend on it."""

    def wake(self, user_id: str, context: Context) -> None:
        context.run(var_child_runnable_config.set, None)
        self._contexts[user_id] = context
        self._backlog.add(_USER, user_id)
        self._backlog.add(_SWEEP, "", self._period)  # In case `os.fork` or `close` ended them.

    def learn(self, whose: Whose, progress: Progress = iter) -> int:
        """Read all that is unread in these sessions, and count the new facts."""

        def unread_of(tree: Tree) -> tuple[str | None, Unread]:
            place = (tree.marks.queued() or Unread(0))._replace(after=0, rest_until=0)
            return tree.session.user_id if next_batch(tree, 0, 1) else None, place

        reader = self._reader(lambda: False)
        for name in progress(self._trees.database.read(partial(sessions.ids, whose=whose))):
            with reader.unless_damaged(name):
                user_id, place = self._trees.read(name, unread_of, snapshot=True)
                if user_id and not reader.read(user_id, name, place, _LEASE_WAIT_SECONDS):
                    raise SessionBusyError(f"Another worker is still reading user {user_id!r}.")
            if reader.gives_up:
                break
        if reader.failures:
            failure = reader.failures[0]
            if isinstance(failure.error, StorageError):
                raise StorageError(f"{failure}.") from failure.error
            advice = "What was read is kept. Another call tries the rest, in smaller batches."
            raise ProviderError(f"{failure}. {advice}") from failure.error
        return reader.learned

    def close(self) -> None:
        """Wait a little for the calls under way, which are paid for, and begin no other."""
        self._is_closing = True
        self._backlog.close(_CLOSE_SECONDS)
        self._is_closing = False
        self._contexts.clear()

    def _look(self, kind: str, users: list[str]) -> None:
        if self._is_closing:
            return
        if kind == _SWEEP:
            self._sweep()
            return
        for user_id in users:
            if user_id in self._running or len(self._running) >= _AT_ONCE or self._backoff.left():
                self._backlog.add(_USER, user_id, max(self._backoff.left(), _SOON))
                continue
            self._running.add(user_id)
            context = self._contexts.pop(user_id, Context())
            context.copy().run(self._backlog.start, partial(self._serve, user_id, context))

    def _sweep(self) -> None:
        database, idle_since = self._trees.database, now() - int(self._idle * SECOND)
        waiting = partial(marks.waiting_users, since=max(idle_since, 0))
        for user_id in database.read(waiting) if inventory.is_current(database) else ():
            self._backlog.add(_USER, user_id, 0)
        require_wanted()
        self._backlog.add(_SWEEP, "", self._period)

    def _serve(self, user_id: str, context: Context) -> None:
        try:
            wait = self._read_if_due(user_id)
        except ReferenceError:  # The memory was dropped.
            return
        except Exception as error:
            require_wanted()
            logger.warning("The facts of user %r are not learned yet: %r", user_id, error)
            wait = _SWEEP_SECONDS / 4
        finally:
            self._running.discard(user_id)
        require_wanted()
        if wait is not None:
            self._contexts.setdefault(user_id, context)
            self._backlog.add(_USER, user_id, wait)

    def _read_if_due(self, user_id: str) -> float | None:
        """Returns the seconds after which to look again, if the user has anything in the queue."""
        read_queue = partial(self._trees.database.read, partial(marks.queue_of, user_id=user_id))
        if not (queue := read_queue()):
            return None
        wait = (max(place.written_at for place in queue.values()) - now()) / SECOND + self._idle
        is_retry = any(0 < place.rest_until <= now() for place in queue.values())
        is_redo = any(not place.written_at for place in queue.values())
        if wait > 0 and not (is_retry or is_redo or self._has_enough(queue)):
            return min([wait, *_rests(queue)])

        reader = self._reader(lambda: self._is_closing)
        for name, place in queue.items():
            with reader.unless_damaged(name):
                if not reader.gives_up and not reader.read(user_id, name, place):
                    return _AGAIN
        for failure in reader.failures:
            logger.warning("%s. It will be tried again.", failure)
            if fault_of(failure.error).is_the_services:
                self._backoff.failed(failure.error)
        return min(_rests(queue), default=self._period) if (queue := read_queue()) else None

    def _has_enough(self, queue: dict[str, Unread]) -> bool:
        tokens, read = 0, partial(self._trees.read, snapshot=True)
        for name, place in queue.items():
            after = place.start(now())
            with suppress(StorageError):  # The reading reports a session that is damaged.
                while batch := read(name, partial(next_batch, after=after)):
                    tokens += sum(self._count(said.text) for said in batch.sources)
                    if tokens >= self._settings.after_tokens:
                        return True
                    after = batch.rows[-1].seq
        return False


def _rests(queue: dict[str, Unread]) -> list[float]:
    return [(p.rest_until - now()) / SECOND for p in queue.values() if p.rest_until > now()]
