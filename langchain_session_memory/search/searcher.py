"""Running a search, and keeping the index up with what this process writes."""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from copy import copy
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import islice, tee
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.embeddings import Embeddings
from langchain_core.messages import BaseMessage

from langchain_session_memory.backoff import Fault
from langchain_session_memory.errors import InvalidInputError, MissingExtraError
from langchain_session_memory.search import indexing, ranking
from langchain_session_memory.search.corpus import BLOCKS, SESSIONS, Scope, Shelves
from langchain_session_memory.search.index import (
    ENTRIES,
    ITEM,
    MESSAGES,
    SIZE,
    Index,
    Segment,
    Text,
    require_index,
)
from langchain_session_memory.search.indexing import Backlog
from langchain_session_memory.search.ranking import EXACT_TERMS, Ranked, Scanned
from langchain_session_memory.search.services import ModelCalls, sendable
from langchain_session_memory.search.terms import Query, entry_text, read_each, searchable_text
from langchain_session_memory.storage import strays
from langchain_session_memory.storage.tables import blocks, sessions
from langchain_session_memory.storage.tables.blocks import BlockRow, EntryRow
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.times import ALL_TIME, time_range, to_datetime
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.tree import Path, Tree
from langchain_session_memory.tree.unit_of_work import Progress, Trees
from langchain_session_memory.validation import check_count

if TYPE_CHECKING:
    from langchain_session_memory.search.vectors import Vectors

logger = logging.getLogger(__name__)
T = TypeVar("T")


_PHRASE_BATCH, _HIT_PHRASE_CHECKS = 200, 5000


@dataclass(frozen=True)
class Hit:
    """A message that a search found."""

    session_id: str
    node_id: str
    message: BaseMessage
    snippet: str
    score: float
    """Higher is better. Comparable only within one search."""
    on_branch: bool
    """Whether the message is on its session's current branch."""
    created_at: datetime
    """When the message was first saved, in UTC."""


class Asker(NamedTuple):
    """The run for which a model searches. It sees only current branches."""

    shelf: int
    leaf: int
    """The run's branch, which its session's head may lag behind."""
    turn: Set[int]
    """The nodes of the turn that is asking, which would otherwise be the best matches."""


def hits(
    trees: Trees,
    tx: Transaction,
    query: Query,
    ranked: Iterator[Ranked],
    limit: int,
    asker: Asker | None,
) -> list[tuple[Ranked, Hit]]:
    """Return the best messages, with each one's whole text in the place of its snippet."""
    branches: dict[int, tuple[Tree, Path]] = {}

    def placed(batch: list[Ranked]) -> Iterator[tuple[Ranked, Tree, bool]]:
        for row in sessions.by_keys(tx, list({place.shelf for place in batch} - branches.keys())):
            tree = trees.tree(tx, row)
            leaf = asker.leaf if asker and asker.shelf == row.key else row.leaf
            # A head as deep as its number has every earlier node on its path, which saves a query.
            is_straight = leaf == row.leaf == row.message_count
            branches[row.key] = tree, Path([(1, leaf)]) if is_straight else tree.path(leaf)
        for place in (place for place in batch if place.shelf in branches):
            tree, path = branches[place.shelf]
            if (on_branch := path.holds(place.item)) or not asker:
                yield place, tree, on_branch

    # The index has no word order, so only a message's text tells whether it holds a phrase.
    found, exact, checked = list[tuple[Ranked, Hit]](), 0, 0
    size = max(limit, _PHRASE_BATCH) if query.phrases else limit
    while batch := list(islice(ranked, size)):
        for place, hit in _read(placed(batch)):
            quotes = query.exact_matches(hit.snippet)
            if quotes or not query.is_exact:
                found.append((place.lifted(quotes), hit))
            exact += quotes > 0
            checked += 1
        more_may_quote = (
            query.phrases and batch[-1].tier >= EXACT_TERMS and checked < _HIT_PHRASE_CHECKS
        )
        if exact >= limit or ((query.is_exact or len(found) >= limit) and not more_may_quote):
            break
    return sorted(found, key=lambda pair: pair[0], reverse=True)[:limit]


def _read(batch: Iterator[tuple[Ranked, Tree, bool]]) -> Iterator[tuple[Ranked, Hit]]:
    by_tree: dict[Tree, dict[int, tuple[Ranked, bool]]] = defaultdict(dict)
    for place, tree, on_branch in batch:
        by_tree[tree][place.item] = place, on_branch

    def read(tree: Tree, row: NodeRow, body: Body) -> tuple[Ranked, Hit]:
        place, on_branch = by_tree[tree][row.seq]
        where, when = (tree.session.id, tree.node_id(row.seq)), to_datetime(row.created_at)
        return place, Hit(*where, body.message(), searchable_text(body), 0, on_branch, when)

    for tree, places in by_tree.items():
        found = read_each(tree, tree.nodes.get(places), partial(read, tree), [])
        # A message may have been erased since the ranking.
        yield from ((place, hit) for place, hit in found if hit.snippet)


CANDIDATES = 30
_CHARS = 2000
_WEIGHT = 1.25
"""The reranker reads no neighbours, so its scores are added to our order, at this weight."""


class Reranker:
    def __init__(self, compressor: BaseDocumentCompressor, timeout: float) -> None:
        self._calls = ModelCalls(compressor)
        self._timeout = timeout

    def rescored(self, query: Query, ranked: list[Ranked], texts: Sequence[str]) -> list[Ranked]:
        """Return the ranks in the same order, with new scores unless the reranker fails."""
        best, rest = ranked[:CANDIDATES], ranked[CANDIDATES:]
        if len(best) < 2:
            return ranked
        documents = [
            Document(
                sendable(text if len(text) <= _CHARS else query.snippet(text, _CHARS)),
                metadata={"candidate": number},
            )
            for number, text in enumerate(texts[:CANDIDATES])
        ]
        asked = sendable(query.text)
        try:
            self._calls.require_awake()
            with self._calls.backing_off(unless=Fault.TEXT):
                answer = self._calls(self._timeout, "compress_documents", documents, asked)
                theirs = _scores(list(answer), documents)
            self._calls.backoff.succeeded()
        except Exception as error:
            logger.warning("The hits are not reranked, as the reranker failed: %r", error)
            return ranked
        ours = _standardised([-position for position in range(len(best))])
        sums = [a + _WEIGHT * b for a, b in zip(ours, _standardised(theirs), strict=True)]
        floor = max((place.score for place in rest), default=0) + 1 - min(sums)
        return [p._replace(score=floor + s) for p, s in zip(best, sums, strict=True)] + rest


def _scores(answer: list[Document], documents: list[Document]) -> list[float]:
    """Return a score for each document. Many rerankers give only an order, and only of the best."""
    by_text = {d.page_content: number for number, d in enumerate(documents)}
    given = [d.metadata.get("relevance_score") for d in answer]
    scores = [float(score) for score in given if score is not None]
    if len(scores) < len(answer) or not all(map(math.isfinite, scores)) or not answer:
        scores, dropped = [-math.log(n + 1) for n in range(len(answer))], -math.log(len(documents))
    else:
        dropped = min(scores) - (pstdev(scores) or 1)
    numbers = (d.metadata.get("candidate", by_text.get(d.page_content)) for d in answer)
    found = dict(zip(numbers, scores, strict=True))
    return [found.get(number, dropped) for number in range(len(documents))]


def _standardised(values: list[float]) -> list[float]:
    mean, spread = fmean(values), pstdev(values) or 1
    return [(value - mean) / spread for value in values]


_WORDS_DELAY, _VECTORS_DELAY = 300, 1
"""The seconds from a write to its indexing. Words are quick to catch up, so they can wait long."""
_PHRASE_CHECKS = 200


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
        delay = _WORDS_DELAY if embeddings is None else _VECTORS_DELAY
        self._backlog = Backlog(self._in_background, delay)
        weakref.finalize(trees, self._backlog.abandon)
        self._vectors = _vectors(self._trees, embeddings, self._backlog, timeout)
        self._reranker = None if reranker is None else Reranker(reranker, timeout)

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
        trees = self._trees
        check_count(limit, "limit", 0)
        require_index(trees.codec)
        query, times = Query.parse(text), time_range(since, until)
        errors: list[Exception] = []
        segments = indexing.segments(trees, SESSIONS, scope, errors)
        scanned = [ranking.scan(query, s, _excluded(s, times, asker)) for s in segments]
        if errors and not any(any(s.segment.items) for s in scanned):
            raise errors[0]  # Nothing at all can be read, as with the wrong serde.
        # A read may run twice, and each run needs the ranking from its start.
        (ranked,) = tee(self._ranked(query, scanned, SESSIONS), 1)
        wanted = max(limit, CANDIDATES) if self._reranker else limit
        found = trees.database.read(
            lambda tx: hits(trees, tx, query, copy(ranked), wanted, asker), snapshot=True
        )
        best = self._reranked(query, [(place, hit.snippet, hit) for place, hit in found])[:limit]
        step = max((place.score for place, _ in best), default=0)
        return [
            replace(hit, snippet=query.snippet(hit.snippet), score=place.score + step * place.tier)
            for place, hit in best
        ]

    def entries(self, block: BlockRow | None, text: str, limit: int) -> list[EntryRow]:
        """Return the entries of a block that match best."""
        trees = self._trees
        require_index(trees.codec)
        query = Query.parse(text)
        if block is None:
            return []
        scanned = (ranking.scan(query, s) for s in indexing.segments(trees, BLOCKS, [block.key]))
        ranked = self._candidates(query, self._ranked(query, scanned, BLOCKS), limit)
        numbers = [place.item for place in ranked]
        rows = trees.database.read(lambda tx: blocks.numbered_entries(tx, block.key, numbers))
        texts = {number: entry_text(trees.codec, row) for number, row in rows.items()}
        return [rows[number] for number in self._best(query, ranked, texts, limit)]

    def texts(self, texts: Sequence[str], text: str, limit: int) -> list[int]:
        """Return the positions of the best matches among texts that have no stored index."""
        query, numbered = Query.parse(text), [Text(*pair) for pair in enumerate(["", *texts])]
        pages = (numbered[first : first + SIZE] for first in range(0, len(numbered), SIZE))
        segments = (Segment(0, page[0].item).extended(page, page[-1].item) for page in pages)
        ranked = self._ranked(query, (ranking.scan(query, s) for s in segments), texts)
        candidates = self._candidates(query, ranked, limit)
        return [n - 1 for n in self._best(query, candidates, dict(enumerate(texts, 1)), limit)]

    def reindex(self, progress: Progress = iter, skip: Container[str] = ()) -> int:
        """Rebuild one session at a time, so that agents can go on. Return how many there are.

        `skip` has the labels of blocks whose entries no search reads.
        """
        trees = self._trees
        require_index(trees.codec)

        def start(tx: Transaction) -> None:
            with strays.own_schema_change(tx):
                MESSAGES.repair(tx)
                ENTRIES.repair(tx)

        trees.database.write(None, start)
        ids = trees.database.read(sessions.ids)

        def rebuilt() -> Iterator[tuple[Shelves, int]]:
            any_read, errors = False, list[Exception]()
            for session_id in progress(ids):
                key = trees.read(session_id, lambda tree: tree.key)
                read, unread = self._rebuild(SESSIONS, key)
                any_read, errors = any_read or read, errors or unread
                yield SESSIONS, key
            if errors and not any_read:
                raise errors[0]  # As in a search.
            for block in trees.database.read(blocks.every):
                if block.label not in skip:
                    self._rebuild(BLOCKS, block.key)
                    yield BLOCKS, block.key

        if self._vectors:
            self._vectors.filler.complete(rebuilt())
        else:
            list(rebuilt())
        return len(ids)

    def close(self) -> None:
        self._backlog.close()

    def _ranked(
        self, query: Query, unsorted: Iterable[Scanned], source: Shelves | Sequence[str]
    ) -> Iterator[Ranked]:
        scanned = sorted(unsorted, key=lambda s: s.segment[:2])
        # The words find all that holds a code or a phrase, unless it has only common words.
        if (
            self._vectors
            and scanned
            and query.text.strip()
            and not (query.is_exact and query.terms)
        ):
            return self._vectors.ranked(query, scanned, source)
        return ranking.by_words(query, scanned)

    def _candidates(self, query: Query, ranked: Iterator[Ranked], limit: int) -> list[Ranked]:
        more = _PHRASE_CHECKS if query.phrases else CANDIDATES if self._reranker else 0
        return list(islice(ranked, max(limit, more)))

    def _best(
        self, query: Query, ranked: list[Ranked], texts: dict[int, str], limit: int
    ) -> list[int]:
        read = ((place, texts[place.item]) for place in ranked if place.item in texts)
        found = [
            (place.lifted(quotes), text, place.item)
            for place, text in read
            if (quotes := query.exact_matches(text)) or not query.is_exact
        ]
        return [item for _, item in self._reranked(query, sorted(found, reverse=True))[:limit]]

    def _reranked(self, query: Query, found: list[tuple[Ranked, str, T]]) -> list[tuple[Ranked, T]]:
        ranked = [place for place, _, _ in found]
        if self._reranker:
            ranked = self._reranker.rescored(query, ranked, [text for _, text, _ in found])
        pairs = zip(ranked, (value for _, _, value in found), strict=True)
        return sorted(pairs, key=lambda pair: pair[0], reverse=True)

    def written(self, index: Index, shelf: int, filled: bool) -> None:
        """Index new text later, or at once if it has filled a segment."""
        if not self._trees.codec.opaque:
            self._backlog.add(index, shelf, 0 if filled else None)

    def _in_background(self, index: Index, keys: list[int]) -> None:
        shelves = SESSIONS if index is MESSAGES else BLOCKS
        indexing.catch_up(self._trees, shelves, keys)
        if self._vectors:
            self._vectors.filler.catch_up(shelves, keys)

    def _rebuild(self, shelves: Shelves, key: int) -> tuple[bool, list[Exception]]:
        def clear(tx: Transaction) -> None:
            shelves.rows(tx, [key], 0, lock="wait")
            shelves.index.start_over(tx, key)

        self._trees.database.write(f"index {key}", clear)
        return indexing.catch_up(self._trees, shelves, [key])


def _vectors(
    trees: Trees, embeddings: Embeddings | None, backlog: Backlog, timeout: float
) -> "Vectors | None":
    if embeddings is None:
        return None
    try:
        from langchain_session_memory.search.vectors import Vectors
    except ImportError as error:
        raise MissingExtraError.of("Search by meaning", "embeddings") from error
    return Vectors(trees, embeddings, backlog, timeout)


def _excluded(segment: Segment, times: range, asker: Asker | None) -> bytes:
    """Return the offsets of the nodes that are outside the times or in the asking turn."""
    turn = asker.turn if asker and asker.shelf == segment.shelf else ()
    offsets = [seq - segment.first for seq in turn if segment.first <= seq <= segment.last]
    if times != ALL_TIME:
        items = enumerate(ITEM.iter_unpack(segment.items))
        offsets += [offset for offset, (_, created_at, _, _) in items if created_at not in times]
    return bytes(offsets)
