"""A summary as a message, as a row, and as the caller sees it."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_session_memory.messages import SUMMARY_KEY, SummaryMark, content_text
from langchain_session_memory.storage.tables import summaries
from langchain_session_memory.storage.tables.summaries import SummaryRow
from langchain_session_memory.storage.times import now, to_datetime
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.view.skills import LOAD_TOOL

_OPENING = "[Summary of earlier messages in this conversation. It is background, not a new request."


@dataclass(frozen=True)
class Summary:
    """A stored summary of the nodes from `first_id` through `last_id`."""

    text: str
    message: BaseMessage
    """The summary as a model reads it."""
    first_id: str
    last_id: str
    message_count: int
    created_at: datetime


def text_of(message: BaseMessage) -> str:
    return content_text(message.content).split("\n\n", 1)[-1]


def save(tree: Tree, text: str, mark: SummaryMark) -> Summary:
    """If the range already has a summary, that one stays."""
    same_end = summaries.ending_between(tree.tx, tree.key, mark.last, mark.last)
    row = next((row for row in same_end if row.first == mark.first), None)
    if row is None:
        opening = _OPENING
        if mark.skills:
            names = ", ".join(f"{key!r} of {block!r}" for block, key in mark.skills)
            opening += f" No longer loaded: {names}. Call {LOAD_TOOL} again if needed."
        message = HumanMessage(
            f"{opening}]\n\n{text}",
            id=f"summary-{uuid.uuid4()}",
            additional_kwargs={SUMMARY_KEY: asdict(mark)},
        )
        width = tree.width(mark.first, mark.last)
        digest = tree.bodies.keep(tree.bodies.encode(message)).digest
        row = SummaryRow(mark.last, mark.first, width, digest, now())
        summaries.add(tree.tx, tree.key, row)
    return described(tree, [row])[0]


def all_summaries(tree: Tree) -> list[Summary]:
    rows = summaries.ending_between(tree.tx, tree.key, 0, tree.session.last_node)
    return described(tree, sorted(rows, key=lambda row: row.created_at))


def described(tree: Tree, rows: Sequence[SummaryRow]) -> list[Summary]:
    bodies = tree.bodies.load(row.body for row in rows)
    return [
        Summary(
            text_of(message := bodies[row.body].message()),
            message,
            tree.node_id(row.first),
            tree.node_id(row.last),
            row.width,
            to_datetime(row.created_at),
        )
        for row in rows
    ]
