"""A private copy of a message, which is quick to compare with and quick to copy.

Graphs edit messages in place, so object identity says nothing, and `==` on messages ignores
generated ids. Serializing each message at each step to find the changes would be too slow.
"""

import copy
from typing import Any

from langchain_core.messages import BaseMessage

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_set = object.__setattr__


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
    return value if kind in _SCALARS else copy.deepcopy(value)


class Snapshot:
    __slots__ = ("_empty", "_extra", "_fields", "_kind", "_nested", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        """Never changed, and never handed to a caller."""
        self._kind = type(value)
        self._nested: tuple[str, ...] | None = None
        if not isinstance(value, BaseMessage):
            self._fields = _strict(value)
            return
        fields = value.__dict__
        self._fields = _strict(fields)
        if usage := fields.get("usage_metadata"):
            # The one field that is full of numbers is typed, and so needs no strict comparison.
            self._fields["usage_metadata"] = usage
        self._extra = _strict(value.__pydantic_extra__)
        if value.__pydantic_extra__ == {} and not value.__pydantic_private__:
            mutable = [name for name, field in fields.items() if type(field) not in _SCALARS]
            self._empty = tuple(name for name in mutable if self._fields[name] in ([], {}))
            self._nested = tuple(name for name in mutable if name not in self._empty)

    def matches(self, item: Any) -> bool:
        """True means equal. False may only mean that the item holds something unusual."""
        if type(item) is not self._kind:
            return False
        try:
            if not isinstance(item, BaseMessage):
                return bool(self._fields == item)
            return bool(self._fields == item.__dict__ and self._extra == item.__pydantic_extra__)
        except Exception:
            return False

    def copy(self) -> Any:
        value = self.value
        if self._nested is None:
            return _clone(value)
        fields = value.__dict__.copy()
        for name in self._empty:
            fields[name] = fields[name].copy()
        for name in self._nested:
            fields[name] = _clone(fields[name])
        message = object.__new__(self._kind)
        _set(message, "__dict__", fields)
        _set(message, "__pydantic_extra__", {})
        _set(message, "__pydantic_fields_set__", value.__pydantic_fields_set__.copy())
        _set(message, "__pydantic_private__", None)
        return message
