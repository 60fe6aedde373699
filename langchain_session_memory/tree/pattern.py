"""Patterns: objects that equal a value only while it would be serialized as it was.

`==` alone cannot tell, since 1 == 1.0 == True, dicts in another order are equal, and a class may
define equality as it likes. A pattern holds nothing mutable, and shares the value's long strings,
which then compare by identity.
"""

from dataclasses import is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from operator import is_
from typing import Any
from uuid import UUID

import ormsgpack
from pydantic import BaseModel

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


def packed(value: Any) -> bytes | None:
    """The packed value, if packing it again is the quickest way to compare with it."""
    try:
        data = pack(value)
    except TypeError:
        return None
    return (
        data if len(data) <= _SMALL_BYTES or len(data) <= _SMALL_PART_BYTES * len(value) else None
    )


def pattern_of(value: Any) -> Any:
    """For a value that holds an object of an unknown kind, a pattern that equals nothing."""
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
