"""Importing the table of a `SQLChatMessageHistory`."""

import json
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, messages_from_dict

from langchain_session_memory.checkpoints import edits
from langchain_session_memory.errors import InvalidInputError, SessionBusyError
from langchain_session_memory.messages import SUMMARY, role_of
from langchain_session_memory.session.appending import to_message
from langchain_session_memory.storage.codec import NO_SECRET, Secret
from langchain_session_memory.storage.database import Database
from langchain_session_memory.transfer.foreign_tables import HistoryTable
from langchain_session_memory.transfer.report import DivergedError, Owner, Report
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Progress, Trees
from langchain_session_memory.validation import check_id


def import_histories(
    trees: Trees, source: Database, table: HistoryTable, owner: Owner | None, progress: Progress
) -> Report:
    report = Report(trees, "messages", owner)
    row_ids = source.inspect(table.sessions)

    def import_session(session_id: str) -> int | None:
        rows = source.inspect(lambda tx: table.rows(tx, row_ids[session_id]))

        def work(tree: Tree) -> int | None:
            return _add(tree, list(_messages(table.name, rows, tree.secret)))

        return trees.write(check_id(session_id, "session id"), work)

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
    if tree.session.leaf != stored[ids[start - 1]] if start else tree.session.last_node:
        raise DivergedError
    try:
        return len(edits.append(tree, messages[start:], None))
    except SessionBusyError:
        raise DivergedError from None
