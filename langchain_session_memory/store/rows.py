"""Between an item and its row. Whatever could not be stored is refused here."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from langgraph.store.base import InvalidNamespaceError

from ..errors import InvalidInputError, SessionMemoryError
from ..owners import Owner
from ..storage.codec import Codec, compress
from ..storage.tables.items import ItemRow, labels_of, name_of, owner_columns
from ..times import SECOND, to_datetime
from ..validation import MAX_ID_BYTES, check_depth, check_id, check_text

MINUTE = 60 * SECOND
_MOST_MINUTES = 10**9


class NamespaceError(InvalidInputError, InvalidNamespaceError):
    """It is ours, and also what LangGraph's own stores raise."""


class Content(NamedTuple):
    """What a row's `data` holds."""

    value: dict[str, Any]
    fields: list[str] | None = None
    """The paths that a query searches, if the put named any. It is empty for `index=False`."""


def checked_name(namespace: object) -> str:
    """The stored name of a namespace, or of a prefix."""
    if not isinstance(namespace, tuple | list):
        raise NamespaceError(f'A namespace is a tuple, as in ("notes",), not {namespace!r:.80}.')
    for label in namespace:
        if not isinstance(label, str) or not label or "." in label:
            raise NamespaceError(
                f"Invalid namespace label {label!r:.80} in {namespace!r:.200}. Labels must be "
                "strings, cannot be empty, and cannot contain periods."
            )
    try:
        return check_id(name_of(namespace), "namespace")
    except InvalidInputError as error:
        raise NamespaceError(*error.args) from None


def checked_key(key: object) -> str:
    if len((text := check_text(str(key), "key")).encode()) > MAX_ID_BYTES:
        raise InvalidInputError(f"The key {text[:40]!r}… is longer than {MAX_ID_BYTES} bytes.")
    return text


def checked_paths(paths: object, what: str) -> list[str]:
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise InvalidInputError(f'{what} is a list of paths, as in ["text"], not {paths!r:.80}.')
    return list(paths)


def micros(minutes: Any, what: str) -> int | None:
    if minutes is None:
        return None
    if type(minutes) is bool or not (
        isinstance(minutes, int | float) and 0 <= minutes < _MOST_MINUTES
    ):
        raise InvalidInputError(f"{what} is a number of minutes, 0 or more, not {minutes!r:.80}.")
    return round(minutes * MINUTE)


def new_row(
    codec: Codec, name: str, key: str, content: Content, owner: Owner, time: int, ttl: int | None
) -> ItemRow:
    """The row of an item that is put at this time. Its id is 0 until it is stored."""
    where = f"item {key!r:.200} of {labels_of(name)!r:.200}"
    if name == name_of(()):
        raise NamespaceError("Namespace cannot be empty.")
    if not isinstance(content.value, Mapping):
        raise InvalidInputError(f"The value of {where} must be a dict, not {content.value!r:.80}.")
    check_depth(value := dict(content.value), f"value of {where}")
    try:
        serialized = codec.serialize([value, content.fields])
    except SessionMemoryError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"The serde cannot store the value of {where}: {error}") from error
    codec.check_size(len(serialized))
    columns = owner_columns(owner).values()
    check_id("".join(columns) or "nobody", f"owner of {where}")  # One index holds it with the name.
    user_id, groups = columns
    expires_at = None if ttl is None else time + ttl
    version, data = secrets.randbits(62), compress(serialized)
    return ItemRow(0, name, key, user_id, groups, version, time, time, ttl, expires_at, data)


def content_of(codec: Codec, row: ItemRow) -> Content:
    """A new copy of what the row holds."""
    return Content(*codec.load(row.data, f"row {row.id} of sm_items"))


def fields_of(codec: Codec, row: ItemRow) -> dict[str, Any]:
    """The arguments of LangGraph's `Item`."""
    return {
        "namespace": labels_of(row.namespace),
        "key": row.key,
        "value": content_of(codec, row).value,
        "created_at": to_datetime(row.created_at),
        "updated_at": to_datetime(row.updated_at),
    }
