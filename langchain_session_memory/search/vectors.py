"""Ranking by words and by meaning together, over the vectors of a scope."""

import logging
import time
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from langchain_core.embeddings import Embeddings
from numpy.typing import NDArray

from langchain_session_memory.backoff import Fault
from langchain_session_memory.concurrency import finishes
from langchain_session_memory.search import ranking
from langchain_session_memory.search.corpus import Shelves
from langchain_session_memory.search.embeddings import Embedder, Filler, Floats, Made, as_rows
from langchain_session_memory.search.index import Segment
from langchain_session_memory.search.indexing import Backlog
from langchain_session_memory.search.ranking import Ranked, Scanned, by_words, located, starts_of
from langchain_session_memory.search.terms import Query
from langchain_session_memory.tree.unit_of_work import Trees

logger = logging.getLogger(__name__)
T = TypeVar("T")


_MEANING = 0.2
"""What one standard deviation of similarity is worth, where the best match of words has 1."""
_PREVIOUS, _NEXT, _TWO_AWAY = 0.5, 0.2, 0.3
_LENGTH, _LENGTH_CAP = 0.15, 400
"""A longer message more often holds a fact, but a tool's long output is no better than a short."""
_BEST = 1.5
"""The item that matches best by itself gets this, or its neighbours would often outrank it."""

_ITEM = np.dtype([("to_parent", "<i4"), ("created_at", "<i8"), ("terms", "<i4"), ("chars", "<i4")])

Array = NDArray[Any]


def positions(starts: list[int], offsets: Sequence[bytes]) -> Array:
    """Turn each segment's offsets into positions in the array of all items."""
    shifts = np.repeat(starts[:-1], list(map(len, offsets)))
    found: Array = shifts + np.frombuffer(b"".join(offsets), np.uint8)
    return found


def by_meaning(query: Query, scanned: Sequence[Scanned], cosines: Array) -> Iterator[Ranked]:
    """Return the items, best first. Each shelf's segments must stand together, in order."""
    segments = [s.segment for s in scanned]
    starts, items = starts_of(segments), np.frombuffer(b"".join(s.items for s in segments), _ITEM)
    allowed = items["chars"] > 0
    allowed[positions(starts, [s.excluded for s in scanned])] = False
    words, tiers = _words(query, scanned, starts, items["terms"])
    embedded = allowed & ~np.isnan(cosines)
    own = words.copy()
    if embedded.any():
        similar = cosines[embedded]
        own[embedded] += _MEANING * (similar - similar.mean()) / max(similar.std(), 1e-6)
    scores = own + _from_neighbours(own, items["to_parent"])
    if items["to_parent"].any():
        scores += _LENGTH * np.log(np.clip(items["chars"], 1, _LENGTH_CAP))

    scores[own.argmax()] += _BEST

    found = np.flatnonzero(embedded | (words > 0))
    scores += 1 - scores.min()
    order = found[np.argsort(-(scores[found] + tiers[found] * scores.max()))]
    return located(zip(tiers[order], scores[order], order, strict=True), segments, starts)


def _words(
    query: Query, scanned: Sequence[Scanned], starts: list[int], lengths: Array
) -> tuple[Array, Array]:
    """Return each item's BM25 as a share of the best, and its tier."""
    scores, matches = np.zeros(len(lengths)), []
    for term in range(len(query.terms)):
        found = positions(starts, [s.offsets[term] for s in scanned])
        firsts = np.flatnonzero(np.diff(found, prepend=-1))
        matches.append((found[firsts], np.diff(firsts, append=len(found))))

    def having(terms: Any) -> Array:
        chosen = [np.zeros(0, int), *(matches[term][0] for term in terms)]
        return np.bincount(np.concatenate(chosen), minlength=len(lengths))

    every = having(range(len(matches)))
    if not every.any():
        return scores, every
    average = lengths[every > 0].mean()
    for where, counts in matches:
        weight = ranking.rarity(len(where), len(lengths))
        scores[where] += weight * ranking.saturated(counts, lengths[where] / average)
    tiers = ranking.ALL_TERMS * (every == len(matches))
    for terms in query.exact_terms():
        tiers += ranking.EXACT_TERMS * (having(terms) == len(terms))
    return scores / scores.max(), tiers


def _from_neighbours(own: Array, to_parent: Array) -> Array:
    """An answer seldom repeats its question's words, so each item gets a share of those near it."""
    gained, here = np.zeros(len(own)), np.arange(len(own))
    parents = np.maximum(here - to_parent, 0)
    children = np.flatnonzero(parents < here)
    grandchildren = children[parents[parents[children]] < parents[children]]
    for below, above, down, up in (
        (children, parents[children], _PREVIOUS, _NEXT),
        (grandchildren, parents[parents[grandchildren]], _TWO_AWAY, _TWO_AWAY),
    ):
        gained[below] += down * own[above]
        gained[above] += up * own[below]  # Of several branches, only the newest counts.
    return gained


_BEHIND = "Some texts are searched by words alone, until they can be embedded: %s"
_QUERY_SECONDS = 5
_ROWS_TOGETHER = 512


class _Matrix(NamedTuple):
    """The vectors of one segment."""

    offsets: bytes
    """For each vector, its item's offset. A long item has several vectors."""
    data: bytes
    lengths: bytes


class Vectors:
    def __init__(
        self, trees: Trees, embeddings: Embeddings, backlog: Backlog, timeout: float
    ) -> None:
        self._trees = trees
        self._cache = trees.caches.windows
        self._embedder = Embedder(embeddings, self._cache)
        self._backlog = backlog
        self._timeout = timeout
        self._identity = object()
        self.filler = Filler(trees, self._embedder, backlog)

    def ranked(
        self, query: Query, scanned: Sequence[Scanned], source: Shelves | Sequence[str]
    ) -> Iterator[Ranked]:
        """Rank by words and meaning, or by words alone if the embedding model fails.

        `source` has the items: shelves, or texts that are stored nowhere, numbered from 1. Their
        missing vectors are made first, as far as the time allows.
        """
        deadline, segments = time.monotonic() + self._timeout, [s.segment for s in scanned]
        embedder = self._embedder
        try:
            embedder.calls.require_awake()
            soon = min(deadline, time.monotonic() + _QUERY_SECONDS)
            vector = self._awaited(partial(embedder.query, query.text), soon)
            if isinstance(source, Shelves):
                model = embedder.key(self._trees.database)
                matrices = self._of_shelves(source, segments, model, len(vector), deadline)
            else:
                known = self._of_texts(source, deadline)
                matrices = (_matrix(segment, known, len(vector)) for segment in segments)
        except Exception as error:
            logger.warning(
                "Searching by words alone, as the embedding model failed: %s", repr(error)
            )
            return by_words(query, scanned)
        return by_meaning(query, scanned, _compared(vector, segments, matrices))

    def _awaited(self, call: Callable[[], T], deadline: float) -> T:
        """A call that takes too long goes on without the search, so what it pays for is kept."""
        if time.monotonic() >= deadline:
            raise TimeoutError("the search's time is up")
        calls, running = self._embedder.calls, self._backlog.start(call)
        if not finishes(running, deadline - time.monotonic()):
            error = calls.too_slow()
            running.add_done_callback(lambda done: None if done.exception() else calls.caught_up())
            raise error
        if isinstance(running.exception(), CancelledError):  # As by `close()`. The search answers.
            raise TimeoutError("the call was cancelled")
        return running.result()

    def _of_shelves(
        self,
        shelves: Shelves,
        segments: Sequence[Segment],
        model: int,
        dimensions: int,
        deadline: float,
    ) -> Iterator[_Matrix]:
        working, read = True, self._trees.database.read
        for segment in segments:
            if cached := self._cache.get(key := (self._identity, segment.stamp)):
                yield cached
                continue
            vectors = partial(shelves.index.vectors, segment=segment, model=model)
            stored, wanted = read(vectors), set(segment.with_text())
            if working and not wanted <= stored.keys():
                try:
                    self._awaited(partial(self.filler.fill, shelves, segment), deadline)
                except Exception as error:
                    working = False
                    logger.warning(_BEHIND, repr(error))
                stored = read(vectors)
            matrix = _matrix(segment, stored, dimensions)
            if wanted <= stored.keys():
                self._cache.put(key, matrix, 700 + sum(map(len, matrix)))
            elif not working:
                self._backlog.add(shelves.index, segment.shelf)
            yield matrix

    def _of_texts(self, texts: Sequence[str], deadline: float) -> dict[int, bytes]:
        """These texts have no row to claim, so only this process knows which were refused."""
        keys = {n: (self._identity, "refused", hash(text)) for n, text in enumerate(texts, 1)}
        wanted = {n: texts[n - 1] for n in keys if not self._cache.get(keys[n])}
        made: dict[int, Made] = {}
        try:
            self._awaited(partial(self._embedder.documents, wanted, made), deadline)
        except Exception as error:
            logger.warning(_BEHIND, repr(error))
        for number in (n for n in keys if made.get(n) in (Fault.TEXT, Fault.UNKNOWN)):
            self._cache.put(keys[number], True, 600)
        return {n: data for n in keys if isinstance(data := made.get(n), bytes)}


def _matrix(segment: Segment, stored: dict[int, bytes], dimensions: int) -> _Matrix:
    numbers = [n for n in range(segment.first, segment.last + 1) if n in stored]
    offsets = b"".join(bytes([n - segment.first]) * (len(stored[n]) // dimensions) for n in numbers)
    data = b"".join(stored[n] for n in numbers)
    lengths = np.linalg.norm(as_rows(data, dimensions).astype(np.float32), axis=1).clip(1)
    return _Matrix(offsets, data, lengths.tobytes())


def _compared(query: Floats, segments: Sequence[Segment], matrices: Iterator[_Matrix]) -> Floats:
    """Return for each item the cosine of its closest piece. Few vectors are held at a time."""
    offsets, lengths, products, held, rows = [], [], [], list[bytes](), 0
    for count, matrix in enumerate(matrices, 1):
        offsets.append(matrix.offsets)
        lengths.append(matrix.lengths)
        held.append(matrix.data)
        if (rows := rows + len(matrix.offsets)) >= _ROWS_TOGETHER or count == len(segments):
            products.append(np.einsum("ij,j->i", as_rows(b"".join(held), len(query)), query))
            held, rows = [], 0
    cosines = np.concatenate(products) / np.frombuffer(b"".join(lengths), np.float32)
    starts = starts_of(segments)
    best = np.full(starts[-1], np.nan, np.float32)
    if len(where := positions(starts, offsets)):
        firsts = np.flatnonzero(np.diff(where, prepend=-1))
        best[where[firsts]] = np.maximum.reduceat(cosines, firsts)
    return best
