"""A private copy of a message, which is quick to compare with and quick to copy.

Graphs edit messages in place, so an object's identity does not show that it is unchanged. Nor does
`==`: it ignores generated ids, takes 1 for 1.0 and True, and a class may define it as it likes.
Sending each message through the serde at each step would tell, but is too slow.

So a usual message is kept as one MessagePack string. For any other value there is a *pattern*: an
object that equals the value for as long as that is unchanged, and that shares its long strings.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from operator import is_
from typing import Any
from uuid import UUID

import ormsgpack
from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from ..concurrency import reset_after_fork
from ..validation import SCALARS
from .cache import bytes_in

_MESSAGE_BYTES = 16_384
"""A larger message gets a pattern, so that its text is not copied to compare or to read it."""
_SMALL_BYTES = 2000
_SMALL_PART_BYTES = 100
_IMMUTABLE = (datetime, date, Decimal, Enum, UUID, int, range)

pack = partial(
    ormsgpack.packb,
    option=ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_UUID,
)
"""Scalars, lists and dicts as MessagePack. It raises `TypeError` for any other object."""


class _Pattern:
    """Equals the values of one type for which `read` gives what is expected."""

    __slots__ = ("expected", "kind", "read")

    def __init__(self, kind: type, read: Any, expected: Any) -> None:
        self.kind, self.read, self.expected = kind, read, expected

    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind and bool(self.expected == self.read(other))


def packed(value: Any, small: int = _SMALL_BYTES) -> bytes | None:
    """The packed value, if packing it again is the quickest way to compare with it."""
    try:
        data = pack(value)
    except TypeError:
        return None
    return data if len(data) <= small or len(data) <= _SMALL_PART_BYTES * len(value) else None


def pattern_of(value: Any) -> Any:
    """The value's pattern. If it holds an object of an unknown kind, that equals nothing."""
    kind = type(value)
    if value is None or kind in (str, bytes):
        return value
    if data := packed(value):
        return _Pattern(kind, pack, data)
    if isinstance(value, _IMMUTABLE):
        return _Pattern(kind, partial(is_, value), True)
    if (parts := _parts(value)) is None:
        return _NOTHING
    return _Pattern(kind, _parts, list(map(pattern_of, parts)))


def matches(pattern: Any, value: Any) -> bool:
    try:
        return bool(pattern == value)
    except Exception:
        return False


def _parts(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind in (list, tuple, set, frozenset):
        return list(value)
    if isinstance(value, BaseModel) and not value.__private_attributes__:
        return [vars(value), value.model_extra]
    return [vars(value)] if is_dataclass(kind) and not hasattr(kind, "__slots__") else None


_NOTHING = _Pattern(object, bool, None)


# A model's whole state, as pickle sees it. Setting it takes a fifth of the time of `copy.copy`.
_set_fields, _set_extra, _set_given, _set_private = (
    vars(BaseModel)[f"__{name}__"].__set__
    for name in ("dict", "pydantic_extra", "pydantic_fields_set", "pydantic_private")
)


def is_plain(value: Any) -> bool:
    """Whether the value is made of scalars, lists and dicts alone."""
    kind = type(value)
    if kind is dict:
        return all(type(key) is str and is_plain(inner) for key, inner in value.items())
    if kind is list:
        return all(map(is_plain, value))
    return kind in SCALARS


def _clone(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in SCALARS else _clone(v) for k, v in value.items()}
    if kind is list:
        return [v if type(v) in SCALARS else _clone(v) for v in value]
    return value if kind in SCALARS else deepcopy(value)


def unvalidated(kind: Any, fields: dict[str, Any], given: set[str]) -> BaseMessage:
    """A message that takes these fields over as they are. `given` is its `model_fields_set`."""
    message: BaseMessage = object.__new__(kind)
    _set_fields(message, fields)
    _set_extra(message, {})
    _set_given(message, given.copy())
    _set_private(message, None)
    return message


@lru_cache(maxsize=256)
def _usual_names(kind: Any, given: frozenset[str]) -> set[str] | None:
    """One set for all messages that were given these fields. None if the class is unusual."""
    is_usual = kind.model_config.get("extra") == "allow" and not kind.__private_attributes__
    return set(given) if is_usual else None


class PrivateCopy:
    __slots__ = ("_given", "_kind", "_packed", "_pattern", "_value")

    def __init__(self, value: Any) -> None:
        """Takes the value over. Of a usual message it keeps only the fields."""
        kind: Any = type(value)
        self._kind, self._given, self._packed = kind, None, None
        if isinstance(value, BaseMessage) and not value.__pydantic_extra__:
            self._given = _usual_names(kind, frozenset(value.__pydantic_fields_set__))
        if self._given is not None:
            self._packed = packed(value := vars(value), _MESSAGE_BYTES)
        self._value: Any = None if self._packed else value
        self._pattern = pattern_of(self._value)

    def weigh(self) -> int:
        """Roughly the bytes of memory that the value takes here."""
        return len(self._packed) if self._packed else bytes_in(self._value, self._pattern)

    @property
    def value(self) -> Any:
        """The value, for reading. It must never be changed, or handed to a caller."""
        return self._value if self._given is None else self.copy()

    def matches(self, item: Any) -> bool:
        """Whether the item is certainly equal. One that holds something unusual never is."""
        if type(item) is not self._kind:
            return False
        if self._given is None:
            return matches(self._pattern, item)
        try:
            fields = pack(item.__dict__) if self._packed else item.__dict__
            return (self._packed or self._pattern) == fields and not item.__pydantic_extra__
        except Exception:
            return False

    def copy(self) -> Any:
        value = ormsgpack.unpackb(self._packed) if self._packed else _clone(self._value)
        return value if self._given is None else unvalidated(self._kind, value, self._given)


_collector_pause = threading.Lock()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector in a block that makes many objects and waits for nothing.

    The garbage collector would start again and again, free nothing, and move those objects to its
    oldest generation, which brings on collections of the whole heap.
    """
    is_ours = gc.isenabled() and _collector_pause.acquire(blocking=False)
    try:
        if is_ours:
            gc.disable()
        yield
    finally:
        if is_ours:
            _end_pause(_collector_pause)


def _end_pause(pause: threading.Lock) -> None:
    if pause.locked():
        gc.enable()
        pause.release()


reset_after_fork(_collector_pause, _end_pause)
