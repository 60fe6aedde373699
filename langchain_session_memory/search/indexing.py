"""Catching the index up with what was written, in the background after the commit.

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
from typing import Any, NamedTuple, TypeVar
from weakref import WeakMethod

from langchain_core.utils.iter import batch_iterate

from langchain_session_memory.backoff import Backoff
from langchain_session_memory.concurrency import (
    in_background,
    later,
    leave_loop,
    require_wanted,
    told_of_forks,
    within,
)
from langchain_session_memory.errors import StorageError
from langchain_session_memory.search.corpus import Rows, Scope, Shelves
from langchain_session_memory.search.index import MESSAGES, SIZE, Index, Segment, damaged, first_of
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees

logger = logging.getLogger(__name__)
T = TypeVar("T")


_Batch = tuple[Index, list[int]]

_BATCH = 32
_CLOSE_SECONDS = 2


class Backlog:
    """Calls `work` with batches of shelves, `delay` seconds after the first write to each.

    Nothing here is stored. What a process leaves undone, the next search or write finds again.
    """

    def __init__(self, work: Callable[[Index, list[int]], None], delay: float) -> None:
        # The reference is weak, so that work that waits keeps no memory and no connection alive.
        self._work = WeakMethod(work)
        self._delay = delay
        self._backoff = Backoff()
        self._reset()
        _backlogs.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._due: dict[tuple[Index, int], float] = {}
        self._threads: set[Future[Any]] = set()
        self._given_up: Future[None] = Future()
        self._working = self._closing = False
        self._wakes_at = math.inf

    def add(self, index: Index, shelf: int, delay: float | None = None) -> None:
        due = time.monotonic() + (self._delay if delay is None else delay)
        with self._lock:
            if not self._closing:
                self._due[index, shelf] = min(due, self._due.get((index, shelf), due))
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
            self._due, self._closing = dict.fromkeys(self._due, 0), True
            self._wake(self._wakes_at)
            threads = self._threads.copy()
        wait(threads, _CLOSE_SECONDS)
        self.abandon()
        wait(threads, _CLOSE_SECONDS)  # A transaction that is under way still has its connection.

    def abandon(self) -> None:
        """Drop the backlog. The threads stop waiting for a model, and start no further step."""
        with self._lock:
            given_up, self._given_up, self._due = self._given_up, Future(), {}
            self._working, self._closing, self._wakes_at = False, False, math.inf
            given_up.set_result(None)

    def _wake_at(self, due: float) -> None:
        """No thread waits for the time, since a process may have many memories."""
        due = max(due, time.monotonic() + self._backoff.left())
        if not self._working and due < self._wakes_at:
            self._wakes_at, wake = due, WeakMethod(self._wake)
            later(due - time.monotonic(), lambda: (alive := wake()) and alive(due))

    def _wake(self, due: float) -> None:
        with self._lock:
            if due == self._wakes_at and self._due and not self._working:
                self._working, self._wakes_at = True, math.inf
                # The thread serves every caller, so it must not inherit this one's context.
                Context().run(self.start, self._run)

    def _run(self) -> None:
        threading.current_thread().name = "session-memory-backlog"
        leave_loop()
        while batches := self._next():
            while batches and self._attempt(*batches[0]):
                del batches[0]
            left = [(index, shelf) for index, shelves in batches for shelf in shelves]
            # Another shelf goes first next time, so that one bad shelf holds up no other.
            for index, shelf in left[1:] + left[:1]:
                self.add(index, shelf, 0)

    def _next(self) -> list[_Batch]:
        with self._lock:
            require_wanted()
            now, together = time.monotonic(), defaultdict(list)
            if (soonest := min(self._due.values(), default=math.inf)) > now or self._backoff.left():
                self._working = False
                self._wake_at(soonest)
                return []
            # Shelves that are nearly due come along, so that they share the statements.
            for (index, shelf), due in list(self._due.items()):
                if due <= now + self._delay / 4:
                    del self._due[index, shelf]
                    together[index].append(shelf)
        return [(i, batch) for i in together for batch in batch_iterate(_BATCH, together[i])]

    def _attempt(self, index: Index, shelves: list[int]) -> bool:
        try:
            if work := self._work():
                work(index, shelves)
        except (Exception, CancelledError) as error:  # An async model may cancel its own call.
            require_wanted()
            logger.warning(
                "Indexing failed, and will be tried again. No message is lost. %s", str(error)
            )
            self._backoff.failed(error)
            return False
        self._backoff.succeeded()
        return True


# A forked child has no thread, and leaves its parent's backlog to its parent.
_backlogs = told_of_forks(after=Backlog._reset)


_READ_TOGETHER, _BUILT_TOGETHER = 256, 32
_STORE_SECONDS = 3
"""A search waits no longer for SQLite's write lock, since it can answer without storing."""


class _Place(NamedTuple):
    """Where a segment is due."""

    shelf: int
    first: int
    last: int
    stamp: int | None
    """The stamp of the stored segment, if there is one."""
    behind: bool


def segments(
    trees: Trees, shelves: Shelves, scope: Scope, errors: list[Exception] | None = None
) -> Iterator[Segment]:
    """Yield segments that cover all that was saved in the scope, also if none can be stored.

    Items that cannot be read are left out, and add to `errors`.
    """
    cache, behind, missing = trees.caches.windows, [], []
    for place in _places(trees, shelves, scope):
        if place.behind:
            behind.append(place)
        elif cached := cache.get((Segment, place.stamp)):
            yield cached
        else:
            missing.append(place)
    for batch in batch_iterate(_READ_TOGETHER, missing):
        found = trees.database.read(partial(_stored, shelves, batch))
        behind += (place for place in batch if (place.shelf, place.first) not in found)
        yield from (_cached(trees, segment) for segment in found.values())
    storing = True
    for built in _built(trees, shelves, behind):
        try:
            write = partial(_store, trees, shelves, built)
            if storing and (done := within(_STORE_SECONDS, write, id(trees.database))):
                done.result()
            else:
                storing = False
        except StorageError as error:
            storing = False
            logger.warning("The search index cannot be written, so searches are slower. %s", error)
        for segment, rows in built:
            if errors is not None:
                errors += rows.errors
            yield segment if rows.errors else _cached(trees, segment)


def catch_up(trees: Trees, shelves: Shelves, scope: Scope) -> tuple[bool, list[Exception]]:
    """Index all that was saved in the scope. Raises if the index cannot be written.

    Returns whether any item was read, and the errors of those that could not be.
    """
    behind = [place for place in _places(trees, shelves, scope) if place.behind]
    any_read, errors = False, []
    for built in _built(trees, shelves, behind):
        require_wanted()
        _store(trees, shelves, built)
        any_read = any_read or any(any(segment.items) for segment, _ in built)
        errors += [error for _, rows in built for error in rows.errors]
    return any_read, errors


def _places(trees: Trees, shelves: Shelves, scope: Scope) -> list[_Place]:
    def read(tx: Transaction) -> tuple[list[_Place], list[int]]:
        found, places = shelves.within(tx, scope), []
        watermarks = shelves.index.watermarks(tx, [key for key, _, _ in found])
        for key, end, unindexed in found:
            for first in range(0, end + 1 if end else 0, SIZE):
                last = min(end, first + SIZE - 1)
                reached, stamp = (not unindexed and watermarks.get((key, first))) or (-1, None)
                places.append(_Place(key, first, last, stamp, reached < last))
        return places, [key for key, _, unindexed in found if unindexed]

    require_wanted()
    places, unindexed = trees.database.read(read)
    if unindexed:
        try:
            trees.database.write(None, lambda tx: shelves.index.reset(tx, unindexed))
        except StorageError as error:
            raise damaged(error) from error
    return places


def _stored(
    shelves: Shelves, places: list[_Place], tx: Transaction
) -> dict[tuple[int, int], Segment]:
    stamps = [place.stamp for place in places if place.stamp is not None]
    found = shelves.index.get(tx, (place.shelf for place in places), stamps)
    return {(segment.shelf, segment.first): segment for segment in found}


def _built(
    trees: Trees, shelves: Shelves, places: list[_Place]
) -> Iterator[list[tuple[Segment, Rows]]]:
    """Yield batches of new segments that start at one number, each with the rows behind it."""

    def build(batch: list[_Place], tx: Transaction) -> list[tuple[Segment, Rows]]:
        # The rows are read first: a segment that is still stored after that agrees with them.
        rows = shelves.rows(tx, [place.shelf for place in batch], batch[0].first)
        stored, built = _stored(shelves, batch, tx), []
        for shelf, first, last, _, _ in (place for place in batch if place.shelf in rows):
            old = stored.get((shelf, first)) or Segment(shelf, first)
            texts = shelves.texts(trees, tx, rows[shelf], range(old.last + 1, last + 1))
            built.append((old.extended(texts, last), rows[shelf]))
        return built

    by_first = defaultdict(list)
    for place in places:
        by_first[place.first].append(place)
    for alike in by_first.values():
        for batch in batch_iterate(_BUILT_TOGETHER, alike):
            require_wanted()
            if built := trees.database.read(partial(build, batch), snapshot=True):
                yield built


def _store(trees: Trees, shelves: Shelves, built: list[tuple[Segment, Rows]]) -> None:
    def write(tx: Transaction) -> None:
        # A shelf that a save has locked is skipped, so that it holds up no search.
        now = shelves.rows(tx, [s.shelf for s, _ in built], built[0][0].first, lock="skip")
        # A segment with an unreadable item stays due, as another process may have its serde.
        sound = (
            segment
            for segment, rows in built
            if not rows.errors
            and shelves.unchanged(
                rows, now.get(segment.shelf), range(segment.first, segment.last + 1)
            )
        )
        shelves.index.put(tx, sound)

    trees.database.write(f"index {built[0][0].shelf}", write)


def _cached(trees: Trees, segment: Segment) -> Segment:
    size = 700 + len(segment.items) + len(segment.terms)
    trees.caches.windows.put((Segment, segment.stamp), segment, size)
    return segment


def note_changes(tree: Tree, written: Callable[[Index, int, bool], None] | None = None) -> None:
    """The index's part in a write. `written` learns of it after the commit."""
    before = tree.found.last_node
    if revised := {seq for seq, _ in tree.changed_nodes if seq <= before}:
        MESSAGES.outdate(tree.tx, tree.key, revised)
    if written:
        filled_a_segment = first_of(tree.session.last_node) > before
        tree.tx.on_success.append(partial(written, MESSAGES, tree.key, filled_a_segment))
