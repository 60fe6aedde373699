"""A private copy of a message, which is quick to compare with and quick to copy.

Graphs edit messages in place, so object identity says nothing, and `==` on messages ignores
generated ids. Sending each message through the serde at each step would be too slow.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import ormsgpack
from langchain_core.messages import BaseMessage

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_PACKED_BYTES = 2000
"""A larger field is not packed. Copies share its long strings, which then compare by identity."""
_fields_of, _extra_of = attrgetter("__dict__"), attrgetter("model_extra")
# MessagePack tells 1 from 1.0 and True, unlike ==. These options make it refuse any other object.
_pack = partial(
    ormsgpack.packb,
    option=ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_UUID,
)


class _Exactly:
    """Equal only to the same number of the same type, where Python has 1 == 1.0 == True."""

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self.value) and other == self.value


def is_plain(value: Any) -> bool:
    """Whether the value is made of scalars, lists and dicts alone."""
    kind = type(value)
    if kind is dict:
        return all(type(key) is str and is_plain(inner) for key, inner in value.items())
    if kind is list:
        return all(map(is_plain, value))
    return kind in _SCALARS


def _strict(value: Any) -> Any:
    """What equals the value and nothing else."""
    kind = type(value)
    if kind is dict:
        return {key: _strict(inner) for key, inner in value.items()}
    if kind is list:
        return [_strict(inner) for inner in value]
    if kind in (int, float, bool):
        return _Exactly(value)
    # Another object's own == cannot be trusted, so it equals nothing and is compared by digest.
    return value if kind in _SCALARS else object()


def _clone(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _SCALARS else _clone(v) for k, v in value.items()}
    if kind is list:
        return [v if type(v) in _SCALARS else _clone(v) for v in value]
    return value if kind in _SCALARS else deepcopy(value)


def _is_small(field: Any) -> bool:
    try:
        return not field or len(_pack(field)) <= _PACKED_BYTES
    except ormsgpack.MsgpackEncodeError:
        return False


class PrivateCopy:
    """Holds a value that is never changed, and never handed to a caller."""

    __slots__ = ("_large", "_packed", "_small", "_strict", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._packed = b""
        """The small lists and dicts among a usual message's fields. Empty for any other value."""
        if not isinstance(value, BaseMessage):
            self._strict = _strict(value)
        elif value.model_extra or value.__private_attributes__:
            self._strict = _strict(dict(value))
        else:
            small, self._large, self._strict = {}, [], {}
            for name, field in vars(value).items():
                kind = type(field)
                if kind is str or field is None:
                    self._strict[name] = field
                elif kind in (dict, list) and _is_small(field):
                    small[name] = field
                else:
                    self._strict[name] = _strict(field)
                    self._large.append(name)
            self._small, self._packed = tuple(small), _pack(small)

    def matches(self, item: Any) -> bool:
        """True means equal. False may only mean that the item holds something unusual."""
        if type(item) is not type(self.value):
            return False
        try:
            if not self._packed:
                return bool(self._strict == (dict(item) if isinstance(item, BaseMessage) else item))
            rest = vars(item).copy()
            small = {name: rest.pop(name) for name in self._small}
            return self._strict == rest and _pack(small) == self._packed and not item.model_extra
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

    __slots__ = ("_is_packed", "_is_strict", "_kinds", "_packed", "_strict")

    def __init__(self, copies: Sequence[PrivateCopy]) -> None:
        usual = all(private._packed for private in copies)
        self._kinds = [type(private.value) for private in copies] if usual else None
        self._is_packed: list[bool] = []
        self._strict, small = [], []
        for private in copies if usual else ():
            for name, field in vars(private.value).items():
                self._is_packed.append(packed := name in private._small and bool(field))
                if packed:
                    small.append(field)
                else:
                    self._strict.append(private._strict.get(name, field))
        self._is_strict = [not packed for packed in self._is_packed]
        self._packed = _pack(small)

    def matches(self, items: Sequence[Any]) -> bool:
        """True means that all are equal."""
        if list(map(type, items)) != self._kinds or any(map(_extra_of, items)):
            return False
        fields: list[Any] = list(chain.from_iterable(map(dict.values, map(_fields_of, items))))
        try:
            return (
                len(fields) == len(self._is_packed)
                and list(compress(fields, self._is_strict)) == self._strict
                and _pack(list(compress(fields, self._is_packed))) == self._packed
            )
        except Exception:
            return False
