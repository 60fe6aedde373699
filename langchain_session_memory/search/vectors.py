"""Comparing a query with the items' vectors, and making those that are missing.

No text is paid for twice. A worker claims a few items in the database, sends them with no lock
held, and stores the answer. An item that the model fails on keeps its claim, for longer each time.
"""

import logging
import time
from asyncio import CancelledError
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from langchain_core.embeddings import Embeddings
from langchain_core.utils.iter import batch_iterate

from ..backoff import Fault, fault_of
from ..concurrency import finishes, polling, require_wanted
from ..errors import ProviderError, SessionMemoryError
from ..storage.sql import Transaction
from ..times import SECOND, now
from ..tree.unit_of_work import Trees
from . import indexing
from .backlog import Backlog
from .corpus import Corpora, Rows
from .index import Claim, Index, Segment
from .models import BATCH, MAX_PIECES, PIECE_CHARS, Embedder, Floats, Made, PausedError
from .ranking import Array, Ranking, positions, starts_of

logger = logging.getLogger(__name__)
T = TypeVar("T")

_QUERY_SECONDS = 5
_COMPARED_TOGETHER = 16
_CLAIM_SECONDS = 30
"""After so many seconds, other workers assume that the one with the claim has died."""
_POLL_SECONDS = 0.1
_FOR_GOOD = 16
_WEIGHTS = {Fault.CRASH: 1, Fault.UNKNOWN: 3, Fault.TEXT: _FOR_GOOD}
"""How many failures each fault counts as. After n failures, a text rests for 4**n seconds."""
_OUTAGE_SECONDS, _THROTTLE_SECONDS, _MIDWAY_SECONDS = 5, 35, 100
"""For how long `reindex` tries again. It is most patient once the model has taken some texts."""


class Matrix(NamedTuple):
    """The vectors of one segment."""

    offsets: bytes
    """For each vector, its item's offset. A long item has several vectors."""
    data: bytes
    lengths: bytes

    @classmethod
    def of(cls, vectors: Mapping[int, bytes], dimensions: int) -> "Matrix":
        """`vectors` has those of each item, by its offset."""
        offsets = b"".join(bytes([n]) * (len(vectors[n]) // dimensions) for n in vectors)
        data = b"".join(vectors.values())
        rows = np.frombuffer(data, np.int8).reshape(-1, dimensions).astype(np.float32)
        return cls(offsets, data, np.linalg.norm(rows, axis=1).clip(1).tobytes())


class Vectors:
    def __init__(
        self, trees: Trees, model: Embeddings, backlog: Backlog[Index, int], timeout: float
    ) -> None:
        self._trees = trees
        self._cache = trees.caches.search
        self.embedder = Embedder(model, self._cache)
        self._backlog = backlog
        self._timeout = timeout
        self._identity = object()

    def cosines(
        self, ranking: Ranking, source: Corpora[Any] | Sequence[str], also: Sequence[str] = ()
    ) -> Array | None:
        """Return each item's cosine with the query, or None if the embedding model fails.

        `source` has the items: corpora, or texts that are stored nowhere, numbered from 0. Their
        missing vectors are made first, as far as the time allows. The other items get NaN.
        The cosines of the texts in `also` follow those of the items.
        """

        def matrices(deadline: float) -> Iterator[Matrix]:
            more = self._of_texts(also, deadline) if also else {}
            if isinstance(source, Corpora):
                model = self.embedder.key(self._trees.database)
                own = self._of_corpora(source, ranking.segments, model, deadline)
            else:
                known = self._of_texts(source, deadline)
                own = (self._matrix(segment, known) for segment in ranking.segments)
            return chain(own, [Matrix.of(more, len(self.embedder.probe()))])

        return self.compare(ranking.query.text, matrices, [*ranking.sizes, len(also)])

    def compare(
        self, text: str, matrices: Callable[[float], Iterator[Matrix]], sizes: Sequence[int]
    ) -> Array | None:
        """`cosines`, for any items. `matrices` takes a deadline, and `sizes` counts their items."""
        deadline = time.monotonic() + self._timeout
        try:
            self.embedder.service.require_awake()
            soon = min(deadline, time.monotonic() + _QUERY_SECONDS)
            query = self._awaited(partial(self.embedder.query, text), soon)
            found = matrices(deadline)
        except Exception as error:
            logger.warning("Searching by words alone, as the model failed: %s", repr(error))
            return None
        return _closest(query, found, sizes)

    def catch_up(self, corpora: Corpora[Any], keys: list[int]) -> None:
        """Embed what these corpora lack and nobody has claimed."""
        for segment in indexing.segments(corpora, keys):
            if not self._cache.get(done := (self._identity, "done", segment.version)):
                self._cache.put(done, not self._fill(corpora, segment, waits_below=0), 500)

    def complete(self, segments: Iterable[tuple[Corpora[Any], Segment]]) -> None:
        """Embed all that the segments lack, or raise `ProviderError`."""
        at_first = self.embedder.accepted
        if refused := sum(self._fill_patiently(*pair, at_first) for pair in segments):
            raise ProviderError(
                f"The embedding model refused {refused} of the texts, which are found by their "
                "words alone. All else is indexed."
            )

    def _awaited(self, call: Callable[[], T], deadline: float) -> T:
        """Wait for a call until the deadline. A late one goes on, so what it pays for is kept."""
        if time.monotonic() >= deadline:
            raise TimeoutError("the search's time is up")
        service, running = self.embedder.service, self._backlog.start(call)
        if not finishes(running, deadline - time.monotonic()):
            error = service.too_slow()
            running.add_done_callback(lambda f: None if f.exception() else service.caught_up())
            raise error
        if isinstance(running.exception(), CancelledError):  # `close()` must not fail the search.
            raise TimeoutError("the call was cancelled")
        return running.result()

    def succeeds(self, embed: Callable[[], object], deadline: float) -> bool:
        try:
            self._awaited(embed, deadline)
        except Exception as error:
            logger.warning("Some texts are searched by words alone for now: %s", repr(error))
            return False
        return True

    def _of_corpora(
        self, corpora: Corpora[Any], segments: Sequence[Segment], model: int, deadline: float
    ) -> Iterator[Matrix]:
        working = True
        for segment in segments:
            if cached := self._cache.get(key := (self._identity, segment.version)):
                yield cached
                continue
            read = partial(corpora.index.vectors, segment, model)
            stored, wanted = self._trees.database.read(read), set(segment.with_text())
            if working and not wanted <= stored.keys():
                working = self.succeeds(partial(self._fill, corpora, segment), deadline)
                stored = self._trees.database.read(read)
            matrix = self._matrix(segment, stored)
            if wanted <= stored.keys():
                self._cache.put(key, matrix, 700 + sum(map(len, matrix)))
            elif not working:
                self._backlog.add(corpora.index, segment.corpus)
            yield matrix

    def _of_texts(self, texts: Sequence[str], deadline: float) -> dict[int, bytes]:
        """Embed texts that are stored nowhere. Only this process remembers which were refused."""
        keys = [(self._identity, "refused", hash(text)) for text in texts]
        wanted = {n: text for n, text in enumerate(texts) if not self._cache.get(keys[n])}
        made: dict[int, Made] = {}
        self.succeeds(partial(self.embedder.documents, wanted, made), deadline)
        for number in (n for n in wanted if made.get(n) in (Fault.TEXT, Fault.UNKNOWN)):
            self._cache.put(keys[number], True, 600)
        return {n: data for n in wanted if isinstance(data := made.get(n), bytes)}

    def _matrix(self, segment: Segment, vectors: dict[int, bytes]) -> Matrix:
        own = (n for n in range(segment.first, segment.last + 1) if n in vectors)
        return Matrix.of({n - segment.first: vectors[n] for n in own}, len(self.embedder.probe()))

    def _fill(self, corpora: Corpora[Any], segment: Segment, waits_below: int = 1) -> int:
        """Embed the segment's items, and count those that are left under a claim.

        A claim with fewer failures than `waits_below` is waited for, and the backlog gets the rest.
        """
        for _ in polling(_POLL_SECONDS):
            claims = self._embed_unclaimed(corpora, segment)
            if all(claim.failures >= waits_below for claim in claims):
                break
        if ends := [claim.until for claim in claims if claim.failures < _FOR_GOOD]:
            self._backlog.add(corpora.index, segment.corpus, (min(ends) - now()) / SECOND)
        return len(claims)

    def _fill_patiently(self, corpora: Corpora[Any], segment: Segment, at_first: int) -> int:
        embedder, pauses = self.embedder, polling(_POLL_SECONDS)
        accepted, since = -1, 0.0
        while True:
            next(pauses)
            try:
                if not embedder.service.backoff.left():
                    return self._fill(corpora, segment, waits_below=2)
            except SessionMemoryError:
                raise
            except Exception as error:
                if accepted != embedder.accepted:
                    accepted, since = embedder.accepted, time.monotonic()
                # A pause means that another thread's call failed first, perhaps on a throttle.
                throttled = isinstance(error, PausedError) or fault_of(error) is Fault.THROTTLE
                limit = _THROTTLE_SECONDS if throttled else _OUTAGE_SECONDS
                if time.monotonic() - since > (limit if accepted == at_first else _MIDWAY_SECONDS):
                    raise ProviderError(f"The embedding model failed: {error!r}") from error

    def _embed_unclaimed(self, corpora: Corpora[Any], segment: Segment) -> list[Claim]:
        """Return the claims on the items that are left."""
        database, gone = self._trees.database, set[int]()
        model = self.embedder.key(database)

        def read(items: list[int], tx: Transaction) -> tuple[Rows | None, dict[int, str]]:
            rows = corpora.rows(tx, [segment.corpus], segment.first).get(segment.corpus)
            texts = corpora.texts(tx, rows, items) if rows else ()
            return rows, {t.item: t.text[: PIECE_CHARS * MAX_PIECES] for t in texts if t.text}

        while True:
            require_wanted()
            lacking = database.read(partial(corpora.index.unembedded, segment, model))
            claims = {number: claim for number, claim in lacking.items() if number not in gone}
            free = [number for number, claim in claims.items() if claim.until <= now()][:BATCH]
            if not free:
                return list(claims.values())
            rows, texts = database.read(partial(read, free), snapshot=True)
            gone.update(free - texts.keys())
            if rows and texts:
                self._embed(corpora, segment, rows, texts)

    def _embed(
        self, corpora: Corpora[Any], segment: Segment, rows: Rows, texts: dict[int, str]
    ) -> None:
        """Claim, send and store as many of the texts as fill about one request."""
        database, index, key = self._trees.database, corpora.index, segment.corpus
        model, taken, size = self.embedder.key(database), [], 0
        for number, text in texts.items():
            if size < BATCH * PIECE_CHARS:
                taken.append(number)
            size += len(text)

        def unchanged(tx: Transaction, numbers: Iterable[int]) -> list[int]:
            """Lock the corpus. A text may have been revised or erased since it was read."""
            locked = corpora.rows(tx, [key], segment.first, index.lock_rows).get(key)
            return [number for number in numbers if corpora.unchanged(rows, locked, [number])]

        def claim(tx: Transaction) -> dict[int, Claim]:
            sound, lacking = unchanged(tx, taken), index.unembedded(segment, model, tx)
            free = (n for n in sound if n in lacking and lacking[n].until <= now())
            mine = {n: Claim(lacking[n].failures, now() + _CLAIM_SECONDS * SECOND) for n in free}
            index.put_claims(tx, key, model, mine)
            return mine

        def save(tx: Transaction) -> None:
            vectors, resting = {}, {}
            for number in unchanged(tx, mine):
                if isinstance(result := made.get(number), bytes):
                    vectors[number] = result
                elif result or mine[number].failures:
                    resting[number] = _after(mine[number], result)
            index.release(tx, key, list(mine))
            index.put_vectors(tx, key, model, vectors)
            index.put_claims(tx, key, model, resting)

        made: dict[int, Made] = {}
        if mine := database.write(f"index {key}", claim):
            try:
                self.embedder.documents({number: texts[number] for number in mine}, made)
            finally:
                database.write(f"index {key}", save)


def _closest(query: Floats, matrices: Iterator[Matrix], sizes: Sequence[int]) -> Array:
    """Return for each item the cosine of its closest piece. Few vectors are held at a time."""
    offsets, cosines = list[bytes](), []
    for batch in batch_iterate(_COMPARED_TOGETHER, matrices):
        rows = np.frombuffer(b"".join(m.data for m in batch), np.int8).reshape(-1, len(query))
        lengths = np.frombuffer(b"".join(m.lengths for m in batch), np.float32)
        cosines.append(np.einsum("ij,j->i", rows, query) / lengths)
        offsets += (matrix.offsets for matrix in batch)
    closest = np.full(sum(sizes), np.nan, np.float32)
    np.fmax.at(closest, positions(starts_of(sizes), offsets), np.concatenate(cosines))
    return closest


def _after(claim: Claim, fault: Fault | None) -> Claim:
    """Return the claim on a text that the model failed on, or with None did not get to."""
    failures = min(claim.failures + (_WEIGHTS[fault] if fault else 0), _FOR_GOOD)
    return Claim(failures, now() + 4**failures * SECOND if fault else 0)
