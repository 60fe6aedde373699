"""Moving the nodes, checkpoints and writes of schema version 1 into the tables of version 2.

Each transaction moves one page of rows and deletes it from the old table, so the old tables are
all the record of progress that there is. No value is decoded, so no serde or key is needed.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import (
    Column,
    Integer,
    MetaData,
    Table,
    bindparam,
    delete,
    func,
    inspect,
    select,
    tuple_,
)
from zstandard import ZstdError

from langchain_session_memory.storage import schema
from langchain_session_memory.storage.codec import compress, decompress
from langchain_session_memory.storage.packing import WriteRow, pack_writes
from langchain_session_memory.storage.sql import insert_new
from langchain_session_memory.storage.tables import checkpoints, nodes
from langchain_session_memory.storage.tables.checkpoints import CheckpointRow, seeds_of
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.storage.transaction import Transaction

PAGE = 1000


def _nodes(session: int, rows: list[Any]) -> Iterator[dict[str, Any]]:
    for row in rows:
        yield nodes.pack_row(session, NodeRow._make((*row[:6], nodes.hash_of(row[6]), *row[7:])))


def _checkpoints(session: int, rows: list[Any]) -> Iterator[dict[str, Any]]:
    for row in (CheckpointRow(*values) for values in rows):
        seeds, data = row.seeds, row.data
        # A damaged row is moved as it is, so that it costs one checkpoint and not the database.
        with suppress(ValueError, ZstdError):
            seeds, data = seeds_of(json.loads(seeds)), compress(decompress(data))
        yield checkpoints.pack_row(session, row._replace(seeds=seeds, data=data))


def _writes(session: int, rows: list[Any]) -> Iterator[dict[str, Any]]:
    # A task that is cut by the end of a page gets two rows, which read back as one.
    writes = (WriteRow(path, task, idx, ns, at, *rest) for ns, at, task, idx, path, *rest in rows)
    return pack_writes(session, writes)


class OldTable:
    """A table of version 1, which migration 2 has renamed. Its key's columns come first."""

    def __init__(
        self, name: str, key: str, rest: str, target: Table, convert: Callable[..., Any]
    ) -> None:
        table = Table(name, MetaData(), *map(Column, f"{key} {rest}".split()))
        self.name, self._names, self._convert = name, key.split(), convert
        columns = table.c[tuple(self._names)]
        place = tuple_(*columns)
        after, last = (
            tuple_(*(bindparam(f"{end}_{n}") for n in self._names)) for end in ("after", "last")
        )
        self._page = (
            select(table)
            .where(place > after)
            .order_by(*columns)
            .limit(bindparam("page", type_=Integer))
        )
        self._delete = delete(table).where(place > after, place <= last)
        self._insert = insert_new(target)
        self._any = select(table.c.session).limit(1)
        self._count = select(func.count()).select_from(table)

    def exists(self, tx: Transaction) -> bool:
        return inspect(tx.connection).has_table(self.name, tx.schema)

    def steps(self, tx: Transaction) -> range:
        """As many as it takes to move all rows, and one more that finds none."""
        return range(tx.value(self._count) // PAGE + 2 if self.exists(tx) else 0)

    def is_emptied(self, tx: Transaction) -> bool:
        return self.exists(tx) and not tx.rows(self._any)

    def move_page(self, after: Sequence[Any], tx: Transaction) -> Sequence[Any]:
        """Move the rows that follow a key. Returns the key of the last, or nothing at the end."""
        after = after or [0 if name in ("session", "seq", "idx") else "" for name in self._names]
        start = dict(zip((f"after_{name}" for name in self._names), after, strict=False))
        if not (rows := tx.rows(self._page, page=PAGE, **start) if self.exists(tx) else ()):
            return ()
        sessions = ((key, [row[1:] for row in own]) for key, own in groupby(rows, itemgetter(0)))
        tx.execute_many(self._insert, (new for own in sessions for new in self._convert(*own)))
        end = dict(zip((f"last_{name}" for name in self._names), rows[-1], strict=False))
        tx.execute(self._delete, **start, **end)
        return list(end.values())


OLD_TABLES = (
    OldTable(
        "sm_v1_nodes",
        "session seq",
        "parent run depth body latest message_id hidden created_at",
        schema.nodes,
        _nodes,
    ),
    OldTable(
        "sm_v1_checkpoints",
        "session ns id",
        "parent source run_id leaf overlays channels outside pruned data",
        schema.checkpoints,
        _checkpoints,
    ),
    OldTable(
        "sm_v1_writes",
        "session ns checkpoint task_id idx",
        "task_path channel data",
        schema.writes,
        _writes,
    ),
)
