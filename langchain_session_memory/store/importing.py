"""Bringing items in from elsewhere, with their times."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from langgraph.store.base import BaseStore, Item

from ..concurrency import sync_or_async
from ..errors import InvalidInputError
from ..owners import Owner
from ..storage.codec import Codec
from ..storage.tables import items
from ..storage.tables.items import ItemRow
from ..times import now, to_micros
from ..tree.tree import pages
from ..tree.unit_of_work import Trees
from .batch import Place
from .ownership import Ownership
from .rows import Content, checked_key, checked_name, new_row

T = TypeVar("T")


@dataclass
class ItemsReport:
    """Imports items a page at a time, and counts how that went. A bad one stops no other."""

    trees: Trees
    written: Callable[[Place], None] = lambda _: None
    count: int = 0
    ownerless: int = 0
    failed: list[str] = field(default_factory=list)

    def add(self, found: Iterable[T], to_row: Callable[[T], ItemRow]) -> None:
        for page in pages(found):
            rows = []
            for item in page:
                try:
                    rows.append(to_row(item))
                except InvalidInputError as error:
                    self.failed.append(str(error))
            rows = [row for row in rows if row.is_live(now())]
            self.trees.database.write(None, partial(items.put_if_newer, rows=rows, now=now()))
            for row in rows:
                self.written((row.namespace, row.key))
            self.count += len(rows)
            self.ownerless += sum(not row.owner for row in rows)

    def raise_if_failed(self) -> None:
        if self.failed:
            raise InvalidInputError(
                f"{len(self.failed)} of the items could not be imported; the others were. "
                f"{self.failed[0]}"
            )


def copied_row(
    codec: Codec,
    ownership: Ownership,
    item: Item,
    ttl: int | None = None,
    fields: list[str] | None = None,
    owner: Owner | None = None,
) -> ItemRow:
    """The row for another store's item. `owner` is the one that it had there."""
    name, key = checked_name(item.namespace), checked_key(item.key)
    owner = {**ownership.of(name), **(owner or {})}
    row = new_row(codec, name, key, Content(item.value, fields), owner, now(), ttl)
    return row._replace(created_at=in_utc(item.created_at), updated_at=in_utc(item.updated_at))


def in_utc(moment: datetime) -> int:
    """`SqliteStore` keeps its times in UTC, and does not say so."""
    return to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def items_of(other: BaseStore) -> Iterator[Item]:
    for namespace in _whole(partial(sync_or_async, other, "list_namespaces")):
        search = partial(sync_or_async, other, "search", namespace, refresh_ttl=False)
        yield from (item for item in _whole(search) if tuple(item.namespace) == tuple(namespace))


def _whole(listing: Callable[..., Sequence[T]]) -> list[T]:
    """Ask for all of a listing at once. Paging would skip items where the order is not total."""
    limit = 1000
    while len(found := list(listing(limit=limit))) >= limit:
        limit *= 8
    while more := listing(limit=limit, offset=len(found)):  # A store may cap the limit.
        found += more
    return found
