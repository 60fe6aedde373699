"""Which branch a run is on, and which revisions of a block count there."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from langchain_session_memory.storage.tables import nodes
from langchain_session_memory.tree.tree import Tree


class Branch(NamedTuple):
    leaf: int
    at_hand: Collection[str | None] = ()
    """The ids of the run's messages, because the newest may have no node yet."""
    is_guess: bool = False
    """True in a subgraph that cannot find its root's checkpoint. Its writes count everywhere."""

    def counts(self, tree: Tree, message_id: str | None, anchor: int | None) -> bool:
        """Whether a revision, written by this message at this anchor, holds on the branch."""
        if anchor is None:
            return True
        rows = (
            nodes.by_id_hash(tree.tx, tree.key, [nodes.hash_of(message_id)]) if message_id else []
        )
        seqs = [row.seq for row in rows]
        if len(seqs) > 1:
            # Edits share their message's id. The writer is the first such node from the anchor on.
            seqs = [seq for seq in seqs if seq >= anchor][:1] or seqs
        elif message_id and message_id in self.at_hand:
            return True
        # A subagent's message never joins the conversation, so the anchor stands in for it.
        seqs = seqs or [anchor]
        return any(map(tree.path(self.leaf, min(seqs)).holds, seqs))

    def anchor(self, tree: Tree) -> int:
        """The node that a write made now is tied to. Node 0 is on every branch."""
        if self.is_guess:
            return 0
        return next((row.seq for row in tree.walk(self.leaf) if not row.hidden), 0)


Locate = Callable[[Tree], Branch]
"""Finds the branch inside a write's transaction, since the head can move until it is locked."""


def head(tree: Tree) -> Branch:
    return Branch(tree.session.leaf)
