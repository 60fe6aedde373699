"""Catching the index up with what was written: in a search, or in the background after a commit.

Text is read and analysed with no lock held. A segment is then stored only if its items are still
as they were, so that nothing which was revised or erased meanwhile gets into the index.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from langchain_core.utils.iter import batch_iterate

from ..concurrency import require_wanted, within
from ..errors import StorageError
from ..storage.sql import Transaction
from ..tree.tree import Tree
from .corpus import Corpora, Rows
from .index import MESSAGES, SIZE, Due, Index, Scope, Segment, damaged

logger = logging.getLogger(__name__)
_Built = list[tuple[Segment, Rows]]
"""New segments that start at the same number, each with the rows that it was made from."""

_READ_BATCH, _BATCH = 256, 32
"""How many segments are read in one transaction, and how many are built."""
_STORE_SECONDS = 3
"""A search waits no longer for SQLite's write lock, since it can answer without storing."""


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
