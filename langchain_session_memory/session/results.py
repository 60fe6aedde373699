"""What a caller is told about a node or a session."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from langchain_core.messages import BaseMessage

from langchain_session_memory.errors import NotFoundError
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.storage.tables.sessions import Owner, SessionRow
from langchain_session_memory.storage.times import to_datetime, to_micros
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import Store
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.validation import check_count, check_id


@dataclass(frozen=True)
class Node:
    """A message in its latest revision, and its place in the tree."""

    id: str
    parent_id: str | None
    message: BaseMessage
    created_at: datetime


@dataclass(frozen=True)
class SessionInfo:
    id: str
    user_id: str | None
    title: str | None
    created_at: datetime
    updated_at: datetime
    message_count: int
    """The number of messages on the current branch."""


def nodes_of(tree: Tree, rows: Iterable[NodeRow]) -> list[Node]:
    return [
        Node(
            tree.node_id(row.seq),
            tree.node_id(row.parent) if row.parent else None,
            body.message(),
            to_datetime(row.created_at),
        )
        for row, body in tree.with_bodies(rows)
    ]


def newest_sessions(store: Store, owner: Owner, limit: int, before: object) -> list[SessionInfo]:
    check_count(limit, "limit", 0)

    def work(tx: Transaction) -> list[SessionRow]:
        if before is None:
            return sessions.newest(tx, owner, limit, None)
        if isinstance(before, datetime):
            return sessions.newest(tx, owner, limit, (to_micros(before), 0))
        known = before if isinstance(before, SessionInfo) else None
        row = sessions.find(tx, known.id if known else check_id(before, "session id"))
        if known:
            # The session may have changed or gone since it was listed.
            bound = (to_micros(known.updated_at), row.key if row else 0)
        elif row:
            bound = (row.updated_at, row.key)
        else:
            raise NotFoundError(f"There is no session {before!r}.")
        return sessions.newest(tx, owner, limit, bound)

    return [info_of(store.codec, row) for row in store.database.read(work)]


def info_of(codec: Codec, row: SessionRow) -> SessionInfo:
    title = codec.load(row.title, f"the title of session {row.id!r}") if row.title else None
    times = to_datetime(row.created_at), to_datetime(row.updated_at)
    return SessionInfo(row.id, row.user_id, title, *times, row.message_count)
