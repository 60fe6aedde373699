"""The stored blocks, without their definitions in code."""

from typing import NamedTuple

from langchain_session_memory.blocks import revisions
from langchain_session_memory.blocks.branch import Branch
from langchain_session_memory.search.entries import entry_content
from langchain_session_memory.storage.tables import blocks
from langchain_session_memory.storage.tables.blocks import BlockRow
from langchain_session_memory.tree.tree import Tree


class StoredBlock(NamedTuple):
    label: str
    scope: str
    owner: str
    text: str
    """The block's text on the session's current branch."""
    entries: dict[str, str]


def seen_by(tree: Tree) -> list[StoredBlock]:
    """The session's blocks, its owner's and the global ones."""
    owners = {"session": tree.session.id, "user": tree.session.user_id, "global": ""}
    return [
        _read(tree, row)
        for scope, owner in owners.items()
        if owner is not None
        for row in blocks.owned_by(tree.tx, scope, owner)
    ]


def of_user(tree: Tree, user_id: str) -> list[StoredBlock]:
    return [_read(tree, row) for row in blocks.owned_by(tree.tx, "user", user_id)]


def shared(tree: Tree) -> list[StoredBlock]:
    """Every user's blocks and the global ones. They follow no branch, so any tree will do."""
    return [_read(tree, row) for row in blocks.every(tree.tx) if row.scope in ("user", "global")]


def _read(tree: Tree, row: BlockRow) -> StoredBlock:
    text, _ = revisions.current(tree, row.key, Branch(tree.session.leaf))
    entries = {e.key: entry_content(tree.codec, e) for e in blocks.all_entries(tree.tx, row.key)}
    return StoredBlock(row.label, row.scope, row.owner, text, entries)
