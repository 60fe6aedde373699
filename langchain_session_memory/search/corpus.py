"""The two kinds of shelf that are searched: a session of nodes, and a block of entries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from sqlalchemy import Table, func, select

from langchain_session_memory.search.index import ENTRIES, MESSAGES, SIZE, Index, Text
from langchain_session_memory.search.terms import entry_text, read_each, searchable_text
from langchain_session_memory.storage.schema import blocks, entries, sessions
from langchain_session_memory.storage.sql import among
from langchain_session_memory.storage.tables.blocks import entries_in_range
from langchain_session_memory.storage.tables.nodes import NodeRow, nodes_in_range
from langchain_session_memory.storage.tables.sessions import Owner, SessionRow, owned_by
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.unit_of_work import Trees

Scope = list[int] | Owner
"""The keys of some shelves, or the owner of sessions."""


class Rows(NamedTuple):
    """A shelf's row, and by number the rows of its items in one segment."""

    shelf: Any
    items: dict[int, Any]
    errors: list[Exception]
    """One for each item whose text could not be read."""


class Shelves(ABC):
    index: Index

    def __init__(self, shelves: Table, last: Any, in_range: Callable[..., list[Any]]) -> None:
        """`last` is the SQL for a shelf's highest item number, and `in_range` reads items."""
        self._in_range = in_range
        self._all = select(shelves.c.key, func.coalesce(last, 0), shelves.c.unindexed)
        self._some = self._all.where(among(shelves.c.key, "keys"))
        rows = select(shelves).where(among(shelves.c.key, "keys"))
        self._rows = {
            None: rows,
            "wait": rows.with_for_update(),
            "skip": rows.with_for_update(skip_locked=True),
        }

    def within(self, tx: Transaction, scope: Scope) -> list[tuple[int, int, bool]]:
        """Return each shelf's key, its last item's number, and whether it is marked `unindexed`."""
        if isinstance(scope, list):
            return list(tx.rows(self._some, keys=scope))
        return list(tx.rows(self._all.where(*owned_by(scope))))

    def rows(
        self,
        tx: Transaction,
        keys: list[int],
        first: int,
        *,
        lock: Literal["wait", "skip"] | None = None,
    ) -> dict[int, Rows]:
        """Read the segment that starts at `first` of each of these shelves that still exists."""
        found = {row[0]: Rows(row, {}, []) for row in tx.rows(self._rows[lock], keys=keys)}
        for key, row in self._in_range(tx, list(found), first, first + SIZE - 1):
            found[key].items[row[0]] = row
        return found

    def unchanged(self, before: Rows, now: Rows | None, numbers: Iterable[int]) -> bool:
        """Whether what was made of these items may be stored: none was changed or erased since."""
        return now is not None and all(before.items.get(n) == now.items.get(n) for n in numbers)

    @abstractmethod
    def texts(
        self, trees: Trees, tx: Transaction, rows: Rows, numbers: Iterable[int]
    ) -> Iterator[Text]:
        """Read the text of those of the items that search may find."""


class _Sessions(Shelves):
    index = MESSAGES

    def unchanged(self, before: Rows, now: Rows | None, numbers: Iterable[int]) -> bool:
        # Erasure leaves a node's row as it was, and changes the session's epoch.
        epochs = {SessionRow(*rows.shelf).epoch for rows in (before, now) if rows}
        return len(epochs) == 1 and super().unchanged(before, now, numbers)

    def texts(
        self, trees: Trees, tx: Transaction, rows: Rows, numbers: Iterable[int]
    ) -> Iterator[Text]:
        tree = trees.tree(tx, SessionRow(*rows.shelf))
        wanted = (rows.items[number] for number in numbers if number in rows.items)

        def text(row: NodeRow, body: Body) -> Text:
            return Text(row.seq, searchable_text(body), row.parent, row.created_at)

        return iter(read_each(tree, (row for row in wanted if not row.hidden), text, rows.errors))


class _Blocks(Shelves):
    index = ENTRIES

    def texts(
        self, trees: Trees, tx: Transaction, rows: Rows, numbers: Iterable[int]
    ) -> Iterator[Text]:
        for entry in (rows.items[number] for number in numbers if number in rows.items):
            yield Text(entry.number, entry_text(trees.codec, entry))


SESSIONS = _Sessions(sessions, sessions.c.last_node, nodes_in_range)
BLOCKS = _Blocks(
    blocks,
    select(func.max(entries.c.number)).where(entries.c.block == blocks.c.key).scalar_subquery(),
    entries_in_range,
)
