"""A search's `filter`, as a test of values. SQL cannot read them, since the serde wrote them."""

import operator
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from ..errors import InvalidInputError
from ..validation import check_depth

Test = Callable[[Any], bool]
_MISSING = object()
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_ORDERED = (int, float, Decimal, str, date)


def test_of(wanted: object) -> Test:
    if not isinstance(wanted, Mapping):
        raise InvalidInputError(f"A filter is a dict of fields and values, not {wanted!r:.80}.")
    check_depth(wanted, "filter")
    return _has_fields(wanted)


def _has_fields(wanted: Mapping[Any, Any]) -> Test:
    for name in wanted:
        if not isinstance(name, str) or name.startswith("$"):
            raise InvalidInputError(
                f"Invalid filter key {name!r:.80}. A key names a field, and operators go alone in "
                'its value, as in {"score": {"$gt": 4}}.'
            )
    tests = [(name, _matches(inner)) for name, inner in wanted.items()]

    def test(value: Any) -> bool:
        if type(value) is not dict and (value := _fields_of(value)) is None:
            if not tests:
                return False
            value = {}  # Its fields are missing, which `$ne` lets pass.
        for name, matches in tests:
            if not matches(value[name] if name in value else _at_path(value, name)):
                return False
        return True

    return test


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A dict, or the fields of an object such as a pydantic model."""
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", None)


def _at_path(value: Any, path: str) -> Any:
    """A name with dots leads into nested values, if no field has that very name."""
    for name in path.split("."):
        value = (_fields_of(value) or {}).get(name, _MISSING)
    return value


def _matches(wanted: Any) -> Test:
    if not isinstance(wanted, Mapping):
        return _equal_to(wanted)
    if not (wanted and all(str(name).startswith("$") for name in wanted)):
        return _has_fields(wanted)
    tests = [_operation(name, operand) for name, operand in wanted.items()]
    return tests[0] if len(tests) == 1 else lambda value: all(test(value) for test in tests)


def _operation(name: str, operand: Any) -> Test:
    if name == "$eq":
        return _equal_to(operand)
    if name == "$ne":
        equals = _equal_to(operand)
        return lambda value: not equals(value)
    if name not in _ORDERS:
        raise InvalidInputError(
            f"Unsupported operator {name!r:.80}. A filter has $eq, $ne, {', '.join(_ORDERS)}."
        )
    if isinstance(operand, bool) or not isinstance(operand, _ORDERED):
        raise InvalidInputError(f"{name} takes a number, a string or a date, not {operand!r:.80}.")
    order = _ORDERS[name]

    def test(value: Any) -> bool:
        try:
            return type(value) is not bool and order(value, operand) is True
        except (TypeError, ArithmeticError):  # A string is neither above nor below a number.
            return False

    return test


def _equal_to(wanted: Any) -> Test:
    """Equality as in JSON: true is not 1, and a tuple is a list."""
    if isinstance(wanted, list | tuple):
        tests = list(map(_equal_to, wanted))
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(map(operator.call, tests, value))
        )
    if isinstance(wanted, Mapping):
        names, has_values = list(wanted), _equal_to(list(wanted.values()))
        return lambda value: (
            isinstance(value, Mapping)
            and value.keys() == wanted.keys()
            and has_values([value[name] for name in names])
        )
    is_bool = type(wanted) is bool
    return lambda value: (value == wanted) is True and (type(value) is bool) is is_bool
