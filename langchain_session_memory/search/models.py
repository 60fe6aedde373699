"""Calling the user's embedding model and reranker, with texts of a size that they take."""

import hashlib
import logging
import math
import re
import string
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.embeddings import Embeddings
from langchain_core.utils.iter import batch_iterate
from numpy.typing import NDArray
from sqlalchemy import select

from ..backoff import Backoff, Fault, fault_of
from ..concurrency import sync_or_async, within
from ..storage.database import Database
from ..storage.schema import embedding_models
from ..storage.sql import Transaction, insert_new
from ..tree.cache import Cache
from .ranking import Found, best_first, standardised
from .terms import Query

logger = logging.getLogger(__name__)
T = TypeVar("T")
Floats = NDArray[np.float32]
Made = bytes | Fault
"""A text's vectors, at a byte a dimension, or how the model failed on it while it took others."""

PIECE_CHARS, MAX_PIECES = 1000, 16
"""Small models read only some 250 tokens, so a longer text gets a vector for each piece."""
_PIECE_TOKENS = 500
"""Many models refuse more than 512 tokens, or drop the rest, so a dense piece is cut again."""
_PLAIN = str.maketrans("", "", string.ascii_letters + " ")
BATCH = 10
"""The texts in one request. Some services take no more."""
_CALL_SECONDS, _REST_SECONDS = 120, 30
_TOO_LONG = re.compile(r"long|large|length|token|context", re.IGNORECASE)
_SHORT_CHARS = 100
_SAME_MODEL = 0.995
"""Hosted models do not repeat their answers exactly, so probes are compared by cosine."""
_PROBE = "On 3 March we drove the car to Oslo for dinner; the code failed, так бывает, 谢谢."
_MODELS = select(embedding_models).order_by(embedding_models.c.key)
_ADD_MODEL = insert_new(embedding_models)

CANDIDATES, _CANDIDATE_CHARS = 30, 2000
_RERANKER_WEIGHT = 1.25
"""The reranker reads no neighbours, so its scores are added to our order, at this weight."""


class PausedError(TimeoutError):
    """The model was not called."""

    def __init__(self) -> None:
        super().__init__("it is left alone for a while, since an earlier call failed or is late")


class Service:
    """Calls a model within a time limit, and leaves it alone while it fails or is late."""

    def __init__(self, model: object) -> None:
        self._model = model
        self._late = False
        """Whether the pause is only for slowness. Then only searches go without the model."""
        self.backoff = Backoff()

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        """Return the method's answer. Raises what it raises, or `TimeoutError`."""
        if self.backoff.left() and not self._late:
            raise PausedError

        def call() -> Any:
            answer = sync_or_async(self._model, method, *arguments)
            self.caught_up()
            return answer

        if (finished := within(seconds, call, id(self._model))) is None:
            raise self.too_slow()
        return finished.result()

    def too_slow(self) -> TimeoutError:
        """Note that a wait ran out. The model is left alone for a while, or until it answers."""
        self._late, error = True, TimeoutError("it did not answer in time")
        self.backoff.failed(error, _REST_SECONDS)
        return error

    def caught_up(self) -> None:
        if self._late:
            self._late = False
            self.backoff.succeeded(fully=False)

    def require_awake(self) -> None:
        """Raise if this search is to go without the model."""
        if self.backoff.skips():
            raise PausedError

    @contextmanager
    def backing_off(self, *, unless: Fault | None = None) -> Iterator[None]:
        """Begin a pause if the block fails, unless with this fault."""
        try:
            yield
        except Exception as error:
            self._late = self._late and isinstance(error, TimeoutError)
            if fault_of(error) is not unless:
                self.backoff.failed(error)
            raise


class Embedder:
    """Sends texts in pieces and batches that the model takes, and finds those that it refuses."""

    def __init__(self, embeddings: Embeddings, cache: Cache) -> None:
        self.service = Service(embeddings)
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
            answer = self.service.call(_CALL_SECONDS, "embed_query", _pieces(text)[0])
            vector: Floats = _checked([answer], 1, dimensions)[0]
        except Exception as error:
            # One user's odd query must not pause the others' model.
            with self.service.backing_off():
                if fault_of(error).is_the_services:
                    raise
                self.service.call(_CALL_SECONDS, "embed_query", _PROBE)
            raise
        return vector

    def documents(self, texts: Mapping[int, str], made: dict[int, Made]) -> None:
        """Embed numbered texts into `made`. If the model fails, that keeps what was finished.

        Each piece is cached as it arrives, so a text that is tried again pays only for the rest.
        """
        split = {number: _pieces(text) for number, text in texts.items()}
        every = [piece for text in split.values() for piece in text]
        known = {
            piece: data for piece in every if (data := self._cache.get(self._cache_key(piece)))
        }
        try:
            with self.service.backing_off():
                for batch in batch_iterate(BATCH, [piece for piece in every if piece not in known]):
                    self._send(batch, known, is_first=True)
        finally:
            made |= {n: whole for n in split if (whole := _joined(split[n], known))}

    def probe(self) -> Floats:
        """Return the model's vector of a fixed sentence, which tells it from other models."""
        if self._probe is None:
            with self.service.backing_off():
                self._probe = self._embedded([_PROBE])[0]
        return self._probe

    def key(self, database: Database) -> int:
        """Return the number that this model's vectors are stored under."""
        probe = self.probe()

        def add(key: int, tx: Transaction) -> None:
            tx.execute(_ADD_MODEL, key=key, name=self._name, probe=probe.astype("<f4").tobytes())

        while self._key is None:
            known = database.read(lambda tx: tx.rows(_MODELS))
            for key, name, data in reversed(known):
                other = np.frombuffer(data, "<f4")
                if name == self._name and len(other) == len(probe) and other @ probe > _SAME_MODEL:
                    self._key = key
            if self._key is None:
                # Two processes that add a model at once choose the same key, and only one gets it.
                key = max((key for key, _, _ in known), default=0) + 1
                database.write(None, partial(add, key))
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
        self.service.backoff.succeeded()
        small = np.rint(vectors * (127 / np.abs(vectors).max(axis=1, keepdims=True)))
        for piece, vector in zip(batch, small.astype(np.int8), strict=True):
            known[piece] = vector.tobytes()
            self._cache.put(self._cache_key(piece), known[piece], 600 + len(vector))

    def _narrow_down(
        self, batch: list[str], known: dict[str, Made], error: Exception, is_first: bool
    ) -> None:
        """Find the piece that the model fails on, and embed the others."""
        piece, fault = batch[0], fault_of(error)
        if half := len(batch) // 2:
            self._send(batch[:half], known)
            self._send(batch[half:], known)
        elif len(piece) > _SHORT_CHARS and _TOO_LONG.search(str(error)[:300]):
            self._send(_halves(piece), known)
            known[piece] = _joined(_halves(piece), known)
        elif is_first and fault is not Fault.TEXT:
            self._send(batch, known)  # One failure may have been chance.
        else:
            logger.warning("The embedding model refuses a text (%s).", type(error).__name__)
            known[piece] = fault
            self._crashes += fault is Fault.CRASH
            if fault is Fault.CRASH and self._crashes > 1:
                raise error  # With no success in between, it is the service after all.

    def _embedded(self, texts: list[str]) -> Floats:
        answer = self.service.call(_CALL_SECONDS, "embed_documents", texts)
        return _checked(answer, len(texts), None if self._probe is None else len(self._probe))

    def _cache_key(self, piece: str) -> Hashable:
        return self._identity, hashlib.blake2b(piece.encode(), digest_size=16).digest()


class Reranker:
    def __init__(self, compressor: BaseDocumentCompressor, timeout: float) -> None:
        self._service = Service(compressor)
        self._timeout = timeout

    def reordered(self, query: Query, found: list[Found[T]]) -> list[Found[T]]:
        """Return the items with new scores for the best, or as they are if the reranker fails."""
        best, rest = found[:CANDIDATES], found[CANDIDATES:]
        if len(best) < 2:
            return found
        try:
            theirs = self._scores(query, [item.text for item in best])
        except Exception as error:
            logger.warning("The hits are not reranked, as the reranker failed: %r", error)
            return found
        scores = standardised(-np.arange(len(best))) + _RERANKER_WEIGHT * standardised(theirs)
        scores += max((item.rank.score for item in rest), default=0) + 1 - scores.min()
        for number, score in enumerate(scores.tolist()):
            best[number] = best[number]._replace(rank=best[number].rank._replace(score=score))
        return best_first(best + rest)

    def _scores(self, query: Query, texts: list[str]) -> NDArray[np.float64]:
        """Return a score for each text. Many rerankers give only an order, and only of the best."""
        size = _CANDIDATE_CHARS
        texts = [_sendable(query.snippet(t, size) if len(t) > size else t) for t in texts]
        documents = [Document(text, metadata={"candidate": n}) for n, text in enumerate(texts)]
        service, asked = self._service, _sendable(query.text)
        service.require_awake()
        with service.backing_off(unless=Fault.TEXT):
            answer = list(service.call(self._timeout, "compress_documents", documents, asked))
            given = np.array([d.metadata.get("relevance_score") for d in answer], float)
        service.backoff.succeeded()
        if answer and np.isfinite(given).all():
            dropped = given.min() - (given.std() or 1)
        else:
            given, dropped = -np.log1p(np.arange(len(answer))), -math.log(len(texts))
        by_text = {text: number for number, text in enumerate(texts)}
        numbers = (d.metadata.get("candidate", by_text.get(d.page_content)) for d in answer)
        scores = dict(zip(numbers, given, strict=True))
        return np.array([scores.get(number, dropped) for number in range(len(texts))])


def _pieces(text: str) -> list[str]:
    """Split a text, between words where it has any, and drop what is past the cap."""
    found = list[str]()
    rest = _sendable(text.strip()[: PIECE_CHARS * MAX_PIECES]) or "-"  # Models refuse a blank text.
    while rest and len(found) < MAX_PIECES:
        piece, rest = _cut(rest, PIECE_CHARS)
        found.append(piece)
    return [part for piece in found for part in _within_tokens(piece)]


def _halves(piece: str) -> list[str]:
    return [half for half in _cut(piece, len(piece) // 2) if half]


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()  # No tokenizer takes a lone surrogate.


def _cut(text: str, size: int) -> tuple[str, str]:
    space = text.rfind(" ", size // 2, size) if len(text) > size else -1
    end = space if space > 0 else size
    return text[:end], text[end:].lstrip()


def _within_tokens(piece: str) -> list[str]:
    # The estimate is high. A digit, a sign or a Cyrillic letter is often a token, a Chinese
    # character may be two, and an emoji one for each of its bytes.
    dense = piece.translate(_PLAIN)
    tokens = sum(1 if char < "\u0800" else 2 if char <= "\uffff" else 4 for char in dense)
    if tokens + (len(piece) - len(dense)) / 3 <= _PIECE_TOKENS:
        return [piece]
    return [part for half in _halves(piece) for part in _within_tokens(half)]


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
