"""A private copy of a message, which is quick to compare with and quick to copy.

`==` alone cannot tell, since 1 == 1.0 == True, dicts in another order are equal, and a class may
define equality as it likes. A pattern holds nothing mutable, and shares the value's long strings,
which then compare by identity.

Graphs edit messages in place, so object identity says nothing, and `==` on messages ignores
generated ids. Sending each message through the serde at each step would be too slow.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any, NamedTuple
from uuid import UUID

import ormsgpack
from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from langchain_session_memory.tree.cache import bytes_in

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


_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_fields_of, _extra_of = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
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
    return kind in _SCALARS


def _clone(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _SCALARS else _clone(v) for k, v in value.items()}
    if kind is list:
        return [v if type(v) in _SCALARS else _clone(v) for v in value]
    return value if kind in _SCALARS else deepcopy(value)


class _Shape(NamedTuple):
    """What all messages of one class share, if the same fields of theirs are small."""

    kind: type[BaseMessage]
    blank: dict[str, Any]
    """The fields in their order, without values."""
    given: set[str]
    extra: dict[str, Any] | None
    is_small: tuple[bool, ...]
    is_large: tuple[bool, ...]
    small: tuple[str, ...]
    large: tuple[str, ...]


@lru_cache(maxsize=256)
def _shape(
    kind: type[BaseMessage],
    names: tuple[str, ...],
    given: frozenset[str],
    is_small: tuple[bool, ...],
) -> _Shape:
    is_large = tuple(not small for small in is_small)
    return _Shape(
        kind,
        dict.fromkeys(names),
        set(given),
        {} if kind.model_config.get("extra") == "allow" else None,
        is_small,
        is_large,
        tuple(compress(names, is_small)),
        tuple(compress(names, is_large)),
    )


class PrivateCopy:
    """A usual message is kept as its content and the bytes of its small fields.

    The garbage collector has no need to visit those, unlike the dozen objects of a message.
    """

    __slots__ = ("_large", "_packed", "_patterns", "_shape", "_value")

    def __init__(self, value: Any) -> None:
        """Takes the value over."""
        self._shape: _Shape | None = None
        if not isinstance(value, BaseMessage) or value.model_extra or value.__private_attributes__:
            self._value, self._patterns = value, pattern_of(value)
            return
        fields = vars(value)
        is_small = tuple([name != "content" for name in fields])
        if not (data := packed(list(compress(fields.values(), is_small)))):
            is_small = tuple([bool(packed([field])) for field in fields.values()])
            data = pack(list(compress(fields.values(), is_small)))
        self._shape = _shape(
            type(value), tuple(fields), frozenset(value.model_fields_set), is_small
        )
        self._value, self._packed = None, data
        self._large = tuple(compress(fields.values(), self._shape.is_large))
        self._patterns = tuple(map(pattern_of, self._large))

    def weigh(self) -> int:
        """Roughly the bytes of memory that the value takes here."""
        if self._shape is None:
            return bytes_in(self._value, self._patterns)
        # A `Chunk` holds the packed fields once more.
        return 2 * len(self._packed) + bytes_in(*self._large, *self._patterns)

    @property
    def value(self) -> Any:
        """For reading. It must never be changed, or handed to a caller."""
        return self.copy() if self._shape else self._value

    def matches(self, item: Any) -> bool:
        """True means equal. False may only mean that the item holds something unusual."""
        if self._shape is None:
            return type(item) is type(self._value) and matches(self._patterns, item)
        shape = self._shape
        return type(item) is shape.kind and _equal(
            [item], shape.is_small, shape.is_large, _elements(self._packed), self._patterns
        )

    def copy(self) -> Any:
        if (shape := self._shape) is None:
            return _clone(self._value)
        kind, blank, given, extra, _, _, small, large = shape
        message, fields = object.__new__(kind), blank.copy()
        fields.update(zip(small, ormsgpack.unpackb(self._packed)))  # noqa: B905
        for name, field in zip(large, self._large):  # noqa: B905
            fields[name] = field if type(field) is str else _clone(field)
        _set_fields(message, fields)
        _set_extra(message, None if extra is None else {})
        _set_given(message, given.copy())
        _set_private(message, None)
        return message


class Chunk:
    """Consecutive private copies, laid out so that comparing them runs no Python for each."""

    __slots__ = ("_expected", "_kinds")

    def __init__(self, copies: Sequence[PrivateCopy]) -> None:
        shapes = [private._shape for private in copies if private._shape]
        self._kinds = None
        if len(shapes) == len(copies):
            self._kinds = [shape.kind for shape in shapes]
            self._expected = (
                bytes(chain.from_iterable(shape.is_small for shape in shapes)),
                bytes(chain.from_iterable(shape.is_large for shape in shapes)),
                b"".join([_elements(private._packed) for private in copies]),
                tuple(chain.from_iterable(private._patterns for private in copies)),
            )

    def matches(self, items: Sequence[Any]) -> bool:
        """True means that all are equal."""
        return list(map(type, items)) == self._kinds and _equal(items, *self._expected)


def _elements(data: bytes) -> bytes:
    """A packed list without its header, which is one byte for up to 15 elements."""
    return data[1:] if data[0] <= 0x9F else data[3:]


def _equal(
    messages: Sequence[Any],
    is_small: Sequence[int],
    is_large: Sequence[int],
    small: bytes,
    large: tuple[Any, ...],
) -> bool:
    fields: list[Any] = list(chain.from_iterable(map(dict.values, map(_fields_of, messages))))
    try:
        return (
            len(fields) == len(is_small)
            and large == tuple(compress(fields, is_large))
            and _elements(pack(list(compress(fields, is_small)))) == small
            and not any(map(_extra_of, messages))
        )
    except Exception:
        return False
