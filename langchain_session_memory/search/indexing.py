"""Catching the index up with what was written: in a search, or in the background after a commit.

Text is read and analysed with no lock held. A segment is then stored only if its items are still
as they were, so that nothing which was revised or erased meanwhile gets into the index.
"""

import logging
import math
import threading
import time
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import Context
from functools import partial
from itertools import dropwhile
from typing import Any, TypeVar
from weakref import WeakMethod

from langchain_core.utils.iter import batch_iterate

from ..backoff import Backoff
from ..concurrency import in_background, later, leave_loop, require_wanted, reset_after_fork, within
from ..errors import StorageError
from ..storage.sql import Transaction
from ..tree.tree import Tree
from .corpus import Corpora, Rows
from .index import MESSAGES, SIZE, Due, Index, Scope, Segment, damaged

logger = logging.getLogger(__name__)
T = TypeVar("T")
_Built = list[tuple[Segment, Rows]]
"""New segments that start at the same number, each with the rows that it was made from."""

_READ_BATCH, _BATCH = 256, 32
"""How many segments are read in one transaction, and how many are built."""
_STORE_SECONDS = 3
"""A search waits no longer for SQLite's write lock, since it can answer without storing."""
_CLOSE_SECONDS = 2


def note_changes(tree: Tree, written: Callable[[Index, int, bool], None] | None = None) -> None:
    """The index's part in a write. `written` learns of it after the commit."""
    before = tree.found.last_node
    if revised := {seq for seq, _ in tree.changed_nodes if seq <= before}:
        MESSAGES.outdate(tree.tx, tree.key, revised)
    if written:
        filled_a_segment = tree.session.last_node // SIZE > before // SIZE
        tree.tx.on_success.append(partial(written, MESSAGES, tree.key, filled_a_segment))


def segments(corpora: Corpora[Any], scope: Scope) -> Iterator[Segment]:
    """Yield segments that cover all that was saved in the scope, also if none can be stored."""
    database, cache = corpora.trees.database, corpora.trees.caches.search

    def cached(segment: Segment) -> Segment:
        if not segment.error:
            size = 700 + len(segment.items) + len(segment.terms)
            cache.put((Segment, segment.version), segment, size)
        return segment

    behind, uncached = [], []
    for due in _due(corpora, scope):
        if due.is_behind:
            behind.append(due)
        elif segment := cache.get((Segment, due.version)):
            yield segment
        else:
            uncached.append(due)
    for batch in batch_iterate(_READ_BATCH, uncached):
        found = database.read(partial(corpora.index.get, batch))
        behind += (due for due in batch if (due.corpus, due.first) not in found)
        yield from map(cached, found.values())
    can_store = True
    for built in _built(corpora, behind):
        can_store = can_store and _try_storing(corpora, built)
        yield from (cached(segment) for segment, _ in built)


def catch_up(corpora: Corpora[Any], keys: list[int]) -> None:
    """Index all that was saved in these corpora. Raises if the index cannot be written."""
    for built in _built(corpora, [due for due in _due(corpora, keys) if due.is_behind]):
        _store(corpora, built)


def rebuild(corpora: Corpora[Any], key: int) -> Iterator[Segment]:
    """Index a corpus anew, and yield each segment once it is stored."""
    corpora.trees.database.write(f"index {key}", partial(corpora.index.start_over, key))
    for built in _built(corpora, _due(corpora, [key])):
        _store(corpora, built)
        yield from (segment for segment, _ in built)


def _due(corpora: Corpora[Any], scope: Scope) -> list[Due]:
    require_wanted()
    due, unindexed = corpora.trees.database.read(lambda tx: corpora.index.due(tx, scope))
    if unindexed:
        try:
            corpora.trees.database.write(None, partial(corpora.index.reset, unindexed))
        except StorageError as error:
            raise damaged(error) from error
    return due


def _built(corpora: Corpora[Any], behind: list[Due]) -> Iterator[_Built]:
    def build(batch: list[Due], tx: Transaction) -> _Built:
        # The rows are read first: a segment that is still stored after that agrees with them.
        rows = corpora.rows(tx, [due.corpus for due in batch], batch[0].first)
        stored, built = corpora.index.get(batch, tx), []
        for key, first, last, _, _ in (due for due in batch if due.corpus in rows):
            old = stored.get((key, first)) or Segment(key, first)
            new = old.extended(corpora.texts(tx, rows[key], range(old.last + 1, last + 1)), last)
            built.append((new._replace(error=next(iter(rows[key].errors), None)), rows[key]))
        return built

    by_first = defaultdict(list)
    for due in behind:
        by_first[due.first].append(due)
    for alike in by_first.values():
        for batch in batch_iterate(_BATCH, alike):
            require_wanted()
            if built := corpora.trees.database.read(partial(build, batch), snapshot=True):
                yield built


def _store(corpora: Corpora[Any], built: _Built) -> None:
    keys, first = [segment.corpus for segment, _ in built], built[0][0].first

    def write(tx: Transaction) -> None:
        # A corpus that a save has locked is skipped, so that it holds up no search.
        now = corpora.rows(tx, keys, first, corpora.index.lock_free_rows)
        sound = (
            new
            for new, rows in built
            if not new.error
            and corpora.unchanged(rows, now.get(new.corpus), range(first, new.last + 1))
        )
        corpora.index.put(tx, sound)

    require_wanted()
    corpora.trees.database.write(f"index {keys[0]}", write)


def _try_storing(corpora: Corpora[Any], built: _Built) -> bool:
    done = within(_STORE_SECONDS, partial(_store, corpora, built), id(corpora.trees.database))
    try:
        if done:
            done.result()
    except StorageError as error:
        logger.warning("The search index cannot be written, so searches are slower. %s", error)
        return False
    return done is not None


class Backlog:
    """Calls `work` with batches of corpora, `delay` seconds after the first write to each.

    Nothing here is stored. What a process leaves undone, the next search or write finds again.
    """

    def __init__(self, work: Callable[[Index, list[int]], None], delay: float) -> None:
        # The reference is weak, so that work that waits keeps no memory and no connection alive.
        self._work = WeakMethod(work)
        self._delay = delay
        self._backoff = Backoff()
        self._reset()
        reset_after_fork(self, Backlog._reset)  # A forked child leaves its parent's work to it.

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._due: dict[tuple[Index, int], float] = {}
        self._threads: set[Future[Any]] = set()
        self._given_up: Future[None] = Future()
        self._wakes_at = math.inf
        """When the next round begins. It is in the past during one, so that no second begins."""

    def add(self, index: Index, key: int, delay: float | None = None) -> None:
        due = time.monotonic() + (self._delay if delay is None else delay)
        with self._lock:
            self._due[index, key] = min(due, self._due.get((index, key), due))
            self._wake_at(due)

    def start(self, call: Callable[[], T]) -> "Future[T]":
        """Run on a thread that goes on when its caller has left, and ends with the backlog."""
        with self._lock:
            self._threads.add(thread := in_background(call, self._given_up))
        thread.add_done_callback(self._threads.discard)
        return thread

    def close(self) -> None:
        """Give the threads a moment to work off the backlog, and then end them."""
        with self._lock:
            if self._due and not self._backoff.left():
                # The thread serves every caller, so it must not inherit this one's context.
                Context().run(self.start, partial(self._work_off, math.inf))
            threads = self._threads.copy()
        wait(threads, _CLOSE_SECONDS)
        self.abandon()
        wait(threads, _CLOSE_SECONDS)  # A transaction that is under way still has its connection.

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
                # Corpora that are nearly due come along, so that they share the statements.
                self.start(partial(self._work_off, time.monotonic() + self._delay / 4))

    def _work_off(self, until: float) -> None:
        """One round, of the corpora that are due by then. A failure ends it."""
        threading.current_thread().name = "session-memory-backlog"
        leave_loop()
        together = defaultdict(list)
        with self._lock:
            for index, key in [job for job, due in self._due.items() if due <= until]:
                del self._due[index, key]
                together[index].append(key)
        batches = [(i, keys) for i in together for keys in batch_iterate(_BATCH, together[i])]
        failed = dropwhile(lambda batch: self._attempt(*batch), batches)
        left = [(index, key) for index, keys in failed for key in keys]
        with self._lock:
            require_wanted()
            # Another corpus goes first next time, so that a bad one holds up no other.
            self._due |= dict.fromkeys(left[1:] + left[:1], 0)
            self._wakes_at = math.inf
            self._wake_at(min(self._due.values(), default=math.inf))

    def _attempt(self, index: Index, keys: list[int]) -> bool:
        try:
            if work := self._work():
                work(index, keys)
        except (Exception, CancelledError) as error:  # An async model may cancel its own call.
            require_wanted()
            message = "Indexing failed, and will be tried again. No message is lost. %s"
            logger.warning(message, repr(error))
            self._backoff.failed(error)
            return False
        self._backoff.succeeded()
        return True
