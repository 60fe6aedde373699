"""Running a search, and keeping the index up with what this process writes."""

import weakref
from dataclasses import replace
from datetime import datetime

from langchain_session_memory.index.segment import ITEM, Segment
from langchain_session_memory.index.tables import ENTRIES, MESSAGES, Index, require_index
from langchain_session_memory.search import ranking, watermark
from langchain_session_memory.search.backlog import Backlog
from langchain_session_memory.search.hits import Asker, Hit, hits
from langchain_session_memory.search.query import Query
from langchain_session_memory.search.shelves import BLOCKS, SESSIONS, Scope
from langchain_session_memory.storage.tables import blocks, sessions
from langchain_session_memory.storage.tables.blocks import BlockRow, EntryRow
from langchain_session_memory.storage.times import ALL_TIME, time_range
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import Progress, Store
from langchain_session_memory.validation import check_count

_WORDS_DELAY = 300
"""The seconds after a write until it is indexed, so that one batch covers many turns."""


class Searcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._backlog = Backlog(self._catch_up, _WORDS_DELAY)
        weakref.finalize(self, self._backlog.close, finish=False)
        if not store.codec.opaque:
            store.on_write = self._written

    def messages(
        self,
        scope: Scope,
        text: str,
        limit: int,
        since: datetime | None = None,
        until: datetime | None = None,
        asker: Asker | None = None,
    ) -> list[Hit]:
        """Return the best matches in the sessions of a scope."""
        store = self._store
        check_count(limit, "limit", 0)
        require_index(store.codec)
        query, times = Query.parse(text), time_range(since, until)
        scanned = [
            ranking.scan(query, segment, _excluded(segment, times, asker))
            for segment in watermark.segments(store, SESSIONS, scope)
        ]
        ranked = ranking.by_words(query, scanned)
        found = store.database.read(lambda tx: hits(store, tx, query, iter(ranked), limit, asker))
        step = max((place.score for place, _ in found), default=0)
        return [
            replace(hit, snippet=query.snippet(hit.snippet), score=place.score + step * place.tier)
            for place, hit in found
        ]

    def entries(self, block: BlockRow | None, text: str, limit: int) -> list[EntryRow]:
        """Return the entries of a block that match best."""
        store = self._store
        require_index(store.codec)
        query = Query.parse(text)
        if block is None:
            return []
        scanned = [ranking.scan(query, s) for s in watermark.segments(store, BLOCKS, [block.key])]
        best = [place.item for place in ranking.by_words(query, scanned)[:limit]]
        rows = store.database.read(lambda tx: blocks.numbered_entries(tx, block.key, best))
        return [rows[number] for number in best if number in rows]

    def reindex(self, progress: Progress = iter) -> int:
        """Rebuild one session at a time, so that agents can go on. Return how many there are."""
        store = self._store
        require_index(store.codec)

        def start(tx: Transaction) -> None:
            MESSAGES.recreate(tx)
            ENTRIES.recreate(tx)

        store.database.write(None, start)
        ids = store.database.read(sessions.ids)
        for session_id in progress(ids):
            self._catch_up(MESSAGES, [store.read(session_id, lambda tree: tree.key)])
        for block in store.database.read(blocks.every):
            self._catch_up(ENTRIES, [block.key])
        return len(ids)

    def close(self) -> None:
        self._backlog.close(finish=True)

    def _written(self, index: Index, shelf: int, filled: bool) -> None:
        self._backlog.add(index, shelf, now=filled)

    def _catch_up(self, index: Index, keys: list[int]) -> None:
        watermark.catch_up(self._store, SESSIONS if index is MESSAGES else BLOCKS, keys)


def _excluded(segment: Segment, times: range, asker: Asker | None) -> bytes:
    """Return the offsets of the nodes that are outside the times or in the asking turn."""
    turn = asker.turn if asker and asker.shelf == segment.shelf else ()
    offsets = [seq - segment.first for seq in turn if segment.first <= seq <= segment.last]
    if times != ALL_TIME:
        items = enumerate(ITEM.iter_unpack(segment.items))
        offsets += [offset for offset, (_, created_at, _, _) in items if created_at not in times]
    return bytes(offsets)
