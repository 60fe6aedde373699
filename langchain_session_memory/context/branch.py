"""Which revisions of a block count on a branch."""

from collections.abc import Collection
from typing import NamedTuple

from langchain_session_memory.storage import nodes
from langchain_session_memory.tree.tree import Tree


class Branch(NamedTuple):
    leaf: int
    at_hand: Collection[str | None] = ()
    """The ids of a run's messages. The newest may have no node yet."""

    def counts(self, tree: Tree, message_id: str | None, anchor: int | None) -> bool:
        if anchor is None or (message_id and message_id in self.at_hand):
            return True
        # A subagent's message never joins the tree, so it counts from where the tree then stood.
        rows = nodes.by_message_id(tree.tx, tree.key, [message_id]) if message_id else []
        seqs = [row.seq for row in rows] or [anchor]
        return any(map(tree.path(self.leaf, min(seqs)).holds, seqs))

    def anchor(self, tree: Tree) -> int:
        return next((row.seq for row in tree.walk(self.leaf) if not row.hidden), 0)
