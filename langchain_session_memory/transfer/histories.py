"""Importing the table of a `SQLChatMessageHistory` or a `PostgresChatMessageHistory`."""

import json
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, messages_from_dict
from sqlalchemy import Table, select

from ..checkpoints import edits
from ..errors import InvalidInputError, SessionBusyError
from ..messages import SUMMARY, role_of
from ..session.appending import to_message
from ..storage.codec import NO_SECRET, Secret
from ..storage.database import Database
from ..storage.sql import among
from ..tree.tree import Tree
from ..tree.unit_of_work import Progress, Trees
from ..validation import check_id
from .report import DivergedError, OwnerOf, Report


def is_history(table: Table) -> bool:
    return {"id", "session_id", "message"}.issubset(table.c.keys())


def import_histories(
    trees: Trees, source: Database, table: Table, owner: OwnerOf | None, progress: Progress
) -> Report:
    keys = select(table.c.session_id, table.c.id).order_by(table.c.id)
    by_id = select(table.c.id, table.c.message).where(among(table.c.id, "ids"))
    # The table has no index by session, so it is scanned once for the ids of each one's rows.
    row_ids: dict[str, list[Any]] = {}
    for session_id, row_id in source.inspect(lambda tx: tx.rows(keys)):
        row_ids.setdefault("" if session_id is None else str(session_id), []).append(row_id)

    def import_session(session_id: str) -> int | None:
        ids = row_ids[session_id]
        found: dict[Any, Any] = dict(map(tuple, source.inspect(lambda t: t.rows(by_id, ids=ids))))
        rows = [(row_id, found[row_id]) for row_id in ids if row_id in found]
        return trees.write(
            check_id(session_id, "session id"),
            lambda tree: _add(tree, list(_messages(table.name, rows, tree.secret))),
        )

    report = Report(trees, "messages", owner)
    for session_id in progress(list(row_ids)):
        report.attempt(session_id, partial(import_session, session_id))
    return report


def _messages(table: str, rows: list[tuple[Any, Any]], secret: Secret) -> Iterator[BaseMessage]:
    """A missing or repeated id is derived from the row, so a later import finds the message."""
    seen = set()
    for row_id, stored in rows:
        try:
            fields = stored if isinstance(stored, dict) else json.loads(stored)
            message = to_message(messages_from_dict([fields])[0])
        except Exception as error:
            raise InvalidInputError(
                f"Row {row_id} of {table} is not a message: {error!r:.200}"
            ) from error
        if not message.id or message.id in seen:
            row = f"{row_id} {stored!a}"
            # Ids are stored in the clear, so that of an encrypted message must not confirm a guess.
            name = row if secret == NO_SECRET else secret.digest(row.encode())
            message.id = str(uuid.uuid5(uuid.NAMESPACE_OID, name))
        seen.add(message.id)
        yield message


def _add(tree: Tree, messages: list[BaseMessage]) -> int | None:
    ids = [message.id for message in messages]
    stored = {name: rows[-1].seq for name, rows in tree.with_ids(ids).items()}
    start = max((index + 1 for index, name in enumerate(ids) if name in stored), default=0)
    # A summary gets no node, so it is stored only along with a message that follows it.
    if all(role_of(message) == SUMMARY for message in messages[start:]):
        return None
    in_step = tree.session.leaf == stored[ids[start - 1]] if start else not tree.session.last_node
    if not in_step:
        raise DivergedError
    try:
        return len(edits.append(tree, messages[start:], None))
    except SessionBusyError:
        raise DivergedError from None
