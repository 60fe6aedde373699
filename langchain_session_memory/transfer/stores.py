"""Importing items: from the table of a `SqliteStore` or a `PostgresStore`, or from an export."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any

from langgraph.store.base import Item
from sqlalchemy import Integer, Table, bindparam, null, select, tuple_

from ..errors import InvalidInputError
from ..owners import owner_of
from ..storage.codec import Codec
from ..storage.database import Database
from ..storage.tables.items import ItemRow
from ..store.importing import ItemsReport, copied_row, in_utc
from ..store.ownership import Ownership
from ..store.rows import micros
from ..tree.unit_of_work import Trees
from .lines import ItemLine

_COLUMNS = ("prefix", "key", "value", "created_at", "updated_at")
_PAGE = 200


def has_store(tables: dict[str, Table]) -> bool:
    return "store" in tables and set(_COLUMNS) <= set(tables["store"].c.keys())


def import_store(
    trees: Trees,
    source: Database,
    table: Table,
    ownership: Ownership,
    progress: Callable[[Iterable[Any]], Iterable[Any]],
) -> ItemsReport:
    c = table.c
    expiry = (c.get(name, null()) for name in ("ttl_minutes", "expires_at"))  # Old ones lack them.
    after = tuple_(c.prefix, c.key) > tuple_(bindparam("last_prefix"), bindparam("last_key"))
    page = select(*c[_COLUMNS], *expiry).where(after).order_by(c.prefix, c.key)
    page = page.limit(bindparam("page", type_=Integer))

    def rows() -> Iterator[Any]:
        last = {"last_prefix": "", "last_key": ""}
        while found := source.inspect(lambda tx: tx.rows(page, page=_PAGE, **last)):
            yield from found
            last.update(last_prefix=found[-1][0], last_key=found[-1][1])

    report = ItemsReport(trees)
    report.add(progress(rows()), partial(_table_row, trees.codec, ownership))
    return report


def exported_row(codec: Codec, ownership: Ownership, line: ItemLine) -> ItemRow:
    times = {"created_at": line.created_at, "updated_at": line.updated_at}
    item = Item(namespace=tuple(line.namespace), key=line.key, value=line.value.read(), **times)
    owner = owner_of(line.user_id, line.groups)
    row = copied_row(codec, ownership, item, micros(line.ttl, "ttl"), line.index, owner)
    return row._replace(expires_at=in_utc(line.expires_at) if line.expires_at else None)


def _table_row(codec: Codec, ownership: Ownership, found: Any) -> ItemRow:
    prefix, key, value, created_at, updated_at, minutes, expires_at = found
    try:
        # SQLite gives JSON and times as text, which `Item` parses for the times that it has.
        value = json.loads(value) if isinstance(value, str | bytes) else value
        times = {"created_at": created_at or updated_at, "updated_at": updated_at}
        item = Item(namespace=tuple(prefix.split(".")), key=key, value=value, **times)
        row = copied_row(codec, ownership, item, micros(minutes, "ttl_minutes"))
        return row._replace(
            expires_at=expires_at and in_utc(datetime.fromisoformat(str(expires_at)))
        )
    except (ValueError, AttributeError) as error:
        raise InvalidInputError(f"Item {key!r:.200} of {prefix!r:.200}: {error}") from error
