"""A private copy of a message, which is quick to compare with and quick to copy.

Graphs edit messages in place, so object identity says nothing, and `==` on messages ignores
generated ids. Serializing each message at each step to find the changes would be too slow.
"""

import copy
import marshal
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_TEXT = frozenset({str, type(None)})
_EMPTY: dict[type, Any] = {dict: {}, list: []}
_MARSHAL_BYTES = 1000
_SLOTS = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")
_set_fields, _set_extra, _set_given, _set_private = (vars(BaseModel)[n].__set__ for n in _SLOTS)
_fields_of, _extra_of = map(attrgetter, _SLOTS[:2])
_new = object.__new__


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
    kind = type(value)
    if kind in _EMPTY and not value:
        return _EMPTY[kind]
    if kind is dict:
        return {k: v if type(v) in _TEXT else _strict(v) for k, v in value.items()}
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
    return value if kind in _SCALARS else copy.deepcopy(value)


class _AllGiven(set[str]):
    """The `model_fields_set` of a message that was given every field, as a decoded one is.

    It cannot grow, so all such messages share one: copying it would double the cost of a copy.
    """

    def add(self, *_: Any) -> None:
        pass

    update = discard = remove = clear = add
    __copy__ = set.copy

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)


@lru_cache(maxsize=256)
def _all_given(names: tuple[str, ...]) -> _AllGiven:
    return _AllGiven(names)


class PrivateCopy:
    __slots__ = ("_extra", "_fields", "_plan", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        """Never changed, and never handed to a caller."""
        self._plan: tuple[Any, ...] | None = None
        if not isinstance(value, BaseMessage):
            self._extra, self._fields = None, _strict(value)
            return
        fields = value.__dict__
        self._fields = _strict(fields)
        if usage := fields.get("usage_metadata"):
            # The one field that is full of numbers is typed, and so needs no strict comparison.
            self._fields["usage_metadata"] = usage
        self._extra = _strict(value.__pydantic_extra__ or {})
        given = _all_given(tuple(fields))
        usual = value.__pydantic_extra__ == {} and not value.__pydantic_private__
        if usual and value.__pydantic_fields_set__ == given:
            _set_given(value, given)
            makers = tuple(_maker(n, f) for n, f in fields.items() if type(f) not in _SCALARS)
            self._plan = (type(value), fields, given, makers)

    def matches(self, item: Any) -> bool:
        """True means equal. False may only mean that the item holds something unusual."""
        if type(item) is not type(self.value):
            return False
        try:
            if self._extra is None:
                return bool(self._fields == item)
            return bool(self._fields == item.__dict__ and self._extra == (_extra_of(item) or {}))
        except Exception:
            return False

    def copy(self) -> Any:
        if self._plan is None:
            return _clone(self.value)
        kind, fields, given, makers = self._plan
        fields = fields.copy()
        for name, make in makers:
            fields[name] = make()
        message = _new(kind)
        _set_fields(message, fields)
        _set_extra(message, {})
        _set_given(message, given)
        _set_private(message, None)
        return message


def _maker(name: str, field: Any) -> tuple[str, Callable[[], Any]]:
    """The field's name, and the quickest function that gives a copy of it."""
    if type(field) in (list, dict) and not field:
        return _empty(name, list if type(field) is list else dict)
    # marshal copies strings too, which is a loss once they are long.
    if is_plain(field) and len(data := marshal.dumps(field)) <= _MARSHAL_BYTES:
        return name, partial(marshal.loads, data)
    return name, partial(_clone, field)


@lru_cache(maxsize=256)
def _empty(name: str, kind: Callable[[], Any]) -> tuple[str, Callable[[], Any]]:
    return name, kind


class Chunk:
    """Consecutive snapshots, laid out flat.

    The whole window is compared at each step of a graph, and what that costs is memory traffic.
    """

    __slots__ = ("_kinds", "_values")

    def __init__(self, copies: Sequence[PrivateCopy]) -> None:
        usual = all(private._plan for private in copies)
        self._kinds = [type(private.value) for private in copies] if usual else None
        self._values = [v for s in copies for v in s._fields.values()] if usual else None

    def matches(self, items: Sequence[Any]) -> bool:
        """True means that all are equal."""
        try:
            return (
                list(map(type, items)) == self._kinds
                and not any(map(_extra_of, items))
                and list(chain.from_iterable(map(dict.values, map(_fields_of, items))))
                == self._values
            )
        except Exception:
            return False
