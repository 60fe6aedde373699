"""Running a search, and keeping the index up with what this process writes."""

import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from langchain_core.documents import BaseDocumentCompressor
from langchain_core.embeddings import Embeddings
from langchain_core.utils.iter import batch_iterate

from ..errors import InvalidInputError, SearchUnavailableError
from ..storage import strays
from ..storage.sql import Transaction
from ..storage.tables import blocks, sessions
from ..storage.tables.blocks import BlockRow, EntryRow
from ..times import ALL_TIME, time_range
from ..tracing import SEARCH, span
from ..tree.unit_of_work import Progress, Trees
from ..validation import check_count
from . import indexing
from .backlog import Backlog
from .corpus import Asker, Blocks, Corpora, Hit, Sessions
from .index import SIZE, Index, Scope, Segment, Text
from .models import CANDIDATES, Reranker
from .ranking import EXACT_TERMS, PHRASE, Array, Found, Rank, Ranking, best_first, scores_of
from .terms import Query
from .vectors import Vectors

T = TypeVar("T")
K = TypeVar("K")
_Read = Callable[[list[Rank]], Iterable[Found[T]]]

_WORDS_DELAY, _VECTORS_DELAY = 300, 1
"""The seconds from a write to its indexing. Words are quick to catch up, so they can wait long."""
_READ_BATCH, _MAX_PHRASE_CHECKS = 200, 5000


class Searcher:
    def __init__(
        self,
        trees: Trees,
        embeddings: Embeddings | None = None,
        reranker: BaseDocumentCompressor | None = None,
        timeout: float = 20,
    ) -> None:
        if not isinstance(embeddings, Embeddings | None):
            raise InvalidInputError(
                f"embeddings must be LangChain Embeddings, not {embeddings!r:.80}."
            )
        if not isinstance(reranker, BaseDocumentCompressor | None):
            raise InvalidInputError(
                f"reranker must be a BaseDocumentCompressor, not {reranker!r:.80}."
            )
        # The reference is weak, so that a memory that is dropped is freed while a thread indexes.
        self._trees: Trees = weakref.proxy(trees)
        self.sessions, self._blocks = Sessions(self._trees), Blocks(self._trees)
        self._kinds: dict[Index, Corpora[Any]] = {
            corpora.index: corpora for corpora in (self.sessions, self._blocks)
        }
        delay = _WORDS_DELAY if embeddings is None else _VECTORS_DELAY
        self._backlogs: weakref.WeakSet[Backlog[Any, Any]] = weakref.WeakSet()
        self._backlog = self.backlog(self._catch_up, delay, "Indexing")
        weakref.finalize(trees, self._backlog.abandon)
        self._timeout = timeout
        self._reranker = None if reranker is None else Reranker(reranker, timeout)
        self.vectors = None if embeddings is None else self.vectors_of(embeddings)

    def vectors_of(self, embeddings: Embeddings) -> Vectors:
        return Vectors(self._trees, embeddings, self._backlog, self._timeout)

    def backlog(self, work: Callable[[K, list[T]], None], delay: float, name: str) -> Backlog[K, T]:
        """Return a new backlog, which ends when the memory is closed."""
        self._backlogs.add(backlog := Backlog(work, delay, name))
        return backlog

    def messages(
        self,
        scope: Scope,
        text: str,
        limit: int,
        since: datetime | None = None,
        until: datetime | None = None,
        asker: Asker | None = None,
        *,
        session_id: str | None = None,
    ) -> list[Hit]:
        """Return the best matches in the sessions of a scope. `session_id` is for the span."""
        with span(SEARCH, session_id):
            check_count(limit, "limit", 0)
            ranking = self.ranking(scope, text, time_range(since, until), asker)
            read = partial(self.sessions.read, asker=asker)
            best = self._best(ranking, self.sessions, read, limit)
            return [
                replace(hit, snippet=ranking.query.snippet(said), score=score)
                for (_, said, hit), score in zip(best, scores_of(best), strict=True)
            ]

    def ranking(
        self, scope: Scope, text: str, times: range = ALL_TIME, asker: Asker | None = None
    ) -> Ranking:
        """Return the messages in the sessions of a scope, ready to be ranked."""
        self._require_index()
        segments = _unless_unreadable(indexing.segments(self.sessions, scope))
        ranking = Ranking(Query.parse(text), segments, are_messages=True)
        ranking.keep_within(times)
        if asker:
            ranking.leave_out(asker.session, asker.turn)
        return ranking

    def entries(self, block: BlockRow | None, text: str, limit: int) -> list[EntryRow]:
        """Return the entries of a block that match best."""
        self._require_index()
        segments = indexing.segments(self._blocks, [block.key]) if block else ()
        ranking = Ranking(Query.parse(text), segments)
        return [e for _, _, e in self._best(ranking, self._blocks, self._blocks.read, limit)]

    def texts(self, texts: Sequence[str], text: str, limit: int) -> list[str]:
        """Return the best matches among texts that have no stored index."""

        def read(ranks: list[Rank]) -> Iterator[Found[None]]:
            return (Found(rank, texts[rank.item], None) for rank in ranks)

        pages = batch_iterate(SIZE, [Text(*pair) for pair in enumerate(texts)])
        segments = (Segment(0, page[0].item).extended(page, page[-1].item) for page in pages)
        ranking = Ranking(Query.parse(text), segments)
        return [found.text for found in self._best(ranking, texts, read, limit)]

    def reindex(self, progress: Progress = iter, skip: Container[str] = ()) -> int:
        """Rebuild one session at a time, so that agents can go on. Return how many there are.

        `skip` has the labels of blocks whose entries no search reads.
        """
        trees = self._trees
        self._require_index()

        def repair(tx: Transaction) -> None:
            with strays.own_schema_change(tx):
                for index in self._kinds:
                    index.repair(tx)

        def rebuilt() -> Iterator[tuple[Corpora[Any], Segment]]:
            keys = (trees.read(name, lambda tree: tree.key) for name in progress(ids))
            segments = (s for key in keys for s in indexing.rebuild(self.sessions, key))
            yield from ((self.sessions, segment) for segment in _unless_unreadable(segments))
            for block in trees.database.read(blocks.every):
                if block.label not in skip:
                    yield from (
                        (self._blocks, s) for s in indexing.rebuild(self._blocks, block.key)
                    )

        trees.database.write(None, repair)
        ids = trees.database.read(sessions.ids)
        if self.vectors:
            self.vectors.complete(rebuilt())
        else:
            deque(rebuilt(), maxlen=0)
        return len(ids)

    def written(self, index: Index, key: int, filled: bool = False) -> None:
        """Index a corpus's new text later, or at once if it has filled a segment."""
        if not self._trees.codec.opaque:
            self._backlog.add(index, key, 0 if filled else None)

    def close(self) -> None:
        for backlog in list(self._backlogs):
            backlog.close()

    def best(
        self,
        ranking: Ranking,
        compare: Callable[[Vectors], Array | None] | None,
        read: _Read[T],
        limit: int,
    ) -> list[Found[T]]:
        """Every search ends here: rank the items, read the best of them, and rerank those.

        `compare` gives each item's cosine with the query. It is called if meaning is to count.
        """
        query, cosines = ranking.query, None
        # The words find all that holds a code or a phrase, unless it has only signs.
        words_suffice = not query.text.strip() or (query.is_exact and query.terms)
        if compare and self.vectors and ranking.segments and not words_suffice:
            cosines = compare(self.vectors)
        if self._reranker is None:
            return _read_best(query, ranking.best(cosines), read, limit)
        found = _read_best(query, ranking.best(cosines), read, max(limit, CANDIDATES))
        return self._reranker.reordered(query, found)[:limit]

    def _best(
        self, ranking: Ranking, source: Corpora[Any] | Sequence[str], read: _Read[T], limit: int
    ) -> list[Found[T]]:
        return self.best(ranking, lambda vectors: vectors.cosines(ranking, source), read, limit)

    def _catch_up(self, index: Index, keys: list[int]) -> None:
        indexing.catch_up(self._kinds[index], keys)
        if self.vectors:
            self.vectors.catch_up(self._kinds[index], keys)

    def _require_index(self) -> None:
        if self._trees.codec.opaque:
            raise SearchUnavailableError(
                "Search is off, because the serde encrypts stored text and an index would "
                "reveal it."
            )


def _read_best(query: Query, ranks: Iterator[Rank], read: _Read[T], limit: int) -> list[Found[T]]:
    """Read the best items. The index has no word order, so phrases are checked in their text."""
    found, with_phrase, checked = list[Found[T]](), 0, 0
    size, reach = max(limit, _READ_BATCH) if query.phrases else limit, 1
    while batch := list(islice(ranks, size)):
        for rank, text, value in read(batch):
            phrases = query.exact_matches(text)
            if phrases or not query.is_exact:
                found.append(Found(rank._replace(tier=rank.tier + PHRASE * phrases), text, value))
            with_phrase += phrases > 0
            checked += 1
        may_hold_phrase = query.phrases and batch[-1].tier >= EXACT_TERMS
        keeps_checking = may_hold_phrase and checked < _MAX_PHRASE_CHECKS
        is_enough = query.is_exact or len(found) >= limit
        if with_phrase >= limit or (is_enough and not keeps_checking):
            break
        # Only some hits may be missing, as with one that is off its branch, so start with those.
        reach, most = 2 * reach, max(limit, _READ_BATCH)
        size = most if query.phrases or query.is_exact else min(reach * (limit - len(found)), most)
    return best_first(found)[:limit]


def _unless_unreadable(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Pass the segments on, and then raise if no item could be read, as with the wrong serde."""
    any_read, error = False, None
    for segment in segments:
        any_read, error = any_read or any(segment.items), error or segment.error
        yield segment
    if error and not any_read:
        raise error
