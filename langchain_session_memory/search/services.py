"""Calling the user's embedding model or reranker, with texts of a size that it takes."""

import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_session_memory.backoff import Backoff, Fault, fault_of
from langchain_session_memory.concurrency import sync_or_async, within

PIECE_CHARS, MAX_PIECES = 1000, 16
"""Small models read only some 250 tokens, so a longer text gets a vector for each piece."""
_PIECE_TOKENS = 500
"""Many models refuse more than 512 tokens, or drop the rest, so a dense piece is cut again."""
_PLAIN = str.maketrans("", "", string.ascii_letters + " ")


def pieces(text: str) -> list[str]:
    """Split a text, between words where it has any, and drop what is past the cap."""
    found = list[str]()
    rest = sendable(text.strip()[: PIECE_CHARS * MAX_PIECES]) or "-"  # A blank text is refused.
    while rest and len(found) < MAX_PIECES:
        piece, rest = _cut(rest, PIECE_CHARS)
        found.append(piece)
    return [part for piece in found for part in _fitted(piece)]


def halves(piece: str) -> list[str]:
    return [half for half in _cut(piece, len(piece) // 2) if half]


def sendable(text: str) -> str:
    return text.encode(errors="replace").decode()  # No tokenizer takes a lone surrogate.


def _cut(text: str, size: int) -> tuple[str, str]:
    space = text.rfind(" ", size // 2, size) if len(text) > size else -1
    end = space if space > 0 else size
    return text[:end], text[end:].lstrip()


def _fitted(piece: str) -> list[str]:
    # A high estimate. A digit, a sign or a Cyrillic letter is often a token, a Chinese character
    # may be two, and an emoji one for each of its bytes.
    dense = piece.translate(_PLAIN)
    tokens = sum(1 if char < "\u0800" else 2 if char <= "\uffff" else 4 for char in dense)
    if tokens + (len(piece) - len(dense)) / 3 <= _PIECE_TOKENS:
        return [piece]
    return [part for half in halves(piece) for part in _fitted(half)]


_REST_SECONDS = 30
_PAUSED = "it is left alone for a while, since an earlier call failed or is late"


class PausedError(TimeoutError):
    """The model was not called."""


class ModelCalls:
    def __init__(self, model: object) -> None:
        self._model = model
        self._late = False
        self.backoff = Backoff()

    def __call__(self, seconds: float, method: str, *arguments: object) -> Any:
        """Return the method's answer. Raises what it raises, or `TimeoutError`."""
        if self.backoff.left() and not self._late:  # A slow model is left alone only by searches.
            raise PausedError(_PAUSED)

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
            raise PausedError(_PAUSED)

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
