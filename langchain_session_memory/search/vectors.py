"""Keeping a vector for each indexed item, and comparing a query with them."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from langchain_core.embeddings import Embeddings

from langchain_session_memory.concurrency import require_wanted, told_of_forks, waiting
from langchain_session_memory.errors import ProviderError, SessionMemoryError
from langchain_session_memory.index.segment import ITEM, Segment, Text
from langchain_session_memory.search.embeddings import (
    MAX_PIECES,
    PIECE_CHARS,
    Embedder,
    Floats,
    Patience,
    as_rows,
)
from langchain_session_memory.search.meaning import by_meaning, positions
from langchain_session_memory.search.query import Query
from langchain_session_memory.search.ranking import Ranked, Scanned, by_words, starts_of
from langchain_session_memory.search.shelves import Rows, Shelves
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import Store

logger = logging.getLogger(__name__)

_BEHIND = "Some texts are searched by words alone, until they can be embedded: %r"
_QUERY_SECONDS = 5
_ROWS_TOGETHER = 512


class _Matrix(NamedTuple):
    """The vectors of one segment."""

    offsets: bytes
    """For each vector, its item's offset. A long item has several vectors."""
    data: bytes
    lengths: bytes
    complete: bool


class Vectors:
    def __init__(self, store: Store, embeddings: Embeddings, timeout: float) -> None:
        self._store = store
        self._cache = store.caches.windows
        self._embedder = Embedder(embeddings)
        self._timeout = timeout
        self._new_locks()
        _all_vectors.add(self)

    def _new_locks(self) -> None:
        self._locks: WeakValueDictionary[object, threading.Semaphore] = WeakValueDictionary()

    def ranked(
        self, query: Query, scanned: Sequence[Scanned], source: Shelves | Sequence[str]
    ) -> Iterator[Ranked]:
        """Rank by words and meaning, or by words alone if the embedding model fails.

        `source` has the items: shelves, or texts that are stored nowhere, numbered from 1. Their
        missing vectors are made first, as far as the time allows.
        """
        deadline, segments = time.monotonic() + self._timeout, [s.segment for s in scanned]

        def patience() -> float:
            return deadline - time.monotonic()

        try:
            self._embedder.calls.require_awake()
            vector = self._embedder.query(query.text, lambda: min(patience(), _QUERY_SECONDS))
            if isinstance(source, Shelves):
                model = self._embedder.key(self._store.database, patience)
                matrices = self._of_shelves(source, segments, model, len(vector), patience)
            else:
                known = self._of_texts(source, patience)
                matrices = (_matrix(segment, known, len(vector)) for segment in segments)
        except Exception as error:
            logger.warning("Searching by words alone, as the embedding model failed: %r", error)
            return by_words(query, scanned)
        return by_meaning(query, scanned, _compared(vector, segments, matrices))

    def catch_up(self, shelves: Shelves, segments: Iterator[Segment], patience: Patience) -> int:
        """Embed all that the segments lack, and count the texts that the model refused.

        Raises `ProviderError` if the model fails.
        """
        refused = 0
        for segment in segments:
            done = (self._embedder, "embedded", segment.stamp)
            if self._cache.get(done):
                continue
            try:
                model = self._embedder.key(self._store.database, patience)
                left = self._fill(shelves, segment, model, {}, patience)
            except SessionMemoryError:
                raise
            except Exception as error:
                raise ProviderError(f"The embedding model failed: {error!r}") from error
            self._cache.put(done, not left, 300)
            refused += left
        return refused

    def _of_shelves(
        self,
        shelves: Shelves,
        segments: Sequence[Segment],
        model: int,
        dimensions: int,
        patience: Patience,
    ) -> Iterator[_Matrix]:
        working = True
        for segment in segments:
            if cached := self._cache.get((self._embedder, segment.stamp)):
                yield cached
                continue
            stored = self._stored(shelves, segment, model)
            try:
                if working:
                    self._fill(shelves, segment, model, stored, patience)
            except Exception as error:
                working = False
                logger.warning(_BEHIND, error)
            matrix = _matrix(segment, stored, dimensions)
            if matrix.complete:
                self._cache.put((self._embedder, segment.stamp), matrix, 300 + len(matrix.data))
            else:
                self._store.on_write(shelves.index, segment.shelf, False)
            yield matrix

    def _of_texts(self, texts: Sequence[str], patience: Patience) -> dict[int, bytes]:
        keys = {number: (self._embedder, text) for number, text in enumerate(texts, 1)}
        known = {number: data for number, key in keys.items() if (data := self._cache.get(key))}
        missing = [(number, text) for number, (_, text) in keys.items() if number not in known]
        try:
            for made in self._embedder.documents(missing, patience):
                known |= made
                for number, data in made.items():
                    self._cache.put(keys[number], data, 300 + len(data) + len(texts[number - 1]))
        except Exception as error:
            logger.warning(_BEHIND, error)
        return known

    def _stored(self, shelves: Shelves, segment: Segment, model: int) -> dict[int, bytes]:
        return self._store.database.read(lambda tx: shelves.index.vectors(tx, segment, model))

    def _fill(
        self,
        shelves: Shelves,
        segment: Segment,
        model: int,
        stored: dict[int, bytes],
        patience: Patience,
    ) -> int:
        """Make and store the vectors that `stored` lacks, and add them. Count the texts refused."""
        if not _missing(segment, stored):
            return 0
        database, shelf, first = self._store.database, segment.shelf, segment.first

        def read(tx: Transaction) -> tuple[Rows | None, list[Text]]:
            rows = shelves.rows(tx, [shelf], first).get(shelf)
            texts = shelves.texts(self._store, tx, rows, _missing(segment, stored)) if rows else ()
            return rows, [
                t._replace(text=t.text[: PIECE_CHARS * MAX_PIECES]) for t in texts if t.text
            ]

        def write(before: Rows, made: dict[int, bytes], tx: Transaction) -> dict[int, bytes]:
            # A text may have been revised or erased while the model had it.
            now = shelves.rows(tx, [shelf], first, lock="wait").get(shelf)
            sound = {n: data for n, data in made.items() if shelves.unchanged(before, now, [n])}
            shelves.index.put_vectors(tx, shelf, model, sound)
            return sound

        # A search and the backlog's thread take turns, so that no text is paid for twice.
        lock = self._locks.setdefault((shelves, shelf, first), threading.Semaphore())
        with waiting():
            if not lock.acquire(timeout=max(patience(), 0)):
                raise self._embedder.calls.too_slow()
        try:
            require_wanted()
            stored |= self._stored(shelves, segment, model)
            rows, texts = database.read(read) if _missing(segment, stored) else (None, [])
            left = len(texts)
            for made in self._embedder.documents((text[:2] for text in texts), patience):
                left -= len(made)
                if rows and made:
                    stored |= database.write(f"index {shelf}", partial(write, rows, made))
            return left
        finally:
            lock.release()


def _missing(segment: Segment, stored: dict[int, bytes]) -> list[int]:
    items = enumerate(ITEM.iter_unpack(segment.items), segment.first)
    return [number for number, (_, _, _, chars) in items if chars and number not in stored]


def _matrix(segment: Segment, stored: dict[int, bytes], dimensions: int) -> _Matrix:
    numbers = [n for n in range(segment.first, segment.last + 1) if n in stored]
    offsets = b"".join(bytes([n - segment.first]) * (len(stored[n]) // dimensions) for n in numbers)
    data = b"".join(stored[n] for n in numbers)
    lengths = np.linalg.norm(as_rows(data, dimensions).astype(np.float32), axis=1).clip(1)
    return _Matrix(offsets, data, lengths.tobytes(), not _missing(segment, stored))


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


# A thread of the parent may have held a lock at the moment of the fork.
_all_vectors = told_of_forks(after=Vectors._new_locks)
