"""One batch of a store's operations: what its caller can see, and what it is going to write.

Reads come first, from the database with the batch's earlier puts laid over it. All writes follow in
one transaction. So a batch that fails writes nothing, and no model is called under a lock.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from langchain_core.utils import batch_iterate

from ..errors import OwnershipError
from ..owners import Owner, groups_in, packed
from ..storage.sql import Transaction
from ..storage.tables import items
from ..storage.tables.items import ALL, ItemRow, Listed, Reach, labels_of
from ..times import now
from ..tree.cache import bytes_in
from ..tree.unit_of_work import Trees
from .ownership import Ownership
from .rows import Content, content_of

Place = tuple[str, str]
"""An item's namespace and key."""
_READ_TOGETHER = 128
_MOST_KEPT = 10_000
"""A longer scan would only push its own first items out of the cache, and all else with them."""


class Loaded(NamedTuple):
    """A row with its content, which the cache shares. It must not be changed or handed out."""

    row: ItemRow
    content: Content


class Batch:
    def __init__(self, trees: Trees, ownership: Ownership, caller: Owner) -> None:
        """An empty `caller` is the program, which reaches every item."""
        self._trees, self._ownership, self._caller = trees, ownership, caller
        self.now = now()
        self.puts: dict[Place, ItemRow | None] = {}
        """Oldest first. None deletes the item."""
        self.refreshed: dict[Place, ItemRow] = {}
        self._stored: dict[Place, ItemRow | None] = {}
        """The rows that the database has at the places of the puts, as far as they were read."""
        self._deleted: set[Place] = set()
        self._reachable: dict[str, bool] = {}

    def get(self, place: Place) -> ItemRow | None:
        row = self._put_at(place) if place in self.puts else self._read(place)
        return row if row and self._may_have(row) else None

    def put(self, place: Place, row: ItemRow | None) -> None:
        if not self._may_use(place[0]):
            raise self._not_yours(place, self._ownership.of(place[0]))
        if row is None:
            self._deleted.add(place)
        self.puts.pop(place, None)
        self.puts[place] = row
        self.refreshed.pop(place, None)

    def refresh(self, row: ItemRow) -> None:
        """Have an item that was read live for its whole time again."""
        if row.ttl is not None and (place := (row.namespace, row.key)) not in self.puts:
            self.refreshed[place] = row

    def newest(self, prefix: str, most: int = ALL) -> Sequence[Listed]:
        """At least so many of the items at or below a namespace, if there are, newest first."""
        own = [(0, row.version, row.namespace) for row in self._own_rows(prefix)][::-1]
        stored = self._trees.database.read(
            partial(items.newest, reach=self._reach(prefix), most=most)
        )
        if self._caller and not all(map(self._may_use, {name for _, _, name in stored})):
            # Those items were stored with no owner, so SQL could not leave them out.
            if len(stored) == most:
                return self.newest(prefix)
            stored = [listed for listed in stored if self._may_use(listed[2])]
        return [*own, *stored] if own else stored

    def namespaces(self, prefix: str) -> set[str]:
        stored = self._trees.database.read(partial(items.namespaces, reach=self._reach(prefix)))
        return {*filter(self._may_use, stored), *(row.namespace for row in self._own_rows(prefix))}

    def rows(self, listed: Sequence[Listed]) -> Iterator[tuple[Listed, ItemRow]]:
        """The rows that are still there. One that was put again meanwhile has another version."""
        own = {row.version: row for row in self._own_rows("")}
        for page in batch_iterate(_READ_TOGETHER, listed):
            ids = [number for number, _, _ in page if number]
            found = self._trees.database.read(partial(items.by_ids, ids=ids)) if ids else {}
            for item in page:
                row = found.get(item[0]) or own.get(item[1])
                # SQLite may give the id of a deleted row to another.
                if row and row.namespace == item[2] and self._may_have(row):
                    yield item, row

    def loaded(
        self, listed: Iterable[Listed], wanted: int = ALL, *, keep: bool = True
    ) -> Iterator[tuple[Listed, Loaded]]:
        """`rows` with their content, of which only what is not cached is read.

        `wanted` is how many the caller expects to take, and `keep` whether it may want them again.
        """
        cache, codec = self._trees.caches.search, self._trees.codec
        room = _MOST_KEPT if keep else 0
        for page in batch_iterate(min(wanted, _READ_TOGETHER), listed):
            known = cache.get_each([version for _, version, _ in page])
            room -= len(page)
            if all(known):
                yield from zip(page, known, strict=True)
                continue
            read = dict(self.rows([item for item, k in zip(page, known, strict=True) if not k]))
            for item, found in zip(page, known, strict=True):
                if not found and (row := read.get(item)):
                    found = Loaded(row, content_of(codec, row))
                    if row.id and room > 0:
                        size = 1000 + len(row.data) + bytes_in(found.content)
                        cache.put(row.version, found, size)
                if found:
                    yield item, found

    def write(self, tx: Transaction) -> None:
        # In one order, so that two batches do not wait for each other.
        for place in sorted({*self.puts, *self.refreshed}):
            if place in self.puts:
                self._write_put(tx, place)
            else:
                items.refresh(tx, self.refreshed[place], self.now)

    def _write_put(self, tx: Transaction, place: Place) -> None:
        row = self.puts[place]
        # A store with other patterns may have given the item an owner, or further groups.
        owner_matters = self._caller or (row and row.group_values)
        old = items.get(tx, *place, now=self.now) if owner_matters else None
        if old and not self._may_have(old):
            raise self._not_yours(place, old.owner)
        if old and row:
            row = row._replace(group_values=packed(groups_in({**old.owner, **row.owner})))
        if place in self._deleted:
            items.remove(tx, *place)
        if row:
            items.put(tx, row)

    def _may_use(self, namespace: str) -> bool:
        if not self._caller:
            return True
        if namespace not in self._reachable:
            self._reachable[namespace] = self._is(self._ownership.of(namespace))
        return self._reachable[namespace]

    def _may_have(self, row: ItemRow) -> bool:
        return not self._caller or (self._is(row.owner) and self._may_use(row.namespace))

    def _is(self, owner: Owner) -> bool:
        """Whether the caller names all that the owner is made of."""
        return owner.items() <= self._caller.items()

    def _not_yours(self, place: Place, owner: Owner) -> OwnershipError:
        key = next(key for key, value in owner.items() if self._caller.get(key) != value)
        return OwnershipError(
            f"Item {place[1]!r:.200} of {labels_of(place[0])!r:.200} has a {key} that this run "
            f"does not name. The run is for {dict(self._caller)}. Nothing was written."
        )

    def _read(self, place: Place) -> ItemRow | None:
        return self._trees.database.read(lambda tx: items.get(tx, *place, now=self.now))

    def _replaced(self, place: Place) -> ItemRow | None:
        if place not in self._stored:
            self._stored[place] = self._read(place)
        return self._stored[place]

    def _put_at(self, place: Place) -> ItemRow | None:
        row = self.puts[place]
        old = None if place in self._deleted else self._replaced(place)
        return row._replace(created_at=old.created_at) if row and old else row

    def _own_rows(self, prefix: str) -> Iterator[ItemRow]:
        return filter(None, (self._put_at(at) for at in self.puts if at[0].startswith(prefix)))

    def _reach(self, prefix: str) -> Reach:
        replaced = (self._replaced(place) for place in self.puts if place[0].startswith(prefix))
        return Reach(prefix, self._caller, self.now, [row.id for row in replaced if row])
