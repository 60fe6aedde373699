"""A private copy of a message, which is quick to compare with and quick to copy.

Graphs edit messages in place, so object identity says nothing, and `==` on messages ignores
generated ids. Sending each message through the serde at each step would be too slow.
"""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import ormsgpack
from langchain_core.messages import BaseMessage

from langchain_session_memory.tree.pattern import matches, pack, packed, pattern_of

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_fields_of, _extra_of = attrgetter("__dict__"), attrgetter("model_extra")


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


class PrivateCopy:
    """Holds a value that is never changed, and never handed to a caller."""

    __slots__ = ("_large", "_packed", "_patterns", "_small", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._packed = b""
        """The small lists and dicts among a usual message's fields. Empty for any other value."""
        is_message = isinstance(value, BaseMessage)
        if not is_message or value.model_extra or value.__private_attributes__:
            self._patterns = pattern_of(value)
        else:
            small, self._large, self._patterns = {}, [], {}
            for name, field in vars(value).items():
                kind = type(field)
                if kind is str or field is None:
                    self._patterns[name] = field
                elif kind in (dict, list) and (not field or packed(field)):
                    small[name] = field
                else:
                    self._patterns[name] = pattern_of(field)
                    self._large.append(name)
            self._small, self._packed = tuple(small), pack(small)

    def matches(self, item: Any) -> bool:
        """True means equal. False may only mean that the item holds something unusual."""
        if type(item) is not type(self.value):
            return False
        if not self._packed:
            return matches(self._patterns, item)
        try:
            rest = vars(item).copy()
            small = {name: rest.pop(name) for name in self._small}
            return self._patterns == rest and pack(small) == self._packed and not item.model_extra
        except Exception:
            return False

    def copy(self) -> Any:
        if not self._packed:
            return _clone(self.value)
        message = self.value.__copy__()
        fields = vars(message)
        fields.update(ormsgpack.unpackb(self._packed))
        for name in self._large:
            fields[name] = _clone(fields[name])
        return message


class Chunk:
    """Consecutive private copies, laid out so that comparing them runs no Python for each."""

    __slots__ = ("_has_pattern", "_is_packed", "_kinds", "_packed", "_patterns")

    def __init__(self, copies: Sequence[PrivateCopy]) -> None:
        usual = all(private._packed for private in copies)
        self._kinds = [type(private.value) for private in copies] if usual else None
        self._is_packed: list[bool] = []
        self._patterns, small = [], []
        for private in copies if usual else ():
            for name, field in vars(private.value).items():
                self._is_packed.append(name in private._small and bool(field))
                if self._is_packed[-1]:
                    small.append(field)
                else:
                    self._patterns.append(private._patterns.get(name, field))
        self._has_pattern = [not flag for flag in self._is_packed]
        self._packed = pack(small)

    def matches(self, items: Sequence[Any]) -> bool:
        """True means that all are equal."""
        if list(map(type, items)) != self._kinds or any(map(_extra_of, items)):
            return False
        fields: list[Any] = list(chain.from_iterable(map(dict.values, map(_fields_of, items))))
        try:
            return (
                len(fields) == len(self._is_packed)
                and list(compress(fields, self._has_pattern)) == self._patterns
                and pack(list(compress(fields, self._is_packed))) == self._packed
            )
        except Exception:
            return False
