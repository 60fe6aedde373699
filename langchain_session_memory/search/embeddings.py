"""Turning text into vectors with the user's embedding model, and knowing which model that is."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from numpy.typing import NDArray

from langchain_session_memory.index.tables import add_model, known_models
from langchain_session_memory.search.model_calls import ModelCalls
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.transaction import Transaction

logger = logging.getLogger(__name__)

PIECE_CHARS, MAX_PIECES = 1000, 16
"""Small models read only some 250 tokens, so a longer text gets a vector for each piece."""
_BATCH_PIECES = 32
_SAME_MODEL = 0.995
"""Hosted models do not repeat their answers exactly, so probes are compared by cosine."""
_PROBE = "On 3 March we drove the car to Oslo for dinner; the code failed, так бывает, 谢谢."

Floats = NDArray[np.float32]
Patience = Callable[[], float]
"""Gives the seconds that the next wait may take."""


class Embedder:
    def __init__(self, embeddings: Embeddings) -> None:
        self.calls = ModelCalls(embeddings)
        names = (getattr(embeddings, field, None) for field in ("model", "model_name", "model_id"))
        self._name = next((name for name in names if isinstance(name, str)), "")
        self._probe: Floats | None = None
        self._key: int | None = None

    def query(self, text: str, patience: Patience) -> Floats:
        """Return the query's vector, at length 1."""
        dimensions = len(self.probe(patience))
        answer = self.calls(patience(), "embed_query", _sendable(text[:PIECE_CHARS]))
        vector: Floats = _checked([answer], 1, dimensions)[0]
        return vector

    def documents(
        self, texts: Iterable[tuple[int, str]], patience: Patience
    ) -> Iterator[dict[int, bytes]]:
        """Yield the vectors of numbered texts, a batch at a time and at a byte a dimension.

        A text that the model refuses is left out. If the model itself fails, this raises.
        """
        batch: dict[int, list[str]] = {}
        for number, text in texts:
            batch[number] = pieces(text)
            if sum(map(len, batch.values())) >= _BATCH_PIECES:
                yield self._batch(batch, patience)
                batch = {}
        if batch:
            yield self._batch(batch, patience)

    def probe(self, patience: Patience) -> Floats:
        """Return the model's vector of a fixed sentence, which tells it from other models."""
        if self._probe is None:
            self._probe = self._embedded([_PROBE], patience)[0]
        return self._probe

    def key(self, database: Database, patience: Patience) -> int:
        """Return the number that this model's vectors are stored under."""
        probe = self.probe(patience)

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

    def _batch(
        self, batch: dict[int, list[str]], patience: Patience, *, working: bool = False
    ) -> dict[int, bytes]:
        try:
            vectors = self._embedded([piece for text in batch.values() for piece in text], patience)
        except TimeoutError:
            raise
        except Exception as error:
            if not working:  # If the model cannot embed the probe either, no text is to blame.
                self._embedded([_PROBE], patience)
            if len(batch) == 1:
                logger.warning("The embedding model refuses a text (%s).", type(error).__name__)
                return {}
            items, half = list(batch.items()), len(batch) // 2
            first = self._batch(dict(items[:half]), patience, working=True)
            return first | self._batch(dict(items[half:]), patience, working=True)
        small = np.rint(vectors * (127 / np.abs(vectors).max(axis=1, keepdims=True))).astype(
            np.int8
        )
        ends = np.cumsum([len(text) for text in batch.values()])
        return {
            n: rows.tobytes() for n, rows in zip(batch, np.split(small, ends[:-1]), strict=True)
        }

    def _embedded(self, texts: list[str], patience: Patience) -> Floats:
        answer = self.calls(patience(), "embed_documents", texts)
        return _checked(answer, len(texts), None if self._probe is None else len(self._probe))


def pieces(text: str) -> list[str]:
    """Split a text, between words where it has any, and drop what is past the cap."""
    found, rest = list[str](), text.strip()[: PIECE_CHARS * MAX_PIECES] or text[:1]
    while rest and len(found) < MAX_PIECES:
        space = rest.rfind(" ", PIECE_CHARS // 2, PIECE_CHARS) if len(rest) > PIECE_CHARS else -1
        end = space if space > 0 else PIECE_CHARS
        found.append(_sendable(rest[:end]))
        rest = rest[end:].lstrip()
    return found


def as_rows(data: bytes, dimensions: int) -> NDArray[np.int8]:
    """Return stored vectors as a matrix."""
    return np.frombuffer(data, np.int8).reshape(-1, dimensions)


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()  # No tokenizer takes a lone surrogate.


def _checked(answer: Any, count: int, dimensions: int | None) -> Floats:
    vectors = np.asarray(answer, np.float32)
    if vectors.ndim != 2 or vectors.shape != (count, dimensions or vectors.shape[1]):
        raise ValueError(f"it returned vectors of shape {vectors.shape} for {count} texts")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise ValueError("it returned a vector that is all zeros, or not finite")
    unit: Floats = vectors / lengths
    return unit
