"""A private copy of a message, which is quick to compare with and quick to copy.

Graphs edit messages in place, so object identity says nothing, and `==` on messages ignores
generated ids. Serializing each message at each step to find the changes would be too slow.
"""

import copy
import marshal
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from operator import attrgetter, eq, indexOf
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_TEXT = frozenset({str, type(None)})
_EMPTY: dict[type, Any] = {dict: {}, list: []}
_MARSHAL_BYTES = 1000
_SLOTS = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")
_set_fields, _set_extra, _set_given, _set_private = (vars(BaseModel)[n].__set__ for n in _SLOTS)
_state_of = attrgetter("__class__", *_SLOTS[:2])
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


class Snapshot:
    __slots__ = ("_fields", "_makers", "_state", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        """Never changed, and never handed to a caller."""
        self._makers: tuple[tuple[str, Callable[[], Any]], ...] | None = None
        if not isinstance(value, BaseMessage):
            self._state, self._fields = None, _strict(value)
            return
        fields = value.__dict__
        self._fields = strict = _strict(fields)
        if usage := fields.get("usage_metadata"):
            # The one field that is full of numbers is typed, and so needs no strict comparison.
            strict["usage_metadata"] = usage
        self._state = (type(value), strict, _strict(value.__pydantic_extra__))
        if value.__pydantic_extra__ == {} and not value.__pydantic_private__:
            self._makers = tuple(
                _maker(name, field) for name, field in fields.items() if type(field) not in _SCALARS
            )

    def matches(self, item: Any) -> bool:
        """True means equal. False may only mean that the item holds something unusual."""
        if type(item) is not type(self.value):
            return False
        try:
            return bool(self._state == _state_of(item) if self._state else self._fields == item)
        except Exception:
            return False

    def copy(self) -> Any:
        value = self.value
        if self._makers is None:
            return _clone(value)
        fields = value.__dict__.copy()
        for name, make in self._makers:
            fields[name] = make()
        message = _new(type(value))
        _set_fields(message, fields)
        _set_extra(message, {})
        _set_given(message, value.__pydantic_fields_set__.copy())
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


def count_matching(snapshots: Iterable[Snapshot], items: Sequence[Any]) -> int:
    """How many leading items match. This runs over the whole window at each step of a graph."""
    known = list(islice(snapshots, len(items)))
    try:
        states = map(_state_of, items)
        return indexOf(chain(map(eq, map(attrgetter("_state"), known), states), [False]), False)
    except Exception:
        return indexOf(chain(map(Snapshot.matches, known, items), [False]), False)
