"""Making the vectors that stored items lack, with the user's model. No text is paid for twice.

A worker claims a few items in the database, sends them with no lock held, and stores the answer.
An item that the model fails on keeps its claim, for longer at each failure.
"""

import hashlib
import logging
import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from langchain_core.utils.iter import batch_iterate
from numpy.typing import NDArray

from langchain_session_memory.backoff import Fault, fault_of
from langchain_session_memory.concurrency import finishes, require_wanted
from langchain_session_memory.errors import ProviderError, SessionMemoryError
from langchain_session_memory.search import indexing
from langchain_session_memory.search.corpus import Rows, Shelves
from langchain_session_memory.search.index import Claim, Segment, add_model, known_models
from langchain_session_memory.search.indexing import Backlog
from langchain_session_memory.search.services import (
    MAX_PIECES,
    PIECE_CHARS,
    ModelCalls,
    PausedError,
    halves,
    pieces,
)
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.times import now
from langchain_session_memory.tree.cache import Cache
from langchain_session_memory.tree.unit_of_work import Trees

logger = logging.getLogger(__name__)


BATCH = 10
"""The texts in one request. Some services take no more."""
_CALL_SECONDS = 120
_TOO_LONG = re.compile(r"long|large|length|token|context", re.IGNORECASE)
_SHORT_CHARS = 100
_SAME_MODEL = 0.995
"""Hosted models do not repeat their answers exactly, so probes are compared by cosine."""
_PROBE = "On 3 March we drove the car to Oslo for dinner; the code failed, так бывает, 谢谢."

Floats = NDArray[np.float32]
Made = bytes | Fault
"""A text's vectors, at a byte a dimension, or how the model failed on it while it took others."""


class Embedder:
    def __init__(self, embeddings: Embeddings, cache: Cache) -> None:
        self.calls = ModelCalls(embeddings)
        self.accepted = 0
        """How many requests for vectors the model has answered."""
        self._crashes = 0
        self._cache, self._identity = cache, object()
        names = (getattr(embeddings, field, None) for field in ("model", "model_name", "model_id"))
        self._name = next((name for name in names if isinstance(name, str)), "")
        self._probe: Floats | None = None
        self._key: int | None = None

    def query(self, text: str) -> Floats:
        """Return the query's vector, at length 1."""
        dimensions = len(self.probe())
        try:
            answer = self.calls(_CALL_SECONDS, "embed_query", pieces(text)[0])
            vector: Floats = _checked([answer], 1, dimensions)[0]
        except Exception as error:
            with self.calls.backing_off():  # One user's odd query must not pause the others' model.
                if fault_of(error).is_the_services:
                    raise
                self.calls(_CALL_SECONDS, "embed_query", _PROBE)
            raise
        return vector

    def documents(self, texts: Mapping[int, str], made: dict[int, Made]) -> None:
        """Embed numbered texts into `made`. If the model fails, that keeps what was finished.

        Each piece is cached as it arrives, so a text that is tried again pays only for the rest.
        """
        split = {number: pieces(text) for number, text in texts.items()}
        every = [piece for text in split.values() for piece in text]
        known = {piece: data for piece in every if (data := self._cache.get(self._name_of(piece)))}
        try:
            with self.calls.backing_off():
                for batch in batch_iterate(BATCH, [piece for piece in every if piece not in known]):
                    self._send(batch, known, is_first=True)
        finally:
            made |= {n: whole for n in split if (whole := _joined(split[n], known))}

    def probe(self) -> Floats:
        """Return the model's vector of a fixed sentence, which tells it from other models."""
        if self._probe is None:
            with self.calls.backing_off():
                self._probe = self._embedded([_PROBE])[0]
        return self._probe

    def key(self, database: Database) -> int:
        """Return the number that this model's vectors are stored under."""
        probe = self.probe()

        def find(tx: Transaction) -> int | None:
            for key, name, data in known_models(tx):
                other = np.frombuffer(data, "<f4")
                if name == self._name and len(other) == len(probe) and other @ probe > _SAME_MODEL:
                    return key
            return None

        def add(tx: Transaction) -> None:
            # The key is chosen first, so that two processes that add one model choose the same.
            key = max((key for key, _, _ in known_models(tx)), default=0) + 1
            if find(tx) is None:
                add_model(tx, key, self._name, probe.astype("<f4").tobytes())

        while self._key is None:
            self._key = database.read(find)
            if self._key is None:
                database.write(None, add)
        return self._key

    def _send(self, batch: list[str], known: dict[str, Made], *, is_first: bool = False) -> None:
        try:
            vectors = self._embedded(batch)
        except Exception as error:
            if fault_of(error).is_the_services:
                raise
            if is_first or len(batch) == 1:
                self._embedded([_PROBE])  # If the model fails on this too, no text is to blame.
            self._narrow_down(batch, known, error, is_first)
            return
        self.accepted, self._crashes = self.accepted + 1, 0
        self.calls.backoff.succeeded()
        small = np.rint(vectors * (127 / np.abs(vectors).max(axis=1, keepdims=True)))
        for piece, vector in zip(batch, small.astype(np.int8), strict=True):
            known[piece] = vector.tobytes()
            self._cache.put(self._name_of(piece), known[piece], 600 + len(vector))

    def _narrow_down(
        self, batch: list[str], known: dict[str, Made], error: Exception, is_first: bool
    ) -> None:
        """Find the piece that the model fails on, and embed the others."""
        piece, fault = batch[0], fault_of(error)
        if half := len(batch) // 2:
            self._send(batch[:half], known)
            self._send(batch[half:], known)
        elif len(piece) > _SHORT_CHARS and _TOO_LONG.search(str(error)[:300]):
            self._send(halves(piece), known)
            known[piece] = _joined(halves(piece), known)
        elif is_first and fault is not Fault.TEXT:
            self._send(batch, known)  # It may have been chance.
        else:
            logger.warning("The embedding model refuses a text (%s).", type(error).__name__)
            known[piece] = fault
            self._crashes += fault is Fault.CRASH
            if fault is Fault.CRASH and self._crashes > 1:
                raise error  # With no success in between, it is the service after all.

    def _embedded(self, texts: list[str]) -> Floats:
        answer = self.calls(_CALL_SECONDS, "embed_documents", texts)
        return _checked(answer, len(texts), None if self._probe is None else len(self._probe))

    def _name_of(self, piece: str) -> Hashable:
        return self._identity, hashlib.blake2b(piece.encode(), digest_size=16).digest()


def as_rows(data: bytes, dimensions: int) -> NDArray[np.int8]:
    """Return stored vectors as a matrix."""
    return np.frombuffer(data, np.int8).reshape(-1, dimensions)


def _joined(parts: list[str], known: dict[str, Made]) -> Made:
    """Return the vectors of all the parts, or a fault of one. It is empty if some were not sent."""
    found = [known.get(part) for part in parts]
    faults = [made for made in found if isinstance(made, Fault)]
    if faults or None in found:
        return faults[0] if faults else b""
    return b"".join(made for made in found if isinstance(made, bytes))


def _checked(answer: Any, count: int, dimensions: int | None) -> Floats:
    vectors = np.asarray(answer, np.float32)
    if vectors.ndim != 2 or vectors.shape != (count, dimensions or vectors.shape[1]):
        raise ValueError(f"it returned vectors of shape {vectors.shape} for {count} texts")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise ValueError("it returned a vector that is all zeros, or not finite")
    unit: Floats = vectors / lengths
    return unit


_SECOND = 10**6
_CLAIM_SECONDS = 30
"""After so long, other workers take it that the one with the claim has died."""
_POLL_SECONDS = 0.1
_FOR_GOOD = 16
_WEIGHTS = {Fault.CRASH: 1, Fault.UNKNOWN: 3, Fault.TEXT: _FOR_GOOD}
"""As how many failures a fault counts. After n of them, a text rests for 4**n seconds."""
_OUTAGE_SECONDS, _THROTTLE_SECONDS, _MIDWAY_SECONDS = 5, 35, 100
"""For how long `reindex` tries again. It is most patient once the model has taken some texts."""


class Filler:
    def __init__(self, trees: Trees, embedder: Embedder, backlog: Backlog) -> None:
        self._trees = trees
        self._embedder = embedder
        self._backlog = backlog
        self._identity = object()

    def catch_up(self, shelves: Shelves, keys: list[int]) -> None:
        """Embed what the shelves lack and nobody has claimed."""
        cache = self._trees.caches.windows
        for segment in indexing.segments(self._trees, shelves, keys):
            if not cache.get(done := (self._identity, segment.stamp)):
                with _as_provider_error():
                    cache.put(done, not self.fill(shelves, segment, waits_below=0), 500)

    def complete(self, every: Iterable[tuple[Shelves, int]]) -> None:
        """Embed all that the shelves lack, or raise `ProviderError`."""
        at_first, refused = self._embedder.accepted, 0
        for shelves, key in every:
            for segment in indexing.segments(self._trees, shelves, [key]):
                with _as_provider_error():
                    refused += self._patiently(shelves, segment, at_first)
        if refused:
            raise ProviderError(
                f"The embedding model refused {refused} of the texts, which are found by their "
                "words alone. All else is indexed."
            )

    def fill(self, shelves: Shelves, segment: Segment, waits_below: int = 1) -> int:
        """Embed the segment's items, and count those that are left under a claim.

        A claim with fewer failures than `waits_below` is waited for, and the backlog gets the rest.
        """
        database, gone = self._trees.database, set[int]()
        model = self._embedder.key(database)
        while True:
            require_wanted()
            lacking = database.read(lambda tx: shelves.index.unembedded(tx, segment, model))
            claims = {number: claim for number, claim in lacking.items() if number not in gone}
            if free := [number for number, claim in claims.items() if claim.until <= now()]:
                gone |= self._embed(shelves, segment, model, free[:BATCH])
            elif any(claim.failures < waits_below for claim in claims.values()):
                finishes(Future(), _POLL_SECONDS)
            else:
                break
        if ends := [claim.until for claim in claims.values() if claim.failures < _FOR_GOOD]:
            self._backlog.add(shelves.index, segment.shelf, (min(ends) - now()) / _SECOND)
        return len(claims)

    def _patiently(self, shelves: Shelves, segment: Segment, at_first: int) -> int:
        embedder = self._embedder
        accepted, since = -1, 0.0
        while True:
            while left := embedder.calls.backoff.left():
                finishes(Future(), min(left, 1))
            try:
                return self.fill(shelves, segment, waits_below=2)
            except SessionMemoryError:
                raise
            except Exception as error:
                if accepted != embedder.accepted:
                    accepted, since = embedder.accepted, time.monotonic()
                # A pause means that another thread's call failed first, perhaps on a throttle.
                throttled = isinstance(error, PausedError) or fault_of(error) is Fault.THROTTLE
                limit = _THROTTLE_SECONDS if throttled else _OUTAGE_SECONDS
                if time.monotonic() - since > (limit if accepted == at_first else _MIDWAY_SECONDS):
                    raise

    def _embed(self, shelves: Shelves, segment: Segment, model: int, items: list[int]) -> set[int]:
        """Embed the first few of the items. Return those that turn out to have no text any more."""
        database, index, shelf = self._trees.database, shelves.index, segment.shelf
        rows, texts = database.read(partial(self._texts, shelves, segment, items), snapshot=True)
        if rows is None or not texts:
            return set(items)
        taken, size = [], 0
        for number, text in texts.items():
            if size < BATCH * PIECE_CHARS:
                taken.append(number)
            size += len(text)

        def unchanged(tx: Transaction, numbers: Iterable[int]) -> list[int]:
            """Lock the shelf. A text may have been revised or erased since it was read."""
            locked = shelves.rows(tx, [shelf], segment.first, lock="wait").get(shelf)
            return [number for number in numbers if shelves.unchanged(rows, locked, [number])]

        def claim(tx: Transaction) -> dict[int, Claim]:
            sound, lacking = unchanged(tx, taken), index.unembedded(tx, segment, model)
            free = (n for n in sound if n in lacking and lacking[n].until <= now())
            mine = {n: Claim(lacking[n].failures, now() + _CLAIM_SECONDS * _SECOND) for n in free}
            index.put_claims(tx, shelf, model, mine)
            return mine

        def save(tx: Transaction) -> None:
            vectors, resting = {}, {}
            for number in unchanged(tx, mine):
                if isinstance(result := made.get(number), bytes):
                    vectors[number] = result
                elif result or mine[number].failures:
                    resting[number] = _after(mine[number], result)
            index.release(tx, shelf, list(mine))
            index.put_vectors(tx, shelf, model, vectors)
            index.put_claims(tx, shelf, model, resting)

        made: dict[int, Made] = {}
        if mine := database.write(f"index {shelf}", claim):
            try:
                self._embedder.documents({number: texts[number] for number in mine}, made)
            finally:
                database.write(f"index {shelf}", save)
        return set(items) - texts.keys()

    def _texts(
        self, shelves: Shelves, segment: Segment, items: list[int], tx: Transaction
    ) -> tuple[Rows | None, dict[int, str]]:
        rows = shelves.rows(tx, [segment.shelf], segment.first).get(segment.shelf)
        texts = shelves.texts(self._trees, tx, rows, items) if rows else ()
        return rows, {t.item: t.text[: PIECE_CHARS * MAX_PIECES] for t in texts if t.text}


def _after(claim: Claim, fault: Fault | None) -> Claim:
    """Return the claim on a text that the model failed on, or with None did not get to."""
    failures = min(claim.failures + (_WEIGHTS[fault] if fault else 0), _FOR_GOOD)
    return Claim(failures, now() + 4**failures * _SECOND if fault else 0)


@contextmanager
def _as_provider_error() -> Iterator[None]:
    try:
        yield
    except SessionMemoryError:
        raise
    except Exception as error:
        raise ProviderError(f"The embedding model failed: {error!r}") from error
