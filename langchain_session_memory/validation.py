"""Checks on the ids and numbers that callers pass."""

import math
import re
from collections.abc import Iterable
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from .errors import InvalidInputError

MAX_ID_BYTES = 1024
MAX_DEPTH = 200
KEY_CHARS = 256
"""How much of a message id a column holds. Longer ids are told apart by their bodies."""
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_NESTING = (dict, list, tuple, BaseModel)

Id = str | int | UUID


def check_text(value: str, what: str) -> str:
    """Refuse text that a database cannot hold in a plain column."""
    if _UNSTORABLE.search(value):
        raise InvalidInputError(f"The {what} {value[:80]!r} holds a NUL or a lone surrogate.")
    return value


def check_id(value: object, what: str) -> str:
    """The id as text. `what` names it in the error."""
    if not isinstance(value, Id) or value == "":
        raise InvalidInputError(
            f"The {what} must be a non-empty string, an int or a UUID, not {value!r}."
        )
    text = check_text(str(value), what)
    if len(text.encode()) > MAX_ID_BYTES:
        raise InvalidInputError(f"The {what} {text[:40]!r}… is longer than {MAX_ID_BYTES} bytes.")
    return text


def check_user(value: object) -> str | None:
    return None if value is None else check_id(value, "user id")


def one_or_many(given: object) -> Iterable[object]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_count(value: object, what: str, minimum: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value < 2**62:
        raise InvalidInputError(f"{what} must be a whole number, {minimum} or more, not {value!r}.")


def check_seconds(value: Any, what: str) -> None:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise InvalidInputError(f"{what} is a number of seconds, 0 or more, not {value!r:.80}.")


def check_depth(value: Any, what: str) -> None:
    """Refuse what is nested so deeply that some serializer or reader would fail on it."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, so that a value that holds itself twice does not double at each level.
        nested = {id(v): v for v in level if type(v) not in SCALARS and isinstance(v, _NESTING)}
        if not nested:
            return
        level = []
        for item in nested.values():
            held = item if isinstance(item, (dict, list, tuple)) else vars(item)
            level += held.values() if isinstance(held, dict) else held
    raise InvalidInputError(
        f"The {what} is nested more than {MAX_DEPTH} levels deep, or holds itself. Flatten it, or "
        "store it as a JSON string."
    )


def storable(text: str) -> str:
    """Text that only serves as a lookup key, made safe for any column or index."""
    return _UNSTORABLE.sub("\ufffd", text[:KEY_CHARS])
