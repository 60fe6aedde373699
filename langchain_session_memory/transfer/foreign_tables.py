"""SQL that reads other libraries' tables: LangGraph's savers, and `SQLChatMessageHistory`."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from sqlalchemy import URL, Column, MetaData, Table, inspect, literal, select
from sqlalchemy.exc import SAWarning

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.inventory import require_file
from langchain_session_memory.storage.locations import open_database, parse_url
from langchain_session_memory.storage.sql import among, matching
from langchain_session_memory.storage.transaction import Transaction

Typed = tuple[str, bytes]
"""A serialized value, as a serde's `loads_typed` takes it."""

_ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id")
_HISTORY = {"id", "session_id", "message"}


class SavedRow(NamedTuple):
    parent: str | None
    type: str | None
    checkpoint: Any
    """Serialized on SQLite. On PostgreSQL a dict, whose larger values are in `blobs`."""
    metadata: Any


def open_source(location: str, schema: str | None) -> Database:
    """Another library's database. Call only its `inspect`: any other use adds our tables to it."""
    url = parse_url(location)
    if url.drivername == "sqlite" and "uri" not in url.query:
        require_file(url)
        path = quote(Path(str(url.database)).absolute().as_posix())
        url = URL.create("sqlite", database=f"file:{path}", query={"mode": "ro", "uri": "true"})
    return open_database(url, schema)


def tables_of(tx: Transaction) -> dict[str, Table]:
    """Every table, with the names of its columns and no types."""
    # SQLAlchemy warns of each column type that an extension defines, and types are not used here.
    with warnings.catch_warnings(action="ignore", category=SAWarning):
        found = inspect(tx.connection).get_multi_columns(tx.schema)
    return {
        name: Table(name, MetaData(), *(Column(column["name"]) for column in columns))
        for (_, name), columns in found.items()
    }


class SaverTables:
    """The tables of `SqliteSaver` or `PostgresSaver`."""

    def __init__(self, checkpoints: Table, writes: Table, blobs: Table | None) -> None:
        c, w = checkpoints.c, writes.c
        self._threads = select(c.thread_id).distinct()
        self._addresses = select(c.checkpoint_id, c.checkpoint_ns).where(
            *matching(checkpoints, "thread_id")
        )
        self._row = select(c.parent_checkpoint_id, c.type, c.checkpoint, c["metadata"]).where(
            *matching(checkpoints, *_ADDRESS)
        )
        path = w.get("task_path", literal(""))  # Older savers lack this column.
        value = w.value if blobs is None else w.blob
        self._writes = select(path, w.task_id, w.idx, w.channel, w.type, value).where(
            *matching(writes, *_ADDRESS)
        )
        self._blob = None
        if blobs is not None:
            self._blob = select(blobs.c.type, blobs.c.blob).where(
                *matching(blobs, "thread_id", "checkpoint_ns", "channel", "version")
            )

    @classmethod
    def among(cls, tables: dict[str, Table]) -> "SaverTables | None":
        checkpoints = tables.get("checkpoints")
        writes = tables.get("checkpoint_writes", tables.get("writes"))
        if checkpoints is not None and "thread_ts" in checkpoints.c:
            raise InvalidInputError(
                "The source has the layout of a saver from before LangGraph 0.2, with the column "
                "thread_ts. LangGraph itself no longer reads it. With the release that wrote it, "
                "read each thread's messages, and pass them to Session.append."
            )
        if checkpoints is None or writes is None or not set(_ADDRESS) <= set(checkpoints.c.keys()):
            return None
        return cls(checkpoints, writes, tables.get("checkpoint_blobs"))

    def threads(self, tx: Transaction) -> list[str]:
        return sorted(tx.column(self._threads))

    def addresses(self, tx: Transaction, thread_id: str) -> list[tuple[str, str]]:
        """The id and the namespace of each checkpoint."""
        return list(map(tuple, tx.rows(self._addresses, thread_id=thread_id)))

    def row(self, tx: Transaction, *address: str) -> SavedRow | None:
        rows = tx.rows(self._row, **dict(zip(_ADDRESS, address, strict=True)))
        return SavedRow(*rows[0]) if rows else None

    def writes(self, tx: Transaction, *address: str) -> list[tuple[str, str, str, Typed]]:
        """Task path, task id, channel and value, in the order in which LangGraph applies them."""
        rows = tx.rows(self._writes, **dict(zip(_ADDRESS, address, strict=True)))
        rows = sorted(rows, key=lambda row: tuple(row[:3]))
        return [(path, task, channel, (kind, data)) for path, task, _, channel, kind, data in rows]

    def blobs(
        self, tx: Transaction, thread_id: str, ns: str, versions: dict[str, Any]
    ) -> dict[str, Typed]:
        if self._blob is None:
            return {}
        at = {"thread_id": thread_id, "checkpoint_ns": ns}
        return {
            channel: (kind, data)
            for channel, version in versions.items()
            for kind, data in tx.rows(self._blob, **at, channel=channel, version=str(version))
            if kind != "empty"
        }


class HistoryTable:
    """A table of `SQLChatMessageHistory`, or of `PostgresChatMessageHistory`."""

    def __init__(self, table: Table) -> None:
        self.name = table.name
        self._keys = select(table.c.session_id, table.c.id).order_by(table.c.id)
        self._rows = select(table.c.id, table.c.message).where(among(table.c.id, "ids"))

    @classmethod
    def among(cls, tables: dict[str, Table]) -> list["HistoryTable"]:
        return [cls(table) for table in tables.values() if set(table.c.keys()) >= _HISTORY]

    def sessions(self, tx: Transaction) -> dict[str, list[Any]]:
        """Each session's row ids. The table has no index by session, so it is scanned once."""
        found: dict[str, list[Any]] = {}
        for session_id, row_id in tx.rows(self._keys):
            found.setdefault("" if session_id is None else str(session_id), []).append(row_id)
        return found

    def rows(self, tx: Transaction, ids: list[Any]) -> list[tuple[Any, Any]]:
        messages: dict[Any, Any] = dict(map(tuple, tx.rows(self._rows, ids=ids)))
        return [(row_id, messages[row_id]) for row_id in ids if row_id in messages]
