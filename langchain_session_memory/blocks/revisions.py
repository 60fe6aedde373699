"""The revisions of a block in the database, and the text that they give on a branch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from langchain_session_memory.blocks.branch import Branch
from langchain_session_memory.blocks.changes import Action, Change
from langchain_session_memory.errors import RefusedError
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import blocks
from langchain_session_memory.storage.tables.blocks import BlockRevisionRow
from langchain_session_memory.storage.times import now, to_datetime
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.validation import storable

Dependency = tuple[str | None, int | None, bool]
"""A revision's message id and anchor, and whether it held on the branch that was read."""


@dataclass(frozen=True)
class BlockRevision:
    """One write to a block."""

    content: str
    """The text after the write. Empty for an entry of a searchable or loadable block."""
    action: Action
    key: str | None
    session_id: str
    """Empty for a write through a `User`."""
    message_id: str | None
    """The AI message whose tool call wrote it. None for a write from outside."""
    on_branch: bool
    created_at: datetime


class RevisionData(NamedTuple):
    text: str
    action: Action
    key: str | None
    session_id: str
    replay: list[str | None] | None
    """`content` and `old` of an append or edit that is applied anew to each branch's own text."""


def _data(codec: Codec, block: int, row: BlockRevisionRow) -> RevisionData:
    return RevisionData(*codec.load(row.data, f"row ({block}, {row.number}) of sm_block_revisions"))


def current(tree: Tree, block: int, branch: Branch) -> tuple[str, list[Dependency]]:
    """The text, and the revisions whose place on or off the branch decided it."""
    text, replays = "", []
    dependencies: list[Dependency] = []
    for row in blocks.revisions(tree.tx, block):
        counts = branch.counts(tree, row.message_id, row.anchor)
        if row.anchor is not None:
            dependencies.append((row.message_id, row.anchor, counts))
        if not counts:
            continue
        data = _data(tree.codec, block, row)
        if data.replay is None:
            text = data.text
            break
        replays.append(Change(data.replay[0] or "", data.action, data.replay[1]))
    for change in reversed(replays):
        with suppress(RefusedError):  # The edit's old text is not on this branch.
            text = change.applied_to(text)
    return text, dependencies


def add(
    tree: Tree, block: int, change: Change, text: str, anchor: int | None, *, replay: bool = False
) -> int:
    """Returns the new revision's number."""
    again = [change.content, change.old] if replay else None
    data = tree.codec.dump([*RevisionData(text, change.action, change.key, tree.session.id, again)])
    message_id = change.message_id and storable(change.message_id)
    number = blocks.next_revision(tree.tx, block)
    row = BlockRevisionRow(number, change.write_id, message_id, anchor, data, now())
    blocks.add_revisions(tree.tx, block, [row])
    return number


def of_entry(
    tree: Tree, block: int, key: str | None, after: int
) -> Iterator[tuple[BlockRevisionRow, RevisionData]]:
    """One entry's revisions with a number above `after`, newest first."""
    for row in takewhile(lambda row: row.number > after, blocks.revisions(tree.tx, block)):
        if (data := _data(tree.codec, block, row)).key == key:
            yield row, data


def remove(tx: Transaction, codec: Codec, block: int, key: str | None) -> None:
    """Delete the revisions of one entry, or with None all."""
    rows = (r for r in blocks.revisions(tx, block) if key in (None, _data(codec, block, r).key))
    blocks.remove_revisions(tx, block, [row.number for row in rows])


def history(tree: Tree, block: int, branch: Branch) -> list[BlockRevision]:
    return [
        BlockRevision(
            *_data(tree.codec, block, row)[:4],
            row.message_id,
            branch.counts(tree, row.message_id, row.anchor),
            to_datetime(row.created_at),
        )
        for row in reversed(list(blocks.revisions(tree.tx, block)))
    ]
